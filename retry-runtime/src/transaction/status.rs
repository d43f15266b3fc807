use crate::dialects::ledger::LedgerRow;

/// What is known of a call's work.
#[cfg_attr(test, derive(Debug))]
pub(super) enum CommitStatus {
    Committed {
        attempt_number: u32,
    },
    /// Another call with the same idempotency key committed it.
    CommittedByDuplicate(LedgerRow),
    Aborted,
    /// The ledger's row is absent on a server other than the attempt's, which may be stale. The row's primary key makes
    /// another attempt safe, but a plain error would be a guess.
    AbsentOnOtherServer,
    InProgress,
    /// No server that can know has been reached.
    Inconclusive,
    /// No further query can tell, for this reason.
    Unknown(&'static str),
}

impl CommitStatus {
    pub(super) const CANNOT_QUERY: Self =
        Self::Unknown("the server cannot report a commit's status, or not to this role");

    pub(super) fn is_committed(&self) -> bool {
        matches!(self, Self::Committed { .. } | Self::CommittedByDuplicate(_))
    }

    /// Whether another query could give a different status.
    pub(super) fn is_transient(&self) -> bool {
        matches!(self, Self::InProgress | Self::Inconclusive)
    }

    /// Returns the reason for `CommitUnknown`, if this is the last status that a call learns.
    pub(super) fn get_unknown_reason(&self) -> Option<&'static str> {
        match self {
            Self::InProgress => Some("the transaction is still in progress"),
            Self::Inconclusive => Some("no primary could be queried in time"),
            Self::Unknown(reason) => Some(reason),
            _ => None,
        }
    }
}
