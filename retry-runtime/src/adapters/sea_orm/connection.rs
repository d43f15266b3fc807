//! SeaORM exposes a pooled session only through a transaction, and releases it when that ends.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use tokio::runtime::Handle;

use super::sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseTransaction, DbBackend, DbErr, Statement, TransactionTrait,
};
use super::sqlx_pool::{self, SqlxConnection};
use super::{BACKENDS, errors, mysql, version};
use crate::connection::pool_handle::{NoPool, Source, TransactionSource, impl_parent};
use crate::connection::source::ConnectionSource;
use crate::connection::transaction_handle::impl_transaction_handle;
use crate::core::decision::Deadline;
use crate::core::run_to_completion::run_to_completion;
use crate::core::{DynError, create_timeout_error};
use crate::driver::kinds::{Direct, IsTransaction};
use crate::driver::{Begin, BoxFuture, Connection, Diagnosis, Dialect, FromIo, Parent, Pool, Sql};

const BEGIN_TIMEOUT: Duration = Duration::from_secs(10);

impl IsTransaction<Direct> for DatabaseTransaction {}
impl_parent!(DatabaseTransaction, Session, |parent| (*parent).begin());
impl_transaction_handle!(&DatabaseTransaction, Session, |tx, sql| Some(Box::pin(send(tx, sql))));

// SeaORM's users pass a transaction by shared reference.
impl Parent<Session> for &DatabaseTransaction {
    fn begin_savepoint(&mut self) -> BoxFuture<'_, Result<DatabaseTransaction, DbErr>> {
        Box::pin((**self).begin())
    }
}

impl<'a> Source for &'a DatabaseTransaction {
    type Connections = ConnectionSource<'a, NoPool<Session>>;

    fn into_connection_source(self) -> Self::Connections {
        ConnectionSource::from_parent(self)
    }
}

impl<P: Pool<Connection = Session>> TransactionSource<P> for &DatabaseTransaction {
    fn as_connection_source(&mut self) -> ConnectionSource<'_, P> {
        ConnectionSource::from_parent(*self)
    }
}

/// One session of a `DatabaseConnection`, for as long as it can be held.
pub struct Session {
    db: Arc<DatabaseConnection>,
    state: State,
}

enum State {
    /// From the pool, in a transaction that has done nothing yet.
    Acquired(DatabaseTransaction),
    /// From the pool, and [held](mysql) until this value is dropped.
    Pinned(DatabaseTransaction),
    /// A sqlx connection that SeaORM does not manage.
    Direct(Box<dyn SqlxConnection>),
    /// It was released with its transaction.
    Released,
}

impl Session {
    pub(super) async fn acquire(db: Arc<DatabaseConnection>) -> Result<Self, DbErr> {
        let tx = begin_on_pool(db.clone()).await?;
        let state = if db.get_database_backend() == DbBackend::MySql { State::Pinned(tx) } else { State::Acquired(tx) };
        Ok(Self { state, db })
    }

    /// SeaORM cannot close the session, so a pinned one has its settings restored instead.
    pub(super) fn discard(self) {
        match (self.state, Handle::try_current()) {
            (State::Pinned(tx), Ok(runtime)) => drop(runtime.spawn(mysql::restore_session(tx))),
            (State::Direct(connection), _) => connection.discard(),
            _ => {}
        }
    }

    pub(super) async fn acquire_for_recovery(db: Arc<DatabaseConnection>) -> Option<Self> {
        Some(Self { state: State::Direct(sqlx_pool::find_pool(&db)?.acquire_for_recovery().await?), db })
    }

    pub(super) async fn connect(db: Arc<DatabaseConnection>) -> Result<Self, DbErr> {
        let pool = sqlx_pool::find_pool(&db)
            .ok_or_else(|| create_error("retry-runtime lacks the sqlx feature of this database"))?;
        Ok(Self { state: State::Direct(pool.connect().await.map_err(version::wrap)?), db })
    }

    async fn take_transaction(&mut self) -> Result<DatabaseTransaction, DbErr> {
        match mem::replace(&mut self.state, State::Released) {
            State::Acquired(tx) => Ok(tx),
            State::Pinned(_) | State::Direct(_) | State::Released => begin_on_pool(self.db.clone()).await,
        }
    }
}

impl Connection for Session {
    type Error = DbErr;
    type Transaction<'c> = DatabaseTransaction;

