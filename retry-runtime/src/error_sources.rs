//! Finds the causes that some drivers' errors contain but do not return from `Error::source`.

use std::error::Error;
use std::sync::Arc;

/// Downcasts `node` to `T`, `Box<T>` or `Arc<T>`.
pub(crate) fn downcast<'a, T: Error + 'static>(node: &'a (dyn Error + 'static)) -> Option<&'a T> {
    node.downcast_ref::<T>()
        .or_else(|| node.downcast_ref::<Box<T>>().map(|boxed| &**boxed))
        .or_else(|| node.downcast_ref::<Arc<T>>().map(|shared| &**shared))
}

#[allow(unused_variables, reason = "only some drivers have such errors")]
pub(crate) fn find_undeclared_source<'a>(node: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    #[cfg(any(feature = "sea-orm", feature = "sea-orm-1"))]
    macro_rules! return_sea_orm_source {
        ($orm:ident) => {{
            use $orm::TransactionError::{self, Connection, Transaction};
            if let Some($orm::RuntimeErr::SqlxError(error)) = downcast(node) {
                return Some(error);
            }
            if let Some(Connection(error) | Transaction(error)) = downcast::<TransactionError<$orm::DbErr>>(node) {
                return Some(error);
            }
        }};
    }
    #[cfg(feature = "sea-orm")]
    return_sea_orm_source!(sea_orm);
    #[cfg(feature = "sea-orm-1")]
    return_sea_orm_source!(sea_orm_1);
    // `PoolError` has no source before diesel-async 0.10.
    #[cfg(feature = "diesel-async-postgres")]
    match downcast(node) {
        Some(diesel_async::pooled_connection::PoolError::ConnectionError(error)) => return Some(error),
        Some(diesel_async::pooled_connection::PoolError::QueryError(error)) => return Some(error),
        None => {}
    }
    None
}
