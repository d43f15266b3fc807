use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_core::future::BoxFuture;

use super::connection::Connection;

/// A cheap handle to a pool of connections.
pub trait Pool: Clone + Send + Sync + 'static {
    /// The type of its connections.
    type Connection: Connection;

    /// A connection together with its pool slot.
    type Lease: Send + 'static;

    /// The error of acquiring or opening a connection.
    type Error: Error + Send + Sync + 'static;

    /// Whether [`discard`](Self::discard) closes the session. If `false`, no session setting is changed, so on MySQL
    /// a statement that the body sends after a deadlock commits by itself.
    const CAN_DISCARD: bool = true;

    /// Whether [`lend`](Self::lend) retries a refused connection with its own backoff. A call with a
    /// [`Health`](crate::Health) then opens a dedicated connection to detect the outage.
    const RETRIES_CONNECTING: bool = false;

    /// Acquires a connection.
    ///
    /// # Errors
    ///
    /// Fails if no connection can be opened, or if the pool's own timeout elapses.
    ///
    /// # Cancel safety
    ///
    /// It must be cancel safe: dropping the future must not leak a pool slot.
    #[doc(alias = "acquire")]
    fn lend(&self) -> impl Future<Output = Result<Self::Lease, Self::Error>> + Send;

    /// The connection of a lease.
    fn connection(lease: &mut Self::Lease) -> &mut Self::Connection;

    /// Closes a connection and frees its slot. The connection may be unresponsive, so this must not block.
    fn discard(lease: Self::Lease);

    /// Closes the idle connections, which may lead to a demoted primary. It must be cancel safe.
    fn discard_idle(&self) -> impl Future<Output = ()> + Send;

    /// Opens a dedicated connection, which neither occupies a pool slot nor waits for one.
    ///
    /// A lost COMMIT's status is queried on it, since the pool may be full of callers that wait for that
    /// transaction's locks.
    ///
    /// # Errors
    ///
    /// Fails if the server is unreachable or refuses the login.
    ///
    /// # Cancel safety
    ///
    /// It must be cancel safe.
    #[doc(alias = "connect")]
    fn dial(&self) -> impl Future<Output = Result<Self::Connection, Self::Error>> + Send;

    /// Releases a healthy connection. A pool that tests it on release must finish within `timeout`.
    #[doc(alias = "release")]
    fn give_back(lease: Self::Lease, timeout: Duration) {
        let _ = timeout;
        drop(lease);
    }

    /// The number of free pool slots.
    ///
    /// With it, a [`lend`](Self::lend) that hangs after it has a slot is abandoned. Provide it only if `lend` takes
    /// a free slot at its first poll, and wakes a queued caller only to give it one.
    fn free_places(&self) -> Option<usize> {
        None
    }

    /// The pool's own error for a wait that took too long, if it has one.
    fn wait_timed_out() -> Option<Self::Error> {
        None
    }

    // The remaining items are internal.

    /// Acquires a connection for status queries, unless that would mean queueing.
    #[doc(hidden)]
    fn lend_for_recovery(&self) -> BoxFuture<'_, Option<Self::Lease>> {
        Box::pin(async { if self.free_places() == Some(0) { None } else { self.lend().await.ok() } })
    }

    #[doc(hidden)]
    fn downgrade(&self) -> Option<WeakPool> {
        None
    }
}

/// Identifies a pool without keeping it open.
pub struct WeakPool {
    pub(crate) address: usize,
    /// Keeps the address from being reused.
    _handle: Box<dyn Send + Sync>,
}

impl WeakPool {
    /// `handle` must keep the allocation of `target`.
    pub(crate) fn new<T: ?Sized>(target: &T, handle: impl Send + Sync + 'static) -> Self {
        Self { address: std::ptr::from_ref(target).addr(), _handle: Box::new(handle) }
    }

    /// Identifies the pool whose clones share `shared`.
    pub fn from_arc<T: ?Sized + Send + Sync + 'static>(shared: &Arc<T>) -> Self {
        Self::new(&**shared, Arc::downgrade(shared))
    }
}
