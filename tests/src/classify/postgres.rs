//! The `pg` classifier, on errors from a real server through sqlx and tokio-postgres.

use std::error::Error;
use std::io;

use retry_runtime::classifiers::pg;
use retry_runtime::{Verdict, classify};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use testbed::{Fault, Postgres, Shutdown, free_port};
use tokio_postgres::types::{FromSql, Type};
use tokio_postgres::{Client, NoTls};

use super::{acquire_with_retry, assert_verdict, assert_verdict_even_as_text};
use crate::support::database::{Database, client, deadpool};
use crate::support::{ms, wait_until};

/// One connection of either driver.
pub(super) enum Session {
    Sqlx(PgConnection),
    Tokio(Client),
}

#[derive(Debug)]
pub(super) enum Failure {
    Sqlx(sqlx::Error),
    Tokio(tokio_postgres::Error),
}

pub(super) const BOTH_DRIVERS: [bool; 2] = [true, false];

impl Session {
    pub(super) async fn open(sqlx: bool, url: &str) -> Result<Self, Failure> {
        if sqlx {
            PgConnection::connect(url).await.map(Self::Sqlx).map_err(Failure::Sqlx)
        } else {
            client(url).await.map(Self::Tokio).map_err(Failure::Tokio)
        }
    }

    pub(super) async fn expect_connect_error(sqlx: bool, url: &str) -> Failure {
        Self::open(sqlx, url).await.err().expect("the connection was accepted")
    }

    pub(super) async fn run(&mut self, sql: &str) -> Result<(), Failure> {
        match self {
            Self::Sqlx(connection) => connection.execute(AssertSqlSafe(sql)).await.map(drop).map_err(Failure::Sqlx),
            Self::Tokio(client) => client.batch_execute(sql).await.map_err(Failure::Tokio),
        }
    }

    pub(super) async fn fail(&mut self, sql: &str) -> Failure {
        self.run(sql).await.expect_err(sql)
    }
}

impl Failure {
    /// Asserts the SQLSTATE and the verdict. `code` is empty for a client-side error.
    #[track_caller]
    pub(super) fn assert_verdict(self, code: &str, expected: Verdict) {
        assert_eq!(self.code(), code, "{self:?}");
        match self {
            Self::Sqlx(error) => assert_verdict_even_as_text(error, pg, expected),
            Self::Tokio(error) => assert_verdict_even_as_text(error, pg, expected),
        }
    }

    /// Asserts the SQLSTATE and the verdict of a synthetic error, whose message alone cannot be classified.
    #[track_caller]
    pub(super) fn assert_verdict_by_code(self, code: &str, expected: Verdict) {
        assert_eq!(self.code(), code, "{self:?}");
        match self {
            Self::Sqlx(error) => assert_verdict(error, pg, expected),
            Self::Tokio(error) => assert_verdict(error, pg, expected),
        }
    }

    fn code(&self) -> String {
        let code = match self {
            Self::Sqlx(error) => error.as_database_error().and_then(|error| error.code()).map(String::from),
            Self::Tokio(error) => error.code().map(|code| code.code().to_owned()),
        };
        code.unwrap_or_default()
    }
}

const ROWS: &str = "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0), (2, 0)";

