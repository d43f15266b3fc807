//! Calls that share a `Health`, on a paused clock.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{FutureExt, poll};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use retry_runtime::{Budget, Health, Marked, Policy, Verdict, classifiers, non_idempotent, retry_transient, testing};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::support::logs::Logs;
use crate::support::{Count, connection_reset, ms, new_health};

const LONG_OUTAGE: Duration = Duration::from_hours(1);

/// A mock server that refuses every attempt until `recovers_at`.
#[derive(Clone)]
struct Server {
    recovers_at: Instant,
    refused_retries: Arc<Mutex<Vec<Instant>>>,
    attempts: Count,
}

impl Server {
    fn down_for(outage: Duration) -> Self {
        Self { recovers_at: Instant::now() + outage, refused_retries: Arc::default(), attempts: Count::default() }
    }

    /// Returns the time from the server's recovery to this call's success.
    async fn call(self, policy: Policy) -> io::Result<Duration> {
        #[retry_transient(classify = io, policy = policy)]
        async fn call(server: &Server, policy: Policy, attempts: &Count) -> io::Result<Duration> {
            server.attempts.increment();
            let (is_retry, now) = (attempts.increment() > 1, Instant::now());
            now.checked_duration_since(server.recovers_at).ok_or_else(|| {
                server.refused_retries.lock().unwrap().extend(is_retry.then_some(now));
                io::ErrorKind::ConnectionRefused.into()
            })
        }
        call(&self, policy, &Count::default()).await
    }

    fn spawn(&self, callers: usize, policy: Policy) -> Vec<JoinHandle<io::Result<Duration>>> {
        (0..callers).map(|_| tokio::spawn(self.clone().call(policy))).collect()
    }
}

async fn collect_delays(calls: Vec<JoinHandle<io::Result<Duration>>>) -> Vec<Duration> {
    join_all(calls).await.into_iter().map(|ended| ended.unwrap().unwrap()).collect()
}

fn new_outage_policy() -> (&'static Health, Policy) {
    let health = new_health();
    (health, Policy::new().ride_out(health))
}

async fn succeed(policy: Policy) {
    Server::down_for(Duration::ZERO).call(policy).await.unwrap();
}

