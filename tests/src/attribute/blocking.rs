//! Blocking functions. No test here has a runtime, unless the runtime is its subject.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, Read};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use retry_runtime::{Budget, Policy, Reason, Shutdown, Verdict, classifiers, non_idempotent, retry_transient, testing};

use crate::support::{Count, FAST_RETRY, connection_reset, ms, new_health};

#[retry_transient(policy = policy, classify = io, on_give_up = |failure| reason.set(failure.reason()))]
fn run(policy: Policy, reason: &Cell<Option<Reason>>, attempt: &dyn Fn() -> io::Result<()>) -> io::Result<()> {
    attempt()
}

/// Returns why the call gave up, or `None` if it succeeded.
fn run_until_done(policy: Policy, attempt: impl Fn() -> io::Result<()>) -> Option<Reason> {
    let reason = Cell::new(None);
    assert_eq!(run(policy, &reason, &attempt).is_ok(), reason.get().is_none());
    reason.get()
}

fn wait_until(condition: impl Fn() -> bool) {
    let started_at = Instant::now();
    while !condition() {
        assert!(started_at.elapsed() < Duration::from_mins(1), "the condition was not met within 60 s");
        thread::sleep(ms(5));
    }
}

#[test]
fn closed_socket_is_retried_after_the_default_delays() {
    #[retry_transient(classify = io)]
    fn read_byte(port: u16) -> io::Result<u8> {
        let mut byte = [0];
        TcpStream::connect((Ipv4Addr::LOCALHOST, port))?.read_exact(&mut byte)?;
        Ok(byte[0])
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (port, started_at) = (listener.local_addr().unwrap().port(), Instant::now());
    thread::spawn(move || {
        for reply in [&[][..], &[], &[7]] {
            io::Write::write_all(&mut listener.accept().unwrap().0, reply).unwrap();
        }
    });
    assert_eq!(read_byte(port).unwrap(), 7);
    assert!(started_at.elapsed() >= ms(75 + 150));
}

#[test]
fn closure_form_retries_only_transient_errors_up_to_max() {
    for (kind, expected_attempts) in [(io::ErrorKind::ConnectionReset, 4), (io::ErrorKind::NotFound, 1)] {
        let mut attempt_count = 0;
        let result = FAST_RETRY.retry_blocking(classifiers::io, || {
            attempt_count += 1;
            Err::<(), _>(io::Error::from(kind))
        });
        assert_eq!((result.unwrap_err().kind(), attempt_count), (kind, expected_attempts));
    }
}

#[test]
fn each_attempt_receives_the_original_arguments() {
    struct Cache {
        calls: Count,
        name: String,
    }
    struct NotClone(u32);

    impl Cache {
        #[retry_transient(base_ms = 1, classify = io)]
        fn name(&self) -> io::Result<&str> {
            self.calls.fail_twice()?;
            Ok(&self.name)
        }

        #[retry_transient(base_ms = 1, classify = io, on_retry = |_| assert_eq!(self.name, "old"))]
        fn rename(
            &mut self,
            mut name: String,
            suffix: NotClone,
            length: &mut usize,
        ) -> io::Result<impl Display + use<>> {
            name += &suffix.0.to_string();
            self.calls.fail_first(5)?;
            (*length, self.name) = (name.len(), name);
            Ok(*length)
        }

        #[retry_transient(base_ms = 1, when = |error| **error == 503)]
        fn clear(&mut self) -> Result<(), Rc<u16>> {
            if self.calls.fail_first(8).is_err() {
                return Err(Rc::new(503));
            }
            self.name.clear();
            Ok(())
        }

        #[retry_transient(base_ms = 1, classify = io)]
        fn into_count(self) -> anyhow::Result<u32> {
            self.calls.fail_first(11)?;
            Ok(self.calls.get())
        }
    }
    let (mut cache, mut length) = (Cache { calls: Count::default(), name: "old".into() }, 0);
    assert_eq!(cache.name().unwrap(), "old");
    assert_eq!(cache.rename("new".into(), NotClone(1), &mut length).unwrap().to_string(), "4");
    assert_eq!((cache.name.as_str(), length), ("new1", 4));
    cache.clear().unwrap();
    assert_eq!((cache.name.len(), cache.into_count().unwrap()), (0, 12));
}

#[test]
fn instrument_works_above_and_below_the_attribute() {
    #[tracing::instrument(err)]
    #[retry_transient(base_ms = 1, classify = io)]
    fn above(calls: Count) -> io::Result<()> {
        calls.fail_twice()
    }
    #[retry_transient(base_ms = 1, classify = io)]
    #[tracing::instrument(err)]
    fn below(calls: Count) -> io::Result<()> {
        calls.fail_twice()
    }
    for function in [above, below] {
        let calls = Count::default();
        function(calls.clone()).unwrap();
        assert_eq!(calls.get(), 3);
    }
}

#[test]
fn hidden_non_idempotent_call_prevents_a_retry() {
    #[non_idempotent]
    fn charge(charges: &Count) -> io::Result<()> {
        charges.fail()
    }
    let charges = Count::default();
    assert_eq!(run_until_done(Policy::new(), || charge(&charges)), Some(Reason::Write));
    Policy::new().retry_blocking(classifiers::io, || charge(&charges)).unwrap_err();
    assert_eq!(charges.get(), 2);
    // A write before the call does not prevent its retries.
    let calls = Count::default();
    assert_eq!(run_until_done(FAST_RETRY, || calls.fail_twice()), None);
}

#[test]
fn nested_calls_do_not_multiply_attempts() {
    let calls = Count::default();
    let reason = run_until_done(FAST_RETRY, || FAST_RETRY.retry_blocking(classifiers::io, || calls.fail()));
    assert_eq!((reason, calls.get()), (Some(Reason::Attempts), 4));
}

#[test]
fn deadline_and_budget_end_the_retries() {
    static BUDGET: Budget = Budget::with_reserve(2);
    let (unlimited, calls) = (FAST_RETRY.max(u32::MAX), Count::default());
    assert_eq!(run_until_done(unlimited.deadline(ms(50)), || Err(connection_reset())), Some(Reason::Deadline));
    assert_eq!((run_until_done(unlimited.budget(&BUDGET), || calls.fail()), calls.get()), (Some(Reason::Budget), 3));
}

#[test]
fn policy_timeout_does_not_discard_a_slow_attempt() {
    let calls = Count::default();
    let reason = run_until_done(FAST_RETRY.timeout(ms(1)), || {
        thread::sleep(ms(20));
        calls.fail_first(1)
    });
    assert_eq!((reason, calls.get()), (None, 2));
}

#[test]
fn shutdown_ends_a_delay_and_a_wait_for_the_server() {
    static SHUTDOWN: Shutdown = Shutdown::new();
    const HOUR: Duration = Duration::from_hours(1);
    let (sleeping, queued) = (Count::default(), Count::default());
    let policy = FAST_RETRY.shutdown(&SHUTDOWN);
    thread::scope(|scope| {
        let threads = [
            scope.spawn(|| run_until_done(policy.base(HOUR).cap(HOUR), || sleeping.fail())),
            scope.spawn(|| run_until_done(policy.ride_out(new_health()).deadline(HOUR), || queued.fail())),
        ];
        wait_until(|| sleeping.get() == 1 && queued.get() > 4);
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(SHUTDOWN.drain(HOUR));
        assert_eq!(threads.map(|thread| thread.join().unwrap()), [Some(Reason::Shutdown); 2]);
    });
    assert_eq!(sleeping.get(), 1);
}

#[test]
fn threads_wait_for_the_server_and_share_one_probe() {
    const THREAD_COUNT: u32 = 20;
    let (health, is_up, calls) = (new_health(), AtomicBool::new(false), Count::default());
    let attempt = || if is_up.load(SeqCst) { Ok(()) } else { calls.fail() };
    let started_at = Instant::now();
    thread::scope(|scope| {
        let spawn = |_| scope.spawn(|| run_until_done(Policy::new().base(ms(1)).ride_out(health), attempt));
        let threads: Vec<_> = (0..THREAD_COUNT).map(spawn).collect();
        wait_until(|| health.is_down());
        is_up.store(true, SeqCst);
        assert!(threads.into_iter().all(|thread| thread.join().unwrap().is_none()));
    });
    // Probes are at least 50 ms apart, and up to three failures precede the queue.
    let probe_limit = started_at.elapsed().as_millis() as u32 / 50;
    assert!(!health.is_down() && calls.get() <= THREAD_COUNT + 3 + probe_limit, "{calls:?}");
}

#[test]
fn wait_for_the_server_ends_at_the_deadline() {
    let (policy, started_at) = (FAST_RETRY.ride_out(new_health()).deadline(ms(1000)), Instant::now());
    assert_eq!(run_until_done(policy, || Err(connection_reset())), Some(Reason::Deadline));
    assert!(started_at.elapsed() >= ms(900));
}

#[tokio::test]
async fn blocking_call_inside_a_runtime_leaves_async_calls_unaffected() {
    let calls = Count::default();
    assert_eq!(run_until_done(FAST_RETRY.ride_out(new_health()), || calls.fail_first(5)), None);
    FAST_RETRY.retry(classifiers::io, || async { calls.fail_first(8) }).await.unwrap();
    assert_eq!(calls.get(), 9);
}

#[tokio::test]
async fn testing_helpers_apply_to_blocking_calls_in_their_future() {
    let calls = Count::default();
    let call = |policy| run_until_done(policy, || calls.fail_first(0));
    assert_eq!((testing::replayed(async { call(FAST_RETRY) }).await, calls.get()), (None, 2));
    let slow = Policy::new().base(Duration::from_hours(1)).cap(Duration::from_hours(1));
    let injected = testing::fail_attempts(4, Verdict::UNAVAILABLE, async { call(slow) });
    assert_eq!((testing::without_waits(injected).await, calls.get()), (Some(Reason::Attempts), 2));
}
