//! The attribute's options for limits, and their edge cases.

use std::cell::Cell;
use std::future::pending;
use std::io;

use retry_runtime::{Marked, Policy, Reason, Verdict, classifiers, non_idempotent, retry_transient, testing};
use testbed::Fault;
use tokio::time::{Instant, sleep};

use crate::support::database::{Database, sqlx_pool};
use crate::support::{Count, assert_send, ms};

#[tokio::test(start_paused = true)]
async fn deadline_counts_from_the_start_of_the_call_and_lets_an_attempt_finish() {
    #[retry_transient(deadline_ms = 1000, classify = io)]
    async fn slow(calls: &Count) -> io::Result<()> {
        sleep(ms(600)).await;
        calls.fail()
    }
    let (calls, started_at) = (Count::default(), Instant::now());
    slow(&calls).await.unwrap_err();
    assert!(calls.get() == 2 && started_at.elapsed() > ms(1200));
}

#[tokio::test(start_paused = true)]
async fn timeout_is_interrupted_regardless_of_the_error_type() {
    struct Opaque(io::ErrorKind);
    impl From<io::Error> for Opaque {
        fn from(error: io::Error) -> Self {
            Self(error.kind())
        }
    }
    #[retry_transient(timeout_ms = 50, when = |_| false)]
    async fn hang(calls: Count) -> Result<(), Opaque> {
        calls.increment();
        pending().await
    }
    let calls = Count::default();
    assert!(matches!(assert_send(hang(calls.clone())).await, Err(Opaque(io::ErrorKind::TimedOut))));
    assert_eq!(calls.get(), 4);
}

#[tokio::test(start_paused = true)]
async fn timed_out_attempt_that_wrote_is_not_repeated() {
    #[non_idempotent]
    async fn charge(charges: &Count) -> anyhow::Result<()> {
        charges.increment();
        pending().await
    }
    let charges = Count::default();
    Policy::new().timeout(ms(50)).retry(classifiers::io, || charge(&charges)).await.unwrap_err();
    assert_eq!(charges.get(), 1);
}

#[tokio::test(start_paused = true)]
async fn unrepresentable_timeout_lets_only_the_last_attempt_finish() {
    #[retry_transient(policy = Policy::new().timeout(ms(50)), when = |_| false, on_retry = |_| _ = retries.increment())]
    async fn slow(calls: &Count, retries: &Count) -> Result<u32, ()> {
        let attempt = calls.increment();
        sleep(ms(9000)).await;
        Ok(attempt)
    }
    let (started_at, retries, logs) = (Instant::now(), Count::default(), crate::support::logs::Logs::capture());
    assert_eq!((slow(&Count::default(), &retries).await, retries.get()), (Ok(4), 3));
    assert!(started_at.elapsed() < ms(11_000) && logs.take().last().unwrap().contains("add `on_timeout`"));
}

