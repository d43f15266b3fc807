//! diesel-async's connection to PostgreSQL.

use diesel::QueryResult;
use diesel::deserialize::FromSql;
use diesel::pg::Pg;
use diesel::query_builder::{AstPass, Query, QueryFragment, QueryId};
use diesel::result::Error;
use diesel::row::{Field, Row};
use diesel::sql_types::{Text, Untyped};
use diesel_async::pooled_connection::deadpool::Object;
use diesel_async::{
    AnsiTransactionManager as Manager, AsyncConnectionCore, AsyncPgConnection, SimpleAsyncConnection,
    TransactionManager,
};
use futures_util::TryStreamExt;
use futures_util::future::{join, ready};

use super::errors;
use super::transaction::{self, get_depth, get_status};
use crate::adapters::tokio_postgres::connection::cancel;
use crate::connection::transaction_handle::impl_transaction_handle;
use crate::core::DynError;
use crate::driver::kinds::{Direct, IsConnection};
use crate::driver::{Begin, BoxFuture, CommitStyle, Connection, Diagnosis, Dialect, Sql};

impl IsConnection<Direct> for AsyncPgConnection {}
impl IsConnection<Direct> for Object<AsyncPgConnection> {}
impl_transaction_handle!(&mut AsyncPgConnection, AsyncPgConnection, |tx, sql| {
    get_depth(tx).is_ok_and(|depth| depth > 0).then(|| Box::pin(send_pipelined(tx, sql)) as _)
});

impl Connection for AsyncPgConnection {
    type Error = Error;
    type Transaction<'c> = &'c mut Self;

    const COMMIT_STYLE: CommitStyle = CommitStyle::Text;

    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn begin(&mut self, begin: Begin) -> BoxFuture<'_, QueryResult<&mut Self>> {
        Box::pin(async move { transaction::begin(self, &begin.text()).await.map(|()| self) })
    }

    fn send<'a>(&'a mut self, sql: Sql<'a>) -> BoxFuture<'a, QueryResult<Vec<String>>> {
        Box::pin(async move {
            if sql.commands.is_empty() || sql.query.is_empty() {
                return send_pipelined(self, sql).await;
            }
            // A transaction makes the commands' settings apply to the query, as they would in one message.
            let rows = send_pipelined(self, sql.after(&format!("BEGIN; {}", sql.commands))).await;
            let ended = self.batch_execute(if rows.is_ok() { "COMMIT" } else { "ROLLBACK" }).await;
            ended.and(rows)
        })
    }

    fn send_in<'a>(tx: &'a mut &mut Self, sql: Sql<'a>) -> BoxFuture<'a, QueryResult<Vec<String>>> {
        Box::pin(send_pipelined(tx, sql))
    }

    // The body may have dropped a nested transaction midway, and its partial work must not be committed.
    fn verify_committable(tx: &mut &mut Self) -> QueryResult<()> {
        if get_depth(tx)? == 1 { Ok(()) } else { Err(Error::BrokenTransactionManager) }
    }

    fn commit<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, QueryResult<()>> {
        Box::pin(transaction::commit(tx))
    }

    fn rollback<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, QueryResult<()>> {
        Box::pin(transaction::rollback(tx))
    }

    fn release_transaction(tx: &mut Self) -> bool {
        transaction::record_commit(tx);
        false
    }

    fn diagnose(node: &DynError) -> Option<Diagnosis> {
        errors::diagnose(node)
    }

    fn cancel(&self) -> Option<BoxFuture<'static, ()>> {
        Some(cancel(self.cancel_token()))
    }

    fn is_in_transaction(&mut self) -> BoxFuture<'_, QueryResult<bool>> {
        Box::pin(ready(get_depth(self).map(|depth| depth > 0)))
    }

    fn begin_savepoint(&mut self) -> Option<BoxFuture<'_, QueryResult<&mut Self>>> {
        Some(Box::pin(async move { Manager::begin_transaction(self).await.map(|()| self) }))
    }

    fn end_savepoint<'c>(tx: Self::Transaction<'c>, should_release: bool) -> BoxFuture<'c, QueryResult<()>> {
        if should_release {
            Box::pin(Manager::commit_transaction(tx))
        } else {
            Box::pin(Manager::rollback_transaction(tx))
        }
    }

    // diesel would take the parent's commit for the savepoint's release.
    fn abandon_savepoint(&mut self) {
        self.close();
    }

    fn abandon_transaction(&mut self) {
        transaction::abandon(self);
    }

    fn close(&mut self) {
        get_status(self).set_in_error();
    }
}

/// diesel gets no rows from a multi-statement string, so the query is prepared while the commands are in flight.
async fn send_pipelined(connection: &AsyncPgConnection, sql: Sql<'_>) -> QueryResult<Vec<String>> {
    let commands = async {
        match sql.commands {
            "" => Ok(()),
            commands => { connection }.batch_execute(commands).await,
        }
    };
    let rows = async {
        if sql.query.is_empty() {
            return Ok(Vec::new());
        }
        let query = TextQuery { sql: sql.query, parameters: sql.parameters, is_cacheable: sql.is_cacheable };
        { connection }.load(query).await?.and_then(|row| ready(read_last_column(&row))).try_collect().await
    };
    // The first poll queues the commands, and `join` polls in order.
    let (sent, rows) = join(commands, rows).await;
    sent.and(rows)
}

/// diesel never keeps its own `sql_query` prepared, which would cost a round trip on every call.
struct TextQuery<'a> {
    sql: &'a str,
    parameters: &'a [&'a str],
    is_cacheable: bool,
}

impl QueryFragment<Pg> for TextQuery<'_> {
    fn walk_ast<'b>(&'b self, mut pass: AstPass<'_, 'b, Pg>) -> QueryResult<()> {
        if !self.is_cacheable {
            pass.unsafe_to_cache_prepared();
        }
        pass.push_sql(self.sql);
        self.parameters.iter().try_for_each(|value| pass.push_bind_param_value_only::<Text, str>(value))
    }
}

impl QueryId for TextQuery<'_> {
    type QueryId = ();

    const HAS_STATIC_QUERY_ID: bool = false;
}

impl Query for TextQuery<'_> {
    type SqlType = Untyped;
}

fn read_last_column<'a>(row: &impl Row<'a, Pg>) -> QueryResult<String> {
    let Some(field) = row.get(row.field_count().saturating_sub(1)) else { return Ok(String::new()) };
    let text = field.value().map(<String as FromSql<Text, Pg>>::from_sql);
    text.transpose().map(Option::unwrap_or_default).map_err(Error::DeserializationError)
}
