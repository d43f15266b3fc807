use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::error::ReconnectError;
use super::supervisor::Connector;
use super::{Handle, Reconnecting, State};
use crate::core::classify::Classifier;
use crate::core::policy::Policy;
use crate::driver::long_lived::Connection;

/// Without a timeout, connecting to an unresponsive peer would hang forever.
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The options for a [`Reconnecting`]: backoff, connect timeout and retry limit.
///
/// ```
/// use retry_runtime::{Policy, Redial};
/// use std::time::Duration;
///
/// let redial = Redial::new().policy(Policy::new().cap(Duration::from_secs(30))).max_redials(20);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias("reconnect options", "reconnect policy"))]
pub struct Redial {
    policy: Policy,
    max_redials: u32,
}

impl Redial {
    /// Creates options with the default [`Policy`], a connect timeout of 10 s and unlimited reconnection attempts.
    pub const fn new() -> Self {
        Self { policy: Policy::new(), max_redials: u32::MAX }
    }

    /// Sets the delays, the hooks and the connect timeout. The `max`, deadline, budget and `Health` of `policy` apply
    /// only to the first connection, so that changing a delay does not also limit reconnection attempts.
    pub const fn policy(mut self, policy: Policy) -> Self {
        self.policy = policy;
        self
    }

    /// Gives up after `redials` consecutive failed reconnection attempts.
    pub const fn max_redials(mut self, redials: u32) -> Self {
        self.max_redials = redials;
        self
    }

    /// Opens the first connection with `open`, and spawns a task that reconnects whenever the connection is lost.
    ///
    /// # Errors
    /// Returns [`ReconnectError::Rejected`] for a permanent error, or [`ReconnectError::Exhausted`] at a retry limit.
    /// # Cancel safety
    /// Dropping the future drops the pending `open` future, and leaves no task running.
    pub async fn connect<C, F, E>(
        self,
        classifier: impl Classifier + Send + Sync + 'static,
        mut open: impl FnMut() -> F + Send + 'static,
    ) -> Result<Reconnecting<C>, ReconnectError>
    where
        C: Connection,
        F: Future<Output = Result<C, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        let mut connector = Connector {
            classifier: Box::new(classifier),
            timeout: self.policy.attempt_timeout().unwrap_or(DEFAULT_CONNECT_TIMEOUT),
            open: Box::new(move || {
                let connecting = open();
                Box::pin(async { connecting.await.map_err(Into::into) })
            }),
        };
        let connection = Arc::new(connector.connect(&self.policy, None).await?);

        let (sender, state) = watch::channel(State::Up(Arc::downgrade(&connection)));
        let callbacks = Arc::default();
        let policy = self.policy.with_only_retry_limit(self.max_redials);
        let supervisor = tokio::spawn(connector.supervise(connection, policy, sender, Arc::clone(&callbacks)));
        Ok(super::Reconnecting(Arc::new(Handle { state, callbacks, supervisor: Some(supervisor).into() })))
    }
}

impl Default for Redial {
    fn default() -> Self {
        Self::new()
    }
}
