//! `Budget`, `Health`, `Shutdown`, hooks and logs.

use std::sync::Mutex;
use std::time::Duration;

use retry_runtime::http::RequestBuilderExt;
use retry_runtime::{Budget, Failure, Policy, Shutdown};
use testbed::{Proxy, free_port};

use super::server::{Reply, Server, format_url};
use super::{Failures, create_client};
use crate::support::logs::Logs;
use crate::support::{FAST_RETRY, new_health, wait_until};

#[tokio::test]
async fn empty_budget_ends_the_retries() {
    static BUDGET: Budget = Budget::new();
    let (server, failures) = (Server::start(vec![Reply::Status(503); 1001]).await, Failures::default());
    let policy = failures.observe(Policy::new().max(1000).budget(&BUDGET));
    let call = create_client().get(server.url()).send_with_retry(policy);
    assert_eq!(retry_runtime::testing::without_waits(call).await.unwrap().status(), 503);
    assert_eq!(failures.take().last().unwrap(), "interrupted: budget");
}

#[tokio::test]
async fn keyless_write_waits_through_an_outage_and_is_applied_once() {
    let (server, health) = (Server::start([]).await, new_health());
    let proxy = Proxy::to(server.port);
    proxy.refuse();
    let request = create_client().post(format_url(proxy.port()));
    let call = tokio::spawn(request.send_with_retry(Policy::new().ride_out(health)));
    wait_until("the server is down", async || health.is_down()).await;
    proxy.accept();
    assert_eq!(call.await.unwrap().unwrap().status(), 200);
    assert_eq!((server.request_count(), health.is_down()), (1, false));
}

#[tokio::test]
async fn throttling_is_not_an_outage() {
    let (server, health) = (Server::start(vec![Reply::Status(429); 100]).await, new_health());
    let response = create_client().get(server.url()).send_with_retry(Policy::new().ride_out(health)).await;
    assert_eq!((response.unwrap().status().as_u16(), server.request_count(), health.is_down()), (429, 4, false));
}

#[tokio::test]
async fn shutdown_ends_the_delay_with_the_last_response() {
    static SHUTDOWN: Shutdown = Shutdown::new();
    let (server, failures) = (Server::start([Reply::retry_after(429, "5")]).await, Failures::default());
    let policy = failures.observe(Policy::new().shutdown(&SHUTDOWN));
    let call = tokio::spawn(create_client().post(server.url()).send_with_retry(policy));
    wait_until("the first attempt has failed", async || !failures.take().is_empty()).await;
    SHUTDOWN.drain(Duration::ZERO).await;
    assert_eq!(call.await.unwrap().unwrap().text().await.unwrap(), "1");
    assert_eq!(failures.take(), ["unavailable: shutdown"]);
}

#[tokio::test]
async fn hook_receives_the_status_as_code_and_as_error() {
    static SEEN: Mutex<Vec<String>> = Mutex::new(Vec::new());
    fn record_failure(failure: &Failure) {
        let status = failure.error().unwrap().downcast_ref::<reqwest::Error>().unwrap().status();
        SEEN.lock().unwrap().push(format!(
            "{} {:?} {status:?} {:?}",
            failure.function(),
            failure.code(),
            failure.write()
        ));
    }
    let server = Server::start([Reply::Status(502)]).await;
    create_client().patch(server.url()).send_with_retry(FAST_RETRY.on_give_up(record_failure)).await.unwrap();
    assert_eq!(*SEEN.lock().unwrap(), [r#"send_with_retry Some("502") Some(502) Some("PATCH")"#]);
}

#[tokio::test]
async fn logs_contain_no_url_header_or_body() {
    let reply = Reply::WithHeaders(503, vec![("set-cookie", "secret".to_owned())]);
    let (server, logs) = (Server::start([reply, Reply::Disconnect]).await, Logs::capture());
    for port in [server.port, free_port()] {
        let request = create_client().post(format!("http://secret:secret@127.0.0.1:{port}/secret?token=secret"));
        let _ = request.idempotency_key("secret").body("secret").send_with_retry(FAST_RETRY).await;
    }
    let lines = logs.take();
    assert_eq!(lines.len(), 6, "{lines:#?}");
    assert!(lines[0].contains(r#"code="503""#) && lines[5].contains(r#"code="ConnectionRefused""#), "{lines:#?}");
    assert!(lines.iter().all(|line| !line.contains("secret")), "{lines:#?}");
}
