use std::error::Error;
use std::io;

use futures_core::future::BoxFuture;

use crate::core::diagnosis::Diagnosis;
use crate::dialects::dialect::Dialect;
use crate::dialects::sql::{Begin, Sql};

/// One connection of one driver.
///
/// The futures are boxed because rustc cannot prove opaque ones `Send` across these lifetimes.
///
/// # Errors
///
/// Each future returns the driver's own error, which [`diagnose`](Self::diagnose) must recognise.
///
/// # Cancel safety
///
/// Any future may be dropped. The connection then gets only pings and status queries until it is discarded.
pub trait Connection: Send + Sized + 'static {
    /// The driver's error type.
    type Error: Error + FromIo + Send + Sync + 'static;

    /// The type of the body's `tx`. Dropping it must not commit.
    type Transaction<'c>: Send;

    /// The kind of database that this connection leads to.
    fn dialect(&self) -> Dialect;

    /// Begins a transaction.
    fn begin(&mut self, begin: Begin) -> BoxFuture<'_, Result<Self::Transaction<'_>, Self::Error>>;

    /// Sends `sql`, and returns the last column of each row as text. On PostgreSQL its commands and its query
    /// must share a transaction, as they do in one simple query.
    fn send<'a>(&'a mut self, sql: Sql<'a>) -> BoxFuture<'a, Result<Vec<String>, Self::Error>>;

    /// Sends `sql` inside `tx`, and returns the last column of each row as text.
    fn send_in<'a>(tx: &'a mut Self::Transaction<'_>, sql: Sql<'a>) -> BoxFuture<'a, Result<Vec<String>, Self::Error>>;

    /// Sends COMMIT.
    fn commit<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, Result<(), Self::Error>>;

    /// Sends ROLLBACK.
    fn rollback<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, Result<(), Self::Error>>;

    /// Diagnoses one error of a chain, or returns `None` if it is not the driver's. I/O errors are handled for you.
    ///
    /// If an unrecognised error would decide whether the body may run again, the body does not.
    fn diagnose(node: &(dyn Error + 'static)) -> Option<Diagnosis>;

    /// Breaks the connection at once, for a pool that drops only broken connections.
    fn close(&mut self) {}

    // The remaining items are internal. They let the built-in adapters work around their drivers.

    /// Whether a transaction is safe on a borrowed connection, which cannot be closed.
    #[doc(hidden)]
    const CAN_BE_BORROWED: bool = true;

    #[doc(hidden)]
    const COMMIT_STYLE: CommitStyle = CommitStyle::Separate;

    /// With `CommitStyle::Pipelined`, sends `sql` at once and returns its pending reply. A statement with parameters
    /// gets an empty reply, whether or not it succeeds.
    #[doc(hidden)]
    fn queue_in(
        _tx: &mut Self::Transaction<'_>,
        _sql: Sql<'_>,
    ) -> BoxFuture<'static, Result<Vec<String>, Self::Error>> {
        Box::pin(async { Err(FromIo::from_io(io::ErrorKind::Unsupported.into())) })
    }

    /// Fails if the driver knows that the body's work must not be committed.
    #[doc(hidden)]
    fn verify_committable(_tx: &mut Self::Transaction<'_>) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Commits through a future that a task can finish, if the transaction owns its session. Otherwise returns `tx`.
    #[doc(hidden)]
    fn commit_detached(
        tx: Self::Transaction<'_>,
    ) -> Result<BoxFuture<'static, Result<(), Self::Error>>, Self::Transaction<'_>> {
        Err(tx)
    }

    /// Disposes of a transaction that an internal statement has ended, without waiting. Returns `true` if
    /// `commit_chained` must then run on a task.
    #[doc(hidden)]
    fn release_transaction(_tx: Self::Transaction<'_>) -> bool {
        false
    }

    #[doc(hidden)]
    fn commit_chained(&mut self) -> BoxFuture<'_, Result<(), Self::Error>> {
        Box::pin(async { Ok(()) })
    }

    /// Asks the server to cancel the running statement, if the driver can. The connection is not reused.
    #[doc(hidden)]
    fn cancel(&self) -> Option<BoxFuture<'static, ()>> {
        None
    }

    /// Whether the owner of a borrowed connection has a transaction open. The check must not affect it.
    #[doc(hidden)]
    fn is_in_transaction(&mut self) -> BoxFuture<'_, Result<bool, Self::Error>> {
        Box::pin(async { Ok(false) })
    }

    /// Begins a savepoint in the owner's transaction. Returns `None` unless the driver itself began that one.
    #[doc(hidden)]
    fn begin_savepoint(&mut self) -> Option<BoxFuture<'_, Result<Self::Transaction<'_>, Self::Error>>> {
        None
    }

    /// Releases a savepoint, or rolls back to it.
    #[doc(hidden)]
    fn end_savepoint<'c>(tx: Self::Transaction<'c>, should_release: bool) -> BoxFuture<'c, Result<(), Self::Error>> {
        if should_release { Self::commit(tx) } else { Self::rollback(tx) }
    }

    /// Makes the parent's commit fail after a savepoint was dropped, unless the driver rolls that back itself.
    #[doc(hidden)]
    fn abandon_savepoint(&mut self) {}

    /// Queues a ROLLBACK after a transaction or its `begin` was dropped, unless the driver does so itself.
    #[doc(hidden)]
    fn abandon_transaction(&mut self) {}

    /// Empties the cache of prepared statements, unless the driver evicts a stale one itself.
    #[doc(hidden)]
    fn clear_statement_cache(&mut self) {}
}

/// A driver's open transaction.
pub(crate) trait Parent<C: Connection>: Send {
    fn begin_savepoint(&mut self) -> BoxFuture<'_, Result<C::Transaction<'_>, C::Error>>;
}

/// How a driver sends the check before COMMIT on PostgreSQL.
#[derive(Clone, Copy, PartialEq)]
pub enum CommitStyle {
    /// In a round trip of its own.
    Separate,
    /// In one message with COMMIT, after which `release_transaction` updates the driver's state.
    Text,
    /// In one message with `COMMIT AND CHAIN`, because the driver insists on ending a transaction itself.
    Chained,
    /// Through `queue_in`, ahead of the driver's own COMMIT. The set-up statements are queued ahead of the body too.
    Pipelined,
}

/// A driver's error type that can wrap this crate's errors, such as a timeout or `CommitUnknown`.
pub trait FromIo {
    /// Wraps `error`, which must stay in the chain of sources.
    fn from_io(error: io::Error) -> Self;
}

impl FromIo for io::Error {
    fn from_io(error: io::Error) -> Self {
        error
    }
}
