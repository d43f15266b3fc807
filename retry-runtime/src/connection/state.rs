//! The state that an attempt leaves its connection in.

use std::time::Duration;

use crate::core::decision::Deadline;
use crate::core::diagnosis::Condition;
use crate::core::policy::Policy;
use crate::dialects::session::{Session, StatementError};
use crate::driver::{Connection, Sql};

pub(super) const DEFAULT_STATEMENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the timeout of an internal statement that waits for nothing.
pub(crate) fn get_statement_timeout(policy: &Policy) -> Duration {
    policy.attempt_timeout().unwrap_or(DEFAULT_STATEMENT_TIMEOUT)
}

/// Returns the time limit for resolving a commit, and for waiting for a duplicate request.
pub(crate) fn get_resolution_timeout(policy: &Policy) -> Duration {
    policy.call_timeout().unwrap_or(Duration::from_secs(30))
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ConnectionState {
    /// Idle, with no transaction.
    Healthy,
    /// Idle, but a refused statement may have left a transaction open.
    NeedsReset,
    /// The server may still be running a statement for it.
    Busy,
    Broken,
    /// It broke at first use or is unresponsive, so the pool's idle connections are probably dead too.
    Stale,
}

impl ConnectionState {
    /// The state after `error`, if nothing more is sent.
    pub(crate) fn after(error: &StatementError) -> Self {
        match error.condition() {
            Condition::Unreachable => Self::Stale,
            _ if error.is_timeout => Self::Busy,
            _ => Self::Broken,
        }
    }

    /// Whether the connection can run another statement.
    pub(crate) fn is_usable(self) -> bool {
        matches!(self, Self::Healthy | Self::NeedsReset)
    }
}

/// Ends any transaction, and restores the session's settings.
pub(super) async fn reset_connection(connection: &mut impl Connection) -> ConnectionState {
    let database = connection.dialect().database();
    let mut sql = database.rollback_sql().unwrap_or(Sql::ROLLBACK);
    if let Some(reopen) = database.reopen_sql() {
        // The driver may still count a transaction that has ended, and can end only one that exists.
        let _ = connection.send(reopen).await;
        connection.abandon_transaction();
        // This fails if no transaction is open, which is the goal.
        let _ = connection.send(Sql::ROLLBACK).await;
        sql = Sql::PING;
    }
    let result = connection.execute(sql, Deadline::after(Some(DEFAULT_STATEMENT_TIMEOUT))).await;
    if result.is_ok() { ConnectionState::Healthy } else { ConnectionState::Broken }
}
