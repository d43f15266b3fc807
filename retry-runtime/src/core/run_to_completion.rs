//! Runs driver operations that are not cancel safe.

use std::mem::DropGuard;
use std::thread;

use tokio::runtime::Handle;

/// Awaits `operation`. If this future is dropped, a spawned task completes `operation` and drops its result.
pub(crate) async fn run_to_completion<T: Send + 'static>(operation: impl Future<Output = T> + Send + 'static) -> T {
    let mut guard = DropGuard::new(Box::pin(operation), |operation| {
        if let (Ok(runtime), false) = (Handle::try_current(), thread::panicking()) {
            runtime.spawn(operation);
        }
    });
    let result = guard.as_mut().await;
    drop(DropGuard::dismiss(guard));
    result
}
