//! A `DatabaseConnection` as a pool.

use std::marker::PhantomData;
use std::sync::Arc;

use super::connection::Session;
use super::sea_orm::{ConnAcquireErr, DatabaseConnection, DbErr};
use super::sqlx_pool;
use crate::driver::{BoxFuture, Pool, WeakPool};

/// The `for` keeps the bound from being an error where it does not hold.
macro_rules! pool {
    ($handle:ty, if $($bound:tt)*) => {
        impl Pool for $handle
        where
            for<'a> $($bound)*,
        {
            type Connection = Session;
            type Lease = Session;
            type Error = DbErr;

            async fn lend(&self) -> Result<Session, DbErr> {
                Session::acquire(Arc::from(Clone::clone(self))).await
            }

            fn connection(lease: &mut Session) -> &mut Session {
                lease
            }

            fn discard(lease: Session) {
                lease.discard();
            }

            async fn discard_idle(&self) {
                if let Some(pool) = sqlx_pool::find_pool(self) {
                    pool.discard_idle().await;
                }
            }

            async fn dial(&self) -> Result<Session, DbErr> {
                Session::connect(Arc::from(Clone::clone(self))).await
            }

            fn lend_for_recovery(&self) -> BoxFuture<'_, Option<Session>> {
                Box::pin(Session::acquire_for_recovery(Arc::from(Clone::clone(self))))
            }

            fn downgrade(&self) -> Option<WeakPool> {
                sqlx_pool::find_pool(self)?.downgrade()
            }

            fn wait_timed_out() -> Option<DbErr> {
                Some(DbErr::ConnectionAcquire(ConnAcquireErr::Timeout))
            }
        }
    };
}

pool!(DatabaseConnection, if DatabaseConnection: Clone);
// The `mock` feature of SeaORM 1.1 removes that `Clone`. With both impls, an `Arc` would be ambiguous.
pool!(Arc<DatabaseConnection>, if Bool<{ Probe::<DatabaseConnection>::IS_CLONE }>: IsFalse);

struct Probe<T>(PhantomData<T>);

#[allow(dead_code, reason = "only without `mock`")]
impl<T: Clone> Probe<T> {
    const IS_CLONE: bool = true;
}

#[allow(dead_code, reason = "only with `mock`")]
trait Otherwise {
    const IS_CLONE: bool = false;
}

impl<T> Otherwise for Probe<T> {}

pub struct Bool<const VALUE: bool>;

pub trait IsFalse {}

impl IsFalse for Bool<false> {}
