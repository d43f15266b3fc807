//! Completes an attempt: learns whether it committed, releases its connection and its permit, and builds its result.

use std::mem;

use super::context::CallContext;
use super::duplicate::{
    ConflictResolution, DUPLICATE_IS_RUNNING, DuplicateWait, KEY_IS_UNCHECKED, Waiting, look_up_key,
};
use super::error::{CommitUnknown, ErrorConversions, KeyReused};
use super::key::Key;
use super::outcome::{Cause, Outcome, Rollback};
use super::queue::{AttemptOutcome, Permit};
use super::recovery::{Persistence, Recovery};
use super::resolver::CommitResolver;
use super::resolver::ledger::interpret_row;
use super::status::CommitStatus;
use crate::call::{Call, report};
use crate::connection::error::FromDriverError;
use crate::connection::state::{ConnectionState, get_resolution_timeout, get_statement_timeout};
use crate::connection::watchdog::REPLY_GRACE_PERIOD;
use crate::core::decision::{Deadline, Pacing};
use crate::core::diagnosis::Condition;
use crate::core::event::Event;
use crate::core::failure::Reason;
use crate::core::verdict::Verdict;
use crate::core::{BoxError, chain, scope};
use crate::dialects::ledger::{LedgerEntry, Lookup};
use crate::dialects::session::{Session, StatementError};
use crate::driver::Pool;

const PARTIAL_COMMIT: &str =
    "the body ended its own transaction or wrote to a non-transactional table, so part of the work may have committed";

/// A call's state between attempts, including the parts that depend on its result's type.
pub(super) struct TransactionCall<'a, 'q, P: Pool, T, E> {
    pub(super) context: CallContext<'a, P>,
    pub(super) permit: Option<Permit<'q>>,
    pub(super) deadline: Deadline,
    pub(super) key: Option<Key<T>>,
    pub(super) conversions: ErrorConversions<E>,
    pub(super) duplicate_wait: DuplicateWait,
    /// Return values of attempts whose COMMIT got no reply, by attempt number.
    pub(super) pending_values: Vec<(u32, T)>,
    /// Until when retries are free, while an earlier attempt's abort is unconfirmed.
    pub(super) recovery_deadline: Deadline,
}

impl<P: Pool, T, E: FromDriverError<P>> TransactionCall<'_, '_, P, T, E> {
    /// Releases the connection and the permit, and then waits for the hooks of the attempt that committed.
    pub(super) async fn succeed(&mut self, value: T, attempt_number: Option<u32>) -> T {
        let hooks = self.context.protocol.progress.state.finish(attempt_number);
        self.context.source.release(ConnectionState::Healthy);
        self.release_permit(Some(AttemptOutcome::Success));
        if let Some(task) = hooks.spawn(self.context.protocol.site, &self.context.protocol.policy) {
            // This fails only if the runtime is shutting down, and the transaction has committed regardless.
            let _ = task.await;
        }
        value
    }

    /// Returns `None` to repeat the attempt at once.
    pub(super) async fn complete(&mut self, outcome: Outcome<T, E>, call: &mut Call) -> Option<Result<T, E>> {
        Some(match (outcome, self.context.create_recovery()) {
            (Outcome::Repeat(state), _) => {
                self.end_attempt(state, Condition::Other).await;
                return None;
            }
            (Outcome::SimulatedUnknown(state), _) => {
                self.end_attempt(state, Condition::Other).await;
                self.context.protocol.progress.current.resolver = CommitResolver::None;
                Err(self.fail_as_unknown(
                    "a `testing` helper simulated this",
                    Cause::Statement(StatementError::timed_out()),
                    call,
                ))
            }
            (Outcome::AlreadyCommitted(status), _) => {
                self.context.source.release(ConnectionState::Healthy);
                self.conclude(status, call).await
            }
            (Outcome::Failed(cause, rollback), Some(recovery)) => {
                self.confirm_rollback(cause, rollback, &recovery, call).await
            }
            (Outcome::Failed(cause, Rollback::Confirmed(state)), None) => Err(self.fail(cause, state, call).await),
            (Outcome::InDoubt(value, error), Some(recovery)) => {
                self.resolve_commit(value, error, &recovery, call).await
            }
            (Outcome::RowConflict(entry, error), Some(recovery)) => {
                self.resolve_conflict(entry, error, &recovery, call).await?
            }
            (Outcome::Committed(_), _) | (_, None) => {
                unreachable!("the executor handles a commit, and BEGIN sets the database")
            }
        })
    }