#[tokio::test]
async fn serialization_failures_lock_timeouts_and_deadlocks_are_conflicts() {
    let db = Database::new(ROWS);
    for sqlx in BOTH_DRIVERS {
        let (mut a, mut b) =
            (Session::open(sqlx, &db.url()).await.unwrap(), Session::open(sqlx, &db.url()).await.unwrap());
        a.run("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT * FROM t").await.unwrap();
        b.run("UPDATE t SET n = 1").await.unwrap();
        a.fail("UPDATE t SET n = 2").await.assert_verdict("40001", Verdict::CONFLICT);
        a.fail("SELECT 1").await.assert_verdict("25P02", Verdict::PERMANENT);
        a.run("ROLLBACK").await.unwrap();

        a.run("BEGIN; SET LOCAL deadlock_timeout = 20; UPDATE t SET n = 3 WHERE id = 1").await.unwrap();
        b.fail("SELECT * FROM t FOR UPDATE NOWAIT").await.assert_verdict("55P03", Verdict::CONFLICT);
        b.fail("SET lock_timeout = 5; UPDATE t SET n = 4").await.assert_verdict("55P03", Verdict::CONFLICT);
        b.run("BEGIN; UPDATE t SET n = 3 WHERE id = 2").await.unwrap();
        let (first, second) =
            tokio::join!(a.run("UPDATE t SET n = 4 WHERE id = 2"), b.run("UPDATE t SET n = 4 WHERE id = 1"));
        first.and(second).unwrap_err().assert_verdict("40P01", Verdict::CONFLICT);
    }
}

#[tokio::test]
async fn concurrent_catalogue_update_is_a_conflict() {
    let db = Database::new("");
    for sqlx in BOTH_DRIVERS {
        let (mut winner, mut loser) =
            (Session::open(sqlx, &db.url()).await.unwrap(), Session::open(sqlx, &db.url()).await.unwrap());
        for (first, second, code) in [
            ("CREATE TABLE t ()", "CREATE TABLE IF NOT EXISTS t ()", "23505"),
            ("GRANT SELECT ON t TO PUBLIC", "GRANT INSERT ON t TO PUBLIC", "XX000"),
            ("DROP TABLE t", "GRANT DELETE ON t TO PUBLIC", "XX000"),
        ] {
            winner.run(&format!("BEGIN; {first}")).await.unwrap();
            let win = async {
                wait_until("the loser waits", async || db.count_sessions("wait_event_type = 'Lock'") == 1).await;
                winner.run("COMMIT").await.unwrap();
            };
            tokio::join!(loser.fail(second), win).0.assert_verdict(code, Verdict::CONFLICT);
        }
        let raise = "DO $$ BEGIN RAISE SQLSTATE 'XX000' USING MESSAGE = 'tuple concurrently updated'; END $$";
        loser.fail(raise).await.assert_verdict_by_code("XX000", Verdict::PERMANENT);
    }
}

#[tokio::test]
async fn stale_plan_is_a_conflict_and_other_missing_features_are_not() {
    let db = Database::new(ROWS);
    for sqlx in BOTH_DRIVERS {
        let mut session = Session::open(sqlx, &db.url()).await.unwrap();
        session.run("PREPARE p AS SELECT * FROM t").await.unwrap();
        db.sql(&format!("ALTER TABLE t ADD c_{sqlx} int"));
        session.fail("EXECUTE p").await.assert_verdict("0A000", Verdict::CONFLICT);
        session.fail("SELECT count(*) FROM t FOR UPDATE").await.assert_verdict("0A000", Verdict::PERMANENT);
    }
}

#[tokio::test]
async fn ordinary_errors_are_permanent_whatever_they_quote() {
    let db = Database::new(ROWS);
    db.sql("CREATE ROLE guarded LOGIN PASSWORD 'right'");
    for sqlx in BOTH_DRIVERS {
        let mut session = Session::open(sqlx, &db.url()).await.unwrap();
        for (sql, code) in [
            ("SELECT 'connection reset'::int", "22P02"),
            ("SELECT 'deadlock detected'::int", "22P02"),
            ("INSERT INTO t VALUES (1, 0)", "23505"),
            ("SELECT * FROM \"connection closed\"", "42P01"),
            ("SET statement_timeout = 5; SELECT pg_sleep(9)", "57014"),
            ("SET TRANSACTION READ ONLY; DELETE FROM t", "25006"),
            ("PREPARE p AS SELECT 1; PREPARE p AS SELECT 1", "42P05"),
            ("SELECT array_in('{1}', 1, -1)", "XX000"),
            ("SELECT domain_in('1', 1, -1)", "42704"),
        ] {
            session.fail(sql).await.assert_verdict(code, Verdict::PERMANENT);
        }
        session
            .fail("DO $$ BEGIN RAISE 'deadlock detected'; END $$")
            .await
            .assert_verdict_by_code("P0001", Verdict::PERMANENT);
        Session::expect_connect_error(sqlx, &db.url_at("guarded:wrong", db.server.port()))
            .await
            .assert_verdict("28P01", Verdict::PERMANENT);
        Session::expect_connect_error(sqlx, &format!("{}_missing", db.url()))
            .await
            .assert_verdict("3D000", Verdict::PERMANENT);
    }
    let mut connection = PgConnection::connect(&db.url()).await.unwrap();
    Failure::Sqlx(sqlx::query("SELECT $1::int").execute(&mut connection).await.unwrap_err())
        .assert_verdict("08P01", Verdict::PERMANENT);
}

