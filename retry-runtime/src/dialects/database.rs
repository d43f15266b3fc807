//! The parts of the commit protocol that differ between databases.

use std::future::ready;

use super::ledger::{LedgerDialect, LedgerEntry};
use super::outbox::OutboxDialect;
use super::session::{Reply, SessionId, SessionStatus, StatementError, StatementRunner};
use super::sql::{Begin, Settings, Sql};
use super::table::TableDialect;
use crate::core::diagnosis::{Condition, Diagnosis};

/// One attempt's transaction.
pub(crate) struct Attempt {
    pub(crate) settings: Settings,
    /// A random key for the lock that identifies its session.
    pub(crate) lock_key: u64,
    pub(crate) ledger_entry: Option<LedgerEntry>,
    /// The rows of [`BeginScript::query`], once they have arrived.
    pub(crate) start_rows: Vec<String>,
}

/// The statements that precede the body.
pub(crate) struct BeginScript {
    pub(crate) begin: Begin,
    /// Sent after `begin`, unless it is empty.
    pub(crate) query: Sql<'static>,
}

/// The statements that end a successful attempt.
pub(crate) struct CommitScript {
    /// Fails if the transaction is aborted or is not the one that the attempt began.
    pub(crate) check: String,
    pub(crate) commit: CommitStatement,
}

pub(crate) enum CommitStatement {
    /// The driver's own COMMIT, once the check has had its reply.
    AfterCheck,
    /// A plain COMMIT, which may share the check's round trip.
    WithCheck,
    /// This text, which follows the check in the same message and replaces the driver's COMMIT.
    Text(String),
}

/// What the status of a COMMIT can be learned from when there is no ledger.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StatusSource {
    TransactionId,
    /// A number that COMMIT leaves in its session, and that this query reads.
    SessionMarker(&'static str),
}

/// One database's implementation of the commit protocol.
pub(crate) trait Database: TableDialect + OutboxDialect {
    fn ledger(&self) -> &'static dyn LedgerDialect;

    fn status_source(&self) -> StatusSource;

    /// Whether the database runs in this process. It then loses no reply, has no read-only transactions, and can be
    /// destroyed by closing a connection.
    fn is_embedded(&self) -> bool {
        false
    }

    /// Whether the ledger's row and the transaction's ID must wait until the body has run.
    fn defers_queries(&self, _: &Settings) -> bool {
        false
    }

    fn build_begin(&self, attempt: &Attempt) -> BeginScript;

    /// `marker` is the number for [`StatusSource::SessionMarker`].
    fn build_commit(&self, attempt: &Attempt, marker: i32) -> CommitScript;

    /// Whether a refused COMMIT ends the transaction and leaves the session as it was before BEGIN.
    fn does_refused_commit_roll_back(&self) -> bool {
        false
    }

    /// Rolls back the body's work, leaving a transaction open. Returns `false` unless all of the work was undone.
    /// `cause` is the error that failed the attempt.
    fn undo_body<'a>(
        &self,
        tx: StatementRunner<'a>,
        attempt: &'a Attempt,
        cause: Option<&'a Diagnosis>,
    ) -> Reply<'a, bool>;

    /// Saves what [`undo_body`](Self::undo_body) needs to know about the latest error, before a savepoint's rollback.
    fn record_failure_sql(&self) -> Option<Sql<'static>> {
        None
    }

    /// Rolls back and restores the session's settings, if the driver's own ROLLBACK is not enough.
    fn rollback_sql(&self) -> Option<Sql<'static>> {
        None
    }

    /// Opens a transaction unless one is open, if a ROLLBACK outside of one would fail.
    fn reopen_sql(&self) -> Option<Sql<'static>> {
        None
    }

    /// Begins the transaction that a status query or [`query_session`](Self::query_session) must run in, if any.
    fn begin_status_sql(&self) -> Option<Sql<'static>> {
        None
    }

    fn identify_session(&self, _: &Attempt) -> Option<SessionId> {
        None
    }

    fn query_session<'a>(&self, _: StatementRunner<'a>, _: &'a SessionId) -> Reply<'a, SessionStatus> {
        Box::pin(ready(Ok(SessionStatus::Unknown)))
    }

    /// Terminates the session unless it is running COMMIT, and returns whether it did.
    fn terminate_session<'a>(&self, _: StatementRunner<'a>, _: &'a SessionId) -> Reply<'a, bool> {
        Box::pin(ready(Ok(false)))
    }
}

impl dyn Database {
    pub(crate) async fn begin_status_transaction(
        &self,
        runner: &mut StatementRunner<'_>,
    ) -> Result<(), StatementError> {
        let Some(begin) = self.begin_status_sql() else { return Ok(()) };
        runner.run(begin).await.map(drop)
    }

    /// Commits, which waits for a synchronous standby if the transaction wrote. A failed one is rolled back.
    pub(crate) async fn end_status_transaction(&self, runner: &mut StatementRunner<'_>) -> Result<(), StatementError> {
        let Some(_) = self.begin_status_sql() else { return Ok(()) };
        runner.fetch_replicated_row(Sql::commands("END TRANSACTION")).await.map(drop)
    }
}

/// The reply to a statement that fails outside the attempt's transaction.
pub(super) enum Probe {
    Row(String),
    NoTransaction,
    /// The server refuses the statement.
    Unsupported,
    UnrecognisedError,
}

/// It takes up to `try_count` tries, because a driver can report an abandoned statement's error to the next one.
pub(super) async fn probe_transaction(
    tx: &mut StatementRunner<'_>,
    sql: Sql<'_>,
    try_count: u32,
) -> Result<Probe, StatementError> {
    for _ in 0..try_count {
        match tx.fetch_row(sql).await {
            Ok(row) => return Ok(Probe::Row(row)),
            Err(error) if error.diagnosis.is_none() => return Ok(Probe::UnrecognisedError),
            Err(error) if error.condition() == Condition::NoTransaction => return Ok(Probe::NoTransaction),
            Err(error) if error.verdict().may_have_applied() => return Err(error),
            Err(_) => {}
        }
    }
    Ok(Probe::Unsupported)
}
