use futures_util::{FutureExt, TryStreamExt};
use tokio::task::coop::unconstrained;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{
    CancelToken, Client, Error, GenericClient, IsolationLevel, NoTls, SimpleQueryMessage, Transaction,
};

use super::{errors, synthetic_error};
use crate::connection::pool_handle::impl_parent;
use crate::connection::transaction_handle::impl_transaction_handle;
use crate::core::DynError;
use crate::dialects::sql::Isolation;
use crate::driver::kinds::{Direct, IsConnection, IsTransaction};
use crate::driver::{Begin, BoxFuture, CommitStyle, Connection, Diagnosis, Dialect, Sql};

pub enum Generic {}

impl<T: GenericClient> IsConnection<Generic> for T {}
impl IsConnection<Direct> for super::session::PgSession {}
impl IsTransaction<Direct> for Transaction<'_> {}
impl_parent!(Transaction<'_>, Client, |parent| parent.transaction());
impl_transaction_handle!(&Transaction<'_>, Client, |tx, sql| Some(Box::pin(send(Transaction::client(tx), sql))));

/// Begins on a client of this driver or of deadpool, whose builders have the same methods.
macro_rules! begin {
    ($client:expr, $begin:expr) => {
        Box::pin(async move {
            use $crate::adapters::tokio_postgres::connection::to_isolation_level;

            let mut builder = $client.build_transaction();
            if let Some(isolation) = $begin.isolation {
                builder = builder.isolation_level(to_isolation_level(isolation));
            }
            if $begin.read_only {
                builder = builder.read_only(true);
            }
            let tx = builder.start().await?;
            if !$begin.set_up.is_empty() {
                tx.batch_execute(&$begin.set_up).await?;
            }
            Ok(tx)
        })
    };
}
#[allow(unused_imports, reason = "only deadpool uses it elsewhere")]
pub(crate) use begin;

pub(crate) fn to_isolation_level(isolation: Isolation) -> IsolationLevel {
    match isolation {
        Isolation::ReadCommitted => IsolationLevel::ReadCommitted,
        Isolation::RepeatableRead => IsolationLevel::RepeatableRead,
        Isolation::Serializable => IsolationLevel::Serializable,
    }
}

/// The first poll of a driver's future queues its message.
fn queue(client: &Client, sql: Sql<'_>) -> BoxFuture<'static, Result<Vec<String>, Error>> {
    if !sql.parameters.is_empty() {
        // This reply cannot be awaited without borrowing the client.
        unconstrained(send(client, sql)).now_or_never();
        return Box::pin(async { Ok(Vec::new()) });
    }
    let replies = client.simple_query_raw(&sql.text()).now_or_never().expect("queueing a message does not wait");
    Box::pin(async { read_last_columns(&replies?.try_collect::<Vec<_>>().await?) })
}

pub(crate) async fn send(client: &Client, sql: Sql<'_>) -> Result<Vec<String>, Error> {
    if sql.parameters.is_empty() {
        return read_last_columns(&client.simple_query(&sql.text()).await?);
    }
    let values: Vec<_> = sql.parameters.iter().map(|value| (value as &(dyn ToSql + Sync), Type::TEXT)).collect();
    let rows = client.query_typed(sql.query, &values).await?;
    rows.iter().map(|row| row.try_get(row.len() - 1).map(Option::unwrap_or_default)).collect()
}

fn read_last_columns(messages: &[SimpleQueryMessage]) -> Result<Vec<String>, Error> {
    let rows =
        messages.iter().filter_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None });
    rows.map(|row| Ok(row.try_get(row.len() - 1)?.unwrap_or_default().to_owned())).collect()
}

/// The program's TLS connector is not available, so this fails where TLS is required.
pub(crate) fn cancel(token: CancelToken) -> BoxFuture<'static, ()> {
    Box::pin(async move { _ = token.cancel_query(NoTls).await })
}

impl Connection for Client {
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
        Box::pin(send(Transaction::client(tx), sql))
    }

    fn commit<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, Result<(), Error>> {
        Box::pin(tx.commit())
    }

    fn rollback<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, Result<(), Error>> {
        Box::pin(tx.rollback())
    }

    fn queue_in(tx: &mut Transaction<'_>, sql: Sql<'_>) -> BoxFuture<'static, Result<Vec<String>, Error>> {
        queue(Transaction::client(tx), sql)
    }

    fn diagnose(node: &DynError) -> Option<Diagnosis> {
        errors::diagnose(node)
    }

    fn cancel(&self) -> Option<BoxFuture<'static, ()>> {
        Some(cancel(self.cancel_token()))
    }

    fn close(&mut self) {
        *self = synthetic_error::create_closed_client();
    }
}
