//! Wall-clock time of the operations that need no server.

use std::hint::black_box;
use std::{error, future, io};

use benches::query::{Job, drive, query};
use divan::Bencher;
use retry_runtime::classifiers::pg;
use retry_runtime::{Budget, Connection, Policy, Reconnecting, classify, retry_transient};

const READY: &Job = &Job { suspensions: 0, fails: false };

fn main() {
    divan::main();
}

mod success {
    use super::*;

    macro_rules! benchmarks {
        ($($name:ident),*) => {$(
            #[divan::bench(args = [0, 1000], min_time = 0.3)]
            fn $name(suspensions: u32) -> io::Result<u64> {
                drive(benches::contenders::small::$name(black_box(&Job { suspensions, fails: false }), 7))
            }
        )*};
    }
    benches::with_contenders!(benchmarks);
    benchmarks!(tokio_retry_no_block);
}

mod owned_argument {
    use super::*;

    #[retry_transient(classify = io)]
    async fn borrows(bytes: Vec<u8>) -> io::Result<u64> {
        query::<io::Result<u64>>(READY, bytes.len() as u64).await
    }

    #[retry_transient(classify = io)]
    async fn moves(bytes: Vec<u8>) -> io::Result<u64> {
        query::<io::Result<u64>>(READY, black_box(bytes).len() as u64).await
    }

    /// The baseline: the time to free the argument, which varies with the allocator and is part of each result.
    #[divan::bench(args = [64, 1 << 20], sample_count = 2000)]
    fn without_the_attribute(bencher: Bencher, length: usize) {
        let bare = async |bytes: Vec<u8>| query::<io::Result<u64>>(READY, black_box(&bytes).len() as u64).await;
        bencher.with_inputs(|| vec![1; length]).bench_values(|bytes| drive(bare(bytes)));
    }

    #[divan::bench(args = [64, 1 << 20], sample_count = 2000)]
    fn borrowed_by_the_body(bencher: Bencher, length: usize) {
        bencher.with_inputs(|| vec![1; length]).bench_values(|bytes| drive(borrows(bytes)));
    }

    #[divan::bench(args = [64, 1 << 20], sample_count = 2000)]
    fn moved_by_the_body(bencher: Bencher, length: usize) {
        bencher.with_inputs(|| vec![1; length]).bench_values(|bytes| drive(moves(bytes)));
    }
}

mod classifying {
    use super::*;

    fn chain(bencher: Bencher, root: anyhow::Error, depth: usize) {
        let error = (1..depth).fold(root, |error, _| error.context("loading the user"));
        bencher.bench(|| classify(black_box(error.as_ref()), pg));
    }

    #[divan::bench(args = [1, 10, 100, 900])]
    fn known_at_depth(bencher: Bencher, depth: usize) {
        chain(bencher, io::Error::from(io::ErrorKind::BrokenPipe).into(), depth);
    }

    #[divan::bench(args = [1, 10, 100, 900])]
    fn unknown_at_depth(bencher: Bencher, depth: usize) {
        chain(bencher, anyhow::anyhow!("no such user"), depth);
    }

    #[divan::bench(args = [1 << 10, 1 << 20])]
    fn message_of_length(bencher: Bencher, length: usize) {
        chain(bencher, anyhow::Error::msg("x".repeat(length)), 1);
    }
}

#[divan::bench(threads = [1, 2], min_time = 0.3)]
fn shared_budget() -> io::Result<u64> {
    static BUDGET: Budget = Budget::new();
    static POLICY: Policy = Policy::new().budget(&BUDGET);
    drive(POLICY.retry(pg, || query::<io::Result<u64>>(black_box(READY), 7)))
}

#[divan::bench(threads = [1, 2], min_time = 0.3)]
fn reconnecting_get(bencher: Bencher) {
    struct Steady;

    impl Connection for Steady {
        async fn lost(&self) -> Box<dyn error::Error + Send + Sync> {
            future::pending().await
        }
    }

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let reconnecting = runtime.block_on(Reconnecting::connect(pg, || async { io::Result::Ok(Steady) })).unwrap();
    bencher.bench(|| drive(reconnecting.get()).is_ok());
}
