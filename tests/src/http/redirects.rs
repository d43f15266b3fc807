//! A failure after a redirect does not show that the first request was not applied.

use retry_runtime::http::RequestBuilderExt;
use testbed::free_port;

use super::server::{Reply, Server, format_url};
use super::{ALWAYS_UNAVAILABLE, Sender, expect_outcome};

#[tokio::test(flavor = "multi_thread")]
async fn keyless_write_is_not_retried_after_redirect_to_closed_port() {
    let closed_url = format_url(free_port());
    for sender in Sender::all() {
        for status in [301, 302, 303, 307, 308] {
            for body in ["", "order"] {
                let server = Server::start([Reply::redirect(status, &closed_url)]).await;
                let outcome = sender.send(sender.create_client().post(server.url()).body(body)).await;
                assert_eq!(outcome, expect_outcome(None, &["interrupted: write"]), "{sender:?} {status} {body:?}");
                assert_eq!(server.request_count(), 1);
            }
        }
    }
}

#[tokio::test]
async fn keyless_write_is_not_retried_after_redirect_to_429() {
    for sender in Sender::all() {
        let server = Server::start([Reply::redirect(303, "/"), Reply::Status(429)]).await;
        let outcome = sender.send(sender.create_client().post(server.url())).await;
        assert_eq!((outcome, server.request_count()), (expect_outcome(Some(429), &["interrupted: write"]), 2));
    }
}

#[tokio::test]
async fn keyless_write_is_not_retried_after_redirect_to_refused_stream() {
    for sender in Sender::all_http2() {
        let refusals = vec![Reply::ResetStream(h2::Reason::REFUSED_STREAM); 3];
        let server = Server::start([Reply::redirect(303, "/receipt")].into_iter().chain(refusals)).await;
        let outcome = sender.send(sender.create_client().post(server.url())).await;
        assert_eq!((outcome, server.request_count()), (expect_outcome(None, &["interrupted: write"]), 4));
    }
}

#[tokio::test]
async fn keyless_write_follows_redirect_with_its_body() {
    for sender in Sender::all() {
        let server = Server::start([Reply::redirect(307, "/orders")]).await;
        let outcome = sender.send(sender.create_client().post(server.url()).body("order")).await;
        assert_eq!(outcome, expect_outcome(Some(200), &[]));
        assert_eq!(server.requests()[1].body(), "order");
    }
}

#[tokio::test]
async fn keyed_write_is_retried_after_redirect() {
    for sender in Sender::all() {
        let server = Server::start(vec![Reply::redirect(303, &format_url(free_port())); 4]).await;
        let outcome = sender.send(sender.create_client().post(server.url()).idempotency_key(1)).await;
        assert_eq!((outcome, server.request_count()), (expect_outcome(None, &ALWAYS_UNAVAILABLE), 4));
    }
}
