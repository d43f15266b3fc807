//! The entry point that the attribute and the builder drive, once for each attempt.

use std::pin::pin;
use std::time::Duration;

use super::attempt::run_attempt;
use super::completion::TransactionCall;
use super::context::{CallContext, Progress, Protocol, TransactionOptions};
use super::duplicate::{DuplicateWait, KEY_IS_UNCHECKED};
use super::error::ErrorConversions;
use super::key::Key;
use super::outcome::{Cause, Outcome, Rollback};
use super::queue::Queue;
use super::resolver::CommitResolver;
use super::resolver::ledger::CallIdentity;
use super::savepoint::run_in_savepoint;
use crate::call::error_types::Probe;
use crate::call::{AttemptResult, Call};
use crate::connection::error::FromDriverError;
use crate::connection::restrictions::{Recalled, recall_restrictions, remember_restrictions};
use crate::connection::session::BodyTransaction;
use crate::connection::source::ConnectionSource;
use crate::connection::state::ConnectionState;
use crate::core::decision::Deadline;
use crate::core::failure::{CallSite, Reason};
use crate::core::policy::Policy;
use crate::core::scope;
use crate::dialects::session::StatementError;
use crate::dialects::sql::Settings;
use crate::dialects::table::Id;
use crate::driver::Pool;

/// With a queue, conflicts do not count toward `max`, so a deadline must bound them.
const DEFAULT_QUEUE_DEADLINE: Duration = Duration::from_secs(30);

const SEPARATE_TRANSACTION: &str = "a transaction that writes cannot begin on its own connection inside another's body, \
    because it would survive that one's rollback: pass it the open transaction as `tx = …`, or call it from `after_commit`";

#[doc(hidden)]
pub struct TransactionExecutor<'a, 'q, P: Pool, T, E> {
    transaction: TransactionCall<'a, 'q, P, T, E>,
    recalled: Recalled,
}

impl<'a, 'q, P: Pool, T, E> TransactionExecutor<'a, 'q, P, T, E> {
    pub fn new(
        source: ConnectionSource<'a, P>,
        mut policy: Policy,
        site: &'static CallSite,
        TransactionOptions { isolation, read_only, idempotent, queue }: TransactionOptions<'q>,
        key: Option<Key<T>>,
    ) -> Self {
        // An enclosing transaction may hold the permit that this one would wait for.
        let permit = queue.filter(|_| !scope::current_mode().in_transaction).map(Queue::create_permit);
        if permit.is_some() && policy.call_timeout().is_none() {
            policy = policy.deadline(DEFAULT_QUEUE_DEADLINE);
        }
        let digests = key.as_ref().and_then(|key| key.digests.ok()).filter(|_| !read_only);
        let recalled = source.downgrade().map(|pool| recall_restrictions(&pool, site));
        let (restrictions, server_timeout) =
            (recalled.map_or_default(Recalled::get_restrictions), policy.attempt_timeout());
        let protocol = Protocol {
            site,
            policy,
            settings: Settings {
                isolation,
                read_only,
                server_timeout,
                may_change_session: P::CAN_DISCARD,
                restrictions,
            },
            fallback_count: 0,
            // If a refusal could not be remembered, the body of every call would run twice.
            trusts_set_up: recalled.is_some(),
            is_idempotent: idempotent,
            identity: (source.ledger().is_some() && !read_only)
                .then(|| CallIdentity { call_id: Id::generate(), digests }),
            key_doubt: digests.and(Some(KEY_IS_UNCHECKED)),
            database: None,
            has_simulated_fault: false,
            is_savepoint_open: false,
            progress: Progress::new(&policy),
        };
        let transaction = TransactionCall {
            context: CallContext { source: source.with_policy(&policy), protocol },
            permit,
            deadline: Deadline::after(policy.call_timeout()),
            key,
            conversions: ErrorConversions { as_dyn: |_| None, from_commit_unknown: None, from_key_reused: None },
            duplicate_wait: DuplicateWait::default(),
            pending_values: Vec::new(),
            recovery_deadline: Deadline::default(),
        };
        Self { transaction, recalled: recalled.unwrap_or_default() }
    }

    pub fn call(&self) -> Call {
        Call::with_deadline(self.transaction.deadline)
    }

