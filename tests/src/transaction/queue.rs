use std::assert_matches;

use futures_util::future::{join_all, try_join_all};
use retry_runtime::classifiers::pg;
use retry_runtime::{Failure, Policy, Queue, Reason, retry_transient};
use sqlx::{Executor, PgPool};
use tokio::sync::Semaphore;

use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::{Count, FAST_RETRY, ms};

#[tokio::test]
async fn conflicts_on_a_hot_row_neither_sleep_nor_count() {
    #[retry_transient(max = 0, classify = pg, on_retry = on_retry, transaction(tx = pool, isolation = serializable, queue = queue))]
    async fn add_one(pool: &PgPool, queue: &Queue, on_retry: &(dyn Fn(&Failure) + Sync)) -> sqlx::Result<()> {
        tx.execute("UPDATE hot SET n = n + 1").await.map(drop)
    }
    let db = Database::new("CREATE TABLE hot AS SELECT 0 AS n");
    let (pool, queue, at_once) = (sqlx_pool(&db.url(), 8), Queue::new(), Count::default());
    let on_retry = |failure: &Failure| _ = failure.wait().filter(|wait| wait.is_zero()).map(|_| at_once.increment());
    try_join_all((0..200).map(|_| add_one(&pool, &queue, &on_retry))).await.unwrap();
    assert_eq!(db.sql("TABLE hot"), "200");
    assert!(at_once.get() > 0);
}

#[tokio::test]
async fn deadline_stops_endless_conflicts() {
    static QUEUE: Queue = Queue::new();

    #[retry_transient(deadline_ms = 300, classify = pg, on_give_up = |failure| gave_up.set(failure.reason()), transaction(tx = pool, queue = QUEUE))]
    async fn always_conflicts(pool: &PgPool, gave_up: &std::cell::Cell<Option<Reason>>) -> sqlx::Result<()> {
        tx.execute("DO $$ BEGIN RAISE SQLSTATE '40001'; END $$").await.map(drop)
    }
    let (db, gave_up) = (Database::new(""), Default::default());
    always_conflicts(&sqlx_pool(&db.url(), 1), &gave_up).await.unwrap_err();
    assert_eq!(gave_up.get(), Some(Reason::Deadline));
}

#[tokio::test]
async fn call_that_waits_past_its_deadline_takes_no_connection() {
    let db = Database::new("");
    let (pool, queue, gate) = (sqlx_pool(&db.url(), 8), Queue::new(), Semaphore::new(0));
    let call = async |_| {
        let transaction = FAST_RETRY.deadline(ms(100)).transaction(&pool).queue(&queue);
        let result = transaction.run(pg, async |_| Ok(gate.acquire().await.is_ok())).await;
        gate.add_permits(1);
        result
    };
    let results = join_all((0..5).map(call)).await;
    assert_matches!(results[..], [Ok(true), Ok(true), Ok(true), Ok(true), Err(sqlx::Error::PoolTimedOut)]);
    assert_eq!(db.proxy.connections(), 4);
}

#[tokio::test]
async fn conflict_without_a_concurrent_call_backs_off() {
    let db = Database::new("");
    let (pool, queue, runs) = (sqlx_pool(&db.url(), 1), Queue::new(), Count::default());
    let always_conflicts = Policy::new().deadline(ms(1000)).transaction(&pool).queue(&queue).run(pg, async |tx| {
        runs.increment();
        tx.execute("DO $$ BEGIN RAISE SQLSTATE '40001'; END $$").await
    });
    always_conflicts.await.unwrap_err();
    assert!((2..=12).contains(&runs.get()), "{runs:?}");
}

#[tokio::test]
async fn stale_plan_does_not_stall_a_pool_of_one() {
    let db = Database::new("CREATE TABLE deposits (id int)");
    let (pool, queue, runs) = (deadpool(&db.url(), 1), Queue::new(), Count::default());
    let read = || {
        Policy::new().transaction(&pool).queue(&queue).run(pg, async |tx| {
            runs.increment();
            anyhow::Ok(tx.execute(&tx.prepare_cached("TABLE deposits").await?, &[]).await?)
        })
    };
    read().await.unwrap();
    db.sql("ALTER TABLE deposits ADD more int");
    try_join_all((0..40).map(|_| read())).await.unwrap();
    assert_eq!(runs.get(), 1 + 40 + 1);
}
