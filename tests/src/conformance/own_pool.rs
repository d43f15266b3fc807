//! A pool adapter implemented outside the crate, using only the public API.

use bb8::{PooledConnection, RunError};
use bb8_postgres::PostgresConnectionManager;
use retry_runtime::driver::{Connection, Pool};
use tokio_postgres::{Client, Error, NoTls};

type Manager = PostgresConnectionManager<NoTls>;

#[derive(Clone)]
pub struct OwnPool(pub bb8::Pool<Manager>);

impl Pool for OwnPool {
    type Connection = Client;
    type Lease = PooledConnection<'static, Manager>;
    type Error = RunError<Error>;

    async fn lend(&self) -> Result<Self::Lease, Self::Error> {
        self.0.get_owned().await
    }

    fn connection(lease: &mut Self::Lease) -> &mut Client {
        lease
    }

    fn discard(mut lease: Self::Lease) {
        lease.close();
    }

    async fn discard_idle(&self) {
        for _ in 0..self.0.state().idle_connections {
            drop(self.lend().await.map(Self::discard));
        }
    }

    async fn dial(&self) -> Result<Client, Self::Error> {
        Ok(self.0.dedicated_connection().await?)
    }
}
