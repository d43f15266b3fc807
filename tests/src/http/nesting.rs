//! Requests inside a retried function or a transaction.

use std::cell::Cell;

use reqwest::Method;
use retry_runtime::classifiers::{http, io};
use retry_runtime::http::RequestBuilderExt;
use retry_runtime::{Verdict, testing};
use sqlx::{Connection, SqliteConnection};

use super::server::{Reply, Server};
use super::{Failures, Sender, create_client};
use crate::support::{FAST_RETRY, connection_reset, ms};

#[tokio::test]
async fn only_keyless_write_prevents_retry_of_enclosing_call() {
    for sender in Sender::all() {
        for (method, key, expected_count) in [(Method::POST, "", 1), (Method::POST, "a", 4), (Method::PUT, "", 4)] {
            let (server, client) = (Server::start([]).await, sender.create_client());
            let attempt = || async {
                sender.send(client.request(method.clone(), server.url()).header("idempotency-key", key)).await;
                Err::<(), _>(connection_reset())
            };
            FAST_RETRY.retry(io, attempt).await.unwrap_err();
            assert_eq!(server.request_count(), expected_count, "{sender:?} {method} {key:?}");
        }
    }
}

#[tokio::test]
async fn keyless_write_in_flight_prevents_retry_after_enclosing_timeout() {
    let (server, client, failures) = (Server::start([Reply::Stall]).await, create_client(), Failures::default());
    let attempt = || client.post(server.url()).send_with_retry(FAST_RETRY);
    assert!(failures.observe(FAST_RETRY.timeout(ms(500))).retry(http, attempt).await.unwrap_err().is_timeout());
    assert_eq!((failures.take(), server.request_count()), (vec!["interrupted: write".to_owned()], 1));
}

#[tokio::test]
async fn retries_count_toward_the_limit_of_enclosing_call() {
    let (server, client) = (Server::start(vec![Reply::Status(503); 16]).await, create_client());
    let attempt = || async { client.get(server.url()).send_with_retry(FAST_RETRY).await?.error_for_status() };
    FAST_RETRY.retry(http, attempt).await.unwrap_err();
    assert_eq!(server.request_count(), 4);
}

#[tokio::test]
async fn transaction_retries_keyed_request_as_a_whole_and_keyless_write_never() {
    let mut connection = SqliteConnection::connect(":memory:").await.unwrap();
    for (key, expected_count) in [("a", 2), ("", 1)] {
        let (server, client, body_count) = (Server::start([Reply::Status(429)]).await, create_client(), Cell::new(0));
        let transaction = FAST_RETRY.transaction(&mut connection).run(http, async |_| {
            body_count.update(|count| count + 1);
            let request = client.post(server.url()).header("idempotency-key", key);
            anyhow::Ok(request.send_with_retry(FAST_RETRY).await?.error_for_status()?.status())
        });
        assert_eq!(transaction.await.is_ok(), !key.is_empty());
        assert_eq!((body_count.get(), server.request_count()), (expected_count, expected_count));
    }
}

#[tokio::test]
async fn replay_repeats_only_request_that_a_retry_could_repeat() {
    let client = create_client();
    let server = Server::start([]).await;
    let stream = reqwest::Body::wrap("file".to_owned());
    let requests = [
        (client.post(server.url()), 1),
        (client.put(server.url()).body(stream), 2),
        (client.post(server.url()).idempotency_key(1), 4),
    ];
    for (request, expected_total) in requests {
        testing::replayed(request.send_with_retry(FAST_RETRY)).await.unwrap();
        assert_eq!(server.request_count(), expected_total);
    }
}

#[tokio::test]
async fn injected_failures_send_nothing() {
    let (server, failures) = (Server::start([]).await, Failures::default());
    let call = create_client().get(server.url()).send_with_retry(failures.observe(FAST_RETRY));
    testing::fail_attempts(2, Verdict::UNAVAILABLE, call).await.unwrap();
    assert_eq!((failures.take().len(), server.request_count()), (2, 1));
}
