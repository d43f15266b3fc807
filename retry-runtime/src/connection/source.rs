//! A call's pool or borrowed connection, and the connection that it currently holds.

use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use tokio::task::coop::unconstrained;

use super::acquire::acquire_lease;
use super::error::run_statement;
use super::retire::spawn_retirement;
use super::session::{Connector, Transaction};
use super::state::{ConnectionState, get_statement_timeout, reset_connection};
use super::watchdog::{Watchdog, WatchedSession};
use crate::core::decision::Deadline;
use crate::core::diagnosis::Condition;
use crate::core::policy::Policy;
use crate::core::scope;
use crate::dialects::ledger::TableProvider;
use crate::dialects::session::{Reply, Session, StatementError};
use crate::driver::{Connection, Parent, Pool, Sql, WeakPool};

/// A pool that drains a connection on release may have a large result to read.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

const NESTED_ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);

/// Where one call gets its connections. It appears only in bounds, and a [`Source`](crate::Source) creates it.
pub struct ConnectionSource<'a, P: Pool>(Origin<'a, P>);

enum Origin<'a, P: Pool> {
    Pooled(Pooled<P>),
    /// It cannot be replaced, so it is never closed.
    Borrowed(&'a mut P::Connection),
    #[allow(dead_code, reason = "what is used depends on the enabled drivers")]
    Parent(Box<dyn Parent<P::Connection> + 'a>),
}

/// Dropping it retires a connection that is in use, so that the pool never hands it out again.
struct Pooled<P: Pool> {
    pool: Arc<P>,
    lease: Option<P::Lease>,
    /// `false` while the lease is only kept for the next attempt.
    is_in_use: bool,
    /// The text of the latest statement, if it ran outside a transaction.
    statement: Option<String>,
    policy: Policy,
    ledger: Option<Arc<dyn TableProvider>>,
}

impl<'a, P: Pool> ConnectionSource<'a, P> {
    pub(crate) fn from_pool(pool: P) -> Self {
        let (pool, policy) = (Arc::new(pool), Policy::new());
        Self(Origin::Pooled(Pooled { pool, lease: None, is_in_use: false, statement: None, policy, ledger: None }))
    }

    pub(crate) fn from_connection(connection: &'a mut P::Connection) -> Self {
        Self(Origin::Borrowed(connection))
    }

    #[allow(dead_code, reason = "what is used depends on the enabled drivers")]
    pub(crate) fn from_parent(parent: impl Parent<P::Connection> + 'a) -> Self {
        Self(Origin::Parent(Box::new(parent)))
    }

    pub(crate) fn with_policy(mut self, policy: &Policy) -> Self {
        if let Origin::Pooled(pooled) = &mut self.0 {
            pooled.policy = *policy;
        }
        self
    }

    #[allow(dead_code, reason = "only the feature `ledger` uses it")]
    pub(crate) fn with_ledger(mut self, ledger: Arc<dyn TableProvider>) -> Self {
        if let Origin::Pooled(pooled) = &mut self.0 {
            pooled.ledger = Some(ledger);
        }
        self
    }

    pub(crate) fn ledger(&self) -> Option<Arc<dyn TableProvider>> {
        if let Origin::Pooled(pooled) = &self.0 { pooled.ledger.clone() } else { None }
    }

    /// Identifies the ledger or the pool, if it has a weak handle.
    pub(crate) fn downgrade(&self) -> Option<WeakPool> {
        let Origin::Pooled(pooled) = &self.0 else { return None };
        pooled.ledger.as_ref().map(WeakPool::from_arc).or_else(|| pooled.pool.downgrade())
    }

    /// Records the statement that is about to run, so that it can be found on the server if it is abandoned.
    pub(crate) fn set_statement(&mut self, text: String) {
        if let Origin::Pooled(pooled) = &mut self.0 {
            pooled.statement = Some(text);
        }
    }

    pub(crate) fn is_pooled(&self) -> bool {
        matches!(self.0, Origin::Pooled(_))
    }

    pub(crate) fn connector(&self) -> Option<Arc<dyn Connector>> {
        if let Origin::Pooled(pooled) = &self.0 { Some(pooled.pool.clone()) } else { None }
    }

    /// The connection that the call holds, if any.
    pub(crate) fn connection(&mut self) -> Option<&mut P::Connection> {
        match &mut self.0 {
            Origin::Pooled(pooled) => pooled.lease.as_mut().map(P::connection),
            Origin::Borrowed(connection) => Some(connection),
            Origin::Parent(_) => None,
        }
    }

    /// Whether the caller has a transaction open on this source.
    pub(crate) async fn is_in_transaction(&mut self, deadline: Deadline) -> Result<bool, StatementError> {
        match &mut self.0 {
            Origin::Pooled(_) => Ok(false),
            Origin::Borrowed(connection) => {
                run_statement::<P::Connection, _>(deadline, connection.is_in_transaction()).await
            }
            Origin::Parent(_) => Ok(true),
        }
    }

    pub(crate) async fn begin_savepoint(&mut self, deadline: Deadline) -> Result<Transaction<'_, P>, StatementError> {
        let begin = match &mut self.0 {
            Origin::Pooled(_) => None,
            Origin::Borrowed(connection) => connection.begin_savepoint(),
            Origin::Parent(parent) => Some(parent.begin_savepoint()),
        };
        let message = "the connection is already in a transaction that the driver did not begin";
        run_statement::<P::Connection, _>(deadline, begin.ok_or_else(|| StatementError::permanent(message))?).await
    }

    /// Returns the held connection or acquires one, with a watchdog for the internal statements on it.
    pub(crate) async fn acquire(
        &mut self,
        deadline: Deadline,
    ) -> Result<(&mut P::Connection, Watchdog), StatementError> {
        let connector = self.connector();
        let (connection, policy) = match &mut self.0 {
            Origin::Borrowed(connection) => (&mut **connection, Policy::new()),
            Origin::Parent(_) => unreachable!("a savepoint acquires no connection"),
            Origin::Pooled(pooled) => {
                // Enclosing transactions could hold every connection, and wait for each other forever.
                let nested_timeout = scope::current_mode().in_transaction.then_some(NESTED_ACQUIRE_TIMEOUT);
                let deadline = if deadline.0.is_some() { deadline } else { Deadline::after(nested_timeout) };
                let lease = match pooled.lease.take() {
                    Some(lease) => lease,
                    None => Box::pin(acquire_lease(&*pooled.pool, deadline, &pooled.policy)).await?,
                };
                pooled.is_in_use = true;
                (P::connection(pooled.lease.insert(lease)), pooled.policy)
            }
        };
        let watchdog = Watchdog::new(connector, connection.dialect().database(), &policy);
        Ok((connection, watchdog))
    }

    /// Moves the held connection into a source that a task can own.
    pub(crate) fn detach(&mut self) -> Option<ConnectionSource<'static, P>> {
        let Origin::Pooled(pooled) = &mut self.0 else { return None };
        let (pool, lease) = (Arc::clone(&pooled.pool), pooled.lease.take());
        Some(ConnectionSource(Origin::Pooled(Pooled { pool, lease, statement: None, ledger: None, ..*pooled })))
    }

    /// Returns the connection to the pool or closes it, depending on `state`.
    pub(crate) fn release(&mut self, state: ConnectionState) {
        if let Origin::Pooled(pooled) = &mut self.0 {
            pooled.release(state);
        }
    }

    /// Commits the empty transaction after `COMMIT AND CHAIN`. A task awaits the reply, and releases the connection.
    pub(crate) fn release_after_chain(&mut self) {
        let Some(mut source) = self.detach() else { return };
        let Origin::Pooled(Pooled { policy, .. }) = source.0 else { return };
        let mut release = Box::pin(unconstrained(async move {
            let Some(connection) = source.connection() else { return };
            let result =
                Deadline::after(Some(get_statement_timeout(&policy))).run_until(connection.commit_chained()).await;
            source.release(if let Some(Ok(())) = result { ConnectionState::Healthy } else { ConnectionState::Broken });
        }));
        // The first poll sends the COMMIT. The task may not run soon, as after `block_on` has returned.
        if release.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            tokio::spawn(release);
        }
    }

    /// Ends any transaction on the held connection, and returns its state.
    pub(crate) async fn reset(&mut self) -> ConnectionState {
        match self.connection() {
            Some(connection) => reset_connection(connection).await,
            None => ConnectionState::Broken,
        }
    }

    /// Waits for an embedded database's COMMIT, or rolls back if none was sent. Its marker is evidence only afterwards.
    pub(crate) async fn end_embedded_transaction(&mut self) {
        if self.connection().is_some_and(|connection| connection.dialect().database().is_embedded()) {
            self.reset().await;
        }
    }

    /// Releases the connection after an error, whose `condition` may apply to the pool's other connections too.
    /// Returns `true` if the connection is kept for the next attempt instead.
    pub(crate) async fn release_after_error(&mut self, state: ConnectionState, condition: Condition) -> bool {
        let state = if state == ConnectionState::NeedsReset { self.reset().await } else { state };
        let has_stale_plan = (state, condition) == (ConnectionState::Healthy, Condition::StalePlan);
        if has_stale_plan {
            self.connection().map(Connection::clear_statement_cache);
        }
        let Origin::Pooled(pooled @ Pooled { lease: Some(_), .. }) = &mut self.0 else { return false };
        if state == ConnectionState::Stale || condition.needs_new_connection() {
            // The idle connections would fail in the same way, and each would cost a retry.
            pooled.release(ConnectionState::Broken);
            let deadline = Deadline::after(Some(get_statement_timeout(&pooled.policy)));
            deadline.run_until(Box::pin(pooled.pool.discard_idle())).await;
        } else if has_stale_plan {
            // This is the only connection that is known to have no stale plan.
            pooled.is_in_use = false;
        } else {
            pooled.release(state);
        }
        pooled.lease.is_some()
    }
}

