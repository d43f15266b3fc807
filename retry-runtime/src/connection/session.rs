//! Presents a driver's connections, transactions and pools to code that is not generic.

use std::mem::DropGuard;
use std::time::Duration;

use tokio::time::timeout;

use super::error::run_statement;
use super::state::DEFAULT_STATEMENT_TIMEOUT;
use crate::core::decision::Deadline;
use crate::dialects::session::{Reply, Session, StatementError};
use crate::driver::{BoxFuture, Connection, Pool, Sql};

/// The transaction type of the pool `P`'s driver, which a body receives as `tx`.
pub type Transaction<'c, P> = <<P as Pool>::Connection as Connection>::Transaction<'c>;

/// Wraps the transaction, because a closure's signature cannot have a lifetime only in an associated type.
pub struct BodyTransaction<'c, P: Pool>(pub Transaction<'c, P>);

impl<P: Pool> Session for BodyTransaction<'_, P> {
    fn execute<'a>(&'a mut self, sql: Sql<'a>, deadline: Deadline) -> Reply<'a, Vec<String>> {
        Box::pin(run_statement::<P::Connection, _>(deadline, P::Connection::send_in(&mut self.0, sql)))
    }
}

impl<C: Connection> Session for C {
    fn execute<'a>(&'a mut self, sql: Sql<'a>, deadline: Deadline) -> Reply<'a, Vec<String>> {
        Box::pin(run_statement::<C, _>(deadline, self.send(sql)))
    }
}

/// The operations of a pool that recovery needs.
pub(crate) trait Connector: Send + Sync {
    /// Opens a dedicated connection, which does not occupy a pool slot.
    fn connect(&self) -> Reply<'_, Box<dyn Session>>;

    /// Acquires one of the pool's connections, if one is available within `limit`.
    fn try_acquire(&self, limit: Duration) -> BoxFuture<'_, Option<Box<dyn Session>>>;

    /// A server that refuses logins still serves the pool's idle connections.
    fn connect_or_acquire(&self) -> Reply<'_, Box<dyn Session>> {
        Box::pin(async {
            match self.connect().await {
                Err(error) if !error.is_network_failure() => {
                    self.try_acquire(Duration::from_secs(1)).await.ok_or(error)
                }
                result => result,
            }
        })
    }
}

impl<P: Pool> Connector for P {
    fn connect(&self) -> Reply<'_, Box<dyn Session>> {
        Box::pin(async { Ok(Box::new(self.dial().await.map_err(StatementError::from_pool_error::<P>)?) as _) })
    }

    fn try_acquire(&self, limit: Duration) -> BoxFuture<'_, Option<Box<dyn Session>>> {
        Box::pin(async move {
            let lease = timeout(limit, self.lend_for_recovery()).await.ok()??;
            Some(Box::new(LeasedSession::<P>(DropGuard::new(lease, P::discard))) as _)
        })
    }
}

/// A pooled connection that is closed when it is dropped, since it may be inside a transaction.
struct LeasedSession<P: Pool>(DropGuard<P::Lease, fn(P::Lease)>);

impl<P: Pool> Session for LeasedSession<P> {
    fn execute<'a>(&'a mut self, sql: Sql<'a>, deadline: Deadline) -> Reply<'a, Vec<String>> {
        P::connection(&mut self.0).execute(sql, deadline)
    }

    fn release(self: Box<Self>) {
        P::give_back(DropGuard::dismiss(self.0), DEFAULT_STATEMENT_TIMEOUT);
    }
}
