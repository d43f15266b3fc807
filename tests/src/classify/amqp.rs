use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::protocol::AMQPError;
use lapin::{Channel, ErrorKind};
use retry_runtime::classifiers::amqp;
use retry_runtime::{Connection, Verdict, retry_transient};
use testbed::{Fault, Proxy, free_port};

use super::assert_verdict_even_as_text;
use crate::support::rabbitmq::{SHARED, add_user, connect, url_at};
use crate::support::{Count, unique_name};

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: lapin::Result<T>, shown: &str, expected: Verdict) {
    let error = result.unwrap_err();
    assert!(format!("{error:?}").contains(shown), "{error:?}");
    assert_verdict_even_as_text(error, amqp, expected);
}

async fn declare(channel: &Channel, queue: &str, options: QueueDeclareOptions) -> lapin::Result<lapin::Queue> {
    channel.queue_declare(queue.into(), options, Default::default()).await
}

async fn wait_for_disconnect(connection: &lapin::Connection) -> lapin::Result<()> {
    Err(*connection.lost().await.downcast().unwrap())
}

#[tokio::test]
async fn locked_queue_and_closed_connection_are_unavailable() {
    let (owner, other) = (connect(SHARED.url()).await.unwrap(), connect(SHARED.url()).await.unwrap());
    let (holder, locked, consumed) = (owner.create_channel().await.unwrap(), unique_name("q"), unique_name("q"));
    let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
    declare(&holder, &locked, exclusive).await.unwrap();
    let channel = other.create_channel().await.unwrap();
    assert_error(declare(&channel, &locked, exclusive).await, "RESOURCELOCKED", Verdict::UNAVAILABLE);
    assert_error(declare(&channel, &locked, exclusive).await, "InvalidChannelState", Verdict::UNAVAILABLE);

    declare(&holder, &consumed, QueueDeclareOptions::durable()).await.unwrap();
    let alone = BasicConsumeOptions { exclusive: true, ..Default::default() };
    let _consumer =
        holder.basic_consume(consumed.as_str().into(), "a".into(), alone, Default::default()).await.unwrap();
    let channel = other.create_channel().await.unwrap();
    assert_error(
        channel.basic_consume(consumed.into(), "b".into(), alone, Default::default()).await,
        "exclusive use",
        Verdict::UNAVAILABLE,
    );

    Connection::close(&other).await;
    assert_error(other.create_channel().await, "InvalidConnectionState", Verdict::UNAVAILABLE);
    assert_error(connect(url_at("guest:guest", free_port())).await, "ConnectionRefused", Verdict::UNAVAILABLE);
}

