//! `RetryMiddleware` beside other middleware.

use std::io;
use std::sync::Arc;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, Error, Middleware, Next, Result};
use retry_runtime::Shutdown;
use retry_runtime::http::{RequestBuilderExt, RetryMiddleware};
use tokio::sync::Semaphore;

use super::create_client;
use super::server::{Reply, Server, format_url};
use crate::support::{Count, FAST_RETRY};

/// Counts each request in its extension of type `Count`.
struct CountRequests;

#[async_trait::async_trait]
impl Middleware for CountRequests {
    async fn handle(&self, request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        extensions.get::<Count>().unwrap().increment();
        next.run(request, extensions).await
    }
}

/// Fails after the request has succeeded, with an error that looks like a refused connection.
struct FailAfterResponse;

#[async_trait::async_trait]
impl Middleware for FailAfterResponse {
    async fn handle(&self, request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        next.run(request, extensions).await?;
        Err(Error::middleware(io::Error::from(io::ErrorKind::ConnectionRefused)))
    }
}

#[tokio::test]
async fn later_middleware_runs_for_each_attempt_with_the_extensions() {
    let (server, count) = (Server::start([503, 200, 503].map(Reply::Status)).await, Count::default());
    let client = ClientBuilder::new(create_client()).with(RetryMiddleware::new(FAST_RETRY)).with(CountRequests).build();
    let response = client.post(server.url()).with_extension(count.clone()).idempotency_key(1).send().await;
    assert_eq!((response.unwrap().status().as_u16(), count.get()), (200, 2));

    let client = ClientBuilder::new(create_client()).with(CountRequests).build();
    let response = client.get(server.url()).with_extension(count.clone()).send_with_retry(FAST_RETRY).await;
    assert_eq!((response.unwrap().status().as_u16(), count.get()), (200, 4));
}

#[tokio::test]
async fn error_of_another_middleware_is_not_retried() {
    let server = Server::start([]).await;
    let client = ClientBuilder::new(create_client()).with(RetryMiddleware::new(FAST_RETRY)).with(FailAfterResponse);
    assert!(client.build().post(server.url()).send().await.unwrap_err().is_middleware());
    assert_eq!(server.request_count(), 1);
}

/// Sends a request of its own to this URL after the request has succeeded.
struct SendAudit(String);

#[async_trait::async_trait]
impl Middleware for SendAudit {
    async fn handle(&self, request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        let response = next.run(request, extensions).await?;
        create_client().put(&self.0).send().await?.error_for_status()?;
        Ok(response)
    }
}

#[tokio::test]
async fn failed_request_of_another_middleware_does_not_resend_a_keyless_write() {
    let audit_server = Server::start([Reply::Status(429)]).await;
    for audit_url in [format_url(testbed::free_port()), audit_server.url()] {
        let server = Server::start([]).await;
        let client =
            ClientBuilder::new(create_client()).with(RetryMiddleware::new(FAST_RETRY)).with(SendAudit(audit_url));
        client.build().post(server.url()).send().await.unwrap_err();
        assert_eq!(server.request_count(), 1);
    }
    assert_eq!(audit_server.request_count(), 1);
}

/// Keeps a permit in each response.
struct LimitConcurrency(Arc<Semaphore>);

#[async_trait::async_trait]
impl Middleware for LimitConcurrency {
    async fn handle(&self, request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        let permit = Arc::clone(&self.0).try_acquire_owned().map_err(Error::middleware)?;
        let mut response = next.run(request, extensions).await?;
        response.extensions_mut().insert(Arc::new(permit));
        Ok(response)
    }
}

#[tokio::test]
async fn earlier_response_is_dropped_before_the_next_attempt() {
    static SHUTDOWN: Shutdown = Shutdown::new();
    let server = Server::start([Reply::Status(503)]).await;
    let client = ClientBuilder::new(create_client()).with(RetryMiddleware::new(FAST_RETRY.shutdown(&SHUTDOWN)));
    let client = client.with(LimitConcurrency(Arc::new(Semaphore::new(1)))).build();
    assert_eq!((client.get(server.url()).send().await.unwrap().status().as_u16(), server.request_count()), (200, 2));
}
