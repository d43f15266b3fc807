//! One attempt at a transaction, from acquiring its connection to the reply to its COMMIT.

use std::future::poll_fn;
use std::pin::pin;

use super::context::CallContext;
use super::hooks::CommitHooks;
use super::key::EncodeFn;
use super::outcome::{Cause, Outcome, Rollback};
use super::recovery::Persistence;
use super::rollback::ActiveAttempt;
use super::savepoint::{BROKEN_SAVEPOINT, Savepoints};
use crate::call::Call;
use crate::call::rules::AsDynFn;
use crate::connection::error::diagnose;
use crate::connection::session::BodyTransaction;
use crate::connection::state::get_resolution_timeout;
use crate::connection::watchdog::SessionLoss;
use crate::core::combinators::race;
use crate::core::decision::Deadline;
use crate::core::diagnosis::Condition;
use crate::core::scope;
use crate::dialects::database::Attempt;
use crate::dialects::diagnose_text;
use crate::dialects::postgres::transaction_id::TransactionId;
use crate::dialects::restrictions::Restrictions;
use crate::dialects::session::StatementError;
use crate::dialects::sql::Isolation;
use crate::driver::{CommitStyle, Connection, Pool};

/// Begins, runs `body`, and commits or rolls back. `body` returns the transaction with its result.
pub(super) async fn run_attempt<P: Pool, T, E>(
    context: &mut CallContext<'_, P>,
    call: &mut Call,
    body: impl for<'c> AsyncFnOnce(BodyTransaction<'c, P>) -> (BodyTransaction<'c, P>, Result<T, E>),
    as_dyn: AsDynFn<E>,
    encode: Option<EncodeFn<T>>,
) -> Outcome<T, E> {
    let recovery = context.create_recovery().filter(|_| !context.protocol.progress.unconfirmed.is_empty());
    let CallContext { source, protocol } = context;
    let (mut deadline, is_pooled) = (Deadline::after(protocol.policy.attempt_timeout()), source.is_pooled());
    let table = match source.ledger().filter(|_| protocol.identity.is_some()) {
        Some(ledger) => {
            match deadline.run_until(ledger.get_table()).await.ok_or_else(StatementError::timed_out).flatten() {
                Ok(table) => Some(table),
                Err(error) => return Outcome::not_begun(error),
            }
        }
        None => None,
    };
    let (connection, watchdog) = match source.acquire(deadline).await {
        Ok(acquired) => acquired,
        Err(error) => return Outcome::not_begun(error),
    };
    // Having a connection shows that the server is reachable again.
    if let Some(recovery) = recovery {
        if let Some(status) = Box::pin(protocol.progress.recheck_attempts(&recovery, Persistence::WhileReachable)).await
        {
            return Outcome::AlreadyCommitted(status);
        }
        deadline = Deadline::after(protocol.policy.attempt_timeout());
    }

    let (attempt_number, timeout) =
        (protocol.progress.state.attempt_number() + 1, get_resolution_timeout(&protocol.policy));
    let ledger_entry =
        protocol.identity.zip(table).and_then(|(call, table)| call.create_entry(table, attempt_number, timeout));
    let lock_key = rand::random::<u64>() >> 1;
    let mut active = ActiveAttempt {
        attempt: Attempt { settings: protocol.get_settings(), lock_key, ledger_entry, start_rows: Vec::new() },
        database: *protocol.database.insert(connection.dialect().database()),
        // Only a task can end a chained transaction if the future is dropped.
        commit_style: match P::Connection::COMMIT_STYLE {
            CommitStyle::Chained if !is_pooled => CommitStyle::Separate,
            style => style,
        },
        watchdog,
        protocol,
        call,
    };
    let (outcome, has_chain) = active.run(connection, body, (as_dyn, encode), deadline).await;
    if has_chain {
        source.release_after_chain();
    }
    outcome
}

