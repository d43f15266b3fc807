//! The ways to learn whether a transaction committed, with one file for each.

pub(super) mod ledger;
pub(super) mod session_marker;
mod transaction_id;

use self::session_marker::SessionMarker;
use super::status::CommitStatus;
use crate::dialects::ledger::{LedgerEntry, LockHolder};
use crate::dialects::postgres::transaction_id::TransactionId;
use crate::dialects::session::{StatementError, StatementRunner};

#[derive(Clone, Default)]
pub(super) enum CommitResolver {
    TransactionId(TransactionId),
    Ledger(LedgerEntry, LockHolder),
    /// It works only on the transaction's own connection.
    SessionMarker(SessionMarker),
    /// The status cannot be learned.
    #[default]
    None,
}

impl CommitResolver {
    pub(super) fn transaction_id(&self) -> Option<TransactionId> {
        if let Self::TransactionId(id) = self { Some(*id) } else { None }
    }

    /// Queries the status once. On a server, a commit counts only once the query's own transaction has committed.
    pub(super) async fn query_status(
        &self,
        runner: StatementRunner<'_>,
        attempt_number: u32,
    ) -> Result<CommitStatus, StatementError> {
        match self {
            Self::TransactionId(id) => transaction_id::query_status(runner, id, attempt_number).await,
            Self::Ledger(entry, holder) => ledger::query_status(runner, entry, *holder).await,
            Self::SessionMarker(marker) => marker.query_status(runner, attempt_number).await,
            Self::None => Ok(CommitStatus::CANNOT_QUERY),
        }
    }
}