    /// Makes sure that a failed attempt committed nothing and holds no lock, before it is retried or reported.
    async fn confirm_rollback(
        &mut self,
        cause: Cause<E>,
        rollback: Rollback,
        recovery: &Recovery,
        call: &mut Call,
    ) -> Result<T, E> {
        let CallContext { source, protocol } = &mut self.context;
        let is_responsive = match source.connection().filter(|_| rollback == Rollback::SessionGone) {
            Some(connection) => connection.is_responsive(Deadline::after(Some(REPLY_GRACE_PERIOD))).await,
            None => false,
        };
        let (state, is_confirmed) = match rollback {
            Rollback::Confirmed(state) => (state, true),
            Rollback::Unconfirmed(state) => (state, false),
            Rollback::SessionGone if !is_responsive => (ConnectionState::Stale, false),
            Rollback::SessionGone | Rollback::Incomplete => {
                self.end_attempt(ConnectionState::NeedsReset, Condition::Other).await;
                // A row without a value stops a repeated request from applying the committed part again.
                if let Some(entry) = self.context.protocol.progress.current.keyed_entry.take() {
                    let (insert, timeout) =
                        (entry.table.dialect.build_lone_insert(&entry), get_statement_timeout(&recovery.policy));
                    let _ = self.context.source.execute(insert.as_sql(), Deadline::after(Some(timeout))).await;
                }
                return Err(self.fail_as_unknown(PARTIAL_COMMIT, cause, call));
            }
        };
        let (progress, settings) = (&mut protocol.progress, protocol.settings);
        let status = match &progress.current.resolver {
            _ if !progress.state.is_open() || recovery.database.is_embedded() => CommitStatus::Aborted,
            _ if !is_confirmed => {
                if let CommitResolver::SessionMarker(_) = progress.current.resolver {
                    progress.current.resolver = CommitResolver::None;
                }
                let connection = source.connection().filter(|_| state.is_usable()).map(|connection| connection as _);
                recovery.poll_status(&mut progress.current, connection, Persistence::WhileReachable).await
            }
            // The key was not held while the body ran, so a duplicate request's commit may be what failed it.
            CommitResolver::Ledger(entry, _)
                if entry.digests.is_some()
                    && state == ConnectionState::Healthy
                    && recovery.database.defers_queries(&settings) =>
            {
                source.release(state);
                match look_up_key(source, recovery, entry).await {
                    Ok(Lookup::Found(row)) => interpret_row(entry, row),
                    _ => CommitStatus::Aborted,
                }
            }
            _ => CommitStatus::Aborted,
        };
        if status.is_committed() {
            self.end_attempt(state, Condition::Other).await;
            return self.conclude(status, call).await;
        }
        if status.is_transient() && source.is_pooled() {
            // The pool may fill with callers that wait for the orphan's locks, so a task keeps trying to terminate it.
            let (recovery, mut record) = (recovery.clone(), progress.current.clone());
            progress.unconfirmed.push(record.clone());
            tokio::spawn(async move { recovery.poll_status(&mut record, None, Persistence::UntilTimeout).await });
        }
        let is_terminated = !status.is_transient() && progress.current.session.is_some();
        let state = if state == ConnectionState::Busy && is_terminated { ConnectionState::Broken } else { state };
        Err(self.fail(cause, state, call).await)
    }

