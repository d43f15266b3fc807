//! Rolls an attempt back, and checks that this undid all of the body's work.

use super::context::Protocol;
use super::outcome::{Cause, Outcome, Rollback};
use crate::call::Call;
use crate::connection::error::run_statement;
use crate::connection::session::BodyTransaction;
use crate::connection::state::{ConnectionState, get_statement_timeout};
use crate::connection::watchdog::Watchdog;
use crate::core::decision::Deadline;
use crate::core::diagnosis::Diagnosis;
use crate::dialects::database::{Attempt, Database};
use crate::dialects::session::{Session, StatementError, StatementRunner};
use crate::driver::{CommitStyle, Connection, Pool};

/// An attempt from its BEGIN on, without the driver's transaction.
pub(super) struct ActiveAttempt<'r> {
    pub(super) attempt: Attempt,
    pub(super) database: &'static dyn Database,
    pub(super) commit_style: CommitStyle,
    pub(super) watchdog: Watchdog,
    pub(super) protocol: &'r mut Protocol,
    pub(super) call: &'r mut Call,
}

impl ActiveAttempt<'_> {
    pub(super) async fn fail<P: Pool, T, E>(&mut self, tx: BodyTransaction<'_, P>, cause: Cause<E>) -> Outcome<T, E> {
        let rollback = self.roll_back(tx, cause.diagnosis()).await;
        Outcome::Failed(cause, rollback)
    }

    /// Rolls back and repeats the attempt. If that could repeat a write, it fails with `cause`.
    pub(super) async fn repeat<P: Pool, T, E>(&mut self, tx: BodyTransaction<'_, P>, cause: Cause<E>) -> Outcome<T, E> {
        match self.roll_back(tx, None).await {
            Rollback::Confirmed(state) if self.call.write_name().is_none() => Outcome::Repeat(state),
            rollback => Outcome::Failed(cause, rollback),
        }
    }

    pub(super) async fn roll_back<P: Pool>(
        &mut self,
        mut tx: BodyTransaction<'_, P>,
        cause: Option<&Diagnosis>,
    ) -> Rollback {
        let (database, deadline) = (self.database, self.get_statement_deadline());
        match database.undo_body(StatementRunner::new(&mut tx, deadline), &self.attempt, cause).await {
            Ok(true) => Rollback::Confirmed(self.end_transaction(tx).await),
            Ok(false) => {
                if let Some(reopen) = database.reopen_sql() {
                    let _ = tx.execute(reopen, deadline).await;
                }
                Rollback::Incomplete
            }
            Err(error) => Rollback::Unconfirmed(ConnectionState::after(&error)),
        }
    }

    /// Sends ROLLBACK, and restores the session's settings.
    pub(super) async fn end_transaction<P: Pool>(&mut self, mut tx: BodyTransaction<'_, P>) -> ConnectionState {
        let deadline = self.get_statement_deadline();
        let result: Result<(), StatementError> = match self.database.rollback_sql() {
            Some(sql) => tx.execute(sql, deadline).await.map(|_| _ = P::Connection::release_transaction(tx.0)),
            None => run_statement::<P::Connection, _>(deadline, P::Connection::rollback(tx.0)).await,
        };
        result.map_or_else(|error| ConnectionState::after(&error), |()| ConnectionState::Healthy)
    }

    fn get_statement_deadline(&self) -> Deadline {
        Deadline::after(Some(get_statement_timeout(&self.protocol.policy)))
    }
}
