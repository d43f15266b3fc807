use futures_util::future::try_join_all;
use retry_runtime::classifiers::mysql;
use retry_runtime::{CommitUnknown, Policy, Queue, retry_transient};
use sqlx::{Connection, Executor, MySqlConnection, MySqlPool};
use testbed::replies::mysql_error;
use testbed::{Fault, MariaDb, MySql};
use tokio::sync::Barrier;

use super::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::conformance::servers::Server;
use crate::support::drivers::find_commit_unknown;
use crate::support::mariadb::{Schema, SharedServer};
use crate::support::{Count, FAST_RETRY, ms, wait_until};

const ACCOUNTS: &str =
    "CREATE TABLE accounts (id int PRIMARY KEY, cents int); INSERT INTO accounts VALUES (0, 100), (1, 100)";
const ADD_CENTS: &str = "UPDATE accounts SET cents = cents + ? WHERE id = ?";

/// The first attempts of two opposite transfers synchronise at `halfway`, and deadlock.
#[retry_transient(base_ms = 1, classify = mysql, transaction(tx = pool))]
async fn transfer(
    pool: &MySqlPool,
    from: i32,
    cents: i32,
    swallow: bool,
    halfway: &Barrier,
    runs: &Count,
) -> sqlx::Result<()> {
    tx.execute(sqlx::query(ADD_CENTS).bind(-cents).bind(from)).await?;
    if runs.increment() <= 2 {
        halfway.wait().await;
    }
    let credited = tx.execute(sqlx::query(ADD_CENTS).bind(cents).bind(1 - from)).await;
    if !swallow {
        credited?;
    }
    tx.execute(DEPOSIT[0]).await.map(drop)
}

#[tokio::test]
async fn deadlock_reruns_the_whole_body() {
    let db = Schema::new(&format!("{ACCOUNTS}; {CREATE_DEPOSITS}"));
    let (pool, halfway, runs) = (db.pool(2), Barrier::new(2), Count::default());
    tokio::try_join!(transfer(&pool, 0, 10, false, &halfway, &runs), transfer(&pool, 1, 3, false, &halfway, &runs))
        .unwrap();
    assert_eq!(
        (db.sql("SELECT cents FROM accounts; SELECT count(*) FROM deposits"), runs.get()),
        ("93\n107\n2".into(), 3)
    );
}

#[tokio::test]
async fn swallowed_deadlock_fails_and_keeps_nothing() {
    let db = Schema::new(&format!("{ACCOUNTS}; {CREATE_DEPOSITS}"));
    let (pool, halfway, runs) = (db.pool(2), Barrier::new(2), Count::default());
    let (a, b) =
        tokio::join!(transfer(&pool, 0, 10, true, &halfway, &runs), transfer(&pool, 1, 10, true, &halfway, &runs));
    assert!(a.is_ok() != b.is_ok());
    assert_eq!(db.sql("SELECT sum(cents) FROM accounts; SELECT count(*) FROM deposits"), "200\n1");
}

#[tokio::test]
async fn session_settings_are_restored() {
    let db = Schema::new(CREATE_DEPOSITS);
    let pool = db.pool(1);
    let session = async || -> String {
        sqlx::query_scalar("SELECT concat_ws(' ', connection_id(), @@autocommit, @@wait_timeout, @@in_transaction)")
            .fetch_one(&pool)
            .await
            .unwrap()
    };
    let (before, driver) = (session().await, Driver::of(pool.clone()));
    driver.run(FAST_RETRY.timeout(ms(9000)), DEPOSIT).await.unwrap();
    assert_eq!(session().await, before);
    driver.run(FAST_RETRY.timeout(ms(9000)), &[DEPOSIT[0], "nonsense"]).await.unwrap_err();
    assert_eq!((session().await, db.sql("SELECT count(*) FROM deposits")), (before, "1".into()));
}

#[tokio::test]
async fn queue_commits_every_conflicting_call() {
    #[retry_transient(max = 0, classify = mysql, on_retry = |_| _ = conflicts.increment(), transaction(tx = pool, isolation = serializable, queue = queue))]
    async fn add_one(pool: &MySqlPool, queue: &Queue, conflicts: &Count) -> sqlx::Result<()> {
        let cents: i32 = sqlx::query_scalar("SELECT cents FROM accounts WHERE id = 0").fetch_one(&mut *tx).await?;
        tx.execute(sqlx::query("UPDATE accounts SET cents = ? WHERE id = 0").bind(cents + 1)).await.map(drop)
    }
    let db = Schema::new(ACCOUNTS);
    let (pool, queue, conflicts) = (db.pool(8), Queue::new(), Count::default());
    try_join_all((0..100).map(|_| add_one(&pool, &queue, &conflicts))).await.unwrap();
    assert_eq!(db.sql("SELECT cents FROM accounts WHERE id = 0"), "200");
    assert!(conflicts.get() > 0);
}

