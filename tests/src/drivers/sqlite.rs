//! SQLite, through each driver that supports it.

use std::future::poll_fn;
use std::process::{Command, Stdio};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use retry_runtime::classifiers::sqlite;
use retry_runtime::{CommitUnknown, Policy, Verdict, classify, retry_transient};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, Connection, Executor, SqliteConnection, SqlitePool};
use tempfile::TempDir;
use tokio::sync::Mutex;

use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, KeyedCall};
use crate::support::{Count, FAST_RETRY, ms, pools, wait_until};

/// Opens a read transaction, which blocks a COMMIT unless the journal mode is WAL.
const BEGIN_READ: &str = "BEGIN; SELECT * FROM deposits";

const IMPLICIT_ROLLBACK: &str = "?INSERT OR ROLLBACK INTO once VALUES (1), (1)";

/// A database in a file, and a connection to it for the test's own use.
struct File {
    url: String,
    other: SqliteConnection,
    _directory: TempDir,
}

impl File {
    async fn new(journal: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let url = format!("sqlite://{}/db?mode=rwc", directory.path().display());
        let mut file = Self { other: SqliteConnection::connect(&url).await.unwrap(), url, _directory: directory };
        file.sql(&format!("PRAGMA journal_mode = {journal}; {CREATE_DEPOSITS}")).await;
        file
    }

    async fn sql(&mut self, sql: &str) {
        self.other.execute(AssertSqlSafe(sql)).await.unwrap();
    }

    /// Waits until a COMMIT is blocked by a reader. It then holds the pending lock, so new reads fail.
    async fn wait_until_commit_is_blocked(&self) {
        let (options, _) = options(&self.url, Duration::ZERO);
        let read = async || SqliteConnection::connect_with(&options).await?.execute("SELECT * FROM deposits").await;
        wait_until("a COMMIT waits", async || read().await.is_err()).await;
    }

    async fn count(&mut self, what: &str) -> u32 {
        sqlx::query_scalar(AssertSqlSafe(format!("SELECT count({what}) FROM deposits")))
            .fetch_one(&mut self.other)
            .await
            .unwrap()
    }
}

/// Returns connection options for sqlx 0.9 and 0.8 with the busy timeout `timeout`.
fn options(url: &str, timeout: Duration) -> (SqliteConnectOptions, sqlx_0_8::sqlite::SqliteConnectOptions) {
    let new = url.parse::<SqliteConnectOptions>().unwrap().busy_timeout(timeout);
    let old = url.parse::<sqlx_0_8::sqlite::SqliteConnectOptions>().unwrap().busy_timeout(timeout);
    // With a shared cache, one driver would keep another's in-memory database alive.
    (new.shared_cache(false), old.shared_cache(false))
}

/// Returns a pool of one connection for each driver, with the busy timeout `timeout`.
fn pools_with_busy_timeout(url: &str, timeout: Duration) -> [Driver; 4] {
    let (new, old) = options(url, timeout);
    let pool = || sqlx::pool::PoolOptions::<sqlx::Sqlite>::new().max_connections(1).connect_lazy_with(new.clone());
    let old_pool =
        || sqlx_0_8::pool::PoolOptions::<sqlx_0_8::Sqlite>::new().max_connections(1).connect_lazy_with(old.clone());
    [
        Driver::of(pool()),
        Driver::of(old_pool()),
        Driver::of(sea_orm::DatabaseConnection::from(pool())),
        Driver::of(sea_orm_1::DatabaseConnection::from(old_pool())),
    ]
}

/// Returns each driver's pool and two borrowed connections, all with a busy timeout of zero.
async fn drivers(url: &str) -> Vec<Driver> {
    let (new, old) = options(url, Duration::ZERO);
    let borrowed = [
        Driver::of(Mutex::new(sqlx::ConnectOptions::connect(&new).await.unwrap())),
        Driver::of(Mutex::new(sqlx_0_8::ConnectOptions::connect(&old).await.unwrap())),
    ];
    pools_with_busy_timeout(url, Duration::ZERO).into_iter().chain(borrowed).collect()
}

/// Asserts that `body` fails with a conflict while the statement `hold` holds a lock, and succeeds once it is
/// released.
async fn assert_rerun_after_lock(journal: &str, hold: &str, body: &[&str]) {
    let mut file = File::new(journal).await;
    for (before, driver) in (0..).zip(drivers(&file.url).await) {
        driver.run(FAST_RETRY, &["SELECT * FROM deposits"]).await.unwrap();
        file.sql(hold).await;
        let error = driver.run(FAST_RETRY.max(1), body).await.unwrap_err();
        assert_eq!(classify(error.as_ref(), sqlite), Verdict::CONFLICT, "driver {before}: {error:?}");
        let release = async {
            tokio::time::sleep(ms(30)).await;
            file.sql("COMMIT").await;
        };
        tokio::join!(driver.run(FAST_RETRY.cap(ms(10)).max(1000), body), release).0.unwrap();
        assert_eq!(file.count("*").await, if body == DEPOSIT { before + 1 } else { 0 });
    }
}

