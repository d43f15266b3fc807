//! The task that reconnects, so that all callers share each connection attempt.

use std::sync::Arc;
use std::time::Duration;

use futures_core::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::timeout;

use super::State;
use super::callbacks::Callbacks;
use super::error::ReconnectError;
use crate::adapters;
use crate::call::rules::{ErrorType, Rules};
use crate::call::{Call, retry_loop};
use crate::core::classify::{Classifier, classify, find_mark};
use crate::core::decision::{FailureContext, Pacing};
use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::failure::CallSite;
use crate::core::policy::Policy;
use crate::core::verdict::Verdict;
use crate::core::{BoxError, DynError, create_timeout_error};
use crate::driver::long_lived::Connection;

pub(super) static SITE: CallSite = CallSite::internal("Reconnecting");

pub(super) struct Connector<C> {
    pub(super) open: Box<dyn FnMut() -> BoxFuture<'static, Result<C, BoxError>> + Send>,
    pub(super) classifier: Box<dyn Classifier + Send + Sync>,
    pub(super) timeout: Duration,
}

impl<C: Connection> Connector<C> {
    pub(super) async fn supervise(
        mut self,
        mut connection: Arc<C>,
        policy: Policy,
        state: watch::Sender<State<C>>,
        callbacks: Arc<Callbacks>,
    ) {
        let error = loop {
            let cause = connection.lost().await;
            drop(connection);
            state.send_replace(State::Reconnecting);
            callbacks.disconnect.invoke("on_disconnect", |callback| callback(&*cause));

            connection = match self.connect(&policy, Some(cause)).await {
                Ok(connection) => Arc::new(connection),
                Err(error) => break error,
            };
            // Run the callbacks first, so that their effects are visible when `get` returns.
            callbacks.reconnect.invoke("on_reconnect", |callback| callback());
            state.send_replace(State::Up(Arc::downgrade(&connection)));
        };
        callbacks.aborted.invoke("on_reconnect_aborted", |callback| match &error {
            ReconnectError::Rejected(cause) => callback(&**cause),
            exhausted => callback(exhausted),
        });
        state.send_replace(State::Aborted(error));
    }

    /// Retries until a connection opens or `policy` gives up. `cause`, the disconnection error, counts as the first
    /// failure, so that reconnecting starts with a delay even if the peer closes each connection at once.
    pub(super) async fn connect(&mut self, policy: &Policy, mut cause: Option<BoxError>) -> Result<C, ReconnectError> {
        let pacing = if cause.is_some() { Pacing::Reconnect } else { Pacing::Policy };
        let result = retry_loop!(
            policy,
            call = Call::new(policy),
            {
                let result = match cause.take() {
                    Some(cause) => Err((cause, Some(Verdict::INTERRUPTED))),
                    None => match timeout(self.timeout, (self.open)()).await {
                        Ok(result) => result.map_err(|error| (error, None)),
                        Err(_) => Err((create_timeout_error().into(), Some(Verdict::INTERRUPTED))),
                    },
                };
                let result = result.map_err(|(error, verdict)| {
                    // Connecting runs no statement, so a timeout means that the server is unreachable.
                    let diagnosis = adapters::diagnose(&*error).map(|diagnosis| match diagnosis.is_timeout() {
                        true => Diagnosis::timed_out(Condition::Unreachable),
                        false => diagnosis,
                    });
                    let verdict =
                        verdict.unwrap_or_else(|| self.classify_error(&*error, Condition::from_diagnosis(&diagnosis)));
                    *call.context() =
                        FailureContext { verdict: Some(verdict), diagnosis, pacing, ..FailureContext::default() };
                    (error, verdict)
                });
                call.end_attempt(Some(result))
            },
            |_| Rules::new(&SITE, ErrorType::new(|(error, _): &(BoxError, _)| Some(&**error))),
        );
        result.map_err(|(error, verdict)| match verdict.is_retryable() {
            true => ReconnectError::Exhausted(error.into()),
            false => ReconnectError::Rejected(error.into()),
        })
    }

    /// Classifies a connect error. Unrecognized and temporary errors are retried; only known permanent ones are not.
    fn classify_error(&self, error: &DynError, condition: Condition) -> Verdict {
        let verdict = classify(error, |node: &DynError| self.classifier.classify(node));
        let is_temporary =
            find_mark(error).is_none() && (condition.needs_new_connection() || condition == Condition::Temporary);
        let should_retry = verdict.is(Verdict::UNKNOWN) || (verdict.is(Verdict::PERMANENT) && is_temporary);
        if should_retry { Verdict::UNAVAILABLE } else { verdict }
    }
}
