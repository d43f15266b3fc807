//! The errors that only a transaction returns.

use std::error::Error;
use std::fmt;

use crate::call::rules::{AsDynFn, ErrorType};
use crate::core::marked::Mark;
use crate::core::verdict::Verdict;
use crate::core::{BoxError, chain};
use crate::dialects::postgres::transaction_id::TransactionId;

/// The work, or part of it, may have committed, and nothing showed whether it did. It is never retried.
///
/// It is wrapped in the driver's own error, as in `sqlx::Error::Io`, unless the attribute finds that
/// your error type has `From<CommitUnknown>`. [`find`](Self::find) finds it in any chain:
///
/// ```
/// use retry_runtime::CommitUnknown;
///
/// fn report(error: &anyhow::Error) {
///     if let Some(unknown) = CommitUnknown::find(error.as_ref()) {
///         eprintln!("check transaction {:?} by hand: {}", unknown.xid(), unknown.why());
///     }
/// }
/// ```
#[derive(Debug)]
pub struct CommitUnknown {
    why: &'static str,
    transaction_id: Option<TransactionId>,
    /// A copy of this error, which `find` reaches when a transparent wrapper omits this one from the chain. The
    /// copy's source is the verdict, whose source is COMMIT's own error.
    source: BoxError,
}

impl CommitUnknown {
    /// Creates one for a mock to return. It has no transaction ID.
    pub fn new(why: &'static str) -> Self {
        Self::with_cause(why, None, why.into())
    }

    pub(crate) fn with_cause(why: &'static str, transaction_id: Option<TransactionId>, cause: BoxError) -> Self {
        let wrap = |source: BoxError| Self { why, transaction_id, source };
        wrap(wrap(Mark::new(Verdict::UNKNOWN, cause).into()).into())
    }

    /// Looks for one in `error` and its sources.
    pub fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        chain::iter_sources(error).find_map(chain::downcast)
    }

    /// Why the outcome is unknown.
    pub fn why(&self) -> &'static str {
        self.why
    }

    /// The transaction's ID, for `pg_xact_status` or `pg_waldump`. Like `backend_pid` and
    /// `system_identifier`, it is `None` with a ledger, on MySQL, and for a role that may not read it.
    pub fn xid(&self) -> Option<u64> {
        self.transaction_id.map(|transaction_id| transaction_id.xid)
    }

    /// The process that ran the transaction, as the server's log names it.
    pub fn backend_pid(&self) -> Option<i32> {
        self.transaction_id.map(|transaction_id| transaction_id.backend_pid)
    }

    /// The cluster that ran the transaction, as in `pg_control_system()`.
    pub fn system_identifier(&self) -> Option<i64> {
        self.transaction_id.map(|transaction_id| transaction_id.server.system_identifier)
    }
}

impl fmt::Display for CommitUnknown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.source.is::<Self>() {
            return f.write_str("a retry could apply the work twice");
        }
        write!(f, "the outcome of COMMIT is unknown: {}", self.why)?;
        match self.transaction_id {
            Some(TransactionId { xid, backend_pid, .. }) => write!(f, " (transaction {xid}, backend {backend_pid})"),
            None => Ok(()),
        }
    }
}

impl Error for CommitUnknown {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.source)
    }
}

/// An idempotency key was used before with a different request. Nothing was changed.
///
/// It is wrapped in the driver's own error, unless the attribute finds that your error type has `From<KeyReused>`.
/// [`find`](Self::find) finds it in any chain.
#[derive(Debug)]
#[allow(dead_code, unreachable_pub, reason = "only the feature `ledger` exports it")]
pub struct KeyReused {
    /// Like the source of a `CommitUnknown`: a copy of this error, and then the verdict.
    source: BoxError,
}

#[allow(dead_code, unreachable_pub, reason = "only the feature `ledger` exports it")]
impl KeyReused {
    /// Creates one for a mock to return.
    pub fn new() -> Self {
        let wrap = |source: BoxError| Self { source };
        wrap(wrap(Mark::new(Verdict::PERMANENT, "nothing was changed".into()).into()).into())
    }

    /// Looks for one in `error` and its sources.
    pub fn find<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Self> {
        chain::iter_sources(error).find_map(chain::downcast)
    }
}

impl fmt::Display for KeyReused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.source.is::<Self>() {
            true => "this key was already used for another request",
            false => "the stored request differs",
        })
    }
}

impl Default for KeyReused {
    fn default() -> Self {
        Self::new()
    }
}

impl Error for KeyReused {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.source)
    }
}

/// What the function's error type supports.
#[doc(hidden)]
pub struct ErrorConversions<E> {
    pub(super) as_dyn: AsDynFn<E>,
    pub(super) from_commit_unknown: Option<fn(CommitUnknown) -> E>,
    pub(super) from_key_reused: Option<fn(KeyReused) -> E>,
}

impl<E> ErrorConversions<E> {
    pub fn new(
        error_type: ErrorType<E>,
        from_commit_unknown: Option<fn(CommitUnknown) -> E>,
        from_key_reused: Option<fn(KeyReused) -> E>,
    ) -> Self {
        Self { as_dyn: error_type.as_dyn, from_commit_unknown, from_key_reused }
    }
}
