//! Calls a user's handler, without its types.

use std::any::Any;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::Poll;

use super::message::{Delivery, Message, get_call_site};
use crate::call::error_types::AsDyn;
use crate::core::failure::CallSite;
use crate::core::{BoxError, DynError};
use crate::driver::BoxFuture;

type HandlerResult = Result<(), HandlerError>;

pub(super) struct Handler {
    pub(super) site: &'static CallSite,
    start: Box<dyn Fn(String, Delivery) -> BoxFuture<'static, HandlerResult> + Send + Sync>,
}

impl Handler {
    pub(super) fn new<M: Message, E: AsDyn<Via> + Send, Via, F: Future<Output = Result<(), E>> + Send + 'static>(
        handler: impl Fn(M, Delivery) -> F + Send + Sync + 'static,
    ) -> Self {
        let start = move |payload: String, delivery| -> BoxFuture<'static, HandlerResult> {
            let future = serde_json::from_str(&payload).map(|message| handler(message, delivery));
            Box::pin(async move {
                let future =
                    future.map_err(|error| HandlerError::other(format!("the payload does not decode: {error}")))?;
                future.await.map_err(HandlerError::new)
            })
        };
        Self { site: get_call_site::<M>(), start: Box::new(start) }
    }

    /// Returns a panic as an error.
    pub(super) async fn call(&self, payload: String, delivery: Delivery) -> HandlerResult {
        let mut future = pin!(async { (self.start)(payload, delivery).await });
        poll_fn(|cx| {
            catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(cx))).unwrap_or_else(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                Poll::Ready(Err(HandlerError::other(format!("the handler panicked: {}", text.unwrap_or("no message")))))
            })
        })
        .await
    }
}

/// An error of any type that a classifier can inspect. Boxing it as a `dyn Error` would hide the type in an `anyhow::Error`.
pub(super) struct HandlerError {
    error: Box<dyn Any + Send>,
    as_dyn: fn(&dyn Any) -> Option<&DynError>,
}

impl HandlerError {
    fn new<E: AsDyn<Via> + Send, Via>(error: E) -> Self {
        Self { error: Box::new(error), as_dyn: |error| error.downcast_ref::<E>()?.as_dyn() }
    }

    pub(super) fn other(error: impl Into<BoxError>) -> Self {
        Self::new::<BoxError, _>(error.into())
    }

    pub(super) fn as_dyn(&self) -> Option<&DynError> {
        (self.as_dyn)(&*self.error)
    }
}
