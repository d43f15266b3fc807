use std::assert_matches;

use retry_runtime::classifiers::{amqp, pg};
use retry_runtime::{PgSession, ReconnectError, Reconnecting, Redial};
use testbed::{Fault, Postgres, Proxy, RabbitMq, Shutdown};

use super::Events;
use crate::support::logs::Logs;
use crate::support::rabbitmq::{SHARED, add_user, connect, url_at};
use crate::support::{Count, FAST_RETRY, ms, wait_until};

const REDIAL: Redial = Redial::new().policy(FAST_RETRY.cap(ms(200)));

async fn connect_through_proxy(redial: Redial, credentials: &str) -> (Reconnecting<lapin::Connection>, Proxy, Events) {
    let proxy = Proxy::to(SHARED.port());
    let url = url_at(credentials, proxy.port());
    let broker = redial.connect(amqp, move || connect(url.clone())).await.unwrap();
    let events = Events::of(&broker);
    (broker, proxy, events)
}

#[tokio::test]
async fn restart_gives_one_disconnect_and_one_reconnect() {
    let mut server = RabbitMq::start();
    let url = server.url();
    let broker = REDIAL.connect(amqp, move || connect(url.clone())).await.unwrap();
    let events = Events::of(&broker);
    let restart = tokio::task::spawn_blocking(move || {
        server.stop();
        server.resume();
        server
    });
    let _server = restart.await.unwrap();
    broker.get().await.unwrap().create_channel().await.unwrap();
    broker.close().await;
    assert_eq!(events.names(), ["disconnect", "reconnect"]);
    // The broker's `Connection.Close` races with the closing of its socket.
    let cause = events.cause(0);
    assert!(cause.contains("CONNECTION_FORCED") || cause.starts_with("IO error"), "{cause}");
}

#[tokio::test]
async fn changed_password_aborts_at_once_with_the_brokers_own_error() {
    let user = add_user();
    let (broker, proxy, events) = connect_through_proxy(REDIAL, &format!("{user}:secret")).await;
    let own_errors = Count::default();
    let counter = own_errors.clone();
    broker.on_reconnect_aborted(move |cause| _ = cause.is::<lapin::Error>().then(|| counter.increment()));
    SHARED.ctl(&["change_password", &user, "other"]);
    proxy.cut_all();
    events.wait_for_count(2).await;
    assert_matches!(broker.get().await, Err(ReconnectError::Rejected(_)));
    assert_eq!((events.names(), own_errors.get(), proxy.connections()), (vec!["disconnect", "abort"], 1, 2));
    assert!(events.cause(1).contains("ACCESS_REFUSED"));

    let url = url_at(&format!("{user}:secret"), proxy.port());
    assert_matches!(Reconnecting::connect(amqp, move || connect(url.clone())).await, Err(ReconnectError::Rejected(_)));
    assert_eq!(proxy.connections(), 3);
}

#[tokio::test]
async fn exhausted_redials_abort_once() {
    let (broker, proxy, events) = connect_through_proxy(REDIAL.max_redials(3), "guest:guest").await;
    proxy.refuse();
    events.wait_for_count(2).await;
    assert_matches!(broker.get().await, Err(ReconnectError::Exhausted(_)));
    assert_eq!(events.names(), ["disconnect", "abort"]);
    assert!(
        events.cause(1).contains("attempts exhausted / Some(\"IO error: Connection refused"),
        "{}",
        events.cause(1)
    );
}

#[tokio::test]
async fn unknown_error_gives_no_abort() {
    let (proxy, connect_count) = (Proxy::to(SHARED.port()), Count::default());
    let (url, counter) = (url_at("guest:guest", proxy.port()), connect_count.clone());
    let connector = move || {
        let (url, attempt) = (url.clone(), counter.increment());
        async move {
            anyhow::ensure!(!(2..10).contains(&attempt), "the vault is sealed");
            Ok(connect(url).await?)
        }
    };
    let broker = REDIAL.connect(amqp, connector).await.unwrap();
    let events = Events::of(&broker);
    proxy.cut_all();
    events.wait_for_count(2).await;
    assert_eq!((events.names(), connect_count.get()), (vec!["disconnect", "reconnect"], 10));
}

#[tokio::test]
async fn callback_added_during_an_outage_fires_despite_a_panicking_callback() {
    let logs = Logs::capture();
    let (broker, proxy, events) = connect_through_proxy(REDIAL, "guest:guest").await;
    broker.on_reconnect(|| std::panic::resume_unwind(Box::new(())));
    proxy.refuse();
    events.wait_for_count(1).await;
    let late = Events::of(&broker);
    proxy.accept();
    broker.get().await.unwrap().create_channel().await.unwrap();
    assert_eq!(late.names(), ["reconnect"]);
    assert_eq!(
        logs.take().iter().filter(|line| line.starts_with("ERROR") && line.contains(r#"hook="on_reconnect""#)).count(),
        1
    );
}

#[tokio::test]
async fn channel_error_is_not_a_disconnect_and_a_manual_close_reconnects() {
    let (broker, _proxy, events) = connect_through_proxy(REDIAL, "guest:guest").await;
    let connection = broker.get().await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.queue_purge("missing".into(), Default::default()).await.unwrap_err();
    connection.create_channel().await.unwrap();
    assert!(events.names().is_empty());
    connection.close(200, "OK".into()).await.unwrap();
    broker.get().await.unwrap().create_channel().await.unwrap();
    assert_eq!(events.names(), ["disconnect", "reconnect"]);
}

#[tokio::test]
async fn close_while_connecting_fires_no_callback_and_leaks_no_task() {
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let (broker, proxy, events) = connect_through_proxy(REDIAL, "guest:guest").await;
    proxy.once("AMQP", Fault::StallBefore);
    proxy.cut_all();
    wait_until("the reconnect stalls", async || proxy.faults() == 2).await;
    let (waiting, ()) = tokio::join!(broker.get(), broker.close());
    assert_matches!(waiting, Err(ReconnectError::Closed));
    wait_until("no task is left", async || tasks() == 0).await;
    assert_eq!(events.names(), ["disconnect"]);
}

#[tokio::test]
async fn listen_outlives_a_restart() {
    let server = Postgres::start_from_template(&[]);
    let url = server.url();
    let connector = move || {
        let url = url.clone();
        async move {
            let session = PgSession::new(tokio_postgres::connect(&url, tokio_postgres::NoTls).await?);
            session.batch_execute("LISTEN news").await.map(|()| session)
        }
    };
    let listener = REDIAL.connect(pg, connector).await.unwrap();
    let (events, old) = (Events::of(&listener), listener.get().await.unwrap());
    server.restart(Shutdown::Fast);
    assert!(old.notification().await.is_none());

    let new = listener.get().await.unwrap();
    server.sql("NOTIFY news, 'back'");
    assert_eq!(new.notification().await.unwrap().payload(), "back");
    listener.close().await;
    assert!(new.notification().await.is_none());
    assert_eq!(events.names(), ["disconnect", "reconnect"]);
}
