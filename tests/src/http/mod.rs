//! `send_with_retry`, `RetryMiddleware` and `classify = http`, against servers on loopback.

mod classifier;
mod controls;
mod http2;
mod keys;
mod middleware;
mod nesting;
mod redirects;
mod rules;
mod server;

use std::sync::{Arc, Mutex};

use reqwest::{Client, ClientBuilder, RequestBuilder, Response};
use retry_runtime::http::{RequestBuilderExt, RetryMiddleware};
use retry_runtime::{Failure, Policy};

use crate::support::FAST_RETRY;

fn configure_client() -> ClientBuilder {
    Client::builder().no_proxy()
}

fn create_client() -> Client {
    configure_client().build().unwrap()
}

/// Records each failed attempt as its verdict, and the reason if the call gave up.
#[derive(Clone, Default)]
struct Failures(Arc<Mutex<Vec<String>>>);

impl Failures {
    fn observe(&self, policy: Policy) -> Policy {
        let failures = self.clone();
        policy.on_failure(Box::leak(Box::new(move |failure: &Failure| {
            let reason = failure.reason().map_or_default(|reason| format!(": {reason}"));
            failures.0.lock().unwrap().push(format!("{}{reason}", failure.verdict()));
        })))
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

/// The failures of a call that finds no server in any of its four attempts.
const ALWAYS_UNAVAILABLE: [&str; 4] = ["unavailable", "unavailable", "unavailable", "unavailable: attempts"];

/// One combination of a protocol and an entry point.
#[derive(Clone, Copy, Debug)]
struct Sender {
    is_http2: bool,
    is_middleware: bool,
}

impl Sender {
    fn all() -> impl Iterator<Item = Self> {
        [false, true]
            .into_iter()
            .flat_map(|is_http2| [false, true].map(|is_middleware| Self { is_http2, is_middleware }))
    }

    fn all_http2() -> impl Iterator<Item = Self> {
        Self::all().filter(|sender| sender.is_http2)
    }

    fn configure_client(self) -> ClientBuilder {
        if self.is_http2 { configure_client().http2_prior_knowledge() } else { configure_client() }
    }

    fn create_client(self) -> Client {
        self.configure_client().build().unwrap()
    }

    /// Returns the status, or `None` for an error, and the failed attempts.
    async fn send(self, request: RequestBuilder) -> (Option<u16>, Vec<String>) {
        let (result, failures) = self.send_with_policy(request, FAST_RETRY).await;
        (result.ok().map(|response| response.status().as_u16()), failures)
    }

    async fn send_with_policy(
        self,
        request: RequestBuilder,
        policy: Policy,
    ) -> (reqwest::Result<Response>, Vec<String>) {
        let failures = Failures::default();
        let policy = failures.observe(policy);
        if !self.is_middleware {
            return (request.send_with_retry(policy).await, failures.take());
        }
        let (client, request) = request.build_split();
        let client = reqwest_middleware::ClientBuilder::new(client).with(RetryMiddleware::new(policy)).build();
        let result = client.execute(request.unwrap()).await.map_err(|error| match error {
            reqwest_middleware::Error::Reqwest(error) => error,
            reqwest_middleware::Error::Middleware(error) => panic!("expected reqwest's own error: {error}"),
        });
        (result, failures.take())
    }
}

/// Creates the expected result of [`Sender::send`].
fn expect_outcome(status: Option<u16>, failures: &[&str]) -> (Option<u16>, Vec<String>) {
    (status, failures.iter().map(|&failure| failure.to_owned()).collect())
}
