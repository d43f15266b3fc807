//! Runs internal statements without naming a driver, so that the protocol is compiled once.

use std::io;
use std::time::Duration;

use futures_core::future::BoxFuture;

use super::sql::Sql;
use crate::core::decision::Deadline;
use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::marked::Marked;
use crate::core::verdict::Verdict;
use crate::core::{BoxError, chain, create_timeout_error};

/// The pending result of one or more internal statements.
pub(crate) type Reply<'a, T> = BoxFuture<'a, Result<T, StatementError>>;

/// A connection, a transaction or a pool.
pub(crate) trait Session: Send {
    /// Returns the last column of each row, or fails with a timeout at `deadline`.
    fn execute<'a>(&'a mut self, sql: Sql<'a>, deadline: Deadline) -> Reply<'a, Vec<String>>;

    /// Waits until all earlier statements have had their replies, and returns whether they did by `deadline`.
    fn is_responsive(&mut self, deadline: Deadline) -> BoxFuture<'_, bool> {
        // sqlx reports the error of an abandoned statement to the next one.
        Box::pin(async move { self.execute(Sql::PING, deadline).await.err().is_none_or(|error| error.is_rejection()) })
    }

    /// Returns a pooled connection that is in no transaction to its pool. Dropping it would close it instead.
    fn release(self: Box<Self>) {}
}

/// A session together with the deadlines of its statements.
pub(crate) struct StatementRunner<'a> {
    pub(crate) session: &'a mut dyn Session,
    pub(crate) deadline: Deadline,
    /// For a statement that waits for a synchronous standby. If it were abandoned, it would keep waiting on the server.
    pub(crate) replication_deadline: Deadline,
}

impl<'a> StatementRunner<'a> {
    pub(crate) fn new(session: &'a mut dyn Session, deadline: Deadline) -> Self {
        Self { session, deadline, replication_deadline: deadline }
    }

    pub(crate) fn reborrow(&mut self) -> StatementRunner<'_> {
        StatementRunner { session: self.session, ..*self }
    }

    pub(crate) async fn run(&mut self, sql: Sql<'_>) -> Result<Vec<String>, StatementError> {
        self.session.execute(sql, self.deadline).await
    }

    /// Returns the last row, since on some drivers the commands before the query return rows too.
    pub(crate) async fn fetch_row(&mut self, sql: Sql<'_>) -> Result<String, StatementError> {
        Ok(self.run(sql).await?.pop().unwrap_or_default())
    }

    /// Like [`fetch_row`](Self::fetch_row), for a statement that waits for a synchronous standby.
    pub(crate) async fn fetch_replicated_row(&mut self, sql: Sql<'_>) -> Result<String, StatementError> {
        Ok(self.session.execute(sql, self.replication_deadline).await?.pop().unwrap_or_default())
    }
}

/// Identifies a session to other sessions of the same server.
#[derive(Clone)]
pub(crate) enum SessionId {
    /// The holder of the lock with this random key.
    Lock(u64),
    /// A PostgreSQL backend, while it is in the transaction that started at this time.
    Backend { pid: i32, start_micros: i64 },
    /// Any session that is running this text, and has been for at least `min_age`.
    Statement { text: String, min_age: Duration },
}

impl SessionId {
    pub(crate) fn from_statement(text: impl Into<String>) -> Self {
        Self::Statement { text: text.into(), min_age: Duration::ZERO }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SessionStatus {
    /// It is running a statement.
    Active,
    /// It is in its transaction, and waits for the client.
    Idle,
    /// The transaction or the statement has ended, but the session may still exist.
    Finished,
    /// The primary has no such session.
    Gone,
    /// This server is a standby, and the session may be on another.
    Unknown,
}

impl SessionStatus {
    pub(super) fn parse(row: &str) -> Self {
        match row {
            "active" => Self::Active,
            "idle" => Self::Idle,
            "finished" => Self::Finished,
            "gone" => Self::Gone,
            _ => Self::Unknown,
        }
    }
}

/// The failure of an internal statement, or of acquiring a connection.
pub(crate) struct StatementError {
    /// The driver's error, the pool's, or an `io::Error` that this crate created.
    pub(crate) source: BoxError,
    /// `None` if the driver does not recognise the error.
    pub(crate) diagnosis: Option<Diagnosis>,
    /// The statement was abandoned, and the server may still be running it.
    pub(crate) is_timeout: bool,
}

impl StatementError {
    pub(crate) fn timed_out() -> Self {
        let diagnosis = Some(Diagnosis::timed_out(Condition::Other));
        Self { source: create_timeout_error().into(), diagnosis, is_timeout: true }
    }

    /// The connection is unresponsive, or none can be opened.
    pub(crate) fn unreachable() -> Self {
        Self { diagnosis: Some(Diagnosis::timed_out(Condition::Unreachable)), ..Self::timed_out() }
    }

    /// The attempt's timeout elapsed in the pool's queue.
    pub(crate) fn pool_timed_out() -> Self {
        Self { diagnosis: Some(Diagnosis::timed_out(Condition::PoolTimeout)), ..Self::timed_out() }
    }

    /// An error that this crate detected, and that has no verdict.
    pub(crate) fn other(error: impl Into<BoxError>) -> Self {
        Self { source: io::Error::other(error).into(), diagnosis: None, is_timeout: false }
    }

    /// An error that this crate detected, and that neither a classifier nor `when` can make retryable.
    pub(crate) fn permanent(error: impl Into<BoxError>) -> Self {
        Self { diagnosis: Some(Verdict::PERMANENT.into()), ..Self::other(Marked::new(Verdict::PERMANENT, error)) }
    }

    pub(crate) fn condition(&self) -> Condition {
        Condition::from_diagnosis(&self.diagnosis)
    }

    pub(crate) fn verdict(&self) -> Verdict {
        self.diagnosis.as_ref().map_or(Verdict::UNKNOWN, Diagnosis::verdict)
    }

    pub(crate) fn is_conflict(&self) -> bool {
        self.verdict().is(Verdict::CONFLICT)
    }

    /// Whether the server received the statement and refused it permanently.
    pub(crate) fn is_rejection(&self) -> bool {
        self.diagnosis.as_ref().is_some_and(|found| found.verdict.is(Verdict::PERMANENT) && found.code.is_some())
    }

    /// Whether the network failed, as opposed to the server sending an error.
    pub(crate) fn is_network_failure(&self) -> bool {
        self.verdict().is(Verdict::INTERRUPTED)
            || chain::iter_sources(&*self.source).any(|node| super::io::diagnose(node).is_some())
    }
}
