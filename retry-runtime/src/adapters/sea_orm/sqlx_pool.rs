//! The sqlx pool beneath a `DatabaseConnection`, for operations that SeaORM lacks.

#![allow(dead_code, unused_imports, unused_macros, reason = "what is used depends on the databases that are enabled")]

use std::any::Any;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::super::pool::may_be_in_memory;
use super::sea_orm::{ConnectionTrait, DatabaseConnection, DbBackend, sqlx};
use crate::core::DynError;
use crate::driver::{BoxFuture, Connection, Diagnosis, Pool, Sql, WeakPool};

/// How long a connection may take to return to the pool.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(100);

/// A database whose sqlx feature is enabled.
pub(super) struct Backend {
    pub(super) kind: DbBackend,
    pub(super) pool: fn(&DatabaseConnection) -> Option<&dyn SqlxPool>,
    pub(super) diagnose: fn(&DynError) -> Option<Diagnosis>,
}

macro_rules! backend {
    ($kind:ident, $method:ident) => {
        sqlx_pool::Backend {
            kind: sea_orm::DbBackend::$kind,
            pool: |db| {
                #[allow(unused_imports, reason = "see the trait")]
                use sqlx_pool::WithoutBackend;
                let pool: &dyn std::any::Any = db.$method();
                Some(pool.downcast_ref::<super::sqlx::Pool<super::sqlx::$kind>>()?)
            },
            diagnose:
                <<super::sqlx::$kind as super::sqlx::Database>::Connection as crate::driver::Connection>::diagnose,
        }
    };
}
pub(super) use backend;

/// Stands in for the methods of the databases that the program has not enabled in SeaORM. Enabling them
/// from here would take a weak feature.
pub(super) trait WithoutBackend: Any + Sized {
    fn get_mysql_connection_pool(&self) -> &() {
        &()
    }

    fn get_postgres_connection_pool(&self) -> &() {
        &()
    }

    fn get_sqlite_connection_pool(&self) -> &() {
        &()
    }
}

impl WithoutBackend for DatabaseConnection {}

pub(super) fn find_pool(db: &DatabaseConnection) -> Option<&dyn SqlxPool> {
    let backend = super::BACKENDS.iter().find(|backend| backend.kind == db.get_database_backend())?;
    // SeaORM panics when asked for the pool of a mock or a proxy, and only `Debug` shows a proxy without its feature.
    if db.is_mock_connection() || format!("{db:?}").contains("ProxyDatabaseConnection") {
        None
    } else {
        (backend.pool)(db)
    }
}

/// A sqlx pool of any database.
pub(super) trait SqlxPool: Sync {
    fn acquire_timeout(&self) -> Duration;

    fn connect(&self) -> BoxFuture<'_, sqlx::Result<Box<dyn SqlxConnection>>>;

    fn acquire_for_recovery(&self) -> BoxFuture<'_, Option<Box<dyn SqlxConnection>>>;

    fn downgrade(&self) -> Option<WeakPool>;

    /// Closes the idle connections, and if possible the one that has just failed.
    fn discard_idle(&self) -> BoxFuture<'_, ()>;
}

impl<DB: sqlx::Database<Connection: Connection<Error = sqlx::Error>>> SqlxPool for sqlx::Pool<DB> {
    fn acquire_timeout(&self) -> Duration {
        self.options().get_acquire_timeout()
    }

    fn connect(&self) -> BoxFuture<'_, sqlx::Result<Box<dyn SqlxConnection>>> {
        Box::pin(async { Ok(Box::new(Pool::dial(self).await?) as _) })
    }

    fn acquire_for_recovery(&self) -> BoxFuture<'_, Option<Box<dyn SqlxConnection>>> {
        Box::pin(async { Some(Box::new(Leased(self.lend_for_recovery().await?)) as _) })
    }

    fn downgrade(&self) -> Option<WeakPool> {
        Pool::downgrade(self)
    }

    fn discard_idle(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if may_be_in_memory::<DB>() {
                return;
            }
            let returned = async {
                while self.num_idle() < self.size() as usize {
                    sleep(RELEASE_TIMEOUT / 50).await;
                }
            };
            // In a pool that is never idle, a connection can be acquired only by queueing for it.
            if timeout(RELEASE_TIMEOUT, returned).await.is_err() && self.num_idle() == 0 {
                self.lend().await.into_iter().for_each(Self::discard);
            }
            Pool::discard_idle(self).await;
        })
    }
}

/// A sqlx connection to any database.
pub(super) trait SqlxConnection: Send {
    fn send<'a>(&'a mut self, sql: Sql<'a>) -> BoxFuture<'a, sqlx::Result<Vec<String>>>;

    /// Closes the connection, even if it belongs to a pool.
    fn discard(self: Box<Self>) {}
}

struct Leased<DB: sqlx::Database>(sqlx::pool::PoolConnection<DB>);

impl<DB: sqlx::Database<Connection: Connection<Error = sqlx::Error>>> SqlxConnection for Leased<DB> {
    fn send<'a>(&'a mut self, sql: Sql<'a>) -> BoxFuture<'a, sqlx::Result<Vec<String>>> {
        Connection::send(&mut *self.0, sql)
    }

    fn discard(self: Box<Self>) {
        sqlx::Pool::discard(self.0);
    }
}

impl<C: Connection<Error = sqlx::Error>> SqlxConnection for C {
    fn send<'a>(&'a mut self, sql: Sql<'a>) -> BoxFuture<'a, sqlx::Result<Vec<String>>> {
        Connection::send(self, sql)
    }
}
