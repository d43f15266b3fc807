//! Helpers for your own tests. Each affects only the future that it wraps, not parallel tests or spawned tasks.

use crate::core::scope::{SimulatedCommit, WithMode};
use crate::core::verdict::Verdict;

/// Runs every retried body inside `future` twice, as a lost reply would. The test's assertions can then detect a hidden
/// `INSERT`, a trigger, or a `DELETE` that matches no rows the second time.
///
/// The second result is returned. As in production, a transaction's first run is rolled back, and a body that called a
/// `#[non_idempotent]` function is not run again.
///
/// # Errors
/// Returns the errors of `future`.
/// # Cancel safety
/// Cancel safe if `future` is.
///
/// ```
/// use retry_runtime::{retry_transient, testing};
/// use std::cell::Cell;
///
/// #[retry_transient(classify = io)]
/// async fn visit(visits: &Cell<u32>) -> std::io::Result<()> {
///     visits.set(visits.get() + 1);
///     Ok(())
/// }
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let visits = Cell::new(0);
/// testing::replayed(visit(&visits)).await.unwrap();
/// assert_eq!(visits.get(), 2, "`visit` is not safe to retry");
/// # }
/// ```
pub fn replayed<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    WithMode::new(future.into_future(), |mode| mode.replayed = true)
}

/// Skips the delays between attempts inside `future`, for tests that cannot pause the clock.
///
/// Hooks and events still report the computed delay. Deadlines and timeouts still use the clock.
///
/// # Errors
/// Returns the errors of `future`.
/// # Cancel safety
/// Cancel safe if `future` is.
pub fn without_waits<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    WithMode::new(future.into_future(), |mode| mode.without_waits = true)
}

/// Simulates a lost reply to COMMIT: each transaction inside `future` commits, but reports an unknown outcome.
///
/// # Errors
/// Each transaction fails with [`CommitUnknown`](crate::CommitUnknown), unless it is `read_only`.
/// # Cancel safety
/// Cancel safe if `future` is.
pub fn commit_unknown<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    WithMode::new(future.into_future(), |mode| mode.commit = SimulatedCommit::UnknownAndApplied)
}

/// Simulates a lost COMMIT: each transaction inside `future` rolls back, but reports an unknown outcome.
///
/// # Errors
/// The same as [`commit_unknown`]. Callers cannot distinguish the two cases, and must handle both.
/// # Cancel safety
/// Cancel safe if `future` is.
pub fn commit_unknown_and_lost<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    WithMode::new(future.into_future(), |mode| mode.commit = SimulatedCommit::UnknownAndLost)
}

/// Commits each transaction inside `future`, discards the reply to its COMMIT, and runs the real recovery.
///
/// # Errors
/// Returns the errors of `future`. A transaction succeeds unless the status of a commit cannot be queried, as on MySQL
/// without a ledger.
/// # Cancel safety
/// Cancel safe if `future` is.
pub fn lose_commit_reply<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    WithMode::new(future.into_future(), |mode| mode.commit = SimulatedCommit::ReplyLost)
}

/// Rolls back the first attempt of each transaction inside `future`, as if its COMMIT had never arrived, and runs the
/// real recovery. That retries the body.
///
/// # Errors
/// The same as [`lose_commit_reply`].
/// # Cancel safety
/// Cancel safe if `future` is.
pub fn lose_commit<F: IntoFuture>(future: F) -> impl Future<Output = F::Output> {
    WithMode::new(future.into_future(), |mode| mode.commit = SimulatedCommit::RequestLost)
}

/// Makes the first `count` attempts of each retried call inside `future` fail with `verdict`, without running its body.
/// Calls inside a transaction's body are not affected.
///
/// # Errors
/// A call that gives up returns the injected error, which is an `io::Error` converted to its error type.
/// # Panics
/// Panics if a call's error type cannot be made from an `io::Error` or from a driver's error.
/// # Cancel safety
/// Cancel safe if `future` is.
pub fn fail_attempts<F: IntoFuture>(count: u32, verdict: Verdict, future: F) -> impl Future<Output = F::Output> {
    WithMode::new(future.into_future(), move |mode| mode.injected_failures = Some((count, verdict)))
}
