//! Graceful shutdown: ends retry delays, and waits for the work that would be lost if the process exited.

use std::pin::pin;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::{Notify, SetOnce};

use super::lock;

/// Stops the retries of every [`Policy`](crate::Policy) that refers to it, and waits for their transactions.
///
/// ```
/// use retry_runtime::{Policy, Shutdown};
/// use std::time::Duration;
///
/// static SHUTDOWN: Shutdown = Shutdown::new();
/// static POLICY: Policy = Policy::new().shutdown(&SHUTDOWN);
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let unfinished = SHUTDOWN.drain(Duration::from_secs(10)).await;
/// assert!(unfinished.is_empty());
/// # }
/// ```
#[derive(Debug)]
#[doc(alias("graceful", "SIGTERM"))]
pub struct Shutdown {
    started: SetOnce<()>,
    unfinished: Mutex<Unfinished>,
    finished: Notify,
}

/// The work that was still running when [`Shutdown::drain`] returned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unfinished {
    /// Transactions that have not ended. One that has not sent COMMIT is rolled back if the process exits.
    pub transactions: usize,
    /// COMMITs of those transactions that were sent, and whose outcome is not known yet.
    pub commits: usize,
    /// `after_commit` hooks of committed transactions.
    pub hooks: usize,
}

impl Unfinished {
    /// Whether all work has finished.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Shutdown {
    /// Creates a `Shutdown` that has not started.
    pub const fn new() -> Self {
        let unfinished = Mutex::new(Unfinished { transactions: 0, commits: 0, hooks: 0 });
        Self { started: SetOnce::const_new(), unfinished, finished: Notify::const_new() }
    }

    /// Ends every retry delay and every wait for a server, and allows no further retry. Then waits up to `timeout` for
    /// running transactions, commits in doubt and `after_commit` hooks, and returns those that have not finished.
    ///
    /// New calls still make their first attempt. It can be called again, to wait longer.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe. Retries stay disabled after its first poll.
    pub async fn drain(&self, timeout: Duration) -> Unfinished {
        let _ = self.started.set(());
        let wait_for_work = async {
            loop {
                let finished = pin!(self.finished.notified());
                if lock(&self.unfinished).is_empty() {
                    break;
                }
                finished.await;
            }
        };
        let _ = tokio::time::timeout(timeout, wait_for_work).await;
        *lock(&self.unfinished)
    }

    /// Whether [`drain`](Self::drain) has started.
    pub fn is_draining(&self) -> bool {
        self.started.initialized()
    }

    pub(crate) async fn wait_for_drain(&self) {
        self.started.wait().await;
    }

    /// Increments `counter` until the guard is dropped.
    pub(crate) fn track(&'static self, counter: Counter) -> WorkGuard {
        *counter(&mut lock(&self.unfinished)) += 1;
        WorkGuard { shutdown: self, counter }
    }
}

impl Default for Shutdown {
    fn default() -> Self {
        Self::new()
    }
}

/// Selects a field of [`Unfinished`].
type Counter = fn(&mut Unfinished) -> &mut usize;

pub(crate) struct WorkGuard {
    shutdown: &'static Shutdown,
    counter: Counter,
}

impl Drop for WorkGuard {
    fn drop(&mut self) {
        *(self.counter)(&mut lock(&self.shutdown.unfinished)) -= 1;
        if self.shutdown.is_draining() {
            self.shutdown.finished.notify_waiters();
        }
    }
}
