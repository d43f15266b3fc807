//! How far an attempt got.

use super::status::CommitStatus;
use crate::connection::state::ConnectionState;
use crate::core::diagnosis::{Condition, Diagnosis};
use crate::dialects::ledger::LedgerEntry;
use crate::dialects::session::StatementError;

pub(super) enum Outcome<T, E> {
    Committed(T),
    /// COMMIT was sent, and its reply proves nothing.
    InDoubt(T, StatementError),
    /// No COMMIT of this attempt took effect.
    Failed(Cause<E>, Rollback),
    /// Nothing was committed, and the attempt is repeated without counting as a retry.
    Repeat(ConnectionState),
    /// The ledger's row may exist, or another transaction may be inserting it.
    RowConflict(LedgerEntry, StatementError),
    /// An earlier attempt, or a duplicate request, has turned out to have committed.
    AlreadyCommitted(CommitStatus),
    /// A `testing` helper requires `CommitUnknown`.
    SimulatedUnknown(ConnectionState),
}

pub(super) enum Cause<E> {
    Body(E, Option<Diagnosis>),
    Statement(StatementError),
    QueueTimeout,
    DuplicateTimeout,
}

/// What is known of the work of a transaction that the attempt did not commit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rollback {
    /// All of it was undone, or there was none.
    Confirmed(ConnectionState),
    /// The server has yet to confirm that. The session may be orphaned, and the body may have committed.
    Unconfirmed(ConnectionState),
    /// The server no longer shows the transaction, although its connection reported nothing.
    SessionGone,
    /// The body ended the transaction, or wrote something that cannot be rolled back.
    Incomplete,
}

impl<T, E> Outcome<T, E> {
    /// An internal statement failed before BEGIN.
    pub(super) fn not_begun(error: StatementError) -> Self {
        let state = ConnectionState::after(&error);
        Self::Failed(Cause::Statement(error), Rollback::Confirmed(state))
    }

    /// The transaction failed, and nothing more is sent on its connection.
    pub(super) fn abandoned(error: StatementError) -> Self {
        let state = ConnectionState::after(&error);
        Self::Failed(Cause::Statement(error), Rollback::Unconfirmed(state))
    }
}

impl<E> Cause<E> {
    pub(super) fn diagnosis(&self) -> Option<&Diagnosis> {
        match self {
            Self::Body(_, diagnosis) => diagnosis.as_ref(),
            Self::Statement(error) => error.diagnosis.as_ref(),
            Self::QueueTimeout | Self::DuplicateTimeout => None,
        }
    }

    pub(super) fn condition(&self) -> Condition {
        self.diagnosis().map_or(Condition::Other, |diagnosis| diagnosis.condition)
    }
}
