use super::verdict::Verdict;

/// I/O errors use their `ErrorKind` as the code.
const TIMED_OUT: &str = "TimedOut";

/// A driver's classification of one of its errors: the verdict, the error code and the [`Condition`].
#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub(crate) verdict: Verdict,
    pub(crate) code: Option<String>,
    pub(crate) condition: Condition,
}

impl Diagnosis {
    /// Describes an error from the server. `code` is its SQLSTATE or error number.
    pub fn new(verdict: Verdict, code: impl Into<String>, condition: Condition) -> Self {
        Self { verdict, code: Some(code.into()), condition }
    }

    /// Returns the error's verdict.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// Adjusts the condition for a driver that clears its statement cache only by closing the connection.
    #[allow(dead_code, reason = "only some adapters use it")]
    pub(crate) fn with_persistent_cache(mut self) -> Self {
        if self.condition == Condition::StalePlan {
            self.condition = Condition::StaleSession;
        }
        self
    }

    pub(crate) fn timed_out(condition: Condition) -> Self {
        Self::new(Verdict::INTERRUPTED, TIMED_OUT, condition)
    }

    pub(crate) fn is_timeout(&self) -> bool {
        self.code.as_deref() == Some(TIMED_OUT)
    }
}

/// Describes an error that the driver raised itself, such as for a closed connection.
impl From<Verdict> for Diagnosis {
    fn from(verdict: Verdict) -> Self {
        Self { verdict, code: None, condition: Condition::Other }
    }
}

/// The kinds of error that need handling beyond their [`Verdict`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    /// A serialization failure, or a concurrent update of the system catalog.
    Race,
    /// A deadlock or a lock timeout.
    Lock,
    /// A deadlock or a lock timeout on MySQL, which may roll back and run later statements in autocommit mode.
    LockWithImplicitRollback,
    /// A constraint or a trigger rejected the data.
    Rejected,
    /// A cached plan no longer matches the schema.
    StalePlan,
    /// The driver has cached a prepared statement or a type that the session no longer has.
    StaleSession,
    /// The server or a proxy rejected the statement without executing it.
    Refused,
    /// The server is read-only, for example a demoted primary.
    ReadOnly,
    /// An earlier error aborted the transaction.
    Aborted,
    /// No transaction is open, or the open one lacks the savepoint that this crate created.
    NoTransaction,
    /// The server lost its connection to a foreign server.
    ForeignConnectionLost,
    /// The server does not support the statement or function, or the role lacks permission to use it.
    Unsupported,
    /// A temporary state, such as a full disk, that lasts too long for an immediate retry to succeed.
    Temporary,
    /// A timeout caused by an unreachable server, not by a slow statement.
    Unreachable,
    /// The statement must precede the transaction's first query, as `SET TRANSACTION` must.
    SnapshotTaken,
    /// The server is not the one that a ledger last saw.
    ServerChanged,
    /// The transaction has written to a foreign table.
    ForeignWrite,
    /// The pool had no free connection in time. The server may only be busy.
    PoolTimeout,
    /// A previous user of the pooled connection left a transaction open.
    LeakedTransaction,
    /// The server is up, and asks this client to send fewer requests.
    Throttled,
    /// No special handling is needed.
    Other,
}

impl Condition {
    pub(crate) fn from_diagnosis(diagnosis: &Option<Diagnosis>) -> Self {
        diagnosis.as_ref().map_or(Self::Other, |diagnosis| diagnosis.condition)
    }

    /// Whether this connection would fail the same way again, but a new one may not.
    pub(crate) fn needs_new_connection(self) -> bool {
        matches!(self, Self::ReadOnly | Self::StaleSession)
    }

    /// Whether this reply to COMMIT proves a rollback. A cancellation or shutdown error can follow a real commit.
    pub(crate) fn proves_rollback(self) -> bool {
        use Condition::*;
        matches!(
            self,
            Race | Lock | LockWithImplicitRollback | Rejected | Refused | ReadOnly | NoTransaction | ForeignWrite
        )
    }
}
