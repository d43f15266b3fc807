//! The state that a transaction leaves in the database and in the pool.

use retry_runtime::classifiers::pg;
use retry_runtime::{Policy, Queue, RetryPool, retry_transient};
use sqlx::Executor;
use testbed::{Fault, contains};

use super::{CREATE_DEPOSITS, DEPOSIT, Driver, extract_sqlstate};
use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::{Count, FAST_RETRY, ms, wait_until};

#[tokio::test]
async fn swallowed_error_never_ends_in_ok() {
    let db = Database::new(CREATE_DEPOSITS);
    for driver in Driver::all(&db).await {
        assert_eq!(extract_sqlstate(driver.run(FAST_RETRY, &[DEPOSIT[0], "?SELECT 1 / 0"]).await), "25P02");
        driver.run(FAST_RETRY, &["SAVEPOINT s", "?SELECT 1 / 0", "ROLLBACK TO s", DEPOSIT[0]]).await.unwrap();
    }
    assert_eq!(db.count("deposits"), 3);
}

#[tokio::test]
async fn connection_unresponsive_on_release_frees_its_pool_slot() {
    let db = Database::new(CREATE_DEPOSITS);
    let mut has_committed = false;
    db.proxy.rule(move |message| {
        std::mem::replace(&mut has_committed, contains(message, "COMMIT AND CHAIN")).then_some(Fault::StallBefore)
    });
    let driver = Driver::of(sqlx_pool(&db.url(), 1));
    for _ in 0..2 {
        driver.run(FAST_RETRY.timeout(ms(1000)), DEPOSIT).await.unwrap();
    }
    assert!(db.count("deposits") == 2 && db.proxy.faults() >= 1);
}

#[tokio::test]
async fn stale_plan_costs_one_retry_on_a_large_pool() {
    #[retry_transient(max = 1, base_ms = 1, classify = pg, transaction(tx = pool, read_only))]
    async fn on_sqlx(pool: &sqlx::PgPool) -> sqlx::Result<()> {
        tx.execute(sqlx::query("SELECT *, pg_sleep(0.1)::text FROM deposits")).await.map(drop)
    }
    #[retry_transient(max = 1, base_ms = 1, classify = pg, transaction(tx = pool, read_only))]
    async fn on_deadpool(pool: &deadpool_postgres::Pool) -> anyhow::Result<()> {
        Ok(tx.execute(&tx.prepare_cached("SELECT *, pg_sleep(0.1)::text FROM deposits").await?, &[]).await.map(drop)?)
    }
    let db = Database::new("CREATE TABLE deposits AS SELECT 0 AS id");
    let (sqlx, deadpool) = (sqlx_pool(&db.url(), 4), deadpool(&db.url(), 4));
    futures_util::future::try_join_all((0..4).map(|_| on_sqlx(&sqlx))).await.unwrap();
    futures_util::future::try_join_all((0..4).map(|_| on_deadpool(&deadpool))).await.unwrap();
    db.sql("ALTER TABLE deposits ADD more int");
    let logs = crate::support::logs::Logs::capture();
    on_sqlx(&sqlx).await.unwrap();
    on_deadpool(&deadpool).await.unwrap();
    assert_eq!(logs.take().iter().filter(|line| line.contains("0A000")).count(), 2);
}

#[tokio::test]
async fn dropped_call_releases_its_permit() {
    let db = Database::new(CREATE_DEPOSITS);
    let (pool, queue, begun) = (sqlx_pool(&db.url(), 8), Queue::new(), Count::default());
    let endless = |_| {
        Policy::new().transaction(&pool).queue(&queue).run(pg, async |_| {
            begun.increment();
            std::future::pending::<sqlx::Result<()>>().await
        })
    };
    for permits in [4, 8] {
        tokio::select! {
            _ = futures_util::future::join_all((0..6).map(endless)) => unreachable!(),
            () = wait_until("every permit is taken", async || begun.get() == permits) => {}
        }
    }
}

#[tokio::test]
async fn connection_with_a_stale_statement_or_type_cache_is_replaced() {
    #[derive(sqlx::Type)]
    #[sqlx(type_name = "size", rename_all = "lowercase")]
    enum Size {
        Small,
    }
    let db = Database::new("CREATE TYPE size AS ENUM ('small')");
    let (sqlx, deadpool) = (sqlx_pool(&db.url(), 1), deadpool(&db.url(), 1));
    let typed = || sqlx::query("SELECT $1::size").bind(Size::Small);
    let use_each = async || {
        Policy::new().transaction(&sqlx).run(pg, async |tx| tx.execute(typed()).await).await.unwrap();
        let transaction = Policy::new().transaction(&deadpool);
        let cached =
            transaction.run(pg, async |tx| anyhow::Ok(tx.execute(&tx.prepare_cached("SELECT").await?, &[]).await?));
        cached.await.unwrap();
    };
    use_each().await;
    sqlx.execute("DISCARD ALL").await.unwrap();
    deadpool.get().await.unwrap().batch_execute("DISCARD ALL").await.unwrap();
    use_each().await;
    db.sql("DROP TYPE size; CREATE TYPE size AS ENUM ('small', 'large')");
    RetryPool::new(sqlx).execute(typed()).await.unwrap();
    assert_eq!(db.proxy.connections(), 2 + 2 + 1);
}

#[tokio::test]
async fn idle_connections_that_died_together_cost_one_retry() {
    let db = Database::new(CREATE_DEPOSITS);
    let pool = deadpool(&db.url(), 16);
    let kill_idle = async || {
        futures_util::future::try_join_all((0..16).map(|_| pool.get())).await.unwrap();
        // Resets every connection that is used, until a new connection logs in.
        let mut is_new = false;
        db.proxy.rule(move |message| {
            is_new |= contains(message, "user\0");
            (!is_new && !message.starts_with(b"X")).then_some(Fault::Reset)
        });
    };
    kill_idle().await;
    Driver::of(pool.clone()).run(Policy::new(), DEPOSIT).await.unwrap();
    kill_idle().await;
    RetryPool::new(pool.clone()).execute(DEPOSIT[0], &[]).await.unwrap();
    assert_eq!((db.count("deposits"), db.proxy.faults()), (2, 2));
}

#[tokio::test]
async fn transaction_that_other_code_left_open_in_the_pool_is_rolled_back_and_fails_no_call() {
    let (db, sqlite) =
        (Database::new(CREATE_DEPOSITS), crate::support::pools::sqlx::<sqlx::Sqlite>("sqlite::memory:", 1));
    let (sqlx, deadpool) = (sqlx_pool(&db.url(), 1), deadpool(&db.url(), 1));
    for sql in ["BEGIN; INSERT INTO deposits VALUES (2); SELECT 1 / 0", "BEGIN; INSERT INTO deposits VALUES (2)"] {
        let _ = sqlx.execute(sql).await;
        Driver::of(sqlx.clone()).run(FAST_RETRY, DEPOSIT).await.unwrap();
        let _ = deadpool.get().await.unwrap().batch_execute(sql).await;
        Driver::of(deadpool.clone()).run(FAST_RETRY, DEPOSIT).await.unwrap();
    }
    assert_eq!(db.sql("SELECT sum(id), count(*) FROM deposits"), "4|4");

    sqlite.execute("CREATE TABLE deposits (id int); BEGIN; INSERT INTO deposits VALUES (2)").await.unwrap();
    Driver::of(sqlite.clone()).run(FAST_RETRY, DEPOSIT).await.unwrap();
    assert_eq!(sqlx::query_scalar::<_, i64>("SELECT sum(id) FROM deposits").fetch_one(&sqlite).await.unwrap(), 1);
}
