//! The ways in which a caller can pass its open transaction.

use crate::driver::{BoxFuture, Connection, Sql};

/// The pending reply to a statement, or `None` if no transaction is open.
pub(crate) type PendingRows<'a, C> = Option<BoxFuture<'a, Result<Vec<String>, <C as Connection>::Error>>>;

/// An open transaction on a connection of type `C`.
///
/// It is implemented for `&mut` to any driver's transaction, for `&` to one of SeaORM, tokio-postgres or deadpool, and
/// for `&mut` to a connection of sqlx or diesel-async, which fails at run time unless the driver has begun a transaction.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a transaction of this outbox's driver",
    label = "pass `&mut tx`, or `&mut *tx` if `tx` is already a reference",
    note = "a message is enqueued in the transaction whose work it belongs to, and never on a pool"
)]
pub trait TransactionHandle<C: Connection>: Send {
    #[doc(hidden)]
    fn send<'a>(self, sql: Sql<'a>) -> PendingRows<'a, C>
    where
        Self: 'a;
}

#[diagnostic::do_not_recommend]
impl<C: Connection> TransactionHandle<C> for &mut C::Transaction<'_> {
    fn send<'a>(self, sql: Sql<'a>) -> PendingRows<'a, C>
    where
        Self: 'a,
    {
        Some(C::send_in(self, sql))
    }
}

/// Lets `$handle` stand for a transaction. `$send` evaluates to [`PendingRows`].
#[allow(unused_macros, reason = "what is used depends on the enabled drivers")]
macro_rules! impl_transaction_handle {
    ($handle:ty, $connection:ty, |$tx:ident, $sql:ident| $send:expr) => {
        #[diagnostic::do_not_recommend]
        impl $crate::connection::transaction_handle::TransactionHandle<$connection> for $handle {
            fn send<'a>(
                self,
                $sql: $crate::driver::Sql<'a>,
            ) -> $crate::connection::transaction_handle::PendingRows<'a, $connection>
            where
                Self: 'a,
            {
                let $tx = self;
                $send
            }
        }
    };
}
#[allow(unused_imports, reason = "what is used depends on the enabled drivers")]
pub(crate) use impl_transaction_handle;
