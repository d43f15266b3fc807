//! The same retries for a client of reqwest-middleware.

use std::fmt::Display;
use std::mem;

use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientWithMiddleware, Error, Middleware, Next, RequestBuilder, Result};

use super::send::{Transport, send_with_retry};
use super::{RequestBuilderExt, key};
use crate::core::failure::CallSite;
use crate::core::policy::Policy;

static SITE: CallSite = CallSite::internal("RetryMiddleware");

/// Retries every request of a client, by the [same rules](super) as [`RequestBuilderExt::send_with_retry`].
///
/// The middleware that is added after it runs once for each attempt.
///
/// ```
/// use retry_runtime::{Policy, http::RetryMiddleware};
///
/// let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
///     .with(RetryMiddleware::new(Policy::new()))
///     .build();
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[doc(alias = "RetryTransientMiddleware")]
pub struct RetryMiddleware(Policy);

impl RetryMiddleware {
    /// Creates a middleware that retries within the limits of `policy`.
    pub const fn new(policy: Policy) -> Self {
        Self(policy)
    }
}

#[async_trait::async_trait]
impl Middleware for RetryMiddleware {
    async fn handle(&self, request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        send_with_retry((next, extensions), request, &self.0, &SITE).await
    }
}

impl Transport for (Next<'_>, &mut Extensions) {
    type Error = Error;

    fn send(&mut self, request: Request) -> impl Future<Output = Result<Response>> + Send {
        self.0.clone().run(request, self.1)
    }
}

impl RequestBuilderExt for RequestBuilder {
    type Error = Error;

    fn idempotency_key(self, key: impl Display) -> Self {
        match key::create_header(&key) {
            Ok(header) => self.headers(header),
            Err(invalid_key) => self.query(&invalid_key),
        }
    }

    async fn send_with_retry(mut self, policy: Policy) -> Result<Response> {
        let extensions = mem::take(self.extensions());
        let (client, request) = self.build_split();
        send_with_retry((client, extensions), request?, &policy, &super::SITE).await
    }
}

impl Transport for (ClientWithMiddleware, Extensions) {
    type Error = Error;

    fn send(&mut self, request: Request) -> impl Future<Output = Result<Response>> + Send {
        self.0.execute_with_extensions(request, &mut self.1)
    }
}
