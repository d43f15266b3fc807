//! The statements from the end of an attempt's body to the reply to its COMMIT.

use std::mem;
use std::time::Duration;

use super::hooks::CommitHooks;
use super::outcome::{Cause, Outcome, Rollback};
use super::resolver::CommitResolver;
use super::resolver::session_marker::SessionMarker;
use super::rollback::ActiveAttempt;
use crate::connection::error::run_statement;
use crate::connection::session::BodyTransaction;
use crate::connection::state::ConnectionState;
use crate::core::combinators::join;
use crate::core::decision::Deadline;
use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::scope::{self, SimulatedCommit};
use crate::core::verdict::Verdict;
use crate::dialects::database::{CommitStatement, StatusSource};
use crate::dialects::postgres::transaction_id::{ID_QUERY, TransactionId};
use crate::dialects::restrictions::Restrictions;
use crate::dialects::session::{Session, StatementError};
use crate::dialects::table::get_unix_time;
use crate::driver::{CommitStyle, Connection, Pool, Sql};

/// A ledger row's lifetime starts at BEGIN, so a body that takes longer than this renews it before COMMIT.
const RENEWAL_AGE: Duration = Duration::from_secs(30);

/// How COMMIT is sent.
enum CommitPlan {
    /// The driver's own COMMIT.
    Native,
    /// The same, queued behind this check.
    Pipelined(String),
    /// This text, in place of the driver's COMMIT.
    Text(String),
}

/// Why COMMIT was not sent.
enum PrepareError {
    Failed(StatementError),
    /// The attempt can be repeated without the statement that failed.
    Refused(StatementError),
    /// A concurrent duplicate request has inserted the ledger's row.
    RowTaken,
}

impl From<StatementError> for PrepareError {
    fn from(error: StatementError) -> Self {
        Self::Failed(error)
    }
}

