//! The traits that a pool or a driver implements.
//!
//! A [`Connection`] begins, sends, commits and diagnoses its own errors. A [`Pool`] hands out connections, discards
//! them, and opens dedicated ones. Any such pool gets transactions that commit once:
//!
//! ```
//! # #[cfg(feature = "tokio-postgres")] mod example {
//! use retry_runtime::driver::Pool;
//! use tokio_postgres::{Client, Config, Error, NoTls};
//!
//! /// A pool that opens a new connection for each call.
//! #[derive(Clone)]
//! struct Unpooled(Config);
//!
//! impl Pool for Unpooled {
//!     type Connection = Client;
//!     type Lease = Client;
//!     type Error = Error;
//!
//!     async fn lend(&self) -> Result<Client, Error> {
//!         self.dial().await
//!     }
//!
//!     fn connection(lease: &mut Client) -> &mut Client {
//!         lease
//!     }
//!
//!     fn discard(_: Client) {}
//!
//!     async fn discard_idle(&self) {}
//!
//!     async fn dial(&self) -> Result<Client, Error> {
//!         let (client, connection) = self.0.connect(NoTls).await?;
//!         tokio::spawn(connection);
//!         Ok(client)
//!     }
//! }
//! # }
//! ```

mod connection;
pub(crate) mod kinds;
pub(crate) mod long_lived;
mod pool;

pub use futures_core::future::BoxFuture;

pub(crate) use self::connection::Parent;
pub use self::connection::{Connection, FromIo};
pub use self::pool::Pool;
#[doc(hidden)]
pub use self::{connection::CommitStyle, pool::WeakPool};
pub use crate::core::diagnosis::{Condition, Diagnosis};
pub use crate::dialects::dialect::Dialect;
pub use crate::dialects::sql::{Begin, Sql};