impl ActiveAttempt<'_> {
    /// Also returns whether COMMIT chained an empty transaction that the driver has yet to end.
    async fn run<P: Pool, T, E>(
        &mut self,
        connection: &mut P::Connection,
        body: impl for<'c> AsyncFnOnce(BodyTransaction<'c, P>) -> (BodyTransaction<'c, P>, Result<T, E>),
        (as_dyn, encode): (AsDynFn<E>, Option<EncodeFn<T>>),
        deadline: Deadline,
    ) -> (Outcome<T, E>, bool) {
        let (tx, pending_set_up) = match self.begin::<P>(connection, deadline).await {
            Ok(begun) => begun,
            Err(error) => return (self.handle_set_up_error(error, None), false),
        };

        let (mut hooks, mut savepoints, mut set_up) = (CommitHooks::default(), Savepoints::new(self.database), None);
        let isolation_rank = self.attempt.settings.isolation.map_or_default(Isolation::rank);
        let output = {
            // Behind a load balancer, a read-only transaction may be on a replica that a second connection does not reach.
            let session = self.protocol.progress.current.session.as_ref().filter(|_| !self.attempt.settings.read_only);
            let mut body = pin!(track_body(
                self.call,
                &mut hooks,
                &mut savepoints,
                scope::enter_transaction(body(tx), isolation_rank)
            ));
            let supervised = async {
                if let Some((reply, id)) = pending_set_up {
                    let mut reply = pin!(self.watchdog.watch(Some(&id), reply));
                    match race(&mut reply, &mut body).await {
                        Ok(result) => set_up = Some(result),
                        Err(output) => {
                            set_up = Some(reply.await);
                            return Ok(output);
                        }
                    }
                    if let Some(Err(StatementError { is_timeout: true, .. })) = set_up {
                        return Err(SessionLoss::Unreachable);
                    }
                }
                let rows = set_up.as_ref().and_then(|rows| rows.as_ref().ok()).unwrap_or(&self.attempt.start_rows);
                let is_on_primary = self.attempt.ledger_entry.is_some()
                    || rows.last().is_some_and(|row| TransactionId::parse(row).is_some());
                race(body, self.watchdog.wait_for_session_loss(session, is_on_primary)).await
            };
            deadline.run_until(pin!(supervised)).await
        };
        let set_up_error = set_up.and_then(|set_up| set_up.map(|rows| self.complete_set_up(rows)).err());
        let (tx, result) = match output {
            // The server's own timeout fails the body too, and a busy runtime may see that error first.
            Some(Ok((tx, result))) if result.is_ok() || !deadline.has_passed() => (tx, result),
            Some(Err(SessionLoss::Gone)) => {
                return (
                    Outcome::Failed(Cause::Statement(StatementError::unreachable()), Rollback::SessionGone),
                    false,
                );
            }
            Some(Err(SessionLoss::Unreachable)) if !deadline.has_passed() => {
                return (Outcome::abandoned(StatementError::unreachable()), false);
            }
            _ => return (Outcome::abandoned(StatementError::timed_out()), false),
        };

        let outcome = match (set_up_error, result) {
            (Some(error), _) if error.is_rejection() || error.is_conflict() => {
                let state = self.end_transaction(tx).await;
                self.handle_set_up_error(error, Some(state))
            }
            (Some(error), _) => Outcome::abandoned(error),
            (None, Err(error)) => {
                let diagnosis =
                    as_dyn(&error).and_then(|error| diagnose::<P::Connection>(error).or_else(|| diagnose_text(error)));
                let cause = Cause::Body(error, diagnosis);
                match cause.condition() == Condition::SnapshotTaken
                    && self.protocol.restrict(Restrictions::NO_EARLY_QUERY)
                {
                    true => Box::pin(self.repeat(tx, cause)).await,
                    false => Box::pin(self.fail(tx, cause)).await,
                }
            }
            (None, Ok(_)) if savepoints.is_broken => {
                Box::pin(self.fail(tx, Cause::Statement(StatementError::permanent(BROKEN_SAVEPOINT)))).await
            }
            (None, Ok(_)) if self.call.should_replay() => {
                Box::pin(self.repeat(tx, Cause::Statement(StatementError::other("the body could not be replayed"))))
                    .await
            }
            (None, Ok(value)) => match encode.map(|encode| encode(&value)).transpose() {
                Ok(encoded_value) => return self.commit(tx, (value, encoded_value), hooks).await,
                Err(message) => Box::pin(self.fail(tx, Cause::Statement(StatementError::permanent(message)))).await,
            },
        };
        (outcome, false)
    }
}

/// Collects the body's hooks, savepoints and marked writes.
fn track_body<F: Future>(
    call: &mut Call,
    hooks: &mut CommitHooks,
    savepoints: &mut Savepoints,
    body: F,
) -> impl Future<Output = F::Output> {
    let mut body = Box::pin(body);
    poll_fn(move |cx| call.track_writes(|| hooks.collect_during(|| savepoints.track_during(|| body.as_mut().poll(cx)))))
}
