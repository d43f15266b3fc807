//! Which connection errors stop reconnecting.

use retry_runtime::classifiers::{amqp, pg};
use retry_runtime::{PgSession, ReconnectError, Reconnecting};
use testbed::replies::amqp_channel_close;
use testbed::{Fault, Postgres, Proxy};
use tokio_postgres::NoTls;

use super::Events;
use crate::support::database::Database;
use crate::support::rabbitmq::{SHARED, connect, url_at};
use crate::support::{Count, wait_until};

/// Connects a session that runs the SQL from `setup`, which takes the connection attempt's number, from 1.
async fn connect_listener(url: String, setup: impl Fn(u32) -> String + Send + 'static) -> Reconnecting<PgSession> {
    let connect_count = Count::default();
    let connector = move || {
        let (url, sql) = (url.clone(), setup(connect_count.increment()));
        async move {
            let session = PgSession::new(tokio_postgres::connect(&url, NoTls).await?);
            session.batch_execute(&sql).await.map(|()| session)
        }
    };
    Reconnecting::connect(pg, connector).await.unwrap()
}

#[tokio::test]
async fn listen_on_a_standby_waits_for_its_promotion() {
    let primary = Postgres::start_from_template(&[]);
    let (standby, proxy) = (primary.standby(), Proxy::to(primary.port()));
    let listener = connect_listener(Postgres::url_at(proxy.port()), |_| "LISTEN news".into()).await;
    let events = Events::of(&listener);
    proxy.redirect(standby.port());
    proxy.cut_all();
    wait_until("the standby refuses", async || standby.log().contains("cannot execute LISTEN")).await;
    standby.promote();
    events.wait_for_count(2).await;
    assert_eq!(events.names(), ["disconnect", "reconnect"]);
}

#[tokio::test]
async fn only_permanent_errors_stop_reconnecting() {
    let db = Database::new("");
    let raise = |code, text| format!("DO $$ BEGIN RAISE SQLSTATE '{code}' USING MESSAGE = '{text}'; END $$");
    for (sql, outcome) in [
        ("SET statement_timeout = 1; SELECT pg_sleep(60)".into(), "reconnect"),
        (raise("53100", "no space left on device"), "reconnect"),
        ("EXECUTE forgotten".into(), "reconnect"),
        ("PREPARE p AS SELECT 1; PREPARE p AS SELECT 1".into(), "reconnect"),
        ("SELECT array_in('{1}', 1, -1)".into(), "reconnect"),
        ("SELECT domain_in('1', 1, -1)".into(), "reconnect"),
        (raise("26000", "prepared statement p does not exist"), "abort"),
        (raise("XX000", "cache lookup failed for type 1"), "abort"),
        ("LISEN news".into(), "abort"),
    ] {
        let second = sql.clone();
        let listener =
            connect_listener(db.url(), move |attempt| if attempt == 2 { second.clone() } else { String::new() }).await;
        let events = Events::of(&listener);
        db.proxy.cut_all();
        events.wait_for_count(2).await;
        assert_eq!(events.names(), ["disconnect", outcome], "{sql}");
    }
}

#[tokio::test]
async fn unavailable_queue_is_retried_and_missing_queue_is_not() {
    for (code, text, is_transient) in [
        (404, "NOT_FOUND - home node 'rabbit@b' of durable queue 'homed' in vhost '/' is down or inaccessible", true),
        (406, "PRECONDITION_FAILED - cannot declare queue 'homed': queue limit in vhost '/' (9) is reached", true),
        (404, "NOT_FOUND - no queue 'homed' in vhost '/'", false),
    ] {
        let proxy = Proxy::to(SHARED.port());
        let port = proxy.port();
        let connector = move || async move {
            let connection = connect(url_at("guest:guest", port)).await?;
            let durable = lapin::options::QueueDeclareOptions::durable();
            connection.create_channel().await?.queue_declare("homed".into(), durable, Default::default()).await?;
            lapin::Result::Ok(connection)
        };
        let broker = Reconnecting::connect(amqp, connector).await.unwrap();
        let events = Events::of(&broker);
        proxy.once("homed", Fault::Answer(amqp_channel_close(code, text)));
        proxy.cut_all();
        events.wait_for_count(2).await;
        let rejected = matches!(broker.get().await, Err(ReconnectError::Rejected(_)));
        assert_eq!((rejected, proxy.faults()), (!is_transient, 2), "{text}");
    }
}