/// Runs each statement on a connection that is released straight afterwards.
impl<P: Pool> Session for ConnectionSource<'_, P> {
    fn execute<'a>(&'a mut self, sql: Sql<'a>, deadline: Deadline) -> Reply<'a, Vec<String>> {
        Box::pin(async move {
            self.set_statement(sql.text().into_owned());
            let (connection, watchdog) = self.acquire(deadline).await?;
            let rows = WatchedSession(connection, &watchdog).execute(sql, deadline).await;
            let (state, condition) = match &rows {
                Ok(_) => (ConnectionState::Healthy, Condition::Other),
                Err(error) if error.is_rejection() || error.is_conflict() => {
                    (ConnectionState::Healthy, error.condition())
                }
                Err(error) => (ConnectionState::after(error), error.condition()),
            };
            self.release_after_error(state, condition).await;
            rows
        })
    }
}

impl<P: Pool> Pooled<P> {
    fn release(&mut self, state: ConnectionState) {
        let Some(mut lease) = self.lease.take() else { return };
        let database = P::connection(&mut lease).dialect().database();
        if state == ConnectionState::Healthy || !self.is_in_use {
            P::give_back(lease, self.policy.attempt_timeout().unwrap_or(RELEASE_TIMEOUT));
        } else if state == ConnectionState::Busy || database.is_embedded() {
            // An embedded database could be destroyed with its connection, which is therefore reset instead.
            let watchdog = Watchdog::new(Some(self.pool.clone()), database, &self.policy);
            spawn_retirement::<P>(lease, watchdog, self.statement.take());
        } else {
            P::discard(lease);
        }
    }
}

impl<P: Pool> Drop for Pooled<P> {
    fn drop(&mut self) {
        self.release(ConnectionState::Busy);
    }
}
