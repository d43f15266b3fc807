//! bb8's pool of any connection.

use std::error::Error;
use std::time::Duration;

use bb8::{ManageConnection, PooledConnection, RunError};
use tokio::time::timeout;

use crate::driver::kinds::{Direct, IsConnection};
use crate::driver::{BoxFuture, Connection, Pool};

/// How long bb8 may take to test an idle connection.
const TEST_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Lease<M: ManageConnection> {
    Pooled(PooledConnection<'static, M>),
    /// A dedicated connection in place of an unresponsive one, which bb8 would hand out again after every timeout.
    /// The stalled checkout keeps that one's pool slot meanwhile.
    Substitute(M::Connection, BoxFuture<'static, Result<PooledConnection<'static, M>, RunError<M::Error>>>),
}

impl<M: ManageConnection<Connection: Connection>> IsConnection<Direct> for PooledConnection<'_, M> {}

impl<M: ManageConnection<Connection: Connection, Error: Error + Sync>> Pool for bb8::Pool<M> {
    type Connection = M::Connection;
    type Lease = Lease<M>;
    type Error = RunError<M::Error>;

    async fn lend(&self) -> Result<Self::Lease, Self::Error> {
        let (pool, has_idle) = (self.clone(), self.state().idle_connections > 0);
        let mut checkout = Box::pin(async move { pool.get_owned().await });
        match timeout(if has_idle { TEST_TIMEOUT } else { Duration::MAX }, &mut checkout).await {
            Ok(connection) => connection.map(Lease::Pooled),
            Err(_) => Ok(Lease::Substitute(self.dial().await?, checkout)),
        }
    }

    fn connection(lease: &mut Self::Lease) -> &mut M::Connection {
        match lease {
            Lease::Pooled(connection) => connection,
            Lease::Substitute(connection, _) => connection,
        }
    }

    /// bb8 cannot detach a connection, but drops one that is released broken.
    fn discard(mut lease: Self::Lease) {
        Self::connection(&mut lease).close();
    }

    async fn discard_idle(&self) {
        for _ in 0..self.state().idle_connections {
            // Other callers may have acquired them meanwhile, and `lend` would then wait.
            if self.state().idle_connections == 0 || self.lend().await.map(Self::discard).is_err() {
                break;
            }
        }
    }

    async fn dial(&self) -> Result<M::Connection, Self::Error> {
        Ok(self.dedicated_connection().await?)
    }

    fn lend_for_recovery(&self) -> BoxFuture<'_, Option<Self::Lease>> {
        Box::pin(async { if self.state().idle_connections == 0 { None } else { self.lend().await.ok() } })
    }

    fn wait_timed_out() -> Option<Self::Error> {
        Some(RunError::TimedOut)
    }
}
