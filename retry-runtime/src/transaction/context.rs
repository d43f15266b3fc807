//! What the attempts of one call share, and what happens to it when the call's future is dropped.

use std::mem;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, sleep_until};

use super::error::CommitUnknown;
use super::queue::Queue;
use super::recovery::{Persistence, Recovery, TransactionRecord};
use super::resolver::ledger::CallIdentity;
use super::state::{Cleanup, CommitState};
use super::status::CommitStatus;
use crate::call::report;
use crate::call::rules::Hooks;
use crate::connection::source::ConnectionSource;
use crate::connection::state::ConnectionState;
use crate::core::decision::Deadline;
use crate::core::event::Event;
use crate::core::failure::{CallSite, Failure, Reason};
use crate::core::policy::Policy;
use crate::core::shutdown::WorkGuard;
use crate::core::verdict::Verdict;
use crate::dialects::database::Database;
use crate::dialects::restrictions::Restrictions;
use crate::dialects::session::Session;
use crate::dialects::sql::{Isolation, Settings};
use crate::driver::{Connection, Pool};

/// A connection that replies this soon is running no statement, so closing it ends its transaction.
const IDLE_REPLY_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default)]
#[doc(hidden)]
pub struct TransactionOptions<'q> {
    pub isolation: Option<Isolation>,
    pub read_only: bool,
    pub idempotent: bool,
    pub queue: Option<&'q Queue>,
}

/// The part of a call that does not depend on the driver.
pub(super) struct Protocol {
    pub(super) site: &'static CallSite,
    pub(super) policy: Policy,
    /// Its restrictions are those that are known to be needed.
    pub(super) settings: Settings,
    /// How many of [`Restrictions::FALLBACKS`] have been tried. The latest one is in effect.
    pub(super) fallback_count: usize,
    /// Whether the set-up is expected to succeed, so that the body need not wait for it.
    pub(super) trusts_set_up: bool,
    pub(super) is_idempotent: bool,
    /// `None` if the call inserts no ledger row.
    pub(super) identity: Option<CallIdentity>,
    /// Why an earlier call with the same key may have committed, until the key has been seen free.
    pub(super) key_doubt: Option<&'static str>,
    /// Known from the first BEGIN on.
    pub(super) database: Option<&'static dyn Database>,
    /// A `testing` helper loses only a call's first COMMIT.
    pub(super) has_simulated_fault: bool,
    /// Whether the call began a savepoint and has not ended it.
    pub(super) is_savepoint_open: bool,
    pub(super) progress: Progress,
}

/// What a task takes over when the call's future is dropped.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) state: CommitState,
    pub(super) current: TransactionRecord,
    /// Earlier attempts whose abort no server has confirmed. They are queried again before each attempt.
    pub(super) unconfirmed: Vec<TransactionRecord>,
    _work: Option<WorkGuard>,
}

impl Protocol {
    /// Returns the settings of the next attempt.
    pub(super) fn get_settings(&self) -> Settings {
        let fallback = self.fallback_count.checked_sub(1).map_or_default(|index| Restrictions::FALLBACKS[index]);
        Settings { restrictions: self.settings.restrictions | fallback, ..self.settings }
    }

    /// Adds `restriction`, and returns whether it is new.
    pub(super) fn restrict(&mut self, restriction: Restrictions) -> bool {
        let is_new = !self.get_settings().restrictions.contains(restriction);
        self.settings.restrictions = self.settings.restrictions | restriction;
        is_new
    }

    /// Returns why the call's work may have committed although its latest attempt did not.
    pub(super) fn get_doubt(&self) -> Option<&'static str> {
        let is_unconfirmed = self.progress.state.has_pending_commits();
        is_unconfirmed
            .then_some("only a different server, which may be stale, reported the commit as absent")
            .or(self.key_doubt)
    }
}

impl Progress {
    pub(super) fn new(policy: &Policy) -> Self {
        Self { _work: policy.shutdown.map(|shutdown| shutdown.track(|work| &mut work.transactions)), ..Self::default() }
    }