#[tokio::test]
async fn forced_close_is_interrupted_and_a_connection_limit_unavailable() {
    let user = add_user();
    let url = url_at(&format!("{user}:secret"), SHARED.port());
    let connection = connect(&url).await.unwrap();
    let mut lost = Box::pin(wait_for_disconnect(&connection));
    assert!(futures_util::poll!(&mut lost).is_pending());
    SHARED.ctl(&["close_all_user_connections", &user, "testing"]);
    assert_error(lost.await, "CONNECTIONFORCED", Verdict::INTERRUPTED);

    SHARED.ctl(&["set_user_limits", &user, r#"{"max-connections": 0}"#]);
    assert_error(connect(&url).await, "connection limit", Verdict::UNAVAILABLE);
}

#[tokio::test]
async fn broken_or_unresponsive_connection_is_interrupted() {
    let proxy = Proxy::to(SHARED.port());
    let url = url_at("guest:guest", proxy.port());
    for (fault, heartbeat, shown) in [
        (Fault::Reset, 60, "ConnectionReset"),
        (Fault::CutBefore, 60, "ConnectionAborted"),
        (Fault::StallBefore, 1, "MissingHeartbeat"),
    ] {
        let connection = connect(format!("{url}?heartbeat={heartbeat}")).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        proxy.once("faulted", fault);
        assert_error(declare(&channel, "faulted", QueueDeclareOptions::durable()).await, shown, Verdict::INTERRUPTED);
    }
    assert_eq!(proxy.faults(), 3);
}

#[tokio::test]
async fn authentication_and_usage_errors_are_permanent() {
    assert_error(connect(url_at("guest:wrong", SHARED.port())).await, "ACCESSREFUSED", Verdict::PERMANENT);
    assert_error(connect(SHARED.url().replace("%2f", "missing")).await, "NOTALLOWED", Verdict::PERMANENT);
    assert_error(connect("not a uri").await, "Other", Verdict::PERMANENT);
    assert_error(connect(SHARED.url().replace("amqp:", "amqps:")).await, "Unsupported", Verdict::PERMANENT);

    let (connection, queue) = (connect(SHARED.url()).await.unwrap(), unique_name("q"));
    let channel = async || connection.create_channel().await.unwrap();
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    assert_error(declare(&channel().await, &queue, passive).await, "NOTFOUND", Verdict::PERMANENT);
    declare(&channel().await, &queue, QueueDeclareOptions::durable()).await.unwrap();
    let different = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    assert_error(declare(&channel().await, &queue, different).await, "PRECONDITIONFAILED", Verdict::PERMANENT);
    assert_error(
        declare(&channel().await, "amq. in exclusive use", different).await,
        "ACCESSREFUSED",
        Verdict::PERMANENT,
    );
}

#[tokio::test]
async fn borrowed_channel_or_connection_that_is_dead_is_not_retried() {
    #[retry_transient(classify = amqp)]
    async fn on_channel(channel: &Channel, runs: &Count) -> lapin::Result<lapin::Queue> {
        runs.increment();
        declare(channel, "unsent", QueueDeclareOptions::durable()).await
    }
    #[retry_transient(classify = amqp)]
    async fn on_connection(connection: &lapin::Connection, runs: &Count) -> lapin::Result<Channel> {
        runs.increment();
        connection.create_channel().await
    }
    let (proxy, runs) = (Proxy::to(SHARED.port()), Count::default());
    let connection = connect(url_at("guest:guest", proxy.port())).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    proxy.cut_all();
    connection.lost().await;
    assert!(on_channel(&channel, &runs).await.is_err() && on_connection(&connection, &runs).await.is_err());
    assert_eq!(runs.get(), 2);
}

#[test]
fn transient_refusal_is_classified_by_text_outside_quotes() {
    for (code, text, expected) in [
        (404, "home node 'b' of durable queue 'q' in vhost '/' is down or inaccessible", Verdict::UNAVAILABLE),
        (404, "queue 'q' in vhost '/' process is stopped by supervisor", Verdict::UNAVAILABLE),
        (404, "queue 'q' in vhost '/' has crashed and failed to restart", Verdict::UNAVAILABLE),
        (404, "failed to perform operation on queue 'q' in vhost '/' due to timeout", Verdict::INTERRUPTED),
        (
            404,
            "failed to perform operation on queue 'q' in vhost '/': its master replica <0.1.0> may be stopping or being demoted",
            Verdict::UNAVAILABLE,
        ),
        (404, "no queue 'is down or inaccessible' in vhost '/'", Verdict::PERMANENT),
        (
            530,
            "number of channels opened for user 'u' has reached the maximum allowed user limit",
            Verdict::UNAVAILABLE,
        ),
    ] {
        let error = ErrorKind::ProtocolError(AMQPError::from_id(code, text.into()).unwrap());
        assert_error(Err::<(), _>(error.into()), text, expected);
    }
}

#[test]
fn synthetic_reply_codes_are_classified() {
    let error =
        |code| Err::<(), _>(ErrorKind::ProtocolError(AMQPError::from_id(code, "synthetic".into()).unwrap()).into());
    assert_error(error(541), "INTERNALERROR", Verdict::INTERRUPTED);
    for code in [501, 502, 503, 504, 505, 540] {
        assert_error(error(code), "Hard", Verdict::PERMANENT);
    }
}