/// Marks `health` as down, and leaves no call waiting on it.
async fn mark_down(health: &'static Health) {
    Server::down_for(LONG_OUTAGE).call(Policy::new().ride_out(health).deadline(ms(1000))).await.unwrap_err();
    assert!(health.is_down());
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_waiters_send_few_probes_and_resume_promptly() {
    for seconds in [1, 10, 25] {
        let (server, budget) = (Server::down_for(ms(seconds * 1000)), Box::leak(Box::new(Budget::new())));
        let delays = collect_delays(server.spawn(10_000, new_outage_policy().1.budget(budget))).await;
        assert!(delays.iter().all(|&delay| delay <= ms(200)), "{:?}", delays.iter().max());
        let retries = server.refused_retries.lock().unwrap();
        assert!(retries.len() as u64 >= seconds * 10);
        assert!(retries.windows(26).all(|run| run[25] - run[0] > ms(1000)), "more than 25 in a second");
    }
}

#[tokio::test(start_paused = true)]
async fn single_caller_waits_out_an_outage() {
    for policy in [new_outage_policy().1, new_outage_policy().1.max(2)] {
        assert!(Server::down_for(ms(20_000)).call(policy).await.unwrap() <= ms(100));
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_resume_oldest_first_and_staggered() {
    let (health, policy) = new_outage_policy();
    mark_down(health).await;
    let mut delays = collect_delays(Server::down_for(ms(1000)).spawn(50, policy)).await;
    // The oldest waiter and the next probe resume with the successful probe, so they are excluded.
    let probe = *delays.iter().min().unwrap();
    delays.retain(|&delay| delay > probe);
    assert!(delays.len() >= 47 && delays.is_sorted_by(|older, younger| older < younger), "{delays:?}");
}

#[tokio::test(start_paused = true)]
async fn deadline_gives_each_caller_a_real_error() {
    for (policy, limit) in [
        (new_outage_policy().1, 30_000),
        (new_outage_policy().1.deadline(ms(2000)), 2000),
        (new_outage_policy().1.deadline(ms(60_000)), 60_000),
    ] {
        let (server, started_at) = (Server::down_for(LONG_OUTAGE), Instant::now());
        let timed = async |_| (server.clone().call(policy).await.unwrap_err().kind(), started_at.elapsed());
        for (kind, elapsed) in join_all((0..20).map(timed)).await {
            assert_eq!(kind, io::ErrorKind::ConnectionRefused);
            // The default deadline starts when a call joins the wait queue. The first two calls back off first.
            let slack = if limit == 30_000 { 125 } else { 0 };
            assert!((ms(limit - 100)..=ms(limit + slack)).contains(&elapsed), "{elapsed:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn first_attempt_is_not_delayed_and_its_success_wakes_waiters() {
    let ((health, policy), server) = (new_outage_policy(), Server::down_for(ms(1000)));
    let calls = server.spawn(5, policy);
    sleep(ms(1000)).await;
    assert!(succeed(policy).now_or_never().is_some() && !health.is_down());
    assert!(collect_delays(calls).await.iter().all(|&delay| delay <= ms(6)));
}

#[tokio::test(start_paused = true)]
async fn conflict_or_a_permanent_error_shows_that_the_server_is_up() {
    for (verdict, is_up) in
        [(Verdict::CONFLICT, true), (Verdict::PERMANENT, true), (Verdict::USER, false), (Verdict::UNKNOWN, false)]
    {
        let ((health, policy), calls) = (new_outage_policy(), Count::default());
        mark_down(health).await;
        let fail = || async { Err::<(), _>(anyhow::Error::from(Marked::new(verdict, calls.increment().to_string()))) };
        policy.retry(classifiers::io, fail).await.unwrap_err();
        assert_eq!((!health.is_down(), calls.get()), (is_up, if verdict.is_retryable() { 4 } else { 1 }), "{verdict}");
    }
}

#[tokio::test(start_paused = true)]
async fn non_retryable_call_is_not_retried_in_an_outage() {
    #[non_idempotent]
    async fn charge(charges: &Count) -> io::Result<()> {
        charges.fail()
    }
    let ((health, policy), calls) = (new_outage_policy(), Count::default());
    mark_down(health).await;
    policy.retry(classifiers::io, || charge(&calls)).await.unwrap_err();
    policy.max(0).retry(classifiers::io, || async { calls.fail() }).await.unwrap_err();
    assert_eq!(calls.get(), 2);
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_honoured_in_an_outage() {
    let ((health, policy), calls) = (new_outage_policy(), Count::default());
    mark_down(health).await;
    let throttled = |_| anyhow::Error::from(Marked::new(Verdict::UNAVAILABLE.after(ms(2000)), "later"));
    let started_at = Instant::now();
    policy.retry(classifiers::io, || async { calls.fail_first(5).map_err(throttled) }).await.unwrap();
    assert_eq!(started_at.elapsed().as_secs(), 10);
}

#[retry_transient(classify = io, policy = policy.timeout(ms(200)))]
async fn hang(policy: Policy, calls: &Count) -> io::Result<()> {
    calls.increment();
    std::future::pending().await
}

#[tokio::test(start_paused = true)]
async fn one_function_that_always_times_out_is_no_outage_even_when_nested() {
    let ((health, policy), calls) = (new_outage_policy(), Count::default());
    join_all((0..50).map(|_| hang(policy, &calls))).await;
    join_all((0..50).map(|_| policy.retry(classifiers::io, || hang(policy, &calls)))).await;
    assert_eq!((calls.get(), health.is_down()), (400, false));
}

#[tokio::test(start_paused = true)]
async fn timeouts_in_two_functions_are_an_outage() {
    // The error type cannot represent a timeout, so these attempts are cancelled by a different code path.
    #[retry_transient(when = |_| false, policy = policy.timeout(ms(200)))]
    async fn hang_until(policy: Policy, recovers_at: Instant) -> Result<(), ()> {
        if Instant::now() < recovers_at { std::future::pending().await } else { Ok(()) }
    }
    let ((_, policy), calls, recovers_at) = (new_outage_policy(), Count::default(), Instant::now() + ms(10_000));
    let other = async {
        sleep(ms(10)).await;
        join_all((0..5).map(|_| hang_until(policy, recovers_at))).await
    };
    assert_eq!(tokio::join!(hang(policy, &calls), other).1, [Ok(()); 5]);
}

#[tokio::test(start_paused = true)]
async fn bad_connection_neither_causes_an_outage_nor_retries_forever() {
    for (callers, gap) in [(1, 10), (100, 10), (100, 300), (1, 2000)] {
        let ((health, policy), calls, started_at) = (new_outage_policy(), Count::default(), Instant::now());
        let healthy_caller = async {
            loop {
                sleep(ms(gap)).await;
                // After 500 ms without a success, a healthy server is indistinguishable from one that is down.
                assert!(!health.is_down() || (gap > 500 && started_at.elapsed() == ms(gap)), "{callers} {gap}");
                succeed(policy).await;
            }
        };
        tokio::select! {
            _ = join_all((0..callers).map(|_| policy.retry(classifiers::io, || async { calls.fail() }))) => {}
            () = healthy_caller => {}
        }
        assert!(
            started_at.elapsed() <= ms(1500 + gap.min(500) * 3 + gap),
            "{callers} {gap}: {:?}",
            started_at.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn permanently_failing_call_does_not_monopolise_the_probe() {
    let (health, policy) = new_outage_policy();
    mark_down(health).await;
    let bad = tokio::spawn(policy.retry(classifiers::io, || async { Err::<(), _>(connection_reset()) }));
    let calls = Server::down_for(ms(2000)).spawn(1, policy);
    assert!(collect_delays(calls).await[0] <= ms(200));
    bad.await.unwrap().unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn probe_that_hangs_or_is_dropped_is_replaced() {
    for (is_dropped, within) in [(false, 1100), (true, 600)] {
        let ((health, policy), calls) = (new_outage_policy(), Count::default());
        mark_down(health).await;
        let attempt = || async {
            calls.fail_first(1)?;
            std::future::pending::<io::Result<()>>().await
        };
        let mut probe = Some(Box::pin(policy.retry(classifiers::io, attempt)));
        while poll!(probe.as_mut().unwrap()).is_pending() && calls.get() < 2 {
            sleep(ms(1)).await;
        }
        let server = Server::down_for(ms(1));
        let others = server.spawn(3, policy);
        sleep(ms(500)).await;
        assert_eq!(server.attempts.get(), 3, "two probes ran concurrently");
        probe.take_if(|_| is_dropped);
        assert!(collect_delays(others).await.iter().all(|&delay| delay <= ms(within)));
    }
}

#[tokio::test(start_paused = true)]
async fn dropped_or_unpolled_waiters_do_not_block_others() {
    for (are_dropped, within) in [(true, 100), (false, 1100)] {
        let ((health, policy), calls) = (new_outage_policy(), Count::default());
        mark_down(health).await;
        let mut stuck: Vec<_> =
            (0..10).map(|_| Box::pin(policy.retry(classifiers::io, || async { calls.fail() }))).collect();
        // The first poll fails the attempt, and the second joins the wait queue.
        for _ in 0..2 {
            assert!(stuck.iter_mut().all(|call| call.now_or_never().is_none()));
        }
        let last = Server::down_for(ms(1)).spawn(1, policy);
        sleep(ms(1)).await;
        stuck.retain(|_| !are_dropped);
        assert!(collect_delays(last).await[0] <= ms(within));
    }
}

#[tokio::test(start_paused = true)]
async fn calls_beyond_max_waiting_use_max_and_slots_are_released() {
    static FEW: Health = Health::new().max_waiting(5);
    let policy = Policy::new().ride_out(&FEW);
    let dropped = Server::down_for(LONG_OUTAGE).spawn(5, policy);
    sleep(ms(1000)).await;
    dropped.iter().for_each(JoinHandle::abort);
    for _ in 0..2 {
        let ended = join_all(Server::down_for(ms(5000)).spawn(20, policy)).await;
        assert_eq!(ended.into_iter().flatten().flatten().count(), 5);
    }
}

#[tokio::test(start_paused = true)]
async fn nested_calls_wait_once_whichever_has_the_health() {
    for (outer, inner) in [(true, true), (true, false), (false, true)] {
        for outage in [ms(10_000), LONG_OUTAGE] {
            let ((_, policy), server, started_at) = (new_outage_policy(), Server::down_for(outage), Instant::now());
            let [outer, inner] = [outer, inner].map(|has_health| if has_health { policy } else { Policy::new() });
            let middle = || outer.retry(classifiers::io, || server.clone().call(inner));
            assert_eq!(outer.retry(classifiers::io, middle).await.is_ok(), outage != LONG_OUTAGE);
            assert!(started_at.elapsed() <= ms(32_000), "{:?}", started_at.elapsed());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn server_that_fails_again_during_wakeup_is_waited_for_again() {
    let ((_, policy), server) = (new_outage_policy(), Server::down_for(ms(10_000)));
    let calls = server.spawn(1000, policy);
    sleep(ms(5000)).await;
    succeed(policy).await;
    assert_eq!(collect_delays(calls).await.len(), 1000);
    // Each caller was woken once, and backed off once before it rejoined the wait queue.
    assert!(server.refused_retries.lock().unwrap().len() <= 2 * 1000 + 10 * 25);
}

#[tokio::test(start_paused = true)]
async fn down_state_expires_without_traffic() {
    let (health, policy) = new_outage_policy();
    mark_down(health).await;
    sleep(ms(4900)).await;
    assert!(health.is_down());
    sleep(ms(100)).await;
    assert!(!health.is_down());
    Server::down_for(LONG_OUTAGE).call(policy.max(0)).await.unwrap_err();
    assert!(health.is_down());
}

#[tokio::test(start_paused = true)]
async fn without_waits_neither_waits_nor_marks_a_shared_health_down() {
    let (health, policy) = new_outage_policy();
    for is_down in [false, true] {
        let (server, started_at) = (Server::down_for(LONG_OUTAGE), Instant::now());
        testing::without_waits(server.clone().call(policy)).await.unwrap_err();
        assert_eq!((server.attempts.get(), started_at.elapsed()), (4, Duration::ZERO));
        sleep(ms(1000)).await;
        testing::without_waits(server.call(policy)).await.unwrap_err();
        assert_eq!(health.is_down(), is_down);
        mark_down(health).await;
    }
}

#[test]
fn health_shared_by_runtimes_survives_the_shutdown_of_one() {
    let ((health, policy), server) = (new_outage_policy(), Server::down_for(ms(1500)));
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            runtime().block_on(async {
                let _ended_with_the_runtime = server.spawn(100, policy);
                sleep(ms(700)).await;
            })
        });
        for _ in 0..2 {
            threads.spawn(|| runtime().block_on(async { collect_delays(server.spawn(100, policy)).await }));
        }
    });
    assert!(!health.is_down() && server.refused_retries.lock().unwrap().len() <= 40);
}

#[tokio::test(start_paused = true)]
async fn outage_emits_two_events_and_updates_a_gauge() {
    static ORDERS: Health = Health::new().name("orders");
    let (logs, recorder) = (Logs::capture(), DebuggingRecorder::new());
    let _installed = metrics::set_default_local_recorder(&recorder);
    // A snapshot resets the gauge, so this returns the change since the previous snapshot.
    let read_gauge_change = || {
        let mut all = recorder.snapshotter().snapshot().into_vec().into_iter();
        all.find(|(key, ..)| key.key().name() == "retry_server_down").unwrap().3
    };
    let calls = Server::down_for(ms(2000)).spawn(100, Policy::new().ride_out(&ORDERS));
    sleep(ms(1000)).await;
    assert_eq!(read_gauge_change(), DebugValue::Gauge(1.0.into()));
    collect_delays(calls).await;
    assert_eq!(read_gauge_change(), DebugValue::Gauge((-1.0).into()));

    let mut lines = logs.take();
    lines.retain(|line| !line.starts_with("DEBUG"));
    assert!(lines.len() == 4 && lines[..2].iter().all(|line| line.contains("retrying")), "{lines:#?}");
    assert_eq!(lines[2], r#"WARN retry_runtime: the server is down health="orders""#);
    assert!(lines[3].starts_with(r#"INFO retry_runtime: the server is no longer down health="orders" down_ms=2"#));
}