#[tokio::test]
async fn server_that_refuses_connections_is_unavailable() {
    let server = Postgres::start_from_template(&["hot_standby = off"]);
    server.sql("CREATE ROLE crowded LOGIN CONNECTION LIMIT 0");
    for sqlx in BOTH_DRIVERS {
        Session::expect_connect_error(sqlx, &server.url().replace("postgres@", "crowded@"))
            .await
            .assert_verdict("53300", Verdict::UNAVAILABLE);
        Session::expect_connect_error(sqlx, &Postgres::url_at(free_port()))
            .await
            .assert_verdict("", Verdict::UNAVAILABLE);
    }

    server.sql("ALTER SYSTEM SET hot_standby = off");
    let standby = server.standby();
    for sqlx in BOTH_DRIVERS {
        Session::expect_connect_error(sqlx, &standby.url()).await.assert_verdict("57P03", Verdict::UNAVAILABLE);
    }

    server.sql("ALTER ROLE postgres SET default_transaction_read_only = on");
    Session::expect_connect_error(false, &format!("{}?target_session_attrs=read-write", server.url()))
        .await
        .assert_verdict("", Verdict::UNAVAILABLE);
    server.stop(Shutdown::Fast);
    let socket = format!("host={} port={} user=postgres", server.socket_dir(), server.port());
    Session::expect_connect_error(false, &socket).await.assert_verdict("", Verdict::UNAVAILABLE);
}

#[tokio::test]
async fn foreign_server_that_cannot_be_reached_is_unavailable() {
    let db = Database::new("CREATE EXTENSION dblink");
    for sqlx in BOTH_DRIVERS {
        let mut session = Session::open(sqlx, &db.url()).await.unwrap();
        let sql = format!("SELECT dblink_connect('host=127.0.0.1 port={}')", free_port());
        session.fail(&sql).await.assert_verdict_by_code("08001", Verdict::UNAVAILABLE);
    }
}

#[tokio::test]
async fn session_ended_for_idling_is_unavailable() {
    let db = Database::new("");
    for (sql, code) in
        [("SET idle_session_timeout = 20", "57P05"), ("SET idle_in_transaction_session_timeout = 20; BEGIN", "25P03")]
    {
        let mut session = Session::open(true, &db.url()).await.unwrap();
        session.run(sql).await.unwrap();
        wait_until("the session ends", async || db.count_sessions("true") == 0).await;
        session.fail("SELECT 1").await.assert_verdict(code, Verdict::UNAVAILABLE);

        // tokio-postgres returns this error from the connection future, not from the client.
        let (client, connection) = tokio_postgres::connect(&db.url(), NoTls).await.unwrap();
        let driver = tokio::spawn(connection);
        client.batch_execute(sql).await.unwrap();
        Failure::Tokio(driver.await.unwrap().unwrap_err()).assert_verdict(code, Verdict::UNAVAILABLE);
    }
}

