//! The internal statements take no snapshot that a body could observe.

use retry_runtime::classifiers::pg;
use retry_runtime::{Isolation, Ledger, Policy};
use sqlx::{Executor, PgTransaction};

use super::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::database::{Database, client, sqlx_pool};
use crate::support::{unique_name, wait_until};

const INSERT_IF_EMPTY: &str = "INSERT INTO deposits SELECT 1 WHERE NOT EXISTS (TABLE deposits)";

/// Runs `call` while another transaction holds the table's lock, and commits that one's insert once `call` waits.
async fn assert_call_sees_the_lock_holders_row(db: &Database, call: impl Future<Output = anyhow::Result<()>>) {
    let holder = client(&db.url()).await.unwrap();
    holder.batch_execute(&format!("TRUNCATE deposits; BEGIN; LOCK deposits; {}", DEPOSIT[0])).await.unwrap();
    let commit = async {
        wait_until("the call waits for the lock", async || db.count_sessions("wait_event_type = 'Lock'") == 1).await;
        holder.batch_execute("COMMIT").await.unwrap();
    };
    tokio::join!(call, commit).0.unwrap();
    assert_eq!(db.count("deposits"), 1);
}

#[tokio::test]
async fn snapshot_follows_the_bodys_table_lock_at_a_declared_level() {
    let db = Database::new(CREATE_DEPOSITS);
    let ledger = Ledger::open(sqlx_pool(&db.url(), 1)).await.unwrap();
    let body = async |tx: &mut PgTransaction<'_>| {
        tx.execute("LOCK deposits").await?;
        tx.execute(INSERT_IF_EMPTY).await?;
        anyhow::Ok(())
    };
    let (policy, level) = (Policy::new(), Isolation::RepeatableRead);
    assert_call_sees_the_lock_holders_row(&db, policy.transaction(ledger.inner()).isolation(level).run(pg, body)).await;
    assert_call_sees_the_lock_holders_row(&db, policy.transaction(&ledger).isolation(level).run(pg, body)).await;
    let keyed = policy.transaction(&ledger).isolation(level).key("k").request(());
    assert_call_sees_the_lock_holders_row(&db, keyed.run(pg, body)).await;
}

#[tokio::test]
async fn snapshot_follows_the_bodys_table_lock_at_a_level_that_the_body_or_the_database_sets() {
    for first_statement in ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", "SHOW transaction_isolation"] {
        let db = Database::new(CREATE_DEPOSITS);
        if first_statement.starts_with("SHOW") {
            db.sql(&format!("ALTER DATABASE {} SET default_transaction_isolation = 'repeatable read'", db.name));
        }
        let assert_level = "SELECT 1 / (current_setting('transaction_isolation') = 'repeatable read')::int";
        let body = [first_statement, "LOCK deposits", INSERT_IF_EMPTY, assert_level];
        for pool in Driver::pools(&db.url()) {
            for driver in [pool.with_ledger().await.unwrap(), pool] {
                assert_call_sees_the_lock_holders_row(&db, driver.run(Policy::new(), &body)).await;
            }
        }
    }
}

#[tokio::test]
async fn body_may_change_its_role_or_make_its_transaction_read_only() {
    for level in ["read committed", "serializable"] {
        let (db, role) = (Database::new(CREATE_DEPOSITS), unique_name("role"));
        db.sql(&format!(
            "CREATE ROLE {role}; GRANT ALL ON deposits TO {role}; ALTER DATABASE {} SET default_transaction_isolation = '{level}'",
            db.name
        ));
        for pool in Driver::pools(&db.url()) {
            let ledger = pool.with_ledger().await.unwrap();
            ledger.run(Policy::new(), &[&format!("SET LOCAL ROLE {role}"), DEPOSIT[0]]).await.unwrap();
            ledger.run(Policy::new(), &["SET TRANSACTION READ ONLY", "TABLE deposits"]).await.unwrap();
        }
        assert_eq!(db.count("deposits"), 2);
    }
}
