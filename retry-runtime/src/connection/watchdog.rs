//! Abandons a statement whose connection is unresponsive, and lets one that is only slow continue.
//!
//! A timeout cannot tell the two apart, but a second connection can look at the session. Behind a pooler it joins the
//! same queue later, so once it gets a reply, a queued statement should have had one too.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::session::Connector;
use super::state::{DEFAULT_STATEMENT_TIMEOUT, get_resolution_timeout};
use crate::core::combinators::race;
use crate::core::decision::Deadline;
use crate::core::policy::Policy;
use crate::dialects::database::Database;
use crate::dialects::session::{Reply, Session, SessionId, SessionStatus, StatementError, StatementRunner};
use crate::dialects::sql::Sql;

const PROBE_INTERVAL: Duration = Duration::from_secs(2);

/// When a running body's session is checked first. The interval then doubles, up to the maximum.
const FIRST_BODY_PROBE_DELAY: Duration = Duration::from_secs(5);
const MAX_BODY_PROBE_INTERVAL: Duration = Duration::from_secs(20);

/// How long a body may run while its server is unreachable or its transaction cannot be found.
const MAX_BODY_OUTAGE: Duration = Duration::from_secs(30);

/// The second connection can become unresponsive too, and is then replaced.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// Allows for a reply that is already in transit.
pub(crate) const REPLY_GRACE_PERIOD: Duration = Duration::from_millis(500);

/// Watches the statements on one connection.
#[derive(Clone)]
pub(crate) struct Watchdog {
    /// `None` for a borrowed connection and for an embedded database, which are not watched.
    connector: Option<Arc<dyn Connector>>,
    database: &'static dyn Database,
    /// How long to wait for a reply without evidence that the server is running the statement.
    unverified_timeout: Duration,
}

/// What a second connection found out about a session.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ProbeResult {
    Status(SessionStatus),
    Unreachable,
    /// The server refuses the login or the query.
    Refused,
    /// The query got no reply, as in a pooler's queue.
    Queued,
}

/// Why a body was abandoned.
pub(crate) enum SessionLoss {
    Gone,
    Unreachable,
}

impl Watchdog {
    pub(crate) fn new(connector: Option<Arc<dyn Connector>>, database: &'static dyn Database, policy: &Policy) -> Self {
        let connector = connector.filter(|_| !database.is_embedded());
        Self { connector, database, unverified_timeout: get_resolution_timeout(policy) / 2 }
    }

    /// Awaits an internal `statement` of the session `id`. It must be safe to abandon.
    pub(crate) fn watch<T>(
        &self,
        id: Option<&SessionId>,
        statement: impl Future<Output = Result<T, StatementError>>,
    ) -> impl Future<Output = Result<T, StatementError>> {
        self.abandon_if_unresponsive(id, statement, false)
    }

    /// Awaits a `statement` that commits. Its reply may be the only evidence of the outcome, so it is not abandoned
    /// as soon as the server is unreachable.
    pub(crate) fn watch_commit<T>(
        &self,
        id: Option<&SessionId>,
        statement: impl Future<Output = Result<T, StatementError>>,
    ) -> impl Future<Output = Result<T, StatementError>> {
        self.abandon_if_unresponsive(id, statement, true)
    }

    async fn abandon_if_unresponsive<T>(
        &self,
        id: Option<&SessionId>,
        statement: impl Future<Output = Result<T, StatementError>>,
        is_commit: bool,
    ) -> Result<T, StatementError> {
        let unresponsive = async {
            let mut verified_time = Instant::now();
            loop {
                sleep(PROBE_INTERVAL).await;
                match Box::pin(self.probe_session(id)).await {
                    ProbeResult::Status(SessionStatus::Active) | ProbeResult::Queued => verified_time = Instant::now(),
                    ProbeResult::Status(SessionStatus::Idle | SessionStatus::Finished | SessionStatus::Gone) => break,
                    ProbeResult::Unreachable if !is_commit => break,
                    _ if verified_time.elapsed() >= self.unverified_timeout => break,
                    _ => {}
                }
            }
            sleep(REPLY_GRACE_PERIOD).await;
        };
        match self.connector {
            Some(_) => race(statement, unresponsive).await.unwrap_or_else(|()| Err(StatementError::unreachable())),
            None => statement.await,
        }
    }

    /// Returns once a running body cannot get any further reply. A lost statement and a sleeping body look alike
    /// while the session exists, so neither ends the wait.
    pub(crate) async fn wait_for_session_loss(&self, id: Option<&SessionId>, is_on_primary: bool) -> SessionLoss {
        if self.connector.is_none() {
            return pending().await;
        }
        let (mut interval, mut reachable_time) = (FIRST_BODY_PROBE_DELAY, Instant::now());
        loop {
            sleep(interval).await;
            let loss = match Box::pin(self.probe_session(id)).await {
                ProbeResult::Status(SessionStatus::Gone) => return SessionLoss::Gone,
                // The session may be another one that looks alike. Either way this transaction cannot commit.
                ProbeResult::Status(SessionStatus::Finished) => SessionLoss::Gone,
                ProbeResult::Status(SessionStatus::Unknown) if is_on_primary && id.is_some() => {
                    SessionLoss::Unreachable
                }
                ProbeResult::Unreachable => SessionLoss::Unreachable,
                _ => {
                    (interval, reachable_time) = ((interval * 2).min(MAX_BODY_PROBE_INTERVAL), Instant::now());
                    continue;
                }
            };
            if reachable_time.elapsed() >= MAX_BODY_OUTAGE {
                return loss;
            }
            interval = PROBE_INTERVAL;
        }
    }

    /// It prefers a new connection, because the pool's may all be unresponsive.
    pub(super) async fn probe_session(&self, id: Option<&SessionId>) -> ProbeResult {
        let Some(connector) = &self.connector else { return ProbeResult::Refused };
        let mut session = match timeout(DEFAULT_STATEMENT_TIMEOUT, connector.connect_or_acquire()).await {
            Ok(Ok(session)) => session,
            Ok(Err(error)) if !error.is_network_failure() => return ProbeResult::Refused,
            Ok(Err(_)) | Err(_) => return ProbeResult::Unreachable,
        };
        let mut runner = StatementRunner::new(&mut *session, Deadline::after(Some(PROBE_TIMEOUT)));
        let status = async {
            let Some(id) = id else { return Ok(SessionStatus::Unknown) };
            self.database.begin_status_transaction(&mut runner).await?;
            let status = self.database.query_session(runner.reborrow(), id).await?;
            self.database.end_status_transaction(&mut runner).await.map(|()| status)
        };
        match status.await {
            Ok(status) => {
                session.release();
                ProbeResult::Status(status)
            }
            Err(error) if error.is_timeout => ProbeResult::Queued,
            Err(_) => ProbeResult::Refused,
        }
    }
}

/// Watches each statement of a session, by its text, as one that commits.
pub(crate) struct WatchedSession<'s>(pub(crate) &'s mut dyn Session, pub(crate) &'s Watchdog);

impl Session for WatchedSession<'_> {
    fn execute<'a>(&'a mut self, sql: Sql<'a>, deadline: Deadline) -> Reply<'a, Vec<String>> {
        let id = SessionId::from_statement(sql.text());
        Box::pin(async move { self.1.watch_commit(Some(&id), self.0.execute(sql, deadline)).await })
    }
}
