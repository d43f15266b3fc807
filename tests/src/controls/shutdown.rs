//! Draining a `Shutdown`.

use std::io;
use std::sync::{Arc, Mutex};

use retry_runtime::classifiers::{io as classify_io, pg};
use retry_runtime::{Failure, Policy, Reason, RetryPool, Shutdown, after_commit, retry_transient};
use sqlx::Executor;
use testbed::Fault;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::conformance::cuts::inject_commit_fault;
use crate::support::database::{Database, sqlx_pool};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::{Count, connection_reset, ms, new_health, wait_until};

fn new_shutdown() -> &'static Shutdown {
    Box::leak(Box::default())
}

#[derive(Debug, thiserror::Error)]
#[error("attempt {0}")]
struct AttemptError(u32, #[source] io::Error);

#[retry_transient(classify = io, policy = policy, on_give_up = |failure: &Failure| reasons.lock().unwrap().extend(failure.reason()))]
async fn fail(policy: Policy, calls: &Count, reasons: &Mutex<Vec<Reason>>) -> Result<(), AttemptError> {
    Err(AttemptError(calls.increment(), connection_reset()))
}

#[tokio::test(start_paused = true)]
async fn drain_ends_a_backoff_and_an_outage_wait_with_the_last_error() {
    for policy in [Policy::new().base(ms(4000)), Policy::new().ride_out(new_health())] {
        let (shutdown, calls, reasons, started_at) =
            (new_shutdown(), Count::default(), Mutex::default(), Instant::now());
        let drain = async {
            sleep(ms(2001)).await;
            let call_count = calls.get();
            assert!(shutdown.drain(ms(1000)).await.is_empty());
            call_count
        };
        let (call_count, result) = tokio::join!(biased; drain, fail(policy.shutdown(shutdown), &calls, &reasons));
        assert_eq!((result.unwrap_err().0, calls.get(), started_at.elapsed()), (call_count, call_count, ms(2001)));

        // A later call makes one attempt.
        assert_eq!(fail(policy.shutdown(shutdown), &calls, &reasons).await.unwrap_err().0, call_count + 1);
        assert_eq!(*reasons.lock().unwrap(), [Reason::Shutdown; 2]);
    }
}

#[tokio::test(start_paused = true)]
async fn closure_makes_a_last_attempt_only_if_its_error_type_cannot_be_stored() {
    let (shutdown, [known, custom], started_at) = (new_shutdown(), <[Count; 2]>::default(), Instant::now());
    let policy = Policy::new().base(ms(4000)).shutdown(shutdown);
    let _ = tokio::join!(
        policy.retry(classify_io, || async { known.fail() }),
        policy.retry(classify_io, || async { custom.fail().map_err(|error| AttemptError(0, error)) }),
        shutdown.drain(ms(1)),
    );
    assert_eq!((known.get(), custom.get(), started_at.elapsed()), (1, 2, ms(0)));
}

#[tokio::test]
async fn drain_ends_the_backoff_inside_a_sqlx_pool() {
    let (db, shutdown) = (Database::new(""), new_shutdown());
    let pool =
        sqlx::pool::PoolOptions::<sqlx::Postgres>::new().acquire_timeout(ms(600_000)).connect_lazy(&db.url()).unwrap();
    let policy = Policy::new().shutdown(shutdown);
    let (driver, statements) = (Driver::of(pool.clone()), RetryPool::new(pool).with_policy(policy));
    db.proxy.refuse();
    let calls =
        async { tokio::join!(driver.run(policy, &[]), statements.execute("SELECT 1"), shutdown.drain(ms(30_000))) };
    let (transaction, statement, unfinished) = timeout(ms(40_000), calls).await.expect("a call kept waiting");
    let messages = [transaction.unwrap_err().to_string(), statement.unwrap_err().to_string()];
    assert!(unfinished.is_empty() && messages.iter().all(|message| message.contains("refused")), "{messages:?}");
}

#[tokio::test]
async fn drain_waits_for_a_commit_in_doubt_and_its_hooks_even_if_the_call_is_dropped() {
    let (db, shutdown, gate, hook_count) =
        (Database::new(CREATE_DEPOSITS), new_shutdown(), Arc::new(Notify::new()), Count::default());
    let pool = sqlx_pool(&db.url(), 1);
    let call = Policy::new().shutdown(shutdown).transaction(&pool).run(pg, async |tx| {
        let (gate, hook_count) = (Arc::clone(&gate), hook_count.clone());
        after_commit(async move {
            gate.notified().await;
            hook_count.increment();
        });
        tx.execute(DEPOSIT[0]).await
    });
    let dropped_call = async {
        tokio::select! {
            result = call => panic!("{result:?}"),
            () = wait_until("the deposit is committed", async || db.count("deposits") == 1) => {}
        }
    };
    let count_unfinished = async || {
        let unfinished = shutdown.drain(ms(300)).await;
        (unfinished.transactions, unfinished.commits, unfinished.hooks)
    };
    inject_commit_fault(&db.proxy, Fault::CutAfter, dropped_call, async || {
        assert_eq!(count_unfinished().await, (1, 1, 0))
    })
    .await;
    wait_until("only the hook is left", async || count_unfinished().await == (0, 0, 1)).await;

    gate.notify_one();
    assert!(shutdown.drain(ms(600_000)).await.is_empty() && hook_count.get() == 1);
}
