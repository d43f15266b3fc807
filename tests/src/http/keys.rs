//! Requests with an `Idempotency-Key`.

use std::error::Error;
use std::fmt;

use retry_runtime::http::RequestBuilderExt;

use super::server::{Reply, Server};
use super::{Sender, create_client, expect_outcome};
use crate::support::FAST_RETRY;

#[tokio::test]
async fn keyed_write_is_retried_with_the_same_key_and_body() {
    for sender in Sender::all() {
        let server = Server::start([Reply::Disconnect, Reply::Status(503)]).await;
        let request = sender.create_client().post(server.url()).idempotency_key("replaced").idempotency_key(7);
        assert_eq!(sender.send(request.body("order")).await, expect_outcome(Some(200), &["interrupted"; 2]));
        assert_eq!(server.request_count(), 3);
        for request in server.requests() {
            assert_eq!(request.headers().get_all("idempotency-key").iter().collect::<Vec<_>>(), ["7"]);
            assert_eq!(request.body(), "order");
        }
    }
}

#[tokio::test]
async fn header_that_is_set_directly_is_a_key_unless_blank() {
    for (key, expected_status) in [("a1", 200), ("", 503), (" ", 503)] {
        let server = Server::start([Reply::Status(503)]).await;
        let request = create_client().patch(server.url()).header("Idempotency-Key", key);
        assert_eq!(request.send_with_retry(FAST_RETRY).await.unwrap().status(), expected_status, "{key:?}");
    }
}

#[tokio::test]
async fn invalid_key_is_a_builder_error_and_nothing_is_sent() {
    let (server, client) = (Server::start([]).await, create_client());
    let keys: [&dyn fmt::Display; 5] = [&"", &"  ", &"a\nb", &"clé", &fmt::from_fn(|_| Err(fmt::Error))];
    for key in keys {
        let create_request = || client.post(server.url()).idempotency_key(key);
        for result in [create_request().send().await, create_request().send_with_retry(FAST_RETRY).await] {
            let error = result.unwrap_err();
            assert!(error.is_builder());
            let message = error.source().unwrap().to_string();
            assert_eq!(message, "invalid `idempotency_key`: it must be printable ASCII, and not blank");
        }
        let client = reqwest_middleware::ClientWithMiddleware::from(client.clone());
        assert!(client.post(server.url()).idempotency_key(key).send().await.unwrap_err().is_builder());
    }
    assert_eq!(server.request_count(), 0);
}

#[tokio::test]
async fn conflict_is_retried_only_if_the_key_may_be_in_use() {
    let cases = [
        (vec![Reply::Status(409)], expect_outcome(Some(409), &[])),
        (vec![Reply::Status(429), Reply::Status(409)], expect_outcome(Some(409), &["unavailable"])),
        (vec![Reply::retry_after(409, "0")], expect_outcome(Some(200), &["conflict"])),
        (
            vec![Reply::Disconnect, Reply::Status(409), Reply::Status(409)],
            expect_outcome(Some(200), &["interrupted", "conflict", "conflict"]),
        ),
    ];
    for sender in Sender::all() {
        for (script, expected) in &cases {
            let server = Server::start(script.clone()).await;
            assert_eq!(&sender.send(sender.create_client().post(server.url()).idempotency_key(1)).await, expected);
        }
    }
}
