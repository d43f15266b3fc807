//! Errors of poolers and servers that are not installed. The proxy sends them, so the real drivers parse them.

use retry_runtime::classifiers::pg;
use retry_runtime::{Policy, RetryPool, Verdict};
use testbed::Fault;
use testbed::replies::postgres_error;

use super::postgres::{BOTH_DRIVERS, Failure, Session};
use crate::support::database::{Database, deadpool, sqlx_pool};

const NOTHING_WAS_SENT: &[(&str, &str)] = &[
    ("08P01", "query_timeout"),
    ("08P01", "server shutting down"),
    ("08P01", "pooler is shutting down"),
    ("08P01", "client connections exceeded (max_db_client_connections)"),
    ("08P01", "pgbouncer cannot connect to server"),
    ("08P01", "database \"shop\" is disabled"),
    ("XX000", "(EMAXCONN) max client connections reached, limit: 200"),
    ("XX000", "(ECHECKOUTTIMEOUT) unable to check out connection from the pool after 15000ms in Session mode"),
    ("XX000", "(EAUTHQUERY) auth_query secret check timed out"),
    ("XX000", "Max client connections reached"),
    ("58000", "could not get connection from the pool - AllServersDown"),
    ("58000", "checkout timeout"),
    ("58000", "no primary"),
    ("58000", "connection pool for user \"app\" and database \"shop\" is down"),
    ("XX000", "Couldn't connect to compute node"),
    ("XX000", "Control plane request failed"),
    ("XX000", "the database system is starting up"),
    ("08000", "Timed-out waiting to acquire database connection."),
    ("XX000", "Request returned an error: sorry, too many clients already"),
];

const MAY_HAVE_RUN: &[(&str, &str)] = &[
    ("08P01", "transaction timeout"),
    ("08P01", "database configuration changed"),
    ("XX000", "(EDBHANDLEREXITED) DbHandler exited. Check logs for more information"),
    ("XX000", "DbHandler exited"),
    ("58000", "error receiving data from server: SocketError(\"eof\")"),
    ("58000", "pool statement timeout"),
    ("58000", "net: connection closed by peer"),
    ("58000", "net: io: connection refused"),
];

const PERMANENT_ERRORS: &[(&str, &str)] = &[
    ("08P01", "unsupported startup parameter: query_timeout"),
    ("XX000", "(ENOTFOUND) tenant/user app.shop not found"),
    ("XX000", "(EAUTHQUERY) user not found in the database"),
    ("58000", "No pool configured for database: shop, user: app"),
    ("58000", "no primary key"),
    ("08004", "only TLS connections are allowed"),
    ("XX000", "Control plane request failed: endpoint is disabled"),
    ("XX000", "could not read block"),
];

async fn connect_with_error_reply(db: &Database, sqlx: bool, code: &str, message: &str) -> Failure {
    db.proxy.once("", Fault::AnswerAndCut(postgres_error("FATAL", code, message)));
    Session::expect_connect_error(sqlx, &db.url()).await
}

#[tokio::test]
async fn pooler_errors_are_classified_by_message() {
    let db = Database::new("");
    for (rows, expected) in [
        (NOTHING_WAS_SENT, Verdict::UNAVAILABLE),
        (MAY_HAVE_RUN, Verdict::INTERRUPTED),
        (PERMANENT_ERRORS, Verdict::PERMANENT),
    ] {
        for (code, message) in rows {
            for sqlx in BOTH_DRIVERS {
                connect_with_error_reply(&db, sqlx, code, message).await.assert_verdict(code, expected);
            }
        }
    }
}

#[tokio::test]
async fn raise_that_imitates_a_pooler_message_is_permanent() {
    let db = Database::new("");
    for sqlx in BOTH_DRIVERS {
        let mut session = Session::open(sqlx, &db.url()).await.unwrap();
        // SQLSTATE 08000 means a broken connection regardless of the message.
        for (code, message) in NOTHING_WAS_SENT.iter().chain(MAY_HAVE_RUN).filter(|(code, _)| *code != "08000") {
            let raise = format!("DO $$ BEGIN RAISE SQLSTATE '{code}' USING MESSAGE = $m${message}$m$; END $$");
            session.fail(&raise).await.assert_verdict_by_code(code, Verdict::PERMANENT);
        }
    }
}

#[tokio::test]
async fn every_entry_point_retries_a_pooler_error() {
    const READ: &str = "SELECT 7";

    let db = Database::new("");
    for (at, (code, message)) in [("user\0", NOTHING_WAS_SENT[6]), (READ, NOTHING_WAS_SENT[7]), (READ, MAY_HAVE_RUN[2])]
    {
        let arm = || db.proxy.once(at, Fault::AnswerAndCut(postgres_error("FATAL", code, message)));
        arm();
        let pool = deadpool(&db.url(), 1);
        Policy::new().retry(pg, || async { anyhow::Ok(pool.get().await?.execute(READ, &[]).await?) }).await.unwrap();
        arm();
        sqlx::query(READ).execute(&RetryPool::new(sqlx_pool(&db.url(), 1))).await.unwrap();
        arm();
        let pool = sqlx_pool(&db.url(), 1);
        Policy::new().transaction(&pool).run(pg, async |tx| sqlx::query(READ).execute(&mut **tx).await).await.unwrap();
    }
    assert_eq!(db.proxy.faults(), 9);
}

#[tokio::test]
async fn synthetic_sqlstates_are_classified() {
    let db = Database::new("");
    for (codes, expected) in [
        (&["08004"][..], Verdict::UNAVAILABLE),
        (&["57P02", "08006", "40003", "53000", "53200"], Verdict::INTERRUPTED),
        (&["53100"], Verdict::PERMANENT),
    ] {
        for code in codes {
            for sqlx in BOTH_DRIVERS {
                connect_with_error_reply(&db, sqlx, code, "").await.assert_verdict_by_code(code, expected);
            }
        }
    }
    for (code, message) in [
        ("XX000", "could not open relation with OID 16384"),
        ("XX000", "cache lookup failed for function 16384"),
        ("42704", "role 16384 was concurrently dropped"),
    ] {
        connect_with_error_reply(&db, true, code, message).await.assert_verdict(code, Verdict::CONFLICT);
    }
}
