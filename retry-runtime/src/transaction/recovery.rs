//! Learns what became of a transaction whose connection failed, and terminates its session if that is orphaned.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::resolver::CommitResolver;
use super::status::CommitStatus;
use crate::call::report;
use crate::connection::session::Connector;
use crate::connection::state::{get_resolution_timeout, get_statement_timeout};
use crate::connection::watchdog::{Watchdog, WatchedSession};
use crate::core::decision::Deadline;
use crate::core::diagnosis::Condition;
use crate::core::event::Event;
use crate::core::failure::CallSite;
use crate::core::policy::Policy;
use crate::dialects::database::Database;
use crate::dialects::ledger::{FOREIGN_COMMIT, LedgerEntry};
use crate::dialects::session::{Session, SessionId, SessionStatus, StatementError, StatementRunner};
use crate::dialects::sql::Sql;

/// The delays between status queries, which do not count toward the caller's `max`.
pub(super) const POLL_BACKOFF: Policy = Policy::new().base(Duration::from_millis(2)).cap(Duration::from_millis(250));

/// How long to wait for one of the pool's connections before opening a dedicated one.
const POOL_TIMEOUT: Duration = Duration::from_millis(100);

/// How one attempt's transaction can be found on the server.
#[derive(Clone, Default)]
pub(super) struct TransactionRecord {
    pub(super) attempt_number: u32,
    pub(super) session: Option<SessionId>,
    pub(super) resolver: CommitResolver,
    /// The ledger's row, if the call has a key.
    pub(super) keyed_entry: Option<LedgerEntry>,
    /// Whether its termination has been reported.
    pub(super) is_terminated: bool,
}

/// How long to keep querying a status that may still change.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Persistence {
    /// For the policy's resolution timeout, through an outage.
    UntilTimeout,
    /// For one statement's timeout, and only while a server is reachable.
    WhileReachable,
}

/// What recovery needs, in a form that a task can own.
#[derive(Clone)]
pub(super) struct Recovery {
    /// `None` for a borrowed connection.
    pub(super) connector: Option<Arc<dyn Connector>>,
    pub(super) database: &'static dyn Database,
    pub(super) policy: Policy,
    pub(super) site: &'static CallSite,
}

impl Recovery {
    /// Learns the status of a COMMIT that was sent on `connection`. `error` is its reply, or `None` if the future
    /// was dropped.
    pub(super) async fn resolve_commit(
        &self,
        record: &mut TransactionRecord,
        mut connection: Option<&mut dyn Session>,
        error: Option<&StatementError>,
    ) -> CommitStatus {
        let should_check = !self.database.is_embedded() && (error.is_none() || self.connector.is_none());
        let is_responsive = match connection.as_mut().filter(|_| should_check) {
            Some(connection) => {
                // A COMMIT that is in flight gets its reply before the ping does. If it was never sent, the transaction
                // is still open, and the status query would commit it.
                let deadline = Deadline::after(Some(get_statement_timeout(&self.policy)));
                connection.is_responsive(deadline).await && connection.execute(Sql::ROLLBACK, deadline).await.is_ok()
            }
            None => self.database.is_embedded(),
        };
        let connection = connection.filter(|_| is_responsive);
        let status = match &mut record.resolver {
            _ if error.is_some_and(|error| error.condition() == Condition::ForeignConnectionLost) => {
                CommitStatus::Unknown(FOREIGN_COMMIT)
            }
            CommitResolver::SessionMarker(marker) if let Some(connection) = connection => {
                // An embedded database may still recover a COMMIT that failed with a disk error.
                marker.is_absence_conclusive &= error.is_none_or(|error| error.is_timeout);
                let runner =
                    StatementRunner::new(connection, Deadline::after(Some(get_resolution_timeout(&self.policy))));
                record.resolver.query_status(runner, record.attempt_number).await.unwrap_or(CommitStatus::CANNOT_QUERY)
            }
            CommitResolver::SessionMarker(_) | CommitResolver::None => {
                record.resolver = CommitResolver::None;
                self.poll_status(record, None, Persistence::WhileReachable).await;
                CommitStatus::CANNOT_QUERY
            }
            _ => self.poll_status(record, connection, Persistence::UntilTimeout).await,
        };
        // A dropped future or an error from the server has not lost a reply.
        if status.get_unknown_reason().is_none() && error.is_some_and(|error| !error.is_rejection()) {
            let status = if status.is_committed() { "committed" } else { "aborted" };
            report::emit_event(Event::CommitResolved { site: self.site, status });
        }
        status
    }

