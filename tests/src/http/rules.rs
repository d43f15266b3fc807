//! Which request is retried after which failure.

use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::Bytes;
use reqwest::{Body, Method, Version};
use retry_runtime::http::RequestBuilderExt;
use testbed::{Fault, Proxy, free_port};

use super::server::{Reply, Server, format_url};
use super::{ALWAYS_UNAVAILABLE, Sender, create_client, expect_outcome};
use crate::support::{FAST_RETRY, ms};

/// The failures after which the server may have applied the request.
const AMBIGUOUS: [(Reply, Option<u16>); 4] = [
    (Reply::Disconnect, None),
    (Reply::Status(502), Some(502)),
    (Reply::Status(503), Some(503)),
    (Reply::Status(504), Some(504)),
];

#[tokio::test]
async fn idempotent_method_is_retried_after_ambiguous_failure() {
    for sender in Sender::all() {
        for method in [Method::GET, Method::HEAD, Method::PUT, Method::DELETE, Method::OPTIONS] {
            for (reply, _) in AMBIGUOUS {
                let server = Server::start([reply.clone()]).await;
                let outcome = sender.send(sender.create_client().request(method.clone(), server.url())).await;
                assert_eq!(outcome, expect_outcome(Some(200), &["interrupted"]), "{sender:?} {method} {reply:?}");
                let versions: Vec<_> = server.requests().iter().map(|request| request.version()).collect();
                assert_eq!(versions, [if sender.is_http2 { Version::HTTP_2 } else { Version::HTTP_11 }; 2]);
            }
        }
    }
}

#[tokio::test]
async fn keyless_write_is_sent_once_after_ambiguous_failure() {
    for sender in Sender::all() {
        for method in [Method::POST, Method::PATCH, Method::from_bytes(b"LOCK").unwrap()] {
            for (reply, status) in AMBIGUOUS {
                let server = Server::start([reply.clone()]).await;
                let outcome = sender.send(sender.create_client().request(method.clone(), server.url())).await;
                assert_eq!(outcome, expect_outcome(status, &["interrupted: write"]), "{sender:?} {method} {reply:?}");
                assert_eq!(server.request_count(), 1);
            }
        }
    }
}

#[tokio::test]
async fn keyless_write_is_retried_after_408_and_429() {
    for sender in Sender::all() {
        let server = Server::start([408, 429].map(Reply::Status)).await;
        let outcome = sender.send(sender.create_client().post(server.url()).body("order")).await;
        assert_eq!(outcome, expect_outcome(Some(200), &["unavailable"; 2]), "{sender:?}");
        assert_eq!(server.requests().iter().map(|request| request.body()).collect::<Vec<_>>(), ["order"; 3]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn keyless_write_is_retried_without_connection() {
    let port = free_port();
    for sender in Sender::all() {
        for url in [format_url(port), format!("http://localhost:{port}")] {
            let outcome = sender.send(sender.create_client().post(url).body("order")).await;
            assert_eq!(outcome, expect_outcome(None, &ALWAYS_UNAVAILABLE), "{sender:?}");
        }
    }
}

#[tokio::test]
async fn reset_connection_is_ambiguous() {
    let (server, client) = (Server::start([]).await, create_client());
    let proxy = Proxy::to(server.port);
    proxy.every(1, "HTTP/1.1", Fault::Reset);
    let error = client.post(format_url(proxy.port())).send_with_retry(FAST_RETRY).await.unwrap_err();
    assert!(format!("{error:?}").contains("ConnectionReset"), "{error:?}");
    assert_eq!(proxy.faults(), 1);
    client.get(format_url(proxy.port())).send_with_retry(FAST_RETRY).await.unwrap_err();
    assert_eq!(proxy.faults(), 5);
}

#[tokio::test]
async fn timeout_of_policy_or_of_request_is_ambiguous() {
    for sender in Sender::all() {
        for is_policy_timeout in [true, false] {
            let server = Server::start([Reply::Stall, Reply::Stall]).await;
            let send = |method| {
                let request = sender.create_client().request(method, server.url());
                match is_policy_timeout {
                    true => sender.send_with_policy(request, FAST_RETRY.timeout(ms(500))),
                    false => sender.send_with_policy(request.timeout(ms(500)), FAST_RETRY),
                }
            };
            let (result, failures) = send(Method::POST).await;
            assert!(result.unwrap_err().is_timeout());
            assert_eq!((failures, server.request_count()), (vec!["interrupted: write".to_owned()], 1), "{sender:?}");
            let (result, failures) = send(Method::GET).await;
            assert_eq!((result.unwrap().status().as_u16(), failures), (200, vec!["interrupted".to_owned()]));
        }
    }
}

#[tokio::test]
async fn other_status_is_returned_without_failure() {
    for sender in Sender::all() {
        for status in [400, 404, 409, 500, 501] {
            let server = Server::start([Reply::retry_after(status, "0")]).await;
            assert_eq!(sender.send(sender.create_client().get(server.url())).await, expect_outcome(Some(status), &[]));
        }
    }
}

#[tokio::test]
async fn last_response_is_returned_with_its_body() {
    for sender in Sender::all() {
        let server = Server::start([502, 502, 502, 503].map(Reply::Status)).await;
        let response = sender.send_with_policy(sender.create_client().get(server.url()), FAST_RETRY).await.0.unwrap();
        assert_eq!((response.status().as_u16(), &*response.text().await.unwrap()), (503, "4"));
    }
}

#[tokio::test]
async fn streaming_body_is_sent_once() {
    for sender in Sender::all() {
        let server = Server::start([Reply::Status(429)]).await;
        let request = sender.create_client().put(server.url()).body(Body::wrap(Full::new(Bytes::from("file"))));
        assert_eq!(sender.send(request).await, expect_outcome(Some(429), &["unavailable: write"]));
        assert_eq!(server.requests().iter().map(|request| request.body()).collect::<Vec<_>>(), ["file"]);
    }
}

#[tokio::test]
async fn retry_after_in_seconds_or_as_date_delays_the_retry() {
    let dates = [("date", "Sun, 06 Nov 1994 08:49:37 GMT"), ("retry-after", "Sun, 06 Nov 1994 08:49:38 GMT")];
    for reply in [Reply::retry_after(429, "1"), Reply::WithHeaders(503, dates.map(|(a, b)| (a, b.to_owned())).into())] {
        let (server, started_at) = (Server::start([reply]).await, Instant::now());
        let response = create_client().get(server.url()).send_with_retry(FAST_RETRY).await.unwrap();
        assert_eq!((response.status().as_u16(), server.request_count()), (200, 2));
        assert!(started_at.elapsed() >= Duration::from_secs(1));
    }
}

#[tokio::test]
async fn retry_after_above_cap_ends_the_call_and_invalid_one_is_ignored() {
    for sender in Sender::all() {
        let server = Server::start(["soon", "99999999999999999999999"].map(|text| Reply::retry_after(429, text))).await;
        let outcome = sender.send(sender.create_client().get(server.url())).await;
        assert_eq!(outcome, expect_outcome(Some(429), &["unavailable", "unavailable: retry_after"]));
    }
}
