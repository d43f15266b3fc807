//! Retries [reqwest] requests, without applying a POST twice.
//!
//! ```no_run
//! use retry_runtime::{Policy, http::RequestBuilderExt};
//!
//! # async fn example(client: reqwest::Client, url: &str, order_id: u64) -> reqwest::Result<()> {
//! let orders = client.get(url).send_with_retry(Policy::new()).await?;
//! let created = client.post(url).idempotency_key(order_id).send_with_retry(Policy::new()).await?;
//! # Ok(()) }
//! ```
//!
//! | Request | Retried after |
//! |---|---|
//! | an idempotent method, or any with an `Idempotency-Key` | no connection, a broken one, a timeout, 408, 429, 502, 503, 504 |
//! | any other, such as a POST | no connection, `REFUSED_STREAM`, a clean `GOAWAY`, 408, 429; but never after a redirect |
//! | one with a streaming body | nothing |
//!
//! `Retry-After` sets the minimum delay. A request with a key is also retried after a 409 that has a `Retry-After`, or
//! that follows an attempt which the server may still be processing.

mod key;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
mod redirects;
mod retry_after;
mod send;

use std::fmt::Display;

use reqwest::{Client, Request, RequestBuilder, Response};

#[cfg(feature = "reqwest-middleware")]
pub use self::middleware::RetryMiddleware;
use self::send::Transport;
use crate::core::failure::CallSite;
use crate::core::policy::Policy;

static SITE: CallSite = CallSite::internal("send_with_retry");

/// Adds retries and idempotency keys to the request builders of reqwest and reqwest-middleware.
pub trait RequestBuilderExt: sealed::Sealed + Sized {
    /// The error type of the builder's own `send`.
    type Error;

    /// Sets the `Idempotency-Key` header, which lets a POST or a PATCH be retried like a GET. Use it only with a server
    /// that applies each key once.
    ///
    /// `key` must be printable ASCII, and not blank. Otherwise nothing is sent, and sending returns a builder error.
    #[must_use]
    fn idempotency_key(self, key: impl Display) -> Self;

    /// Sends the request until it gets a response that is [not retried](self) or `policy` gives up, and returns the last
    /// response, whatever its status. An attempt ends when the response's headers arrive.
    ///
    /// # Errors
    /// Returns the last attempt's error if it got no response. If it exceeded [`Policy::timeout`], the error's
    /// `is_timeout` is `true`.
    /// # Cancel safety
    /// Dropping the future drops the running attempt and starts no other. The server may still apply that attempt.
    fn send_with_retry(self, policy: Policy) -> impl Future<Output = Result<Response, Self::Error>> + Send;
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for reqwest::RequestBuilder {}
    #[cfg(feature = "reqwest-middleware")]
    impl Sealed for reqwest_middleware::RequestBuilder {}
}

impl RequestBuilderExt for RequestBuilder {
    type Error = reqwest::Error;

    fn idempotency_key(self, key: impl Display) -> Self {
        match key::create_header(&key) {
            Ok(header) => self.headers(header),
            Err(invalid_key) => self.query(&invalid_key),
        }
    }

    async fn send_with_retry(self, policy: Policy) -> reqwest::Result<Response> {
        let (client, request) = self.build_split();
        send::send_with_retry(client, request?, &policy, &SITE).await
    }
}

impl Transport for Client {
    type Error = reqwest::Error;

    fn send(&mut self, request: Request) -> impl Future<Output = reqwest::Result<Response>> + Send {
        self.execute(request)
    }
}
