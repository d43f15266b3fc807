//! A long-lived connection that is reopened when it is lost.

mod callbacks;
pub(crate) mod error;
pub(crate) mod redial;
mod supervisor;

use std::error::Error;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{Mutex, watch};
use tokio::task::JoinHandle;

use self::callbacks::Callbacks;
use self::error::ReconnectError;
use self::redial::Redial;
use crate::core::classify::Classifier;
use crate::driver::long_lived::Connection;

/// A connection that reconnects with jittered backoff, and reports each state change to callbacks.
///
/// Clones share the connection, and dropping the last clone stops reconnecting. A callback that owns a clone therefore
/// keeps the connection alive until [`close`](Self::close).
///
/// Callbacks run synchronously, and can be added during an outage. A panic in one is caught and logged.
///
/// ```no_run
/// # #[cfg(feature = "lapin")]
/// # async fn example() -> anyhow::Result<()> {
/// use retry_runtime::{Reconnecting, classifiers::amqp};
///
/// let connect = || lapin::Connection::connect("amqp://localhost", Default::default());
/// let broker = Reconnecting::connect(amqp, connect).await?;
/// broker.on_disconnect(|error| eprintln!("degraded: {error}"));
/// broker.on_reconnect(|| eprintln!("healthy"));
/// broker.on_reconnect_aborted(|cause| eprintln!("fatal: {cause}"));
///
/// let channel = broker.get().await?.create_channel().await?;
/// broker.close().await;
/// # Ok(()) }
/// ```
pub struct Reconnecting<C>(Arc<Handle<C>>);

struct Handle<C> {
    state: watch::Receiver<State<C>>,
    callbacks: Arc<Callbacks>,
    /// `None` once closed.
    supervisor: Mutex<Option<JoinHandle<()>>>,
}

/// The supervisor task owns the sender, so a closed channel means that reconnecting has stopped.
enum State<C> {
    /// Weak, so that the connection is dropped with the supervisor task that owns it.
    Up(Weak<C>),
    Reconnecting,
    Aborted(ReconnectError),
}

impl<C> State<C> {
    fn connection(&self) -> Option<Arc<C>> {
        if let Self::Up(connection) = self { connection.upgrade() } else { None }
    }
}

impl<C: Connection> Reconnecting<C> {
    /// Connects with [`Redial`]'s defaults. `open` is called for every connection, so it can run `LISTEN` or setup.
    ///
    /// # Errors
    /// The same as [`Redial::connect`].
    /// # Cancel safety
    /// Dropping the future drops the pending `open` future, and leaves no task running.
    pub async fn connect<F, E>(
        classifier: impl Classifier + Send + Sync + 'static,
        open: impl FnMut() -> F + Send + 'static,
    ) -> Result<Self, ReconnectError>
    where
        F: Future<Output = Result<C, E>> + Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>> + 'static,
    {
        Redial::new().connect(classifier, open).await
    }

    /// Returns the connection. If it is being reopened, waits for the new one.
    ///
    /// # Errors
    /// Returns a [`ReconnectError`] if reconnecting has given up or [`close`](Self::close) was called.
    /// # Cancel safety
    /// Cancel safe. Reconnecting continues on its own task.
    pub async fn get(&self) -> Result<Arc<C>, ReconnectError> {
        if let Some(result) = try_get_connection(&self.0.state) {
            return result;
        }
        let mut state = self.0.state.clone();
        loop {
            state.mark_unchanged();
            if let Some(result) = try_get_connection(&state) {
                return result;
            }
            // If the channel is closed, the next iteration returns `Closed`.
            let _ = state.changed().await;
        }
    }

    /// Calls `callback` with the cause each time the connection is lost, before reconnecting starts.
    pub fn on_disconnect(&self, callback: impl Fn(&(dyn Error + Send + Sync + 'static)) + Send + Sync + 'static) {
        self.0.callbacks.disconnect.add(Arc::new(callback));
    }

    /// Calls `callback` each time reconnecting succeeds.
    pub fn on_reconnect(&self, callback: impl Fn() + Send + Sync + 'static) {
        self.0.callbacks.reconnect.add(Arc::new(callback));
    }

    /// Calls `callback` once if reconnecting gives up, with `open`'s permanent error or [`ReconnectError::Exhausted`].
    pub fn on_reconnect_aborted(
        &self,
        callback: impl Fn(&(dyn Error + Send + Sync + 'static)) + Send + Sync + 'static,
    ) {
        self.0.callbacks.aborted.add(Arc::new(callback));
    }

    /// Stops reconnecting and closes the connection, for every clone. It runs no callback and leaves no task running.
    ///
    /// # Errors
    /// None. If the peer does not acknowledge the close within 5 s, the connection is dropped.
    /// # Cancel safety
    /// Not cancel safe: dropping the future may skip the graceful close, and a second call does not resume it.
    pub async fn close(&self) {
        // An unresponsive peer never completes the close handshake.
        const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
        let mut supervisor = self.0.supervisor.lock().await;
        let Some(task) = supervisor.take() else { return };
        // Keeps the connection alive after the supervisor task ends, so that it can be closed gracefully.
        let _connection = self.0.state.borrow().connection();
        task.abort();
        let _ = task.await;
        self.0.callbacks.clear();
        let Some(connection) = self.0.state.borrow().connection() else { return };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, connection.close()).await;
    }
}

/// Returns the connection or the final error, or `None` while reconnecting is in progress.
fn try_get_connection<C: Connection>(state: &watch::Receiver<State<C>>) -> Option<Result<Arc<C>, ReconnectError>> {
    let closed = state.has_changed().is_err();
    match &*state.borrow() {
        State::Aborted(error) => Some(Err(error.clone())),
        _ if closed => Some(Err(ReconnectError::Closed)),
        state => state.connection().filter(|connection| connection.is_open()).map(Ok),
    }
}

impl<C> Clone for Reconnecting<C> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<C> fmt::Debug for Reconnecting<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reconnecting").finish_non_exhaustive()
    }
}

impl<C> Drop for Handle<C> {
    fn drop(&mut self) {
        // `abort` takes effect at the task's next await, and the task could run a callback before then.
        self.callbacks.clear();
        if let Some(task) = self.supervisor.get_mut() {
            task.abort();
        }
    }
}
