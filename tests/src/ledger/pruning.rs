//! Ledger rows are deleted after they expire, and never before.

use std::convert::identity;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use retry_runtime::{Ledger, LedgerOptions, Policy};
use sea_orm::DatabaseConnection;
use sqlx::{Executor, Postgres, SqlitePool};
use testbed::MySql;

use super::open_ledger;
use crate::conformance::servers::Server;
use crate::support::database::{Database, client, deadpool};
use crate::support::drivers::{Driver, KeyedCall};
use crate::support::mariadb::Schema;
use crate::support::{Count, pools, wait_until};

#[tokio::test]
async fn expired_rows_are_pruned_and_a_key_outlives_the_rest() {
    let (db, schema) = (Database::new(""), Schema::new(""));
    let options = LedgerOptions::new().retention(Duration::from_hours(2));
    let file = SqlitePool::connect("sqlite::memory:").await.unwrap();
    let ledgers = [
        Driver::of(options.clone().open(pools::sqlx::<Postgres>(&db.url(), 4)).await.unwrap()),
        Driver::of(options.clone().open(schema.pool(4)).await.unwrap()),
        Driver::of(options.open(file.clone()).await.unwrap()),
    ];
    let call = KeyedCall { key: "k", request: 0, statements: &[], value: 0, hook_count: &Count::default() };
    for ledger in &ledgers {
        ledger.run_keyed(call).await.unwrap();
        assert!(join_all((0..600).map(|_| ledger.run(Policy::new(), &[]))).await.iter().all(Result::is_ok));
    }
    assert_eq!(db.count("retry_ledger"), 602);
    db.sql("UPDATE retry_ledger SET expires_at = expires_at - interval '1 hour'");
    schema.sql("UPDATE retry_ledger SET expires_at = expires_at - INTERVAL 1 HOUR");
    file.execute("UPDATE retry_ledger SET expires_at = datetime(expires_at, '-3 hours')").await.unwrap();

    const COUNT: &str = "SELECT count(*) FROM retry_ledger";
    wait_until("all expired rows are pruned", async || {
        let in_file: i64 = sqlx::query_scalar(COUNT).fetch_one(&file).await.unwrap();
        (db.sql(COUNT), schema.sql(COUNT), in_file) == ("2".into(), "2".into(), 1)
    })
    .await;
}

#[tokio::test]
async fn pruning_stops_when_the_last_handle_is_dropped() {
    let db = Database::new("");
    let ledger = open_ledger(&db, 1).await;
    drop((ledger.clone(), ledger));
    wait_until("the pool is dropped too", async || db.count_sessions("true") == 0).await;
}

#[test]
fn pruning_continues_after_the_opening_runtime_ends() {
    let db = Database::new("");
    let create_runtime = || tokio::runtime::Runtime::new().unwrap();
    let ledger = Driver::of(create_runtime().block_on(Ledger::open(deadpool(&db.url(), 1))).unwrap());
    create_runtime().block_on(async {
        ledger.run(Policy::new(), &[]).await.unwrap();
        db.sql("UPDATE retry_ledger SET expires_at = '2001-01-01' WHERE version IS NULL");
        wait_until("the row is pruned", async || db.count("retry_ledger") == 1).await;
    });
}

#[tokio::test]
async fn pruning_reads_each_index_entry_about_once_under_an_old_snapshot() {
    const ROW_COUNT: usize = 20_000;
    let db = Database::new("");
    let (ledger, reader) = (open_ledger(&db, 1).await, client(&db.url()).await.unwrap());
    reader.batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    db.sql(&format!(
        "INSERT INTO retry_ledger (id, attempt, expires_at) \
         SELECT md5(n::text)::uuid, 1, now() - n * interval '1 s' FROM generate_series(1, {ROW_COUNT}) AS n; ANALYZE"
    ));
    wait_until("all rows are pruned", async || db.sql("SELECT count(attempt) FROM retry_ledger") == "1").await;

    // A session publishes its statistics when it ends.
    ledger.inner().close().await;
    let count_reads = || db.sql("SELECT sum(idx_tup_read) FROM pg_stat_user_indexes").parse::<usize>().unwrap();
    wait_until("the session has ended", async || db.count_sessions("true") == 1 && count_reads() >= ROW_COUNT).await;
    assert!(count_reads() < 5 * ROW_COUNT, "{} index entries were read", count_reads());
}

/// Asserts that pruning skips a locked row. `hold` must run its argument in a transaction and return that
/// transaction.
async fn assert_pruning_skips_locked_row<Held>(
    db: &impl Server,
    pool: Driver,
    share: &str,
    hold: impl AsyncFnOnce(String) -> Held,
) {
    let ledger = pool.with_ledger().await.unwrap();
    try_join_all((0..600).map(|_| ledger.run(Policy::new(), &[]))).await.unwrap();
    db.sql("UPDATE retry_ledger SET expires_at = '2001-01-01' WHERE version IS NULL");
    let first = db.sql("SELECT id FROM retry_ledger WHERE version IS NULL ORDER BY id LIMIT 1");
    let insert_ledger_row =
        format!("INSERT INTO retry_ledger (id, attempt, expires_at) VALUES ('{:032x}', 1, '2100-01-01')", 1);
    let _held = hold(format!("SELECT id FROM retry_ledger WHERE id = '{first}' {share}; {insert_ledger_row}")).await;
    wait_until("the unlocked rows are pruned", async || {
        db.sql("SELECT id FROM retry_ledger WHERE version IS NULL") == first
    })
    .await;
}

/// Runs [`assert_pruning_skips_locked_row`] with the lock held by a transaction on the sqlx pool `$pool`.
macro_rules! assert_pruning_is_not_blocked {
    ($db:ident, $pool:expr, $wrap:expr, $share:literal) => {
        let pool = $pool;
        assert_pruning_skips_locked_row(&$db, Driver::of($wrap(pool.clone())), $share, async |sql| {
            pool.begin_with(sqlx::AssertSqlSafe(format!("BEGIN; {sql}"))).await.unwrap()
        })
        .await;
    };
}

#[tokio::test]
async fn locked_or_uncommitted_row_does_not_block_pruning_on_postgres() {
    let db = Database::new("");
    assert_pruning_is_not_blocked!(db, pools::sqlx::<Postgres>(&db.url(), 4), identity, "FOR SHARE");
}

#[tokio::test]
async fn locked_or_uncommitted_row_does_not_block_pruning_on_mariadb() {
    let db = Schema::new("");
    assert_pruning_is_not_blocked!(db, db.pool(4), identity, "LOCK IN SHARE MODE");
}

#[tokio::test]
async fn locked_or_uncommitted_row_does_not_block_pruning_on_oracle_mysql() {
    let db = Schema::<MySql>::create("");
    assert_pruning_is_not_blocked!(db, db.pool(4), DatabaseConnection::from, "FOR SHARE");
}
