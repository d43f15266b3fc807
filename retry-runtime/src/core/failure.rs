use std::error::Error;
use std::fmt;
use std::time::Duration;

use super::verdict::Verdict;

/// Identifies the retried function in events and metrics.
#[derive(Debug, PartialEq)]
#[doc(hidden)]
pub struct CallSite {
    pub module: &'static str,
    pub function: &'static str,
}

impl CallSite {
    /// Creates the call site for one of this crate's entry points.
    pub(crate) const fn internal(function: &'static str) -> Self {
        Self { module: "retry_runtime", function }
    }
}

/// A failed attempt and the retry decision, as passed to `on_retry` and `on_give_up`.
///
/// ```
/// use retry_runtime::{Failure, Policy, Reason};
///
/// fn alert(failure: &Failure) {
///     if failure.reason() == Some(Reason::Budget) {
///         eprintln!("{} is shedding retries", failure.function());
///     }
/// }
/// static POLICY: Policy = Policy::new().on_give_up(alert);
/// ```
#[derive(Clone, Copy)]
pub struct Failure<'a> {
    pub(crate) site: &'static CallSite,
    pub(crate) attempt: u32,
    pub(crate) verdict: Verdict,
    pub(crate) decision: Result<Duration, Reason>,
    pub(crate) error: Option<&'a (dyn Error + 'static)>,
    pub(crate) code: Option<&'a str>,
    pub(crate) write: Option<&'static str>,
}

impl<'a> Failure<'a> {
    /// The retried function's name, or else the entry point's, such as `Policy::retry` or `RetryPool`.
    pub fn function(&self) -> &'static str {
        self.site.function
    }

    /// The path of the function's module.
    pub fn module(&self) -> &'static str {
        self.site.module
    }

    /// The number of the attempt that failed, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The error's verdict. It is `INTERRUPTED` for an error that only `when` accepted.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// The delay before the next attempt, or `None` if the call gave up. For a call that waits on a
    /// [`Health`](crate::Health), this is only the minimum delay, and usually zero.
    pub fn wait(&self) -> Option<Duration> {
        self.decision.ok()
    }

    /// Why the call gave up, if it did.
    pub fn reason(&self) -> Option<Reason> {
        self.decision.err()
    }

    /// The error, or `None` if its type cannot be converted to `dyn Error`. Its message may contain row values.
    pub fn error(&self) -> Option<&'a (dyn Error + 'static)> {
        self.error
    }

    /// The SQLSTATE, the MySQL or AMQP number, the gRPC or Redis code, or the kind of I/O error.
    pub fn code(&self) -> Option<&'a str> {
        self.code
    }

    /// The name of the non-idempotent write that the attempt executed, if any.
    pub fn write(&self) -> Option<&'static str> {
        self.write
    }
}

/// Omits the error, whose message may contain row values.
impl fmt::Debug for Failure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure")
            .field("function", &self.function())
            .field("attempt", &self.attempt)
            .field("verdict", &self.verdict.name())
            .field("code", &self.code)
            .field("wait", &self.wait())
            .field("reason", &self.reason())
            .finish_non_exhaustive()
    }
}

/// Why a call gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reason {
    /// The verdict is not retryable: `PERMANENT`, `USER` or `UNKNOWN`.
    Permanent,
    /// The call has made `max` retries, including those of nested calls.
    Attempts,
    /// The next attempt would start after the deadline, or the server was still down at the deadline.
    Deadline,
    /// The server's `Retry-After` exceeds the policy's cap, and the policy has no deadline that allows it.
    RetryAfter,
    /// The [`Budget`](crate::Budget) is empty.
    Budget,
    /// Another attempt could repeat a write, or return rows that the caller has already received.
    Write,
    /// The connection that was passed to the function is lost.
    DeadConnection,
    /// The call was made inside a transaction, which has to be retried as a whole.
    InTransaction,
    /// It could not be determined whether a COMMIT succeeded.
    CommitUnknown,
    /// The policy's [`Shutdown`](crate::Shutdown) is draining.
    Shutdown,
}

impl Reason {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Permanent => "permanent",
            Self::Attempts => "attempts",
            Self::Deadline => "deadline",
            Self::RetryAfter => "retry_after",
            Self::Budget => "budget",
            Self::Write => "write",
            Self::DeadConnection => "dead_connection",
            Self::InTransaction => "in_transaction",
            Self::CommitUnknown => "commit_unknown",
            Self::Shutdown => "shutdown",
        }
    }
}

/// The variant's name in snake case, as in events and metrics.
impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
