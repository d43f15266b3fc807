//! Instructions in 1,000 successful calls, by callgrind. `run` subtracts the bare call's.

use std::fmt::Debug;
use std::hint::black_box;

use benches::contenders::{blocking, inlined, row, small};
use benches::query::{Job, drive};
use gungraun::prelude::*;

#[inline(never)]
fn repeat<'a, T, E: Debug, F: Future<Output = Result<T, E>>>(call: impl Fn(&'a Job, u64) -> F, job: &'a Job) {
    for id in 0..1000 {
        black_box(drive(call(black_box(job), id))).unwrap();
    }
}

macro_rules! benchmarks {
    ($($name:ident),*) => {
        $(
            #[library_benchmark]
            #[bench::small(|job| repeat(small::$name, job), 0)]
            #[bench::small_suspends(|job| repeat(small::$name, job), 100)]
            #[bench::inlined(|job| repeat(inlined::$name, job), 0)]
            #[bench::row(|job| repeat(row::$name, job), 0)]
            #[bench::row_suspends(|job| repeat(row::$name, job), 1)]
            fn $name(run: fn(&Job), suspensions: u32) {
                run(&Job { suspensions, fails: false });
            }
        )*
        library_benchmark_group!(name = success, benchmarks = [$($name,)* tokio_retry_no_block]);
    };
}
benches::with_contenders!(benchmarks);

#[library_benchmark]
#[bench::small(0)]
#[bench::small_suspends(100)]
fn tokio_retry_no_block(suspensions: u32) {
    repeat(small::tokio_retry_no_block, &Job { suspensions, fails: false });
}

/// Calls through a function pointer, so that no contender is inlined into the loop.
#[inline(never)]
fn repeat_blocking<T, E: Debug>(call: fn(&Job, u64) -> Result<T, E>) {
    for id in 0..1000 {
        black_box(black_box(call)(&Job { suspensions: 0, fails: false }, id)).unwrap();
    }
}

macro_rules! blocking_benchmarks {
    ($($name:ident = $contender:ident),*) => {
        $(
            #[library_benchmark]
            #[bench::blocking_small(|| repeat_blocking(blocking::small::$contender))]
            #[bench::blocking_row(|| repeat_blocking(blocking::row::$contender))]
            fn $name(run: fn()) {
                run();
            }
        )*
        library_benchmark_group!(name = blocking_success, benchmarks = [$($name),*]);
    };
}
blocking_benchmarks!(
    blocking_bare = bare,
    blocking_attribute = attribute,
    retry_blocking = policy_retry,
    blocking_backon = backon
);

main!(library_benchmark_groups = [success, blocking_success]);
