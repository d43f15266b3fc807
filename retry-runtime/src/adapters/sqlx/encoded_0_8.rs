//! `RetryPool`'s queries in sqlx 0.8, where a query borrows its text.

use super::sqlx::error::BoxDynError;
use super::sqlx::postgres::{PgArguments, PgStatement};
use super::sqlx::{self, Error, Execute, Postgres, Statement};

/// A query with its arguments encoded, which can be sent any number of times.
pub(super) struct Encoded {
    sql: String,
    statement: Option<PgStatement<'static>>,
    arguments: Option<PgArguments>,
    persistent: bool,
}

impl Encoded {
    pub(super) fn new<'q>(mut query: impl Execute<'q, Postgres>) -> sqlx::Result<Self> {
        let (sql, statement) = (query.sql().to_owned(), query.statement().map(Statement::to_owned));
        Ok(Self {
            sql,
            statement,
            persistent: query.persistent(),
            arguments: query.take_arguments().map_err(Error::Encode)?,
        })
    }

    pub(super) fn text(&self) -> &str {
        &self.sql
    }

    pub(super) fn to_send(&self) -> &Self {
        self
    }
}

impl<'q> Execute<'q, Postgres> for &'q Encoded {
    fn sql(&self) -> &'q str {
        &self.sql
    }

    fn statement(&self) -> Option<&PgStatement<'q>> {
        self.statement.as_ref()
    }

    fn take_arguments(&mut self) -> Result<Option<PgArguments>, BoxDynError> {
        Ok(self.arguments.clone())
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

/// The methods of `Executor` that take text in place of a query.
macro_rules! methods_on_text {
    ($pool:lifetime) => {
        fn prepare_with<'e, 'q: 'e>(
            self,
            sql: &'q str,
            types: &'e [PgTypeInfo],
        ) -> BoxFuture<'e, sqlx::Result<PgStatement<'q>>>
        where
            $pool: 'e,
        {
            let pool = self.clone();
            let send: SendFn<PgPool, (&'q str, &[PgTypeInfo]), PgStatement<'q>> =
                |connection, &(sql, types), _| connection.prepare_with(sql, types);
            Box::pin(async move { pool.resend(sql, &(sql, types), send).await })
        }

        fn describe<'e, 'q: 'e>(self, sql: &'q str) -> BoxFuture<'e, sqlx::Result<Describe<Postgres>>>
        where
            $pool: 'e,
        {
            self.inner().describe(sql)
        }
    };
}
pub(super) use methods_on_text;