#[tokio::test]
async fn deadlock_is_not_retried_where_a_field_may_hold_the_transaction() {
    const DEADLOCK: &str = "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213";

    struct Work(sqlx::MySqlTransaction<'static>, Count);

    impl Work {
        #[retry_transient(base_ms = 1, classify = mysql)]
        async fn run_statement(&mut self) -> sqlx::Result<()> {
            self.1.increment();
            self.0.execute(DEADLOCK).await.map(drop)
        }
    }
    #[retry_transient(base_ms = 1, classify = mysql)]
    async fn on_the_pool(pool: &sqlx::MySqlPool, attempts: &Count) -> sqlx::Result<()> {
        attempts.increment();
        pool.execute(DEADLOCK).await.map(drop)
    }

    let schema = Schema::new("");
    let (pool, attempts) = (schema.pool(2), Count::default());
    let mut work = Work(pool.begin().await.unwrap(), Count::default());
    work.run_statement().await.unwrap_err();
    on_the_pool(&pool, &attempts).await.unwrap_err();
    assert_eq!((work.1.get(), attempts.get()), (1, 4));
}

#[tokio::test]
async fn body_whose_procedure_committed_is_not_rerun_after_a_conflict() {
    let statements = ["COMMIT", "START TRANSACTION", "CREATE TABLE made (id int)"];
    for (statement, has_ledger) in statements.into_iter().flat_map(|sql| [(sql, false), (sql, true)]) {
        let db = Schema::new(&format!("{ACCOUNTS}; {CREATE_DEPOSITS}; CREATE PROCEDURE commits() {statement}"));
        let (pool, driver) = (db.pool(1), Driver::of(db.pool(1)));
        let driver = if has_ledger { driver.with_ledger().await.unwrap() } else { driver };
        let mut competitor = pool.begin().await.unwrap();
        competitor.execute("UPDATE accounts SET cents = 0").await.unwrap();
        let body = [DEPOSIT[0], "CALL commits()", "UPDATE accounts SET cents = 1"];
        let error = driver.run(Policy::new(), &[&["SET innodb_lock_wait_timeout = 0"], &body[..]].concat()).await;
        assert!(find_commit_unknown(&error).is_some() && format!("{error:?}").contains("1205"), "{error:?}");
        assert_eq!(db.sql("SELECT count(*) FROM deposits"), "1", "{statement}, {has_ledger}");
    }
}

async fn assert_myisam_write_is_not_rerun<S: SharedServer>() {
    let db = Schema::<S>::create_with("CREATE TABLE audit (id int) ENGINE = MyISAM");
    let pool = Driver::of(db.pool(1));
    for driver in [pool.with_ledger().await.unwrap(), pool] {
        for ending in [Schema::<S>::CONFLICT, "nonsense"] {
            let result = driver.run(Policy::new(), &["INSERT INTO audit VALUES (1)", ending]).await;
            assert!(find_commit_unknown(&result).is_some(), "{result:?}");
        }
        // The next transaction on the connection is not affected.
        assert!(find_commit_unknown(&driver.run(Policy::new(), &["nonsense"]).await).is_none());
    }
    assert_eq!(db.sql("SELECT count(*) FROM audit"), "4");
}

#[tokio::test]
async fn uncounted_commit_before_an_ordinary_error_gives_commit_unknown() {
    let db = Schema::new(CREATE_DEPOSITS);
    let pool = Driver::of(db.pool(1));
    let ledger = pool.with_ledger().await.unwrap();
    for (driver, body) in [
        (&pool, [DEPOSIT[0], "SET autocommit = 1", "SET autocommit = 0", "nonsense"]),
        (&ledger, ["ROLLBACK", DEPOSIT[0], "COMMIT", "nonsense"]),
    ] {
        assert!(find_commit_unknown(&driver.run(Policy::new(), &body).await).is_some(), "{body:?}");
    }
    assert_eq!(db.sql("SELECT count(*) FROM deposits"), "2");
}

#[tokio::test]
async fn myisam_write_is_not_rerun_on_mariadb() {
    assert_myisam_write_is_not_rerun::<testbed::MariaDb>().await;
}

#[tokio::test]
async fn myisam_write_is_not_rerun_on_oracle_mysql() {
    assert_myisam_write_is_not_rerun::<testbed::MySql>().await;
}

#[tokio::test]
async fn body_with_an_implicit_commit_is_not_rerun_after_a_lock_timeout() {
    let db = Schema::new(&format!("{ACCOUNTS}; {CREATE_DEPOSITS}"));
    let mut competitor = db.pool(1).begin().await.unwrap();
    competitor.execute("UPDATE accounts SET cents = 0").await.unwrap();
    let commit = "SET autocommit = 1; SET autocommit = 0";
    let body = ["SET innodb_lock_wait_timeout = 0", DEPOSIT[0], commit, "UPDATE accounts SET cents = 1"];
    let error = Driver::of(db.pool(1)).run(Policy::new(), &body).await.unwrap_err();
    assert!(CommitUnknown::find(error.as_ref()).is_some() && format!("{error:#}").contains("1205"), "{error:#}");
    assert_eq!(db.sql("SELECT count(*) FROM deposits"), "1");
}

/// Runs a body that deposits, calls a procedure consisting of `statement`, and loses a deadlock inside `depth` nested
/// transactions. Returns whether the body was rerun.
async fn is_rerun_after<S: SharedServer>(statement: &str, depth: u32) -> bool {
    async fn nested(connection: &mut MySqlConnection, depth: u32, sql: &'static str) -> sqlx::Result<()> {
        if depth == 0 {
            return connection.execute(sql).await.map(drop);
        }
        let mut inner = connection.begin().await?;
        Box::pin(nested(&mut inner, depth - 1, sql)).await?;
        inner.commit().await
    }

    let db = Schema::<S>::create(&format!(
        "{ACCOUNTS}; {CREATE_DEPOSITS}; CREATE TABLE spare (id int); CREATE PROCEDURE helper() {statement}"
    ));
    let (pool, runs) = (db.pool(3), Count::default());
    let mut competitor = pool.begin().await.unwrap();
    // InnoDB aborts the transaction that has written less, so this one survives the deadlock.
    for id in 1..50 {
        competitor.execute(sqlx::query("REPLACE INTO accounts VALUES (?, 0)").bind(id)).await.unwrap();
    }

    let call = Policy::new().transaction(&pool).run(mysql, async |tx| {
        runs.increment();
        // After a commit, sqlx cannot begin a nested transaction until a read has opened a new one.
        tx.execute("INSERT INTO deposits VALUES (1); CALL helper(); SELECT * FROM deposits").await?;
        // A single statement keeps its lock on account 0 while it waits, even under autocommit.
        nested(tx, depth, "UPDATE accounts SET cents = 1 WHERE id IN (0, 1)").await
    });
    let deadlock = async {
        let lock_query = "SELECT * FROM accounts WHERE id = 0 FOR UPDATE NOWAIT";
        wait_until("the body holds account 0", async || pool.execute(lock_query).await.is_err()).await;
        competitor.execute("UPDATE accounts SET cents = 2 WHERE id = 0; COMMIT").await.unwrap();
    };
    let (result, ()) = tokio::join!(call, deadlock);
    assert_eq!(db.sql("SELECT count(*) FROM deposits"), "1", "{statement}");
    match result {
        Ok(_) => assert_eq!(runs.get(), 2, "{statement}"),
        Err(error) => assert!(CommitUnknown::find(&error).is_some(), "{statement}: {error}"),
    }
    runs.get() > 1
}

/// Statements that commit the open transaction on both MariaDB and MySQL.
const COMMITTING_STATEMENTS: [&str; 10] = [
    "COMMIT",
    "START TRANSACTION",
    "CREATE TABLE IF NOT EXISTS made (id int)",
    "ALTER TABLE spare COMMENT 'changed'",
    "DROP TABLE IF EXISTS spare",
    "RENAME TABLE spare TO moved, moved TO spare",
    "TRUNCATE spare",
    "ANALYZE TABLE spare",
    "OPTIMIZE TABLE spare",
    "SET autocommit = 1",
];

#[tokio::test]
async fn body_whose_procedure_committed_is_not_rerun_after_a_deadlock_on_mariadb() {
    for statement in COMMITTING_STATEMENTS {
        assert!(!is_rerun_after::<MariaDb>(statement, 0).await, "{statement}");
    }
    assert!(!is_rerun_after::<MariaDb>("TRUNCATE spare", 3).await);
}

#[tokio::test]
async fn body_whose_procedure_committed_is_not_rerun_after_a_deadlock_on_oracle_mysql() {
    let mysql_only = ["CACHE INDEX spare IN default", "LOAD INDEX INTO CACHE spare"];
    for statement in COMMITTING_STATEMENTS.into_iter().chain(mysql_only) {
        assert!(!is_rerun_after::<MySql>(statement, 0).await, "{statement}");
    }
}

#[tokio::test]
async fn body_whose_procedure_committed_nothing_is_rerun_after_a_deadlock_on_mariadb() {
    assert!(is_rerun_after::<MariaDb>("CREATE TEMPORARY TABLE IF NOT EXISTS scratch (id int)", 0).await);
}

#[tokio::test]
async fn body_whose_procedure_committed_nothing_is_rerun_after_a_deadlock_on_oracle_mysql() {
    assert!(is_rerun_after::<MySql>("DELETE FROM spare", 3).await);
}

#[tokio::test]
async fn explicitly_rejected_commit_is_rerun() {
    let db = Schema::new(CREATE_DEPOSITS);
    let refusal = mysql_error(1, 1047, "08S01", "WSREP has not yet prepared node for application use");
    db.proxy.once("COMMIT", Fault::Answer(refusal));
    Driver::of(db.pool(1)).run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((db.sql("SELECT count(*) FROM deposits"), db.proxy.faults()), ("1".into(), 1));
}