    /// Queries each unconfirmed attempt again, and returns its status if it has committed.
    pub(super) async fn recheck_attempts(
        &mut self,
        recovery: &Recovery,
        persistence: Persistence,
    ) -> Option<CommitStatus> {
        for index in (0..self.unconfirmed.len()).rev() {
            let record = &mut self.unconfirmed[index];
            let (status, attempt_number) =
                (recovery.poll_status(record, None, persistence).await, record.attempt_number);
            match status {
                _ if status.is_committed() => return Some(status),
                CommitStatus::Aborted => self.state.discard_pending_commit(attempt_number),
                _ => {}
            }
            if !status.is_transient() && !self.state.is_pending(attempt_number) {
                self.unconfirmed.remove(index);
            }
        }
        None
    }

    /// Learns the outcome, terminates an orphaned session, starts the hooks, and reports an unknown outcome.
    async fn finish_after_drop(mut self, recovery: &Recovery, mut connection: Option<&mut dyn Session>) {
        let mut status = match self.state.get_cleanup() {
            Cleanup::ResolveCommit => recovery.resolve_commit(&mut self.current, connection, None).await,
            _ if !self.state.is_open() || is_idle(&mut connection).await => CommitStatus::Aborted,
            _ => recovery.poll_status(&mut self.current, None, Persistence::UntilTimeout).await,
        };
        if !status.is_committed() && self.state.has_pending_commits() {
            status = self.recheck_attempts(recovery, Persistence::UntilTimeout).await.unwrap_or(status);
        }
        if let CommitStatus::Committed { attempt_number } = status {
            self.state.finish(Some(attempt_number)).spawn(recovery.site, &recovery.policy);
        } else if let Some(reason) = status.get_unknown_reason().filter(|_| self.state.has_pending_commits()) {
            let error = CommitUnknown::with_cause(
                reason,
                self.current.resolver.transaction_id(),
                "the future was dropped".into(),
            );
            let (site, attempt, decision) = (recovery.site, self.state.attempt_number(), Err(Reason::CommitUnknown));
            let failure = Failure {
                site,
                attempt,
                verdict: Verdict::UNKNOWN,
                decision,
                error: Some(&error),
                code: None,
                write: None,
            };
            report::report_failure(&failure, &recovery.policy, Hooks::default());
        }
    }
}

pub(super) struct CallContext<'a, P: Pool> {
    pub(super) source: ConnectionSource<'a, P>,
    pub(super) protocol: Protocol,
}

impl<P: Pool> CallContext<'_, P> {
    /// Returns `None` before the first BEGIN.
    pub(super) fn create_recovery(&self) -> Option<Recovery> {
        let Protocol { database, policy, site, .. } = self.protocol;
        Some(Recovery { connector: self.source.connector(), database: database?, policy, site })
    }

    /// Queues a ROLLBACK on a borrowed connection, which cannot be closed instead.
    pub(super) fn abandon_borrowed_transaction(&mut self) {
        if self.protocol.progress.state.is_open() && !self.source.is_pooled() {
            self.source.connection().map(Connection::abandon_transaction);
        }
    }
}

impl<P: Pool> Drop for CallContext<'_, P> {
    fn drop(&mut self) {
        self.abandon_borrowed_transaction();
        if self.protocol.is_savepoint_open {
            self.source.connection().map(Connection::abandon_savepoint);
        }
        let progress = &self.protocol.progress;
        let needs_task = match progress.state.get_cleanup() {
            Cleanup::None => false,
            Cleanup::ResolveCommit => !self.protocol.settings.read_only,
            Cleanup::EndTransaction => progress.current.session.is_some(),
            Cleanup::RecheckLedger => true,
        };
        if needs_task
            && let (Ok(runtime), Some(recovery)) = (Handle::try_current(), self.create_recovery())
            && let Some(mut source) = self.source.detach()
        {
            let progress = mem::take(&mut self.protocol.progress);
            runtime.spawn(async move {
                source.end_embedded_transaction().await;
                progress.finish_after_drop(&recovery, source.connection().map(|connection| connection as _)).await;
                source.release(ConnectionState::Broken);
            });
        } else if self.protocol.progress.state.has_pending_hooks() {
            report::emit_event(Event::HooksLost(self.protocol.site));
        }
    }
}

/// A negative result takes the full timeout. SeaORM may be returning the connection to its pool meanwhile, and
/// terminating the session at once could affect its next user.
async fn is_idle(connection: &mut Option<&mut dyn Session>) -> bool {
    let deadline = Instant::now() + IDLE_REPLY_TIMEOUT;
    if let Some(connection) = connection
        && connection.is_responsive(Deadline(Some(deadline))).await
    {
        return true;
    }
    sleep_until(deadline).await;
    false
}
