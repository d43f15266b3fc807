//! The `testing` helpers that inject faults.

use retry_runtime::classifiers::{io as classify_io, pg};
use retry_runtime::{CommitUnknown, KeyReused, RetryPool, Verdict, classify, retry_transient, testing};
use sqlx::Executor;

use crate::support::database::{Database, sqlx_pool};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, find_commit_unknown};
use crate::support::logs::Logs;
use crate::support::mariadb::Schema;
use crate::support::{Count, FAST_RETRY, pools};

/// Asserts that each helper runs the recovery, and that each call deposits once.
async fn assert_recovers(driver: &Driver) {
    let logs = Logs::capture();
    testing::lose_commit_reply(driver.run(FAST_RETRY, DEPOSIT)).await.unwrap();
    testing::lose_commit(driver.run(FAST_RETRY, DEPOSIT)).await.unwrap();
    let lines = logs.take().into_iter().filter(|line| line.contains("resolved a lost COMMIT"));
    assert_eq!(lines.map(|line| line.ends_with(r#""committed""#)).collect::<Vec<_>>(), [true, false]);
}

#[tokio::test]
async fn lost_commits_run_the_real_recovery() {
    let (db, schema) = (Database::new(CREATE_DEPOSITS), Schema::new(CREATE_DEPOSITS));
    let others = [
        Driver::of(pools::diesel_deadpool(&db.url(), 1)),
        Driver::of(sea_orm::DatabaseConnection::from(sqlx_pool(&db.url(), 1))),
    ];
    for pool in Driver::pools(&db.url()).into_iter().chain(others) {
        assert_recovers(&pool).await;
        assert_recovers(&pool.with_ledger().await.unwrap()).await;
    }
    assert_eq!(db.count("deposits"), 16);

    let mariadb = Driver::of(schema.pool(1));
    assert_recovers(&mariadb.with_ledger().await.unwrap()).await;
    assert!(find_commit_unknown(&testing::lose_commit_reply(mariadb.run(FAST_RETRY, DEPOSIT)).await).is_some());
    assert_eq!(schema.sql("SELECT count(*) FROM deposits"), "3");

    let sqlite = pools::sqlx::<sqlx::Sqlite>("sqlite::memory:", 1);
    sqlite.execute(CREATE_DEPOSITS).await.unwrap();
    assert_recovers(&Driver::of(sqlite.clone())).await;
    assert_eq!(sqlite.fetch_all("SELECT * FROM deposits").await.unwrap().len(), 2);
}

#[tokio::test]
async fn injected_failures_follow_the_policy_at_each_entry_point() {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct AppError(#[from] sqlx::Error);
    #[retry_transient(classify = pg, base_ms = 1)]
    async fn read(calls: &Count) -> Result<(), AppError> {
        calls.increment();
        Ok(())
    }
    let (db, calls) = (Database::new(CREATE_DEPOSITS), Count::default());
    let pool = sqlx_pool(&db.url(), 1);
    let (driver, statements) = (Driver::of(pool.clone()), RetryPool::new(pool.clone()).with_policy(FAST_RETRY));
    for (count, verdict, is_ok) in
        [(3, Verdict::UNAVAILABLE, true), (4, Verdict::CONFLICT, false), (1, Verdict::PERMANENT, false)]
    {
        let results = testing::fail_attempts(count, verdict, async {
            [
                read(&calls).await.map_err(anyhow::Error::from),
                FAST_RETRY.retry(classify_io, || async { anyhow::Ok(_ = calls.increment()) }).await,
                driver.run(FAST_RETRY, DEPOSIT).await,
                FAST_RETRY.transaction(&pool).run(pg, async |tx| anyhow::Ok(_ = tx.execute(DEPOSIT[0]).await?)).await,
                statements.execute(DEPOSIT[0]).await.map(drop).map_err(anyhow::Error::from),
            ]
        });
        for result in results.await {
            assert_eq!(result.map_err(|error| classify(error.as_ref(), pg)), is_ok.ok_or(verdict));
        }
    }
    assert_eq!((calls.get(), db.count("deposits")), (2, 3));
}

#[test]
fn mocks_can_construct_the_errors_of_a_transaction() {
    let wrap = |error: Box<dyn std::error::Error + Send + Sync>| sqlx::Error::Io(std::io::Error::other(error));
    let (unknown, reused) = (wrap(CommitUnknown::new("a mock").into()), wrap(KeyReused::new().into()));
    assert_eq!((CommitUnknown::find(&unknown).unwrap().why(), classify(&unknown, pg)), ("a mock", Verdict::UNKNOWN));
    assert_eq!((KeyReused::find(&reused).is_some(), classify(&reused, pg)), (true, Verdict::PERMANENT));
}
