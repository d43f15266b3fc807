//! The types that a transaction can begin on.

use std::marker::PhantomData;

use super::source::ConnectionSource;
use crate::driver::{Connection, Pool};

/// A [`Pool`], or a `RetryPool` or `Ledger` around one. Use it as a bound to be generic over all three.
pub trait PoolHandle {
    /// The underlying pool.
    type Pool: Pool;

    #[doc(hidden)]
    fn as_pool(&self) -> &Self::Pool;

    #[doc(hidden)]
    fn create_connection_source(&self) -> ConnectionSource<'static, Self::Pool> {
        ConnectionSource::from_pool(self.as_pool().clone())
    }
}

impl<P: Pool> PoolHandle for P {
    type Pool = P;

    fn as_pool(&self) -> &P {
        self
    }
}

/// A `Ledger`, which a transaction needs in order to have an idempotency key.
#[diagnostic::on_unimplemented(
    message = "`key` needs a `Ledger` to store it in, and `{Self}` is not one",
    note = "open one with `Ledger::open(pool).await?`, and give it to the transaction in place of the pool"
)]
pub trait LedgerHandle {}

/// Where a transaction gets its connection: a reference to a [`PoolHandle`], or a `&mut` to one [`Connection`] or
/// to an open transaction.
#[diagnostic::on_unimplemented(
    message = "a transaction cannot begin on `{Self}`",
    label = "this is not a `retry_runtime::driver::Pool`, or a `&mut` to a connection or an open transaction",
    note = "enable retry-runtime's feature for your driver: `sqlx-postgres`, `sqlx-mysql`, `sqlx-sqlite`, `sea-orm`, `diesel-async-postgres`, `deadpool-postgres`, `bb8-postgres` or `tokio-postgres`",
    note = "an older version has a feature of its own: `sqlx-0_8-postgres`, `sqlx-0_8-mysql`, `sqlx-0_8-sqlite`, `sea-orm-1` or `deadpool-postgres-0_14`",
    note = "for a pool of your own, implement `retry_runtime::driver::Pool`"
)]
pub trait Source {
    /// A [`ConnectionSource`], whose parameters name the pool and the lifetime of any borrow.
    type Connections;

    #[doc(hidden)]
    fn into_connection_source(self) -> Self::Connections;
}

#[diagnostic::do_not_recommend]
impl<H: PoolHandle> Source for &H {
    type Connections = ConnectionSource<'static, H::Pool>;

    fn into_connection_source(self) -> Self::Connections {
        self.create_connection_source()
    }
}

#[diagnostic::do_not_recommend]
impl<'a, B: Borrowable> Source for &'a mut B {
    type Connections = ConnectionSource<'a, NoPool<B::Connection>>;

    fn into_connection_source(self) -> Self::Connections {
        self.borrow_as_source()
    }
}

/// The pool `P`, a `Ledger` or `RetryPool` around it, or one of its connections or open transactions.
///
/// A function that takes one commits by itself when it is given a pool, and runs in a savepoint when it is given a
/// transaction.
///
/// ```
/// # #[cfg(feature = "sqlx-postgres")] mod example {
/// use retry_runtime::{TransactionSource, retry_transient};
/// use sqlx::PgPool;
///
/// #[retry_transient(classify = pg, transaction(tx = source))]
/// async fn add_item(source: impl TransactionSource<PgPool>, name: &str) -> sqlx::Result<()> {
///     sqlx::query("INSERT INTO items VALUES ($1)").bind(name).execute(&mut *tx).await.map(drop)
/// }
///
/// #[retry_transient(classify = pg, transaction(tx = pool))]
/// async fn add_pair(pool: &PgPool) -> sqlx::Result<()> {
///     add_item(&mut tx, "left").await?;
///     add_item(&mut tx, "right").await
/// }
/// # }
/// ```
#[diagnostic::on_unimplemented(
    message = "a transaction for the pool `{P}` cannot begin on `{Self}`",
    note = "pass `&pool`, `&ledger`, or `&mut tx` for an open transaction of the same driver"
)]
pub trait TransactionSource<P: Pool>: Send {
    #[doc(hidden)]
    fn as_connection_source(&mut self) -> ConnectionSource<'_, P>;
}

#[diagnostic::do_not_recommend]
impl<H: PoolHandle + Sync> TransactionSource<H::Pool> for &H {
    fn as_connection_source(&mut self) -> ConnectionSource<'_, H::Pool> {
        self.create_connection_source()
    }
}

#[diagnostic::do_not_recommend]
impl<P: Pool, B: Borrowable<Connection = P::Connection>> TransactionSource<P> for &mut B {
    fn as_connection_source(&mut self) -> ConnectionSource<'_, P> {
        self.borrow_as_source()
    }
}

/// A connection or an open transaction.
pub trait Borrowable: Send {
    type Connection: Connection;

    fn borrow_as_source<P: Pool<Connection = Self::Connection>>(&mut self) -> ConnectionSource<'_, P>;
}

impl<C: Connection> Borrowable for C {
    type Connection = C;

    fn borrow_as_source<P: Pool<Connection = C>>(&mut self) -> ConnectionSource<'_, P> {
        const { assert!(C::CAN_BE_BORROWED, "a transaction on this kind of connection needs its pool") };
        ConnectionSource::from_connection(self)
    }
}

/// Lets a driver's transaction of the type `$tx` be a source. `$begin` begins a savepoint in it.
#[allow(unused_macros, reason = "what is used depends on the enabled drivers")]
macro_rules! impl_parent {
    ($tx:ty, $connection:ty, |$parent:ident| $begin:expr) => {
        const _: () = {
            use $crate::connection::pool_handle::Borrowable;
            use $crate::connection::source::ConnectionSource;
            use $crate::driver::{BoxFuture, Connection, Parent, Pool};

            type Savepoint<'c> = <$connection as Connection>::Transaction<'c>;

            impl Parent<$connection> for &mut $tx {
                fn begin_savepoint(
                    &mut self,
                ) -> BoxFuture<'_, Result<Savepoint<'_>, <$connection as Connection>::Error>> {
                    let $parent = &mut **self;
                    Box::pin($begin)
                }
            }

            impl Borrowable for $tx {
                type Connection = $connection;

                fn borrow_as_source<P: Pool<Connection = $connection>>(&mut self) -> ConnectionSource<'_, P> {
                    ConnectionSource::from_parent(self)
                }
            }
        };
    };
}
#[allow(unused_imports, reason = "what is used depends on the enabled drivers")]
pub(crate) use impl_parent;

/// The pool type of a borrowed connection. It is uninhabited.
pub struct NoPool<C>(!, PhantomData<fn() -> C>);

impl<C> Clone for NoPool<C> {
    fn clone(&self) -> Self {
        match self.0 {}
    }
}

impl<C: Connection> Pool for NoPool<C> {
    type Connection = C;
    type Lease = !;
    type Error = C::Error;

    const CAN_DISCARD: bool = false;

    async fn lend(&self) -> Result<!, C::Error> {
        self.0
    }

    fn connection(lease: &mut !) -> &mut C {
        match *lease {}
    }

    fn discard(_: !) {}

    async fn discard_idle(&self) {}

    async fn dial(&self) -> Result<C, C::Error> {
        self.0
    }
}