    async fn resolve_commit(
        &mut self,
        value: T,
        error: StatementError,
        recovery: &Recovery,
        call: &mut Call,
    ) -> Result<T, E> {
        self.context.abandon_borrowed_transaction();
        self.release_permit(None);
        let CallContext { source, protocol } = &mut self.context;
        let (attempt_number, progress) = (protocol.progress.state.attempt_number(), &mut protocol.progress);
        progress.state.lose_reply();
        self.pending_values.push((attempt_number, value));
        source.end_embedded_transaction().await;
        let connection = source.connection().map(|connection| connection as _);
        let status = recovery.resolve_commit(&mut progress.current, connection, Some(&error)).await;
        // Holding the pool slot until now has bounded the number of dedicated connections.
        source.release(ConnectionState::Broken);

        match status {
            _ if let Some(reason) = status.get_unknown_reason() => {
                return Err(self.fail_as_unknown(reason, Cause::Statement(error), call));
            }
            CommitStatus::Aborted => progress.state.discard_pending_commit(attempt_number),
            CommitStatus::AbsentOnOtherServer => {
                progress.unconfirmed.push(progress.current.clone());
                self.recovery_deadline.0 =
                    self.recovery_deadline.0.or(Deadline::after(Some(get_resolution_timeout(&protocol.policy))).0);
            }
            status => return self.conclude(status, call).await,
        }
        self.pending_values.retain(|(number, _)| progress.state.is_pending(*number));
        Err(self.fail(Cause::Statement(error), ConnectionState::Healthy, call).await)
    }

    /// The ledger's row was refused, perhaps because an earlier attempt or a duplicate request has it.
    async fn resolve_conflict(
        &mut self,
        entry: LedgerEntry,
        refusal: StatementError,
        recovery: &Recovery,
        call: &mut Call,
    ) -> Option<Result<T, E>> {
        self.release_permit(None);
        let CallContext { source, protocol } = &mut self.context;
        // In case the lookup fails, since the row may be a duplicate request's commit.
        protocol.key_doubt = entry.digests.and(Some(KEY_IS_UNCHECKED));
        let state = source.reset().await;
        if state != ConnectionState::Healthy {
            source.release(state);
        }
        protocol.progress.state.await_duplicate();
        let has_orphan = !protocol.progress.unconfirmed.is_empty();
        let (call_deadline, key_doubt) = (self.deadline, &mut protocol.key_doubt);
        let waiting = Waiting { pool: source, recovery, entry: &entry, call_deadline, key_doubt, has_orphan };
        let cause = match self.duplicate_wait.resolve_conflict(waiting, &refusal).await {
            ConflictResolution::Committed(status) => return Some(self.conclude(status, call).await),
            ConflictResolution::Repeat => return None,
            ConflictResolution::Refused => Cause::Statement(refusal),
            ConflictResolution::LookupFailed(error) => Cause::Statement(error),
            ConflictResolution::TimedOut => Cause::DuplicateTimeout,
        };
        Some(Err(self.fail(cause, ConnectionState::Healthy, call).await))
    }

    /// Returns the result of a call whose work has committed, in one of its attempts or in a duplicate request.
    async fn conclude(&mut self, status: CommitStatus, call: &mut Call) -> Result<T, E> {
        let reason = match (status, &self.key) {
            (CommitStatus::CommittedByDuplicate(row), Some(key)) => {
                report::emit_event(Event::KeyRepeated(self.context.protocol.site));
                match key.decode_stored_value(&row) {
                    Ok(Some(value)) => return Ok(self.succeed(value, None).await),
                    Ok(None) => {
                        "an earlier call with this key ended its own transaction, so part of the work may have committed"
                    }
                    Err(error) => {
                        self.finish_without_value();
                        let cause = match self.conversions.from_key_reused.filter(|_| error.is::<KeyReused>()) {
                            Some(convert) => Cause::Body(convert(KeyReused::new()), None),
                            None => Cause::Statement(StatementError::permanent(error)),
                        };
                        return Err(self.fail(cause, ConnectionState::Healthy, call).await);
                    }
                }
            }
            (CommitStatus::Committed { attempt_number }, _)
                if self.context.protocol.progress.state.is_pending(attempt_number)
                    && let Some((_, value)) = mem::take(&mut self.pending_values)
                        .into_iter()
                        .find(|(number, _)| *number == attempt_number) =>
            {
                return Ok(self.succeed(value, Some(attempt_number)).await);
            }
            // The transaction committed although the attempt sent no COMMIT.
            _ => PARTIAL_COMMIT,
        };
        Err(self.fail_as_unknown(reason, Cause::Statement(StatementError::other("no value was committed")), call))
    }

    fn fail_as_unknown(&mut self, reason: &'static str, cause: Cause<E>, call: &mut Call) -> E {
        scope::record_write(self.context.protocol.site.function);
        let context = call.context();
        (context.give_up_reason, context.diagnosis) = (Some(Reason::CommitUnknown), cause.diagnosis().cloned());
        let source = match cause {
            Cause::Statement(error) => error.source,
            cause => self.describe_error(&to_error::<P, E>(cause)),
        };
        self.create_commit_unknown(reason, source)
    }

