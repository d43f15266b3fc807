use retry_runtime::classifiers::mysql;
use retry_runtime::{Policy, Verdict};
use sqlx::mysql::{MySqlDatabaseError, MySqlPoolOptions};
use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection};
use testbed::{Fault, MariaDb};

use super::{acquire_with_retry, assert_verdict_even_as_text};
use crate::support::mariadb::Schema;
use crate::support::ms;

const ROWS: &str =
    "CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL CHECK (n < 99)); INSERT INTO t VALUES (1, 0), (2, 0);
    CREATE TABLE child (id int, FOREIGN KEY (id) REFERENCES t (id)); INSERT INTO child VALUES (1)";

/// `number` is 0 for an error that the server did not send.
#[track_caller]
pub(super) fn assert_error<T: std::fmt::Debug>(result: sqlx::Result<T>, number: u16, expected: Verdict) {
    let error = result.unwrap_err();
    assert_eq!(
        error.as_database_error().map_or_default(|error| error.downcast_ref::<MySqlDatabaseError>().number()),
        number,
        "{error}"
    );
    assert_verdict_even_as_text(error, mysql, expected);
}

pub(super) async fn connect(url: &str) -> MySqlConnection {
    MySqlConnection::connect(url).await.unwrap()
}

#[tokio::test]
async fn lock_waits_and_deadlocks_are_conflicts() {
    let db = Schema::new(ROWS);
    let (mut a, mut b) = (connect(&db.url("root")).await, connect(&db.url("root")).await);
    a.execute("BEGIN; UPDATE t SET n = 1 WHERE id = 1").await.unwrap();
    assert_error(b.execute("SELECT * FROM t FOR UPDATE NOWAIT").await, 1205, Verdict::CONFLICT);
    b.execute("BEGIN; UPDATE t SET n = 1 WHERE id = 2").await.unwrap();
    let (first, second) =
        tokio::join!(a.execute("UPDATE t SET n = 2 WHERE id = 2"), b.execute("UPDATE t SET n = 2 WHERE id = 1"));
    assert_error(first.and(second), 1213, Verdict::CONFLICT);
}

#[tokio::test]
async fn row_or_a_table_that_changed_under_a_snapshot_is_a_conflict() {
    let db = Schema::new(ROWS);
    let mut connection = connect(&db.url("root")).await;
    for (change, number) in [("UPDATE t SET n = n + 1", 1020), ("ALTER TABLE t FORCE, ALGORITHM = COPY", 1412)] {
        let begin = "SET innodb_snapshot_isolation = ON; START TRANSACTION WITH CONSISTENT SNAPSHOT";
        connection.execute(begin).await.unwrap();
        db.sql(change);
        assert_error(connection.execute("SELECT * FROM t FOR UPDATE").await, number, Verdict::CONFLICT);
    }
}

#[tokio::test]
async fn transaction_discards_a_read_only_session() {
    let db = Schema::new(ROWS);
    let pool = db.pool(1);
    pool.execute("SET SESSION TRANSACTION READ ONLY").await.unwrap();
    assert_error(pool.execute("DELETE FROM child").await, 1792, Verdict::PERMANENT);
    Policy::new().transaction(&pool).run(mysql, async |tx| tx.execute("DELETE FROM child").await).await.unwrap();
}

#[tokio::test]
async fn ordinary_errors_are_permanent() {
    let db = Schema::new(ROWS);
    db.sql("CREATE USER unprivileged; CREATE USER hourly WITH MAX_QUERIES_PER_HOUR 3; GRANT SELECT ON *.* TO hourly");
    let mut connection = connect(&db.url("root")).await;
    for (sql, number) in [
        ("INSERT INTO t VALUES (1, 0)", 1062),
        ("DELETE FROM t", 1451),
        ("INSERT INTO child VALUES (9)", 1452),
        ("INSERT INTO t VALUES (3, NULL)", 1048),
        ("INSERT INTO t VALUES (3, 100)", 4025),
        (
            "SET STATEMENT max_statement_time = 0.01 FOR SELECT count(*) FROM seq_1_to_9999999999 WHERE seq % 7 = 9",
            1969,
        ),
        ("EXECUTE forgotten", 1243),
        ("SELECT * FROM `1213: read-only`", 1146),
        ("SET GLOBAL rpl_semi_sync_master_enabled = 'x'", 1231),
    ] {
        assert_error(connection.execute(sql).await, number, Verdict::PERMANENT);
    }
    assert_error(MySqlConnection::connect(&db.url("unprivileged")).await, 1044, Verdict::PERMANENT);
    assert_error(MySqlConnection::connect(&db.url("root:wrong")).await, 1045, Verdict::PERMANENT);
    assert_error(MySqlConnection::connect(&(db.url("root") + "_missing")).await, 1049, Verdict::PERMANENT);
    let mut hourly = connect(&db.url("hourly")).await;
    assert_error(hourly.execute("SELECT 1; SELECT 2; SELECT 3; SELECT 4").await, 1226, Verdict::PERMANENT);
}