    fn dialect(&self) -> Dialect {
        let backend = self.db.get_database_backend();
        let dialects = [(DbBackend::MySql, Dialect::MySql), (DbBackend::Sqlite, Dialect::Sqlite)];
        dialects.into_iter().find(|(kind, _)| *kind == backend).map_or(Dialect::Postgres, |(_, dialect)| dialect)
    }

    fn begin(&mut self, begin: Begin) -> BoxFuture<'_, Result<DatabaseTransaction, DbErr>> {
        let reopen_sql = self.dialect().database().reopen_sql();
        Box::pin(async move {
            match &self.state {
                State::Pinned(tx) => mysql::begin(tx, begin).await,
                _ => run_to_completion(run_set_up(self.take_transaction().await?, begin, reopen_sql)).await,
            }
        })
    }

    fn send<'a>(&'a mut self, sql: Sql<'a>) -> BoxFuture<'a, Result<Vec<String>, DbErr>> {
        Box::pin(async move {
            match &mut self.state {
                State::Direct(connection) => connection.send(sql).await.map_err(version::wrap),
                State::Pinned(tx) => Self::send_in(tx, sql).await,
                State::Acquired(_) => {
                    let mut tx = self.take_transaction().await?;
                    let rows = Self::send_in(&mut tx, sql).await?;
                    tx.commit().await.map(|()| rows)
                }
                // Another pooled session would know nothing of this one's transaction.
                State::Released => Err(create_error("the session has been released to SeaORM's pool")),
            }
        })
    }

    fn send_in<'a>(tx: &'a mut Self::Transaction<'_>, sql: Sql<'a>) -> BoxFuture<'a, Result<Vec<String>, DbErr>> {
        Box::pin(send(tx, sql))
    }

    fn commit<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, Result<(), DbErr>> {
        Box::pin(tx.commit())
    }

    fn commit_detached(
        tx: Self::Transaction<'_>,
    ) -> Result<BoxFuture<'static, Result<(), DbErr>>, Self::Transaction<'_>> {
        Ok(Box::pin(tx.commit()))
    }

    fn rollback<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, Result<(), DbErr>> {
        Box::pin(tx.rollback())
    }

    fn release_transaction(tx: DatabaseTransaction) -> bool {
        mysql::prepare_for_drop(&tx);
        false
    }

    fn diagnose(node: &DynError) -> Option<Diagnosis> {
        errors::diagnose(node).or_else(|| BACKENDS.iter().find_map(|backend| (backend.diagnose)(node)))
    }
}

async fn send(tx: &DatabaseTransaction, sql: Sql<'_>) -> Result<Vec<String>, DbErr> {
    if !sql.commands.is_empty() {
        tx.execute_unprepared(sql.commands).await?;
    }
    if sql.query.is_empty() {
        return Ok(Vec::new());
    }
    let values = sql.parameters.iter().map(|&value| value.into());
    let rows = version::query(tx, Statement::from_sql_and_values(tx.get_database_backend(), sql.query, values));
    let rows = rows.await?.into_iter();
    rows.map(|row| row.try_get_by_index(row.column_names().len() - 1).map(Option::unwrap_or_default)).collect()
}

/// A BEGIN that is dropped midway can leave its transaction open in the pool.
async fn begin_on_pool(db: Arc<DatabaseConnection>) -> Result<DatabaseTransaction, DbErr> {
    // The pool limits the wait for a connection, but not the wait for BEGIN on an unresponsive one.
    let deadline =
        Deadline::after(sqlx_pool::find_pool(&db).map(|pool| pool.acquire_timeout().saturating_add(BEGIN_TIMEOUT)));
    let begin = pin!(run_to_completion(async move { db.begin().await }));
    deadline.run_until(begin).await.unwrap_or_else(|| Err(DbErr::from_io(create_timeout_error())))
}

async fn run_set_up(
    tx: DatabaseTransaction,
    begin: Begin,
    reopen_sql: Option<Sql<'static>>,
) -> Result<DatabaseTransaction, DbErr> {
    let rest = begin.text_after_plain_begin();
    if !rest.is_empty()
        && let Err(error) = tx.execute_unprepared(&rest).await
    {
        if let Some(reopen) = reopen_sql {
            tx.execute_unprepared(reopen.commands).await?;
        }
        return Err(error);
    }
    Ok(tx)
}

fn create_error(message: &'static str) -> DbErr {
    DbErr::from_io(io::Error::other(message))
}