#[tokio::test]
async fn broken_connection_is_interrupted_and_may_hide_a_commit() {
    let db = Database::new("CREATE TABLE t (n int)");
    for sqlx in BOTH_DRIVERS {
        let mut session = Session::open(sqlx, &db.url()).await.unwrap();
        session
            .fail("SELECT pg_terminate_backend(pg_backend_pid())")
            .await
            .assert_verdict("57P01", Verdict::INTERRUPTED);
        for fault in [Fault::CutAfter, Fault::Reset] {
            let mut session = Session::open(sqlx, &db.url()).await.unwrap();
            db.proxy.once("INSERT", fault);
            session.fail("INSERT INTO t VALUES (1)").await.assert_verdict("", Verdict::INTERRUPTED);
        }
    }
    assert_eq!((db.proxy.faults(), db.count("t")), (4, 2));
}

#[tokio::test]
async fn busy_pool_is_unavailable_and_a_closed_one_permanent() {
    let db = Database::new("");
    let pool = sqlx::postgres::PgPoolOptions::new()
        .max_connections(1)
        .acquire_timeout(ms(200))
        .connect_lazy(&db.url())
        .unwrap();
    let held = acquire_with_retry(async || pool.acquire().await).await;
    assert_verdict_even_as_text(pool.acquire().await.unwrap_err(), pg, Verdict::UNAVAILABLE);
    drop(held);
    pool.close().await;
    assert_verdict_even_as_text(pool.acquire().await.unwrap_err(), pg, Verdict::PERMANENT);

    let pool = deadpool(&db.url(), 1);
    let _held = pool.get().await.unwrap();
    let no_wait = deadpool_postgres::Timeouts::wait_millis(0);
    let no_wait = deadpool_postgres::Timeouts { create: None, recycle: None, ..no_wait };
    assert_verdict_even_as_text(pool.timeout_get(&no_wait).await.unwrap_err(), pg, Verdict::UNAVAILABLE);
    pool.close();
    assert_verdict_even_as_text(pool.get().await.unwrap_err(), pg, Verdict::PERMANENT);
    assert_verdict_even_as_text(
        deadpool(&Postgres::url_at(free_port()), 1).get().await.unwrap_err(),
        pg,
        Verdict::UNAVAILABLE,
    );

    let manager = bb8_postgres::PostgresConnectionManager::new(db.url().parse().unwrap(), NoTls);
    let pool = bb8::Pool::builder().max_size(1).connection_timeout(ms(200)).build(manager).await.unwrap();
    let _held = acquire_with_retry(async || pool.get().await).await;
    assert_verdict_even_as_text(pool.get().await.unwrap_err(), pg, Verdict::UNAVAILABLE);
}

#[tokio::test]
async fn io_error_from_a_codec_is_permanent() {
    #[derive(Debug)]
    struct Truncated;
    impl FromSql<'_> for Truncated {
        fn from_sql(_: &Type, _: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
            Err(io::Error::from(io::ErrorKind::UnexpectedEof).into())
        }

        fn accepts(_: &Type) -> bool {
            true
        }
    }
    let db = Database::new("");
    let client = client(&db.url()).await.unwrap();
    Failure::Tokio(client.query_one("SELECT 1", &[]).await.unwrap().try_get::<_, Truncated>(0).unwrap_err())
        .assert_verdict("", Verdict::PERMANENT);
    Failure::Tokio(client.query("SELECT $1::int", &[&"text"]).await.unwrap_err())
        .assert_verdict("", Verdict::PERMANENT);

    let mut connection = PgConnection::connect(&db.url()).await.unwrap();
    let error = sqlx::query_scalar::<_, String>("SELECT 1").fetch_one(&mut connection).await.unwrap_err();
    assert_eq!(classify(&error, pg), Verdict::PERMANENT);
    Failure::Sqlx(sqlx::Error::Decode(io::Error::from(io::ErrorKind::UnexpectedEof).into()))
        .assert_verdict("", Verdict::PERMANENT);
}