#[tokio::test]
async fn killed_sessions_and_disconnects_are_interrupted() {
    let db = Schema::new("");
    let mut connection = connect(&db.url("root")).await;
    assert_error(connection.execute("KILL QUERY connection_id()").await, 1317, Verdict::INTERRUPTED);
    assert_error(connection.execute("KILL connection_id()").await, 1927, Verdict::INTERRUPTED);

    let mut connection = connect(&db.url("root")).await;
    let id: u64 = sqlx::query_scalar("SELECT connection_id()").fetch_one(&mut connection).await.unwrap();
    db.sql(&format!("KILL {id}"));
    assert_error(connection.execute("SELECT sleep(9)").await, 0, Verdict::INTERRUPTED);

    let mut connection = connect(&db.url("root")).await;
    db.proxy.once("SELECT", Fault::CutAfter);
    assert_error(connection.execute("SELECT 1").await, 0, Verdict::INTERRUPTED);
    assert_eq!(db.proxy.faults(), 1);
}

#[tokio::test]
async fn full_read_only_or_stopped_server_is_retryable() {
    let mut server = MariaDb::start();
    server.sql("CREATE DATABASE d; CREATE TABLE d.t (n int); CREATE USER app, single WITH MAX_USER_CONNECTIONS 1; ALTER USER app WITH MAX_USER_CONNECTIONS 0");
    server.sql("GRANT ALL ON d.* TO app, single; SET GLOBAL read_only = 1, GLOBAL max_connections = 10");
    let port = server.port();
    let url = |user| format!("mysql://{user}@127.0.0.1:{port}/d");

    let pool =
        MySqlPoolOptions::new().max_connections(1).acquire_timeout(ms(200)).connect_lazy(&url("single")).unwrap();
    let mut held = acquire_with_retry(async || pool.acquire().await).await;
    assert_error(pool.acquire().await, 0, Verdict::UNAVAILABLE);
    assert_error(MySqlConnection::connect(&url("single")).await, 1226, Verdict::UNAVAILABLE);
    assert_error(held.execute("INSERT INTO t VALUES (1)").await, 1290, Verdict::UNAVAILABLE);

    let mut connections = Vec::new();
    while connections.last().is_none_or(Result::is_ok) {
        connections.push(MySqlConnection::connect(&url("app")).await);
    }
    assert_error(connections.pop().unwrap(), 1040, Verdict::UNAVAILABLE);

    server.stop();
    assert_error(held.execute("SELECT 1").await, 0, Verdict::INTERRUPTED);
    assert_error(MySqlConnection::connect(&url("app")).await, 0, Verdict::UNAVAILABLE);
}

#[tokio::test]
async fn synthetic_error_numbers_are_classified() {
    let db = Schema::new("");
    let mut connection = connect(&db.url("root")).await;
    for (numbers, expected) in [
        (&[1613, 1614, 1615, 1689, 3058, 3101, 3177, 8002, 8005, 8022, 8028, 9007][..], Verdict::CONFLICT),
        (&[1203, 1836, 1874, 1042, 1043, 1135, 1637, 2002, 2003, 2004, 2005, 3796, 3798, 9501], Verdict::UNAVAILABLE),
        (&[1152, 1180, 1184, 1297, 3100, 3169, 8027, 9001, 9005, 9008, 9010, 9013], Verdict::INTERRUPTED),
        (&[1053, 1077, 1078, 1079, 1080, 1158, 1159, 1160, 1161, 2006, 2013, 2055], Verdict::INTERRUPTED),
        (&[1105, 1129, 1130, 1290, 9006], Verdict::PERMANENT),
    ] {
        for &number in numbers {
            let signal = format!("SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {number}, MESSAGE_TEXT = 'synthetic'");
            assert_error(connection.execute(AssertSqlSafe(signal)).await, number, expected);
        }
    }
}
