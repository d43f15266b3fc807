//! SeaORM on MySQL, where the runtime changes session settings but cannot close the connection.

use futures_util::future::join_all;
use retry_runtime::classifiers::mysql;
use retry_runtime::{Ledger, Policy};
use sea_orm::{ConnectionTrait, DatabaseConnection, DbErr, IsolationLevel, TransactionTrait};
use sqlx::Executor;
use tokio::sync::Notify;

use crate::conformance::suite::{completes_within_polls, count_deposits};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::mariadb::Schema;
use crate::support::{Count, ms};

#[tokio::test]
async fn statement_after_a_deadlock_is_not_committed() {
    let db = Schema::new(&format!(
        "{CREATE_DEPOSITS}; CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0)"
    ));
    let (pool, runs, has_locked) = (DatabaseConnection::from(db.pool(1)), Count::default(), Notify::new());
    let mut competitor = db.pool(1).begin().await.unwrap();
    // InnoDB aborts the transaction that has written less, so this one survives the deadlock.
    competitor.execute("INSERT INTO t SELECT seq, 0 FROM seq_10_to_99; UPDATE t SET n = 1 WHERE id = 2").await.unwrap();

    let call = Policy::new().transaction(&pool).run(mysql, async |tx| {
        runs.increment();
        tx.execute_unprepared("UPDATE t SET n = 2 WHERE id = 1").await?;
        has_locked.notify_one();
        let results = join_all(["UPDATE t SET n = 2 WHERE id = 2", DEPOSIT[0]].map(|sql| tx.execute_unprepared(sql)));
        results.await.into_iter().collect::<Result<Vec<_>, DbErr>>()
    });
    let deadlock = async {
        has_locked.notified().await;
        competitor.execute("UPDATE t SET n = 1 WHERE id = 1; COMMIT").await.unwrap();
    };
    tokio::join!(call, deadlock).0.unwrap();
    assert_eq!((count_deposits(&db), runs.get()), (1, 2));
}

#[tokio::test]
async fn failed_nested_begin_causes_no_partial_commit() {
    let db = Schema::new(CREATE_DEPOSITS);
    let ledger = Ledger::open(DatabaseConnection::from(db.pool(1))).await.unwrap();
    let body = async |tx: &mut sea_orm::DatabaseTransaction| {
        tx.execute_unprepared(DEPOSIT[0]).await?;
        let refusal = tx.begin_with_config(Some(IsolationLevel::Serializable), None).await.unwrap_err();
        assert!(refusal.to_string().contains("1568"), "{refusal}");
        tx.execute_unprepared(DEPOSIT[0]).await.map(drop)
    };
    Policy::new().transaction(ledger.inner()).run(mysql, body).await.unwrap_err();
    Policy::new().transaction(&ledger).key("k").request(()).run(mysql, body).await.unwrap_err();
    assert_eq!(count_deposits(&db), 0);

    let other_key = Policy::new().transaction(&ledger).key("other").request(());
    other_key.run(mysql, async |tx| tx.execute_unprepared(DEPOSIT[0]).await.map(drop)).await.unwrap();
    ledger.inner().execute_unprepared(DEPOSIT[0]).await.unwrap();
    assert_eq!(count_deposits(&db), 2);
}

#[tokio::test]
async fn session_settings_are_restored_after_cancellation_at_any_poll() {
    let db = Schema::new(CREATE_DEPOSITS);
    let pool = db.pool(1);
    let session = async || -> String {
        let settings = "SELECT concat_ws(' ', @@autocommit, @@wait_timeout, @@in_transaction)";
        sqlx::query_scalar(settings).fetch_one(&pool).await.unwrap()
    };
    let (before, driver) = (session().await, Driver::of(DatabaseConnection::from(pool.clone())));
    let policy = Policy::new().timeout(ms(60_000));
    driver.run(policy, DEPOSIT).await.unwrap();
    driver.run(policy, &["nonsense"]).await.unwrap_err();
    assert_eq!((session().await, db.proxy.connections()), (before.clone(), 1));

    // Delayed replies make the future return `Pending` at every round trip.
    db.proxy.watch(|_| std::thread::sleep(ms(5)));
    for polls in 1.. {
        let has_finished = completes_within_polls(polls, driver.run(policy, DEPOSIT)).await;
        assert_eq!(session().await, before, "after {polls} polls");
        if has_finished {
            assert!(polls > 4, "only {polls} polls were tested");
            break;
        }
    }
}
