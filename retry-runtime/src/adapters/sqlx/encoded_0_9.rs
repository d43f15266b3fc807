//! `RetryPool`'s queries in sqlx 0.9, where a query owns its text.

use super::sqlx::error::BoxDynError;
use super::sqlx::postgres::{PgArguments, PgStatement};
use super::sqlx::{self, Error, Execute, Postgres, SqlStr};

/// A query with its arguments encoded, which can be sent any number of times.
#[derive(Clone)]
pub(super) struct Encoded {
    sql: SqlStr,
    statement: Option<PgStatement>,
    arguments: Option<PgArguments>,
    persistent: bool,
}

impl Encoded {
    pub(super) fn new<'q>(mut query: impl Execute<'q, Postgres>) -> sqlx::Result<Self> {
        Ok(Self {
            statement: query.statement().cloned(),
            arguments: query.take_arguments().map_err(Error::Encode)?,
            persistent: query.persistent(),
            sql: query.sql(),
        })
    }

    pub(super) fn text(&self) -> &str {
        self.sql.as_str()
    }

    pub(super) fn to_send(&self) -> Self {
        self.clone()
    }
}

impl Execute<'_, Postgres> for Encoded {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&PgStatement> {
        self.statement.as_ref()
    }

    fn take_arguments(&mut self) -> Result<Option<PgArguments>, BoxDynError> {
        Ok(self.arguments.take())
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

/// The methods of `Executor` that take text in place of a query.
macro_rules! methods_on_text {
    ($pool:lifetime) => {
        fn prepare_with<'e>(
            self,
            sql: sqlx::SqlStr,
            types: &'e [PgTypeInfo],
        ) -> BoxFuture<'e, sqlx::Result<PgStatement>>
        where
            $pool: 'e,
        {
            let pool = self.clone();
            let send: SendFn<PgPool, (sqlx::SqlStr, &[PgTypeInfo]), _> =
                |connection, (sql, types), _| connection.prepare_with(sql.clone(), types);
            Box::pin(async move { pool.resend(sql.as_str(), &(sql.clone(), types), send).await })
        }

        fn describe<'e>(self, sql: sqlx::SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<Postgres>>>
        where
            $pool: 'e,
        {
            self.inner().describe(sql)
        }
    };
}
pub(super) use methods_on_text;