#[tokio::test(start_paused = true)]
async fn unrepresentable_timeout_returns_the_on_timeout_error_or_the_latest_real_one() {
    #[derive(Debug, PartialEq, thiserror::Error)]
    #[error("{0}")]
    struct AppError(&'static str);
    async fn fail_then_hang(calls: &Count) -> Result<(), AppError> {
        if calls.increment() == 1 { Err(AppError("busy")) } else { pending().await }
    }
    #[retry_transient(timeout_ms = 50, when = |_| true, on_timeout = AppError("too slow"))]
    async fn with_option(calls: &Count) -> Result<(), AppError> {
        fail_then_hang(calls).await
    }
    #[retry_transient(policy = Policy::new().timeout(ms(50)), when = |_| true)]
    async fn without_option(calls: &Count) -> Result<(), AppError> {
        fail_then_hang(calls).await
    }
    let calls = <[Count; 2]>::default();
    assert_eq!((with_option(&calls[0]).await, calls[0].get()), (Err(AppError("too slow")), 4));
    assert_eq!((without_option(&calls[1]).await, calls[1].get()), (Err(AppError("busy")), 4));
}

#[tokio::test]
async fn timeout_recovers_from_an_unresponsive_connection() {
    // On a slow machine a healthy attempt can also time out, so `max` allows spare retries.
    #[retry_transient(timeout_ms = 700, max = 100, base_ms = 1, classify = pg)]
    async fn on_sqlx(pool: &sqlx::PgPool) -> sqlx::Result<i32> {
        sqlx::query_scalar("SELECT 7").fetch_one(pool).await
    }
    #[retry_transient(timeout_ms = 700, max = 100, base_ms = 1, classify = pg)]
    async fn on_deadpool(pool: &deadpool_postgres::Pool) -> Result<i32, deadpool_postgres::PoolError> {
        Ok(pool.get().await?.query_one("SELECT 7", &[]).await?.get(0))
    }
    let db = Database::new("");
    db.proxy.once("SELECT 7", Fault::StallBefore);
    assert_eq!(on_sqlx(&sqlx_pool(&db.url(), 2)).await.unwrap(), 7);

    // Without a check on recycling, deadpool would reuse the unresponsive connection.
    let verified = deadpool_postgres::ManagerConfig { recycling_method: deadpool_postgres::RecyclingMethod::Verified };
    let manager = deadpool_postgres::Manager::from_config(db.url().parse().unwrap(), tokio_postgres::NoTls, verified);
    db.proxy.once("SELECT 7", Fault::StallBefore);
    assert_eq!(on_deadpool(&deadpool_postgres::Pool::builder(manager).build().unwrap()).await.unwrap(), 7);
    assert_eq!(db.proxy.faults(), 2);
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_a_minimum_delay_unless_it_exceeds_the_cap_or_deadline() {
    #[retry_transient(max = 1, deadline_ms = 4000, classify = io, on_give_up = |failure| reason.set(failure.reason()))]
    async fn throttled(after: u64, reason: &Cell<Option<Reason>>) -> Result<(), Marked> {
        Err(Marked::new(Verdict::UNAVAILABLE.after(ms(after)), "slow down"))
    }
    for (after, waited, expected) in [
        (1, 75..126, Reason::Attempts),
        (3000, 3000..3001, Reason::Attempts),
        (4500, 0..1, Reason::Deadline),
        (u64::MAX, 0..1, Reason::RetryAfter),
    ] {
        let (reason, started_at) = (Cell::new(None), Instant::now());
        throttled(after, &reason).await.unwrap_err();
        assert!(
            waited.contains(&started_at.elapsed().as_millis()) && reason.get() == Some(expected),
            "after {after}: {reason:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn policy_comes_from_a_constant_a_static_or_an_expression_evaluated_once() {
    const ONE: Policy = Policy::new().max(1);
    static TWO: std::sync::LazyLock<Policy> = std::sync::LazyLock::new(|| ONE.max(2));

    #[retry_transient(policy = ONE, classify = io)]
    async fn constant(calls: &Count) -> io::Result<()> {
        calls.fail()
    }
    #[retry_transient(policy = TWO, classify = io)]
    async fn lazy(calls: &Count) -> io::Result<()> {
        calls.fail()
    }
    #[retry_transient(policy = ONE.max(4 + evaluations.increment()), classify = io)]
    async fn computed(calls: &Count, evaluations: &Count) -> io::Result<()> {
        calls.fail()
    }
    let counts: [Count; 4] = Default::default();
    let _ = (constant(&counts[0]).await, lazy(&counts[1]).await, computed(&counts[2], &counts[3]).await);
    assert_eq!(counts.map(|count| count.get()), [2, 3, 6, 1]);
}

#[tokio::test(start_paused = true)]
async fn replayed_is_scoped_to_its_future_and_skips_a_non_idempotent_call() {
    #[non_idempotent]
    fn charge() {}

    let run = async |calls: &Count, writes: bool| {
        let attempt = || async {
            calls.increment();
            tokio::task::yield_now().await;
            io::Result::Ok(writes.then(charge))
        };
        Policy::new().retry(classifiers::io, attempt).await.unwrap();
    };
    let calls: [Count; 3] = Default::default();
    tokio::join!(
        testing::replayed(run(&calls[0], false)),
        run(&calls[1], false),
        testing::replayed(run(&calls[2], true))
    );
    assert_eq!(calls.map(|calls| calls.get()), [2, 1, 1]);
}
