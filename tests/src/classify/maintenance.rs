//! Errors that servers and resolvers return during maintenance.

use retry_runtime::classifiers::{mysql, pg, sqlite};
use retry_runtime::{Verdict, classify};
use sqlx::{Connection, Executor, MySqlConnection, PgConnection};
use testbed::Fault;
use testbed::replies::{mysql_error, postgres_refusal};

use super::{assert_verdict, assert_verdict_even_as_text};
use crate::support::database::{Database, client};
use crate::support::mariadb::Schema;

#[tokio::test]
async fn database_that_accepts_no_connections_and_aurora_dsql_conflicts_are_retried() {
    let db = Database::new("CREATE SEQUENCE ids");
    let mut connection = PgConnection::connect(&db.url()).await.unwrap();
    for code in ["OC000", "OC001"] {
        db.proxy
            .once("SELECT", Fault::Answer(postgres_refusal(code, "change conflicts with another transaction", b'I')));
        assert_verdict(connection.execute("SELECT 1").await.unwrap_err(), pg, Verdict::CONFLICT);
    }
    // It has the same SQLSTATE as the error below.
    assert_verdict(connection.execute("SELECT currval('ids')").await.unwrap_err(), pg, Verdict::PERMANENT);

    db.server.sql(&format!("ALTER DATABASE {} ALLOW_CONNECTIONS false", db.name));
    assert_verdict_even_as_text(PgConnection::connect(&db.url()).await.unwrap_err(), pg, Verdict::UNAVAILABLE);
    assert_verdict_even_as_text(client(&db.url()).await.unwrap_err(), pg, Verdict::UNAVAILABLE);
}

#[tokio::test]
async fn aurora_restarts_and_missing_vitess_tablets_are_retried() {
    let db = Schema::new("");
    let mut connection = MySqlConnection::connect(&db.url("root")).await.unwrap();
    for (message, expected) in [
        ("The last transaction was aborted due to Zero Downtime Patch. Please retry.", Verdict::CONFLICT),
        ("The last transaction was aborted due to Seamless Scaling. Please retry.", Verdict::CONFLICT),
        (r#"tablet: cell:"zone1" uid:100 is either down or nonexistent"#, Verdict::INTERRUPTED),
        ("invalid name 'it is either down or nonexistent'", Verdict::PERMANENT),
    ] {
        db.proxy.once("SELECT", Fault::Answer(mysql_error(1, 1105, "HY000", message)));
        assert_verdict_even_as_text(connection.execute("SELECT 1").await.unwrap_err(), mysql, expected);
    }
}

#[test]
fn sqlite_protocol_errors_and_resolver_failures_are_retried() {
    let error = anyhow::anyhow!("error returned from database: (code: 15) locking protocol");
    assert_eq!(classify(error.as_ref(), sqlite), Verdict::CONFLICT);
    for message in
        ["protocol error: bad label", "resource too busy", "connection closed before a response was received"]
    {
        assert_verdict(sqlx::Error::Tls(message.into()), pg, Verdict::UNAVAILABLE);
    }
}
