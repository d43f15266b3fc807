//! `classify = http`.

use std::future::pending;
use std::io;

use reqwest::Client;
use reqwest::dns::{Name, Resolve, Resolving};
use retry_runtime::classifiers::http;
use retry_runtime::{Verdict, classify, retry_transient};
use testbed::{Fault, Proxy, free_port};

use super::server::{Reply, Server, format_url};
use super::{Sender, configure_client, create_client};
use crate::support::ms;

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Transparent(reqwest::Error);

async fn fetch_text(client: &Client, url: &str) -> reqwest::Result<String> {
    client.get(url).send().await?.error_for_status()?.text().await
}

/// Asserts the verdict of the request's error, also behind a wrapper that hides its type.
async fn assert_verdict(client: &Client, url: &str, expected: Verdict) {
    let error = fetch_text(client, url).await.unwrap_err();
    assert_eq!(classify(&error, http), expected, "{error:?}");
    let error = Transparent(error);
    assert_eq!(classify(&error, http), expected, "{error:?}");
}

#[tokio::test]
async fn statuses_and_lost_connections_are_classified() {
    let statuses = [
        (Verdict::UNAVAILABLE, &[408, 429][..]),
        (Verdict::INTERRUPTED, &[502, 503, 504]),
        (Verdict::UNKNOWN, &[500, 501]),
        (Verdict::PERMANENT, &[400, 404, 409]),
    ];
    for client in Sender::all().filter(|sender| !sender.is_middleware).map(Sender::create_client) {
        for (verdict, statuses) in statuses {
            for &status in statuses {
                assert_verdict(&client, &Server::start([Reply::Status(status)]).await.url(), verdict).await;
            }
        }
        assert_verdict(&client, &Server::start([Reply::Disconnect]).await.url(), Verdict::INTERRUPTED).await;
        assert_verdict(&client, &format_url(free_port()), Verdict::UNAVAILABLE).await;
    }
}

#[tokio::test]
async fn truncated_body_and_timeout_are_interrupted() {
    let server = Server::start([Reply::Stall]).await;
    assert_verdict(&configure_client().timeout(ms(100)).build().unwrap(), &server.url(), Verdict::INTERRUPTED).await;

    let proxy = Proxy::to(server.port);
    proxy.once("GET", Fault::AnswerAndCut(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf"));
    assert_verdict(&create_client(), &format_url(proxy.port()), Verdict::INTERRUPTED).await;
    assert_eq!(proxy.faults(), 1);
}

#[tokio::test]
async fn failed_lookup_and_connect_timeout_are_unavailable() {
    struct BrokenResolver {
        is_unresponsive: bool,
    }

    impl Resolve for BrokenResolver {
        fn resolve(&self, _: Name) -> Resolving {
            match self.is_unresponsive {
                true => Box::pin(pending()),
                false => Box::pin(async { Err(io::Error::other("no answer").into()) }),
            }
        }
    }

    for is_unresponsive in [false, true] {
        let client = configure_client().dns_resolver(BrokenResolver { is_unresponsive }).connect_timeout(ms(50));
        assert_verdict(&client.build().unwrap(), "http://localhost", Verdict::UNAVAILABLE).await;
    }
}

#[tokio::test]
async fn invalid_url_and_redirect_loop_are_permanent() {
    let server = Server::start(vec![Reply::redirect(302, "/"); 20]).await;
    for url in ["no scheme", &server.url()] {
        assert_eq!(classify(&fetch_text(&create_client(), url).await.unwrap_err(), http), Verdict::PERMANENT);
    }
}

#[tokio::test]
async fn attribute_retries_status_errors_and_its_own_timeout() {
    #[retry_transient(classify = http, base_ms = 1, timeout_ms = 500)]
    async fn fetch_with_retry(client: &Client, url: &str) -> reqwest::Result<String> {
        fetch_text(client, url).await
    }

    let server = Server::start([Reply::Status(503), Reply::Stall, Reply::Disconnect]).await;
    assert_eq!(fetch_with_retry(&create_client(), &server.url()).await.unwrap(), "4");
}
