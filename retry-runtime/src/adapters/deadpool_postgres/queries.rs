//! `RetryPool` over deadpool.

use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Error, Row, Statement};

use super::deadpool_postgres::{Pool, PoolError};
use crate::driver::BoxFuture;
use crate::pool::RetryPool;
use crate::pool::resender::SendFn;

type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];
type Method<T> = for<'a> fn(&'a Client, &'a Statement, Parameters<'a>) -> BoxFuture<'a, Result<T, Error>>;

/// These methods behave as those of [`Client`] do.
///
/// # Errors
///
/// Each returns the pool's error, or the client's as [`PoolError::Backend`], once no further retry is allowed.
///
/// # Cancel safety
///
/// A statement whose future is dropped may still be applied. Its connection is not reused.
impl RetryPool<Pool> {
    /// Returns all the rows.
    pub async fn query(&self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>, PoolError> {
        self.run_statement(sql, params, |client, statement, params| Box::pin(client.query(statement, params))).await
    }

    /// Returns the row, and fails unless there is exactly one.
    pub async fn query_one(&self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Row, PoolError> {
        self.run_statement(sql, params, |client, statement, params| Box::pin(client.query_one(statement, params))).await
    }

    /// Returns the row if there is one, and fails if there are more.
    pub async fn query_opt(&self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<Option<Row>, PoolError> {
        self.run_statement(sql, params, |client, statement, params| Box::pin(client.query_opt(statement, params))).await
    }

    /// Returns the number of rows that were changed.
    pub async fn execute(&self, sql: &str, params: &[&(dyn ToSql + Sync)]) -> Result<u64, PoolError> {
        self.run_statement(sql, params, |client, statement, params| Box::pin(client.execute(statement, params))).await
    }

    async fn run_statement<T: Send>(
        &self,
        sql: &str,
        params: Parameters<'_>,
        method: Method<T>,
    ) -> Result<T, PoolError> {
        let send: SendFn<Pool, (&str, Parameters<'_>, Method<T>), T> = |client, (sql, params, method), progress| {
            Box::pin(async move {
                // Preparing separately costs nothing, and detects a dead connection while a write can still be resent.
                let statement = client.prepare(sql).await?;
                progress.record_send();
                method(client, &statement, params).await
            })
        };
        self.resend(sql, &(sql, params, method), send).await
    }
}
