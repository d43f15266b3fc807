//! Transactions that are cancelled or that time out.

use std::sync::Mutex;

use futures_util::future::join_all;
use retry_runtime::{CommitUnknown, Failure, Policy, RetryPool};
use sqlx::Executor;
use testbed::Fault;
use tokio::time::timeout;

use super::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::database::{Database, client, deadpool, sqlx_pool};
use crate::support::{ms, wait_until};

const CREATE_HOT_ROW: &str = "CREATE TABLE deposits AS SELECT 0 AS id";
const INCREMENT: &[&str] = &["UPDATE deposits SET id = id + 1"];

/// Starts a deposit, injects `fault` at its COMMIT, and drops the future. `fault` must leave the call pending.
async fn drop_at_commit(db: &Database, driver: &Driver, policy: Policy, fault: Fault) {
    let before = db.proxy.faults();
    db.proxy.once("COMMIT", fault);
    tokio::select! {
        result = driver.run(policy, DEPOSIT) => panic!("{result:?}"),
        () = wait_until("COMMIT is sent", async || db.proxy.faults() > before) => {}
    }
}

#[tokio::test]
async fn unknown_commit_status_after_cancellation_is_reported() {
    static REPORTED: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    fn report(failure: &Failure) {
        REPORTED.lock().unwrap().push(CommitUnknown::find(failure.error().unwrap()).unwrap().why());
    }
    let db = Database::new(CREATE_DEPOSITS);
    let driver = Driver::of(deadpool(&db.url(), 1));
    drop_at_commit(&db, &driver, Policy::new().deadline(ms(500)).on_give_up(report), Fault::StallAfter).await;
    db.proxy.refuse();
    wait_until("the hook is called", async || !REPORTED.lock().unwrap().is_empty()).await;
    assert_eq!(*REPORTED.lock().unwrap(), ["the primary could not be asked in time"]);
}

#[tokio::test]
async fn timeouts_on_a_locked_row_keep_the_sessions_within_twice_the_pool() {
    let db = Database::new(CREATE_HOT_ROW);
    let holder = client(&db.url_at("postgres", db.server.port())).await.unwrap();
    let short_timeout = Policy::new().max(0).timeout(ms(200));
    let [sqlx, pooled] = Driver::pools_of(&db.url(), 2);
    let (over_sqlx, over_deadpool) = (RetryPool::new(sqlx_pool(&db.url(), 2)), RetryPool::new(deadpool(&db.url(), 2)));
    let (over_sqlx, over_deadpool) = (over_sqlx.with_policy(short_timeout), over_deadpool.with_policy(short_timeout));
    let call = async |variant| match variant {
        0 => sqlx.run(short_timeout, INCREMENT).await.is_ok(),
        1 => pooled.run(short_timeout, INCREMENT).await.is_ok(),
        2 => over_deadpool.execute(INCREMENT[0], &[]).await.is_ok(),
        3 => timeout(ms(200), pooled.run(Policy::new(), INCREMENT)).await.is_ok(),
        4 => timeout(ms(200), sqlx.run(Policy::new(), INCREMENT)).await.is_ok(),
        _ => over_sqlx.execute(INCREMENT[0]).await.is_ok(),
    };
    for variant in 0..6 {
        holder.batch_execute("BEGIN; SELECT FROM deposits FOR UPDATE").await.unwrap();
        for _ in 0..5 {
            assert_eq!(join_all([call(variant), call(variant)]).await, [false; 2]);
        }
        let waiting = || db.count_sessions("wait_event_type = 'Lock'");
        assert!(waiting() <= 2 * 2, "{} sessions wait for variant {variant}", waiting());
        // sqlx cannot cancel a statement, so without a transaction timeout it stays blocked.
        wait_until("the statements are cancelled", async || variant >= 4 || waiting() == 0).await;
        holder.batch_execute("ROLLBACK").await.unwrap();
        wait_until("the pool works again", async || call(variant).await).await;
    }
}
