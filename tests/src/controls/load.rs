//! Retries must not multiply the load in an outage.

use std::io;

use futures_util::future::join_all;
use retry_runtime::{Budget, Policy, classifiers, retry_transient};
use tokio::time::sleep;

use crate::support::{Count, ms};

/// Returns the total attempt count of 1,000 failing calls that start over ten seconds.
async fn count_outage_attempts(policy: Policy) -> u32 {
    let attempts = Count::default();
    let caller = async |n: u64| {
        sleep(ms(10 * n)).await;
        policy.retry(classifiers::io, || async { attempts.fail() }).await.unwrap_err();
    };
    join_all((0..1000).map(caller)).await;
    attempts.get()
}

async fn run_with_failures(policy: Policy, failures: u32) -> io::Result<()> {
    let calls = Count::default();
    policy.retry(classifiers::io, || async { calls.fail_first(failures) }).await
}

#[tokio::test(start_paused = true)]
async fn budget_limits_extra_load_to_ten_percent_and_refills() {
    static BUDGET: Budget = Budget::new();
    let policy = Policy::new().budget(&BUDGET);
    assert_eq!(count_outage_attempts(Policy::new()).await, 4000);
    assert!((1050..=1100).contains(&count_outage_attempts(policy).await));

    run_with_failures(policy, 3).await.unwrap_err();
    for _ in 0..3 {
        run_with_failures(policy, 0).await.unwrap();
    }
    run_with_failures(policy, 3).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn low_traffic_service_can_still_retry() {
    static BUDGET: Budget = Budget::new();
    let policy = Policy::new().budget(&BUDGET);
    count_outage_attempts(policy).await;
    for _ in 0..5 {
        sleep(ms(60_000)).await;
        run_with_failures(policy, 1).await.unwrap();
    }
}

#[test]
fn threads_never_overdraw_a_budget() {
    static BUDGET: Budget = Budget::with_reserve(1000);
    let attempts = Count::default();
    let spend = || {
        let policy = Policy::new().max(u32::MAX).budget(&BUDGET);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(retry_runtime::testing::without_waits(
            policy.retry(classifiers::io, || async { attempts.fail() }),
        ))
    };
    std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(spend)).map(|thread| thread.join().unwrap().unwrap_err()));
    assert_eq!(attempts.get(), 4 + 1000);
}

#[retry_transient(classify = io)]
async fn inner(calls: &Count) -> io::Result<()> {
    calls.fail()
}

#[tokio::test(start_paused = true)]
async fn three_layers_make_four_attempts() {
    #[retry_transient(when = |_| true)]
    async fn middle(calls: &Count) -> io::Result<()> {
        inner(calls).await
    }
    #[retry_transient(classify = io)]
    async fn outer(calls: &Count) -> anyhow::Result<()> {
        Ok(middle(calls).await?)
    }
    let calls = Count::default();
    outer(&calls).await.unwrap_err();
    assert_eq!(calls.get(), 4);
}

#[tokio::test(start_paused = true)]
async fn ignored_inner_failure_does_not_stop_outer_retries() {
    #[retry_transient(classify = io)]
    async fn fails_later(calls: &Count) -> io::Result<()> {
        let _ = inner(&Count::default()).await;
        tokio::task::yield_now().await;
        calls.fail()
    }
    #[retry_transient(classify = io)]
    async fn fails_otherwise(calls: &Count) -> io::Result<()> {
        let _ = inner(&Count::default()).await;
        calls.fail().map_err(|_| io::ErrorKind::ConnectionRefused.into())
    }
    let calls = Count::default();
    let _ = (fails_later(&calls).await, fails_otherwise(&calls).await);
    assert_eq!(calls.get(), 4 + 4);
}
