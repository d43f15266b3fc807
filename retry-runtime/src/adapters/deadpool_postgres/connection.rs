//! deadpool's client, which is tokio-postgres's with a cache of statements.

use tokio_postgres::{Client, Error};

use super::deadpool_postgres::{ClientWrapper, GenericClient, PoolError, Transaction};
use crate::adapters::deadpool;
use crate::adapters::tokio_postgres::connection::{begin, send};
use crate::connection::pool_handle::impl_parent;
use crate::connection::transaction_handle::impl_transaction_handle;
use crate::core::DynError;
use crate::driver::kinds::{Direct, IsConnection, IsTransaction};
use crate::driver::{Begin, BoxFuture, CommitStyle, Connection, Diagnosis, Dialect, Sql};

pub enum Generic {}

impl<T: GenericClient> IsConnection<Generic> for T {}
impl IsConnection<Direct> for ClientWrapper {}
impl IsTransaction<Direct> for Transaction<'_> {}
impl_parent!(Transaction<'_>, ClientWrapper, |parent| Transaction::transaction(parent));
impl_transaction_handle!(&Transaction<'_>, ClientWrapper, |tx, sql| Some(Box::pin(send(
    tokio_postgres::Transaction::client(tx),
    sql
))));

impl Connection for ClientWrapper {
    type Error = Error;
    type Transaction<'c> = Transaction<'c>;

    const COMMIT_STYLE: CommitStyle = CommitStyle::Pipelined;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn begin(&mut self, begin: Begin) -> BoxFuture<'_, Result<Transaction<'_>, Error>> {
        begin!(self, begin)
    }

    fn send<'a>(&'a mut self, sql: Sql<'a>) -> BoxFuture<'a, Result<Vec<String>, Error>> {
        Box::pin(send(self, sql))
    }

    fn send_in<'a>(tx: &'a mut Transaction<'_>, sql: Sql<'a>) -> BoxFuture<'a, Result<Vec<String>, Error>> {
        Client::send_in(tx, sql)
    }

    fn commit<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, Result<(), Error>> {
        Box::pin(tx.commit())
    }

    fn rollback<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, Result<(), Error>> {
        Box::pin(tx.rollback())
    }

    fn queue_in(tx: &mut Transaction<'_>, sql: Sql<'_>) -> BoxFuture<'static, Result<Vec<String>, Error>> {
        Client::queue_in(tx, sql)
    }

    fn diagnose(node: &DynError) -> Option<Diagnosis> {
        Client::diagnose(node).or_else(|| diagnose_pool(node))
    }

    fn cancel(&self) -> Option<BoxFuture<'static, ()>> {
        Client::cancel(self)
    }

    fn clear_statement_cache(&mut self) {
        self.statement_cache.clear();
    }
}

pub(crate) fn diagnose_pool(node: &DynError) -> Option<Diagnosis> {
    deadpool::errors::classify::<PoolError>(node).map(Diagnosis::from)
}
