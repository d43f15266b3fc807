//! Errors from MySQL, clusters and proxies that a standalone MariaDB does not produce.

use retry_runtime::classifiers::mysql;
use retry_runtime::{CommitUnknown, Policy, Verdict};
use sqlx::{Connection, Executor, MySqlConnection};
use testbed::replies::mysql_error;
use testbed::{Fault, MariaDb, MySql};

use super::mysql::{assert_error, connect};
use crate::support::mariadb::Schema;
use crate::support::{Count, wait_until};

#[tokio::test]
async fn error_numbers_specific_to_oracle_mysql_are_classified() {
    let server = MySql::start();
    let url = |user| format!("mysql://{user}@127.0.0.1:{}", server.port());
    let (mut root, mut other) = (connect(&url("root")).await, connect(&url("root")).await);
    root.execute("CREATE USER app; CREATE DATABASE d; CREATE TABLE d.t (n int); INSERT INTO d.t VALUES (1)")
        .await
        .unwrap();

    root.execute("BEGIN; UPDATE d.t SET n = 2").await.unwrap();
    assert_error(other.execute("SELECT * FROM d.t FOR UPDATE NOWAIT").await, 3572, Verdict::CONFLICT);
    root.execute("ROLLBACK; SET GLOBAL super_read_only = 1").await.unwrap();
    assert_error(other.execute("DELETE FROM d.t").await, 1290, Verdict::UNAVAILABLE);

    other.execute("SET wait_timeout = 1").await.unwrap();
    wait_until("the idle session ends", async || {
        let sessions = "SELECT 1 FROM information_schema.processlist WHERE user = 'root'";
        root.fetch_all(sessions).await.unwrap().len() == 1
    })
    .await;
    assert_error(other.execute("SELECT 1").await, 4031, Verdict::UNAVAILABLE);

    root.execute("SET GLOBAL offline_mode = 1").await.unwrap();
    assert_error(MySqlConnection::connect(&url("app")).await, 3032, Verdict::UNAVAILABLE);
}

#[tokio::test]
async fn galera_node_that_is_not_ready_refuses_even_a_commit() {
    let node = MariaDb::start_galera();
    node.sql("CREATE DATABASE d; CREATE TABLE d.t (n int PRIMARY KEY)");
    let mut connection = connect(&format!("mysql://root@127.0.0.1:{}/d", node.port())).await;
    connection.execute("BEGIN; INSERT INTO t VALUES (1)").await.unwrap();
    node.sql("SET GLOBAL wsrep_reject_queries = 'ALL'");
    assert_error(connection.execute("COMMIT").await, 1047, Verdict::UNAVAILABLE);
    assert_eq!(node.sql("SET GLOBAL wsrep_reject_queries = 'NONE'; SELECT count(*) FROM d.t"), "0");
}

#[tokio::test]
async fn ambiguous_error_numbers_are_classified_by_message() {
    let db = Schema::new("");
    let mut connection = connect(&db.url("root")).await;
    for (number, text, expected) in [
        (1047, "Unknown command", Verdict::PERMANENT),
        (1180, "Got error 149 \"Lock deadlock; Retry transaction\" during COMMIT", Verdict::CONFLICT),
        (4060, "This transaction was rolled back and cannot be committed.", Verdict::CONFLICT),
        (4094, "All queries have been blocked while function 'f()' is executing.", Verdict::UNAVAILABLE),
        (4031, "Referenced trigger 'because of inactivity' does not exist", Verdict::PERMANENT),
        (1041, "vttablet: rpc error: code = ResourceExhausted desc = Transaction throttled", Verdict::UNAVAILABLE),
        (1105, "target: shop.-.primary: primary is not serving, there is a reparent operation", Verdict::INTERRUPTED),
        (1105, "target: shop.-.primary: vttablet: rpc error: code = Unavailable desc = EOF", Verdict::INTERRUPTED),
        (1105, "syntax error at position 9 near 'primary is not serving'", Verdict::PERMANENT),
    ] {
        db.proxy.once("SELECT", Fault::Answer(mysql_error(1, number, "HY000", text)));
        assert_error(connection.execute("SELECT 1").await, number, expected);
    }
}

#[tokio::test]
async fn commit_is_rerun_only_if_its_error_proves_a_rollback() {
    for (number, rerun) in [(3101, true), (9007, true), (8028, true), (1180, false), (3100, false), (9005, false)] {
        let (db, runs) = (Schema::new("CREATE TABLE t (n int)"), Count::default());
        db.proxy.once("COMMIT", Fault::Answer(mysql_error(1, number, "HY000", "synthetic")));
        let pool = db.pool(1);
        let insert = Policy::new().transaction(&pool).run(mysql, async |tx| {
            runs.increment();
            anyhow::Ok(tx.execute("INSERT INTO t VALUES (1)").await?)
        });
        let unknown = insert.await.is_err_and(|error| error.chain().any(|node| node.is::<CommitUnknown>()));
        let expected = if rerun { (false, 2, "1") } else { (true, 1, "0") };
        assert_eq!((unknown, runs.get(), &*db.sql("SELECT count(*) FROM t")), expected, "{number}");
        assert_eq!(db.proxy.faults(), 1);
    }
}
