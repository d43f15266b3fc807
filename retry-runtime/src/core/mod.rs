//! Policies, verdicts and the retry decision, independent of any driver or database.

pub(crate) mod backoff;
pub(crate) mod budget;
pub(crate) mod chain;
pub(crate) mod classify;
pub(crate) mod combinators;
#[cfg(feature = "serde")]
mod configuration;
pub(crate) mod decision;
pub(crate) mod diagnosis;
pub(crate) mod event;
pub(crate) mod failure;
pub(crate) mod health;
pub(crate) mod marked;
pub(crate) mod policy;
pub(crate) mod run_to_completion;
pub(crate) mod scope;
pub(crate) mod shutdown;
pub(crate) mod timer;
pub(crate) mod verdict;

/// The error type that `Error::source` returns.
pub(crate) type DynError = dyn std::error::Error + 'static;

/// An owned error that can be sent between threads.
pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Locks `mutex`, ignoring poisoning. No user code may run while it is locked.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Creates the error for an attempt or an internal statement that timed out.
pub(crate) fn create_timeout_error() -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::TimedOut, "the attempt timed out")
}
