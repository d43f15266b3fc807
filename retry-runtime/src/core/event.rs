use std::fmt::Display;
use std::time::Duration;

use super::failure::{CallSite, Failure, Reason};

/// An event for logs and metrics. Observers omit error messages, because a server can quote row values in them.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "each observer reads only some of it")]
pub(crate) enum Event<'a> {
    Failed(&'a Failure<'a>),
    /// A failure after which the call waits for the server. Logged at a lower level, since there may be thousands.
    Queued(&'a Failure<'a>),
    Down {
        health: &'static str,
    },
    Up {
        health: &'static str,
        after: Duration,
    },
    /// A call succeeded after a retry.
    Recovered(&'static CallSite),
    HookPanicked(&'static CallSite, &'static str),
    /// A call was dropped during COMMIT, and no task can take over to run its hooks.
    HooksLost(&'static CallSite),
    /// An attempt has timed out, but keeps running because there is no error to return.
    TimeoutIgnored(&'static CallSite),
    /// The status of a COMMIT whose reply was lost has been learned.
    CommitResolved {
        site: &'static CallSite,
        status: &'static str,
    },
    /// A call found its idempotency key already committed.
    KeyRepeated(&'static CallSite),
    OrphanTerminated(&'static CallSite),
    PruneFailed {
        table: &'a str,
        code: Option<&'a str>,
    },
    MessageEnqueued {
        name: &'static str,
        id: &'a dyn Display,
    },
    MessageDelivered {
        name: &'static str,
    },
    DeadLetter {
        name: &'static str,
        id: &'a dyn Display,
        reason: Reason,
    },
    OutboxMeasured {
        table: &'a str,
        depth: u64,
        oldest_age: Duration,
        dead_letter_count: u64,
    },
    /// A worker's own statement failed.
    OutboxFailed {
        table: &'a str,
        code: Option<&'a str>,
    },
}