    /// Makes one attempt. `body` returns the transaction with its result.
    pub async fn attempt(
        &mut self,
        mut call: Call,
        body: impl for<'c> AsyncFnOnce(BodyTransaction<'c, P>) -> (BodyTransaction<'c, P>, Result<T, E>),
        probe_error_type: impl FnOnce(Probe<E>) -> ErrorConversions<E>,
    ) -> AttemptResult<Result<T, E>>
    where
        E: FromDriverError<P>,
    {
        self.transaction.conversions = probe_error_type(Probe::TYPE);
        let as_dyn = self.transaction.conversions.as_dyn;
        let outcome = match self.prepare_attempt().await {
            Ok(Nesting::Outermost) => {
                let encode = self.transaction.key.as_ref().map(|key| key.encode);
                run_attempt(&mut self.transaction.context, &mut call, body, as_dyn, encode).await
            }
            Ok(Nesting::Savepoint) => {
                let result = Box::pin(run_in_savepoint(&mut self.transaction.context, body)).await;
                call.context().give_up_reason = Some(Reason::InTransaction);
                return call.end_attempt(Some(result));
            }
            Err(Cause::Statement(error)) if error.verdict().is_retryable() => Outcome::not_begun(error),
            Err(cause) => Outcome::Failed(cause, Rollback::Confirmed(ConnectionState::Healthy)),
        };
        let result = match outcome {
            Outcome::Committed(value) => {
                let CallContext { source, protocol } = &self.transaction.context;
                let (restrictions, attempt_number) =
                    (protocol.get_settings().restrictions, protocol.progress.state.attempt_number());
                // Only a writable server gives a ledger row or a transaction ID.
                if matches!(
                    protocol.progress.current.resolver,
                    CommitResolver::Ledger(..) | CommitResolver::TransactionId(_)
                ) {
                    call.record_accepted_write(&protocol.policy);
                }
                // Only a commit shows that the restrictions were the cure.
                if let Some(recalled) = self.recalled.update(restrictions)
                    && let Some(pool) = source.downgrade()
                {
                    remember_restrictions(pool, protocol.site, recalled);
                }
                Some(Ok(self.transaction.succeed(value, Some(attempt_number)).await))
            }
            // Boxed, so that a call's future holds only what a success needs.
            outcome => Box::pin(self.transaction.complete(outcome, &mut call)).await,
        };
        call.end_attempt(result)
    }

    /// Turns the call's last error into `CommitUnknown` if the work may have committed all the same.
    pub fn finish(&mut self, result: Result<T, E>) -> Result<T, E>
    where
        E: FromDriverError<P>,
    {
        match (result, self.transaction.context.protocol.get_doubt()) {
            (Err(error), Some(reason)) => {
                let source = self.transaction.describe_error(&error);
                Err(self.transaction.create_commit_unknown(reason, source))
            }
            (result, _) => result,
        }
    }

    /// Validates the call, and waits for a turn in the queue.
    async fn prepare_attempt(&mut self) -> Result<Nesting, Cause<E>> {
        let TransactionCall { context: CallContext { source, protocol }, permit, deadline, key, .. } =
            &mut self.transaction;
        if source
            .is_in_transaction(Deadline::after(protocol.policy.attempt_timeout()))
            .await
            .map_err(Cause::Statement)?
        {
            return Ok(Nesting::Savepoint);
        }
        let (read_only, digests) = (protocol.settings.read_only, key.as_ref().map(|key| key.digests));
        let message = match (digests, permit) {
            (Some(Err(message)), _) => message,
            (Some(_), _) if read_only => "a `read_only` transaction cannot store a key",
            _ if scope::current_mode().in_transaction && !read_only && !protocol.is_idempotent => SEPARATE_TRANSACTION,
            (_, Some(permit)) => {
                let acquired = deadline.run_until(pin!(permit.acquire())).await;
                return acquired.map(|()| Nesting::Outermost).ok_or(Cause::QueueTimeout);
            }
            (_, None) => return Ok(Nesting::Outermost),
        };
        protocol.key_doubt = None;
        Err(Cause::Statement(StatementError::permanent(message)))
    }
}

enum Nesting {
    Outermost,
    Savepoint,
}
