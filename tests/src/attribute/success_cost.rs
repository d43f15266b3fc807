//! The cost of a successful call. This module replaces the allocator and `clock_gettime` for the whole binary.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::task::{Context, Waker};

use retry_runtime::{Budget, Health, Policy, classifiers, retry_transient};

thread_local! {
    static ALLOCATIONS: Cell<u32> = const { Cell::new(0) };
    static CLOCK_READS: Cell<u32> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is forwarded to the system allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
    CLOCK_READS.set(CLOCK_READS.get() + 1);
    // SAFETY: the caller's arguments are forwarded to the system call of the same name.
    unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) as libc::c_int }
}

/// Returns the allocation count and clock read count of `call`. It runs on a new thread, so generating a random
/// number would allocate the thread's generator.
fn measure_cost(call: impl Future<Output = io::Result<usize>> + Send) -> (u32, u32) {
    let measure = || {
        let (mut call, before) = (pin!(call), (ALLOCATIONS.get(), CLOCK_READS.get()));
        while call.as_mut().poll(&mut Context::from_waker(Waker::noop())).map(Result::unwrap).is_pending() {}
        (ALLOCATIONS.get() - before.0, CLOCK_READS.get() - before.1)
    };
    std::thread::scope(|scope| scope.spawn(measure).join().unwrap())
}

async fn work(key: &str) -> io::Result<usize> {
    tokio::task::yield_now().await;
    Ok(key.len())
}

static BUDGET: Budget = Budget::new();
static HEALTH: Health = Health::new();
static POLICY: Policy = Policy::new().budget(&BUDGET).ride_out(&HEALTH);

#[retry_transient(classify = pg)]
async fn plain(key: &str, n: usize) -> io::Result<usize> {
    Ok(work(key).await? + n)
}

#[test]
fn counters_detect_allocations_clock_reads_and_random_numbers() {
    let (allocations, clock_reads) =
        measure_cost(async { Ok(rand::random_range(1..9) + std::time::Instant::now().elapsed().as_secs() as usize) });
    assert!(allocations >= 1 && clock_reads == 2, "{allocations} {clock_reads}");
}

#[test]
fn success_allocates_nothing_reads_no_clock_and_draws_no_number() {
    #[retry_transient(classify = pg)]
    async fn only_borrows(key: String) -> io::Result<usize> {
        work(&key).await
    }
    #[retry_transient(classify = pg, policy = POLICY)]
    async fn with_a_budget(key: &str) -> io::Result<usize> {
        work(key).await
    }
    assert_eq!(measure_cost(plain("k", 1)), (0, 0));
    assert_eq!(measure_cost(only_borrows("k".into())), (0, 0));
    assert_eq!(measure_cost(with_a_budget("k")), (0, 0));
    assert_eq!(measure_cost(POLICY.retry(classifiers::pg, || work("k"))), (0, 0));
}

#[test]
fn blocking_success_allocates_nothing_reads_no_clock_and_draws_no_number() {
    #[retry_transient(classify = pg, policy = POLICY)]
    fn measure_length(key: &str) -> io::Result<usize> {
        Ok(key.len())
    }
    assert_eq!(measure_cost(async { measure_length("k") }), (0, 0));
    assert_eq!(measure_cost(async { POLICY.retry_blocking(classifiers::pg, || Ok(1)) }), (0, 0));
}

#[test]
fn hooks_limits_and_classifiers_do_not_grow_the_future() {
    #[retry_transient(max = 9, base_ms = 1, classify = (pg, amqp), when = |_| n > 1, on_retry = |_| println!("{key}"))]
    async fn with_options(key: &str, n: usize) -> io::Result<usize> {
        Ok(work(key).await? + n)
    }
    #[retry_transient(classify = pg, timeout_ms = 1)]
    async fn with_a_timeout(key: &str, n: usize) -> io::Result<usize> {
        Ok(work(key).await? + n)
    }
    assert_eq!(size_of_val(&with_options("k", 1)), size_of_val(&plain("k", 1)));
    assert!(size_of_val(&with_a_timeout("k", 1)) > size_of_val(&plain("k", 1)));
}
