//! Failures before the first statement.

use std::io;

use postgres_native_tls::MakeTlsConnector;
use retry_runtime::classifiers::{amqp, pg};
use retry_runtime::{Verdict, classify};
use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, PgConnection};
use testbed::{Fault, Postgres, Proxy, Shutdown};

use super::{assert_verdict, assert_verdict_even_as_text};
use crate::support::database::Database;
use crate::support::rabbitmq;

const HTTP: Fault = Fault::AnswerAndCut(b"HTTP/1.1 400 Bad Request\r\n\r\n");

#[tokio::test]
async fn missing_unix_socket_is_unavailable() {
    let server = Postgres::start_from_template(&[]);
    server.stop(Shutdown::Immediate);
    let options = PgConnectOptions::new_without_pgpass().socket(server.socket_dir()).port(server.port());
    assert_verdict_even_as_text(PgConnection::connect_with(&options).await.unwrap_err(), pg, Verdict::UNAVAILABLE);
}

#[tokio::test]
async fn handshake_that_is_cut_is_unavailable_and_one_that_is_rejected_permanent() {
    let server = Postgres::start_with_tls();
    let proxy = Proxy::to(server.port());
    let url = format!("{}?sslmode=require", Postgres::url_at(proxy.port()));
    for (fault, expected) in [
        (None, Verdict::PERMANENT),
        (Some(HTTP), Verdict::PERMANENT),
        (Some(Fault::CutBefore), Verdict::UNAVAILABLE),
        (Some(Fault::Reset), Verdict::UNAVAILABLE),
    ] {
        let handshake = async || {
            // The ClientHello follows the SSLRequest.
            fault.inspect(|&fault| proxy.at(1, fault));
            let tls = MakeTlsConnector::new(native_tls::TlsConnector::new().unwrap());
            tokio_postgres::connect(&url, tls).await.err().unwrap()
        };
        assert_verdict_even_as_text(handshake().await, pg, expected);
        // The other drivers are built without TLS here, so the same cause is wrapped as they wrap it.
        let cause = async || handshake().await.into_source().unwrap();
        assert_verdict_even_as_text(sqlx::Error::Tls(cause().await), pg, expected);
        assert_eq!(classify(&lapin::Error::from(io::Error::other(cause().await)), amqp), expected);
    }
    assert_eq!(proxy.faults(), 9);
}

#[tokio::test]
async fn http_response_on_the_database_port_is_permanent() {
    let db = Database::new("");
    db.proxy.every(1, "", HTTP);
    assert_verdict_even_as_text(PgConnection::connect(&db.url()).await.unwrap_err(), pg, Verdict::PERMANENT);
    let error = rabbitmq::connect(rabbitmq::url_at("guest:guest", db.proxy.port())).await.unwrap_err();
    assert_verdict(error, amqp, Verdict::PERMANENT);
    assert_eq!(db.proxy.faults(), 2);
}

#[test]
fn sqlx_ssl_response_distinguishes_a_busy_server_from_another_protocol() {
    for (text, expected) in [
        ("unexpected response from SSLRequest: 0x00", Verdict::UNAVAILABLE),
        ("unexpected response from SSLRequest: 0x45", Verdict::UNAVAILABLE),
        ("unexpected response from SSLRequest: 0x48", Verdict::PERMANENT),
        ("unknown message type", Verdict::PERMANENT),
    ] {
        assert_verdict_even_as_text(sqlx::Error::Protocol(text.into()), pg, expected);
    }
}

#[test]
fn lapin_other_error_kind_is_classified_by_message() {
    for (text, expected) in [
        ("internal RPC loop has stopped", Verdict::UNAVAILABLE),
        ("proto error: no records found for Query { name: Name(\"broker.\") }", Verdict::UNAVAILABLE),
        ("failed to lookup address information: Try again", Verdict::UNAVAILABLE),
        ("error:0A000126:SSL routines:ssl3_read_n:unexpected eof while reading:", Verdict::INTERRUPTED),
        ("invalid peer certificate: UnknownIssuer", Verdict::PERMANENT),
        ("Invalid AMQP scheme: http", Verdict::PERMANENT),
    ] {
        assert_verdict_even_as_text(lapin::Error::from(io::Error::other(text)), amqp, expected);
    }
}