#[tokio::test]
async fn busy_begin_is_rerun() {
    assert_rerun_after_lock("wal", "BEGIN IMMEDIATE", DEPOSIT).await;
}

#[tokio::test]
async fn transaction_takes_the_write_lock_before_its_body() {
    assert_rerun_after_lock("wal", "BEGIN IMMEDIATE", &["SELECT 1"]).await;
}

#[tokio::test]
async fn busy_commit_is_rolled_back_and_rerun() {
    assert_rerun_after_lock("delete", BEGIN_READ, DEPOSIT).await;
}

#[tokio::test]
async fn transaction_ended_by_its_body_fails_and_leaves_the_connection_usable() {
    for driver in drivers("sqlite::memory:").await {
        driver.run(FAST_RETRY, &[CREATE_DEPOSITS, "CREATE TABLE once (id int UNIQUE)"]).await.unwrap();
        for end in ["nonsense", "ROLLBACK", IMPLICIT_ROLLBACK] {
            driver.run(FAST_RETRY, &[DEPOSIT[0], end]).await.unwrap_err();
        }
        driver.run(FAST_RETRY, &["INSERT INTO once VALUES (1)", "COMMIT"]).await.unwrap_err();
        // Any row in `deposits` would violate the unique constraint.
        driver.run(FAST_RETRY, &["INSERT INTO once SELECT id FROM deposits"]).await.unwrap();
    }
}

#[tokio::test]
async fn database_in_memory_survives_a_dropped_future() {
    // A query slow enough that the call is still pending at each poll.
    const SLOW: &str =
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 3000) SELECT max(i) FROM n";
    for driver in drivers("sqlite::memory:").await {
        driver
            .run(FAST_RETRY, &["CREATE TABLE halves (half int)", "CREATE TABLE zero (n int CHECK (n = 0))"])
            .await
            .unwrap();
        let (body, mut dropped) = (["INSERT INTO halves VALUES (1)", SLOW, "INSERT INTO halves VALUES (-1)"], 0);
        for polls in (1..16).cycle().take(60) {
            let (mut call, polled) = (driver.run(FAST_RETRY, &body), Count::default());
            let was_dropped = poll_fn(|cx| match call.as_mut().poll(cx) {
                Poll::Pending if polled.increment() < polls => Poll::Pending,
                poll => Poll::Ready(poll.map(Result::unwrap).is_pending()),
            });
            dropped += u32::from(was_dropped.await);
            drop(call);
            driver.run(FAST_RETRY, &["INSERT INTO zero SELECT total(half) FROM halves"]).await.unwrap();
        }
        assert!(dropped >= 4, "only {dropped} calls were dropped");
    }
}

#[tokio::test]
async fn after_commit_hooks_run_if_cancelled_during_a_successful_commit() {
    let (mut file, hook_count) = (File::new("delete").await, Count::default());
    for (count, pool) in (1..).zip(pools_with_busy_timeout(&file.url, ms(60_000))) {
        let (ledger, key) = (pool.with_ledger().await.unwrap(), count.to_string());
        file.sql(BEGIN_READ).await;
        tokio::select! {
            _ = ledger.run_keyed(KeyedCall { key: &key, request: 0, statements: DEPOSIT, value: 1, hook_count: &hook_count }) => {
                panic!("COMMIT did not wait");
            }
            () = file.wait_until_commit_is_blocked() => {}
        }
        file.sql("COMMIT").await;
        wait_until("the after-commit hook has run", async || hook_count.get() == count).await;
        assert_eq!(file.count("*").await, count);
    }
}

#[tokio::test]
async fn timed_out_commit_is_resolved_as_committed_or_aborted() {
    let policy = Policy::new().max(0).timeout(ms(1000));
    let case = async |driver: usize, commits: bool| {
        let mut file = File::new("delete").await;
        let pool = &pools_with_busy_timeout(&file.url, ms(if commits { 60_000 } else { 2000 }))[driver];
        pool.run(Policy::new(), &[]).await.unwrap();
        file.sql(BEGIN_READ).await;
        let reader = async {
            if commits {
                file.wait_until_commit_is_blocked().await;
                tokio::time::sleep(ms(1500)).await;
                file.sql("COMMIT").await;
            }
        };
        match tokio::join!(pool.run(policy, DEPOSIT), reader).0 {
            Ok(()) => assert!(commits),
            Err(error) => assert!(!commits && CommitUnknown::find(error.as_ref()).is_none(), "{driver}: {error:?}"),
        }
        assert_eq!(file.count("*").await, u32::from(commits));
    };
    join_all((0..4).flat_map(|driver| [case(driver, true), case(driver, false)])).await;
}