    /// Ends the call.
    pub(super) fn create_commit_unknown(&mut self, reason: &'static str, source: BoxError) -> E {
        self.finish_without_value();
        let error =
            CommitUnknown::with_cause(reason, self.context.protocol.progress.current.resolver.transaction_id(), source);
        match self.conversions.from_commit_unknown {
            Some(convert) => convert(error),
            None => StatementError::other(error).into_error::<P, E>(),
        }
    }

    /// The function's error type may be neither `Send` nor `'static`, so only its text can become a source.
    pub(super) fn describe_error(&self, error: &E) -> BoxError {
        format!("the last attempt failed: {}", (self.conversions.as_dyn)(error).map_or_default(chain::format_messages))
            .into()
    }

    fn finish_without_value(&mut self) {
        self.context.protocol.key_doubt = None;
        self.context.protocol.progress.state.finish(None);
    }

    /// Tells the retry loop what is known about the failure, ends the attempt, and returns its error.
    async fn fail(&mut self, cause: Cause<E>, state: ConnectionState, call: &mut Call) -> E {
        let (is_pooled, protocol) = (self.context.source.is_pooled(), &self.context.protocol);
        let condition = match cause.condition() {
            // In a transaction that was declared read-only, a refused write is the body's own mistake.
            Condition::ReadOnly if protocol.settings.read_only => Condition::Other,
            condition => condition,
        };
        let context = call.context();
        (context.diagnosis, context.is_in_doubt) = (cause.diagnosis().cloned(), protocol.get_doubt().is_some());
        (context.verdict, context.give_up_reason) = match &cause {
            Cause::QueueTimeout | Cause::DuplicateTimeout => (Some(Verdict::UNAVAILABLE), Some(Reason::Deadline)),
            Cause::Statement(error) if error.is_timeout => (Some(Verdict::INTERRUPTED), None),
            _ => (
                ((condition.needs_new_connection() || condition == Condition::LeakedTransaction) && is_pooled)
                    .then_some(Verdict::UNAVAILABLE),
                None,
            ),
        };
        if !is_pooled && !state.is_usable() {
            context.give_up_reason.get_or_insert(Reason::DeadConnection);
        }
        let (policy, state_machine) = (protocol.policy, &protocol.progress.state);
        let is_recovering =
            state_machine.has_pending_commits() && policy.max > 0 && !self.recovery_deadline.has_passed();
        let recovery_delay = is_recovering.then(|| policy.compute_delay(state_machine.attempt_number() - 1));

        self.end_attempt(state, condition).await;
        let queue_pacing = self.permit.as_mut().map_or_default(|permit| Pacing::Queue(permit.compute_conflict_delay()));
        call.context().pacing = recovery_delay.map_or(queue_pacing, Pacing::Recovery);
        to_error::<P, E>(cause)
    }

    async fn end_attempt(&mut self, state: ConnectionState, condition: Condition) {
        if state != ConnectionState::Healthy {
            self.context.abandon_borrowed_transaction();
        }
        self.context.protocol.progress.state.end_attempt();
        // A call that keeps its connection keeps its permit too, or the permit's next holder could wait for it.
        if !self.context.source.release_after_error(state, condition).await {
            self.release_permit(match condition {
                Condition::Race => Some(AttemptOutcome::Race),
                Condition::Lock | Condition::LockWithImplicitRollback => Some(AttemptOutcome::Lock),
                _ => None,
            });
        }
    }

    fn release_permit(&mut self, outcome: Option<AttemptOutcome>) {
        if let Some(permit) = &mut self.permit {
            permit.release(outcome);
        }
    }
}

fn to_error<P: Pool, E: FromDriverError<P>>(cause: Cause<E>) -> E {
    let error = match cause {
        Cause::Body(error, _) => return error,
        Cause::Statement(error) => error,
        Cause::QueueTimeout => {
            P::wait_timed_out().map_or_else(StatementError::timed_out, StatementError::from_pool_error::<P>)
        }
        Cause::DuplicateTimeout => StatementError::other(DUPLICATE_IS_RUNNING),
    };
    error.into_error::<P, E>()
}