impl ActiveAttempt<'_> {
    /// Also returns whether COMMIT chained an empty transaction that the driver has yet to end.
    pub(super) async fn commit<P: Pool, T, E>(
        &mut self,
        mut tx: BodyTransaction<'_, P>,
        (value, encoded_value): (T, Option<String>),
        hooks: CommitHooks,
    ) -> (Outcome<T, E>, bool) {
        let deadline = Deadline::after(self.protocol.policy.attempt_timeout());
        let (watchdog, session) = (self.watchdog.clone(), self.protocol.progress.current.session.clone());
        let plan = watchdog.watch(session.as_ref(), async {
            Ok(self.prepare_commit(&mut tx, encoded_value.as_deref(), deadline).await)
        });
        let plan = match plan.await.unwrap_or_else(|error| Err(error.into())) {
            Ok(plan) => plan,
            Err(error) => return (Box::pin(self.handle_prepare_error(tx, error)).await, false),
        };
        let (read_only, simulation) = (self.attempt.settings.read_only, scope::current_mode().commit);
        if !(read_only || self.protocol.is_idempotent) || !hooks.is_empty() {
            scope::record_write(self.protocol.site.function);
        }
        if simulation == SimulatedCommit::UnknownAndLost && !read_only {
            return (Outcome::SimulatedUnknown(self.end_transaction(tx).await), false);
        }

        let is_lost = matches!(simulation, SimulatedCommit::ReplyLost | SimulatedCommit::RequestLost)
            && !read_only
            && !mem::replace(&mut self.protocol.has_simulated_fault, true);

        let work = self.protocol.policy.shutdown.map(|shutdown| shutdown.track(|work| &mut work.commits));
        self.protocol.progress.state.start_commit(hooks, work);
        if is_lost && simulation == SimulatedCommit::RequestLost {
            Box::pin(self.end_transaction(tx)).await;
            return (Outcome::InDoubt(value, StatementError::timed_out()), false);
        }
        let (result, tx) = match plan {
            CommitPlan::Text(sql) => {
                match watchdog.watch_commit(session.as_ref(), tx.execute(Sql::commands(&sql), deadline)).await {
                    Ok(_) => (Ok(P::Connection::release_transaction(tx.0)), None),
                    Err(error) => (Err(error), Some(tx)),
                }
            }
            plan => {
                let commit = send_native_commit(tx, plan, &mut self.protocol.progress.current.resolver, deadline);
                (watchdog.watch_commit(session.as_ref(), commit).await.map(|()| false), None)
            }
        };
        match result {
            Ok(has_chain) if simulation == SimulatedCommit::UnknownAndApplied && !read_only => {
                (Outcome::SimulatedUnknown(ConnectionState::Healthy), has_chain)
            }
            Ok(has_chain) if is_lost => (Outcome::InDoubt(value, StatementError::timed_out()), has_chain),
            Ok(has_chain) => (Outcome::Committed(value), has_chain),
            Err(error) if self.is_commit_refused(&error) => {
                (Box::pin(self.handle_refusal(tx, error, encoded_value.is_some())).await, false)
            }
            Err(error) => (Outcome::InDoubt(value, error), false),
        }
    }

    /// Runs the statements between the body and COMMIT, and completes the resolver.
    async fn prepare_commit<P: Pool>(
        &mut self,
        tx: &mut BodyTransaction<'_, P>,
        value: Option<&str>,
        deadline: Deadline,
    ) -> Result<CommitPlan, PrepareError> {
        let (database, settings) = (self.database, self.attempt.settings);
        P::Connection::verify_committable(&mut tx.0).map_err(StatementError::from_connection_error::<P::Connection>)?;
        if settings.read_only
            && database.is_embedded()
            && tx.execute(database.build_begin(&self.attempt).query, deadline).await? != self.attempt.start_rows
        {
            return Err(StatementError::other("the body of a read-only transaction wrote").into());
        }
        self.store_value(tx, value, deadline).await?;

        let mut marker = 0;
        match (database.status_source(), &self.protocol.progress.current.resolver) {
            (StatusSource::SessionMarker(query), CommitResolver::None) => {
                // On a server the marker is set after the commit, and so can be missing although that succeeded.
                let resolver = SessionMarker::new(query, database.is_embedded());
                marker = resolver.number;
                self.protocol.progress.current.resolver = CommitResolver::SessionMarker(resolver);
            }
            (StatusSource::TransactionId, CommitResolver::None)
                if database.defers_queries(&settings) && !settings.read_only =>
            {
                self.request_transaction_id(tx, deadline).await?;
            }
            _ => {}
        }

        let script = database.build_commit(&self.attempt, marker);
        // A pipelined COMMIT ends an aborted transaction, and only a row or an ID from before the body then shows
        // whether it was still the attempt's.
        let can_pipeline = !database.defers_queries(&settings);
        Ok(match (script.commit, self.commit_style) {
            (CommitStatement::Text(commit), _) => CommitPlan::Text(format!("{}; {commit}", script.check)),
            (CommitStatement::WithCheck, CommitStyle::Text) => CommitPlan::Text(format!("{}; COMMIT", script.check)),
            (CommitStatement::WithCheck, CommitStyle::Chained) => {
                CommitPlan::Text(format!("{}; COMMIT AND CHAIN", script.check))
            }
            (CommitStatement::WithCheck, CommitStyle::Pipelined) if can_pipeline => CommitPlan::Pipelined(script.check),
            _ => tx.execute(Sql::commands(&script.check), deadline).await.map(|_| CommitPlan::Native)?,
        })
    }

    /// Stores a keyed call's `value` in its ledger row, and renews the lifetime of an old row.
    async fn store_value<P: Pool>(
        &mut self,
        tx: &mut BodyTransaction<'_, P>,
        value: Option<&str>,
        deadline: Deadline,
    ) -> Result<(), PrepareError> {
        let (settings, now) = (self.attempt.settings, get_unix_time());
        let is_deferred = self.database.defers_queries(&settings) && settings.has_markers();
        let Some(entry) = &mut self.attempt.ledger_entry else { return Ok(()) };
        if value.is_none() && now < entry.write_time + RENEWAL_AGE {
            return Ok(());
        }
        entry.write_time = now;
        let script = entry.table.dialect.build_store(entry, &settings, value.unwrap_or_default());
        self.update_record();
        let parameters = script.parameters();
        let sql = script.bind(&parameters).cacheable(settings.may_prepare());
        match value {
            // The row is inserted together with COMMIT.
            None if is_deferred => {}
            Some(_) if self.is_store_pipelined() => drop(P::Connection::queue_in(&mut tx.0, sql)),
            _ => match tx.execute(sql, deadline).await {
                Ok(rows) if rows.is_empty() && is_deferred => return Err(PrepareError::RowTaken),
                Ok(_) => {}
                Err(error) if self.rules_out_prepared_statements(&error) => return Err(PrepareError::Refused(error)),
                Err(error) => return Err(error.into()),
            },
        }
        Ok(())
    }

    fn is_store_pipelined(&self) -> bool {
        let settings = &self.attempt.settings;
        self.commit_style == CommitStyle::Pipelined
            && settings.may_prepare()
            && settings.has_markers()
            && !self.database.defers_queries(settings)
    }

    async fn request_transaction_id(&mut self, tx: &mut dyn Session, deadline: Deadline) -> Result<(), PrepareError> {
        let settings = self.attempt.settings;
        if settings.restrictions.contains(Restrictions::NO_INTROSPECTION) {
            return Ok(());
        }
        match tx.execute(Sql::query(ID_QUERY).cacheable(settings.may_prepare()), deadline).await {
            Ok(rows) => {
                let id = rows.last().and_then(|row| TransactionId::parse(row));
                self.protocol.progress.current.resolver = id.map_or_default(CommitResolver::TransactionId);
                Ok(())
            }
            Err(error) if self.rules_out_prepared_statements(&error) => Err(PrepareError::Refused(error)),
            Err(error) if error.condition() == Condition::Unsupported => {
                self.protocol.restrict(Restrictions::NO_INTROSPECTION);
                Err(PrepareError::Refused(error))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Behind a pooler without prepared statements, the name may be missing, taken, or another statement's (08P01).
    fn rules_out_prepared_statements(&mut self, error: &StatementError) -> bool {
        let is_protocol_violation =
            error.diagnosis.as_ref().is_some_and(|found| found.code.as_deref() == Some("08P01"));
        (error.condition() == Condition::StaleSession || (is_protocol_violation && error.is_rejection()))
            && self.protocol.restrict(Restrictions::NO_PREPARED_STATEMENTS)
    }

    async fn handle_prepare_error<P: Pool, T, E>(
        &mut self,
        tx: BodyTransaction<'_, P>,
        error: PrepareError,
    ) -> Outcome<T, E> {
        match error {
            PrepareError::Failed(error) if error.is_timeout => Outcome::abandoned(error),
            PrepareError::Failed(error) if error.condition() == Condition::NoTransaction => {
                self.fail_as_ended(Some(tx), error).await
            }
            PrepareError::Failed(error) if !self.adapt_protocol(&error) => self.fail(tx, Cause::Statement(error)).await,
            PrepareError::Failed(error) | PrepareError::Refused(error) => {
                match self.repeat(tx, Cause::Statement(error)).await {
                    // The driver may have cached a statement that the session lacks.
                    Outcome::Repeat(_) if self.protocol.settings.may_change_session => {
                        Outcome::Repeat(ConnectionState::Broken)
                    }
                    outcome => outcome,
                }
            }
            PrepareError::RowTaken => {
                let mut error = StatementError::other("a concurrent request has committed the same idempotency key");
                error.diagnosis = Some(Diagnosis::from(Verdict::CONFLICT));
                match (self.roll_back(tx, None).await, self.attempt.ledger_entry.take()) {
                    (Rollback::Confirmed(_), Some(entry)) => Outcome::RowConflict(entry, error),
                    (rollback, _) => Outcome::Failed(Cause::Statement(error), rollback),
                }
            }
        }
    }

    /// Returns whether the attempt should be repeated with another protocol, after `error` from its check.
    fn adapt_protocol(&mut self, error: &StatementError) -> bool {
        if error.condition() == Condition::ForeignWrite {
            return self.protocol.restrict(Restrictions::NO_LATE_ROLLBACK);
        }
        // A body can make its own transaction read-only, and the row that follows it is then refused.
        let is_refused =
            error.condition() == Condition::ReadOnly && self.database.defers_queries(&self.attempt.settings);
        let has_pending_commits = self.protocol.progress.state.has_pending_commits();
        is_refused
            && !has_pending_commits
            && self.protocol.identity.take_if(|identity| identity.digests.is_none()).is_some()
    }

    /// Whether `error`, as the reply to COMMIT or its check, shows that nothing took effect.
    fn is_commit_refused(&self, error: &StatementError) -> bool {
        match (error.condition(), self.attempt.settings) {
            (Condition::Race, settings) if settings.restrictions.contains(Restrictions::NO_LATE_ROLLBACK) => false,
            (condition, settings) => {
                condition.proves_rollback() || condition == Condition::Aborted || settings.read_only
            }
        }
    }

    /// `tx` is `None` if the driver's own COMMIT has consumed it.
    async fn handle_refusal<P: Pool, T, E>(
        &mut self,
        tx: Option<BodyTransaction<'_, P>>,
        error: StatementError,
        has_value: bool,
    ) -> Outcome<T, E> {
        self.protocol.progress.state.refuse_commit();
        let condition = error.condition();
        let rollback = match (condition, tx) {
            (Condition::NoTransaction, tx) => return self.fail_as_ended(tx, error).await,
            (_, Some(tx)) if self.adapt_protocol(&error) => {
                return self.repeat(tx, Cause::Statement(error)).await;
            }
            (Condition::Aborted, Some(tx)) => self.roll_back(tx, None).await,
            // The error of a pipelined store is not seen, so the next attempt awaits that statement.
            (Condition::Aborted, None)
                if has_value && self.is_store_pipelined() && self.call.write_name().is_none() =>
            {
                self.protocol.restrict(Restrictions::NO_PREPARED_STATEMENTS);
                return Outcome::Repeat(ConnectionState::Healthy);
            }
            (Condition::Aborted, None) => Rollback::Unconfirmed(ConnectionState::Healthy),
            _ if !condition.proves_rollback() => Rollback::Unconfirmed(ConnectionState::after(&error)),
            (_, Some(tx)) => Rollback::Confirmed(self.end_transaction(tx).await),
            (_, None) if self.database.does_refused_commit_roll_back() => Rollback::Confirmed(ConnectionState::Healthy),
            (_, None) => Rollback::Confirmed(ConnectionState::NeedsReset),
        };
        Outcome::Failed(Cause::Statement(error), rollback)
    }

    /// The body returned `Ok`, but the transaction is no longer the one that the attempt began.
    async fn fail_as_ended<P: Pool, T, E>(
        &mut self,
        tx: Option<BodyTransaction<'_, P>>,
        error: StatementError,
    ) -> Outcome<T, E> {
        if let (Some(mut tx), Some(reopen)) = (tx, self.database.reopen_sql()) {
            let _ = tx.execute(reopen, Deadline::default()).await;
        }
        Outcome::Failed(Cause::Statement(error), Rollback::Incomplete)
    }
}

async fn send_native_commit<P: Pool>(
    mut tx: BodyTransaction<'_, P>,
    plan: CommitPlan,
    resolver: &mut CommitResolver,
    deadline: Deadline,
) -> Result<(), StatementError> {
    let commit = match (plan, resolver) {
        (CommitPlan::Pipelined(check), _) => {
            let check = P::Connection::queue_in(&mut tx.0, Sql::commands(&check));
            let replies = join(P::Connection::commit(tx.0), check);
            // A failed check aborts the transaction, so the COMMIT behind it rolls back.
            Box::pin(async {
                let (commit, check) = replies.await;
                check.and(commit)
            })
        }
        (_, CommitResolver::SessionMarker(marker)) => match P::Connection::commit_detached(tx.0) {
            Ok(commit) => marker.record_result(commit),
            Err(tx) => P::Connection::commit(tx),
        },
        _ => P::Connection::commit(tx.0),
    };
    run_statement::<P::Connection, _>(deadline, commit).await
}