#[tokio::test]
async fn key_is_consumed_by_a_body_that_continues_after_its_transaction_ended() {
    for pool in pools_with_busy_timeout("sqlite::memory:", Duration::ZERO) {
        pool.run(FAST_RETRY, &[CREATE_DEPOSITS, "CREATE TABLE once (id int UNIQUE)"]).await.unwrap();
        let (ledger, hook_count) = (pool.with_ledger().await.unwrap(), Count::default());
        let call = KeyedCall {
            key: "k",
            request: 0,
            statements: &[IMPLICIT_ROLLBACK, DEPOSIT[0]],
            value: 1,
            hook_count: &hook_count,
        };
        ledger.run_keyed(call).await.unwrap_err();
        let repeat = ledger.run_keyed(call).await.unwrap_err();
        assert!(repeat.to_string().contains("ended its own transaction"), "{repeat}");
        // A second row in `deposits` would violate the unique constraint.
        pool.run(FAST_RETRY, &["INSERT INTO once SELECT id FROM deposits"]).await.unwrap();
    }
}

#[retry_transient(classify = sqlite, transaction(tx = pool, read_only))]
async fn read_only(pool: &SqlitePool, sql: &'static str) -> sqlx::Result<()> {
    tx.execute(sql).await.map(drop)
}

#[tokio::test]
async fn read_only_takes_no_write_lock_and_commits_no_write() {
    let mut file = File::new("wal").await;
    let pool = pools::sqlx(&file.url, 1);
    file.sql("BEGIN IMMEDIATE").await;
    read_only(&pool, "SELECT * FROM deposits").await.unwrap();
    file.sql("COMMIT").await;
    pool.execute(DEPOSIT[0]).await.unwrap();
    for write in [DEPOSIT[0], "DROP TABLE deposits"] {
        assert!(read_only(&pool, write).await.unwrap_err().to_string().contains("read-only"));
    }
    pool.execute(DEPOSIT[0]).await.unwrap();
    assert_eq!(file.count("*").await, 2);
}

#[tokio::test]
async fn query_only_pool_stays_query_only() {
    let file = File::new("wal").await;
    let pool = pools::sqlx(&file.url, 1);
    pool.execute("PRAGMA query_only = ON").await.unwrap();
    read_only(&pool, "SELECT 1").await.unwrap();
    read_only(&pool, "nonsense").await.unwrap_err();
    Driver::of(pool.clone()).run(FAST_RETRY, DEPOSIT).await.unwrap_err();
    pool.execute(DEPOSIT[0]).await.unwrap_err();
}

#[tokio::test]
async fn retried_function_does_not_end_its_callers_transaction() {
    #[retry_transient(classify = sqlite, base_ms = 1, max = 2, idempotent)]
    async fn write(connection: &mut SqliteConnection, calls: &Count) -> sqlx::Result<()> {
        calls.increment();
        connection.execute(DEPOSIT[0]).await.map(drop)
    }

    let (mut file, calls) = (File::new("wal").await, Count::default());
    let mut connection = SqliteConnection::connect(&file.url).await.unwrap();
    connection.execute("BEGIN; SELECT * FROM deposits").await.unwrap();
    file.sql(DEPOSIT[0]).await;
    let stale_snapshot = write(&mut connection, &calls).await.unwrap_err();
    assert_eq!(stale_snapshot.as_database_error().unwrap().code().unwrap(), "517");
    connection.execute("ROLLBACK").await.unwrap();
    assert_eq!((calls.get(), file.count("*").await), (3, 1));
}

/// Runs itself in three child processes, which read the database URL from an environment variable.
#[tokio::test]
async fn processes_sharing_a_file_lose_and_duplicate_no_writes() {
    const FILE: &str = "SHARED_SQLITE_FILE";
    const NEXT: &[&str] = &["SELECT * FROM deposits", "INSERT INTO deposits SELECT count(*) FROM deposits"];
    if let Ok(url) = std::env::var(FILE) {
        for driver in drivers(&url).await.iter().cycle().take(60) {
            driver.run(Policy::new().base(ms(1)).cap(ms(20)).max(5000), NEXT).await.unwrap();
        }
        return;
    }
    for journal in ["wal", "delete"] {
        let mut file = File::new(journal).await;
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg("processes_sharing_a_file").env(FILE, &file.url).stdout(Stdio::piped());
        for child in [(); 3].map(|()| command.spawn().unwrap()) {
            let output = child.wait_with_output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        }
        assert_eq!((file.count("*").await, file.count("DISTINCT id").await), (180, 180));
    }
}
