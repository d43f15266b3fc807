use std::time::Duration;

use super::sqlx::pool::PoolConnection;
use super::sqlx::{self, ConnectOptions, Database, Error};
use crate::core::run_to_completion::run_to_completion;
use crate::driver::{Connection, Pool, WeakPool};

impl<DB: Database<Connection: Connection>> Pool for sqlx::Pool<DB> {
    type Connection = DB::Connection;
    type Lease = PoolConnection<DB>;
    type Error = Error;

    const RETRIES_CONNECTING: bool = true;

    async fn lend(&self) -> sqlx::Result<Self::Lease> {
        // An `acquire` that is dropped closes the connection that it is testing.
        if may_be_in_memory::<DB>() { run_to_completion(self.acquire()).await } else { self.acquire().await }
    }

    fn connection(lease: &mut Self::Lease) -> &mut DB::Connection {
        lease
    }

    fn discard(lease: Self::Lease) {
        // A graceful close could block on a dead connection. Detaching frees the pool slot at once.
        drop(lease.detach());
    }

    async fn discard_idle(&self) {
        if !may_be_in_memory::<DB>() {
            (0..self.num_idle()).filter_map(|_| self.try_acquire()).for_each(Self::discard);
        }
    }

    async fn dial(&self) -> sqlx::Result<DB::Connection> {
        self.connect_options().connect().await
    }

    /// sqlx pings a connection on release, so an unresponsive one would hold its slot indefinitely. Only the
    /// hidden `return_to_pool` allows a timeout on that ping.
    fn give_back(mut lease: Self::Lease, timeout: Duration) {
        // If sqlx's transaction depth is wrong, its next BEGIN would be a savepoint.
        if sqlx::Connection::is_in_transaction(&*lease) {
            return Self::discard(lease);
        }
        tokio::spawn(tokio::time::timeout(timeout, lease.return_to_pool()));
    }

    fn free_places(&self) -> Option<usize> {
        Some(self.options().get_max_connections().saturating_sub(self.size()) as usize + self.num_idle())
    }

    fn downgrade(&self) -> Option<WeakPool> {
        Some(WeakPool::from_arc(&self.connect_options()))
    }

    fn wait_timed_out() -> Option<Error> {
        Some(Error::PoolTimedOut)
    }
}

/// An in-memory database is destroyed with its last connection.
pub(super) fn may_be_in_memory<DB: Database>() -> bool {
    DB::URL_SCHEMES.contains(&"sqlite")
}