    /// Queries the status until it is final: on `connection` while that works, and then on another.
    pub(super) async fn poll_status(
        &self,
        record: &mut TransactionRecord,
        mut connection: Option<&mut dyn Session>,
        persistence: Persistence,
    ) -> CommitStatus {
        if let (None, CommitResolver::None) = (&record.session, &record.resolver) {
            return CommitStatus::CANNOT_QUERY;
        }
        let statement_timeout = get_statement_timeout(&self.policy).min(get_resolution_timeout(&self.policy));
        let is_brief = persistence == Persistence::WhileReachable;
        let end =
            Deadline::after(Some(if is_brief { statement_timeout } else { get_resolution_timeout(&self.policy) }));
        let watchdog = Watchdog::new(self.connector.clone(), self.database, &self.policy);
        let (mut other_connection, mut status) = (None, CommitStatus::Inconclusive);
        for poll_count in 0.. {
            let deadline = Deadline::after(Some(statement_timeout));
            if connection.is_none() && other_connection.is_none() {
                if self.connector.is_none() {
                    return CommitStatus::Unknown("there is no second connection to query the status on");
                }
                other_connection = self.open_connection(poll_count == 0, deadline).await.ok();
            }
            let session: Option<&mut dyn Session> = match (&mut connection, &mut other_connection) {
                (Some(connection), _) => Some(*connection),
                (None, other) => other.as_mut().map(|other| &mut **other as _),
            };
            match session.map(|session| WatchedSession(session, &watchdog)) {
                Some(mut session) => {
                    let runner = StatementRunner { session: &mut session, deadline, replication_deadline: end };
                    match self.query_status(record, runner).await {
                        // This may be a standby, and the next connection may reach the primary.
                        Ok(CommitStatus::Inconclusive) | Err(_) => (connection, other_connection) = (None, None),
                        Ok(latest) => status = latest,
                    }
                }
                None if is_brief => break,
                None => {}
            }
            if !status.is_transient() || end.has_passed() {
                break;
            }
            sleep(POLL_BACKOFF.compute_delay(poll_count)).await;
        }
        if let Some(connection) = other_connection {
            connection.release();
        }
        status
    }

    /// A dedicated connection is the fallback, since the pool may be full of callers that wait for the orphan's locks.
    pub(super) async fn open_connection(
        &self,
        prefers_pool: bool,
        deadline: Deadline,
    ) -> Result<Box<dyn Session>, StatementError> {
        let connector = self.connector.as_ref().ok_or_else(StatementError::unreachable)?;
        if prefers_pool && let Some(connection) = connector.try_acquire(POOL_TIMEOUT).await {
            return Ok(connection);
        }
        deadline.run_until(connector.connect_or_acquire()).await.ok_or_else(StatementError::unreachable)?
    }

    async fn query_status(
        &self,
        record: &mut TransactionRecord,
        mut runner: StatementRunner<'_>,
    ) -> Result<CommitStatus, StatementError> {
        self.database.begin_status_transaction(&mut runner).await?;
        let status = match self.terminate_orphan(record, &mut runner).await {
            Ok(false) => record.resolver.query_status(runner.reborrow(), record.attempt_number).await,
            may_be_running => may_be_running.map(|_| CommitStatus::InProgress),
        };
        if status.as_ref().is_err_and(|error| error.is_timeout) {
            return status;
        }
        self.database.end_status_transaction(&mut runner).await.and(status)
    }

    /// Returns whether the transaction may still be running. A COMMIT that is still in transit could then take effect.
    async fn terminate_orphan(
        &self,
        record: &mut TransactionRecord,
        runner: &mut StatementRunner<'_>,
    ) -> Result<bool, StatementError> {
        let Some(id) = &record.session else { return Ok(false) };
        match self.database.query_session(runner.reborrow(), id).await {
            Ok(SessionStatus::Active | SessionStatus::Idle) => {}
            // The server has no view of its sessions. The refusal has aborted this transaction, so the next one goes on.
            Err(error) if error.is_rejection() => return Ok(record.session.take().is_some()),
            status => return status.map(|_| false),
        }
        match self.database.terminate_session(runner.reborrow(), id).await {
            Ok(true) if !std::mem::replace(&mut record.is_terminated, true) => {
                report::emit_event(Event::OrphanTerminated(self.site));
            }
            // Terminating only saves time, and the role may lack the privilege.
            Err(error) if !error.is_rejection() => return Err(error),
            _ => {}
        }
        Ok(true)
    }
}
