//! The steps of opening a table. The source of each step's error is the table's own error type.

use std::marker::PhantomData;

use super::error::TableError;
use crate::connection::source::ConnectionSource;
use crate::connection::state::ConnectionState;
use crate::core::BoxError;
use crate::core::decision::Deadline;
use crate::dialects::database::Database;
use crate::dialects::session::{StatementError, StatementRunner};
use crate::dialects::sql::Sql;
use crate::dialects::table::{Script, TableDialect};
use crate::driver::{Connection, Pool};

const PRIVILEGES: &str = "SELECT, INSERT, UPDATE and DELETE";

pub(crate) async fn detect_database<E: TableError, P: Pool>(
    source: &mut ConnectionSource<'_, P>,
) -> Result<&'static dyn Database, StatementError> {
    let dialect = source.acquire(Deadline::default()).await.map_err(|error| explain_error::<E>(error, ""))?.0.dialect();
    source.release(ConnectionState::Healthy);
    Ok(dialect.database())
}

pub(crate) struct TableOpener<'a, E> {
    dialect: &'static dyn TableDialect,
    name: &'a str,
    error_type: PhantomData<E>,
}

impl<'a, E: TableError> TableOpener<'a, E> {
    pub(crate) fn new(dialect: &'static dyn TableDialect, name: &'a str) -> Self {
        Self { dialect, name, error_type: PhantomData }
    }

    /// Runs `query` and returns its rows, after running `schema` if the query is refused.
    pub(crate) async fn create_if_missing(
        &self,
        runner: &mut StatementRunner<'_>,
        query: &Script,
        schema: &str,
    ) -> Result<Vec<String>, StatementError> {
        let (name, owner, mut create_error) = (self.name, E::OWNER, None);
        for is_first_try in [true, false] {
            match runner.run(query.as_sql()).await {
                Ok(rows) => return Ok(rows),
                Err(error) if error.verdict().is_retryable() => return Err(explain_error::<E>(error, "")),
                // If this fails, another process may have created the table first.
                Err(_) if is_first_try => {
                    create_error = runner.run(self.dialect.build_create(name, schema).as_sql()).await.err();
                }
                Err(error) => create_error = create_error.or(Some(error)),
            }
        }
        let message = format!(
            "the {owner}'s table {name} is missing, has other columns, or cannot be read. Run this in a migration, on \
             any logical subscribers first, and grant {PRIVILEGES} on {name}:\n\n{schema}"
        );
        Err(create_statement_error::<E>(message, create_error.map(|error| error.source)))
    }

    pub(crate) fn check_version(&self, version: u32, supported_version: u32) -> Result<(), StatementError> {
        let (name, owner) = (self.name, E::OWNER);
        (version == supported_version).ok_or_else(|| {
            let found = format!("the {owner}'s table {name} has version {version}");
            create_statement_error::<E>(
                format!("{found}, and this release supports only version {supported_version}"),
                None,
            )
        })
    }

    /// Returns the table's qualified name, and the pool's role if the database has one.
    pub(crate) async fn query_name_and_role(
        &self,
        runner: &mut StatementRunner<'_>,
    ) -> Result<(String, Option<String>), StatementError> {
        let rows = runner.run(Sql::query(&self.dialect.build_name_query(self.name))).await;
        let mut rows = rows.map_err(|error| explain_error::<E>(error, ""))?.into_iter();
        Ok((rows.next().unwrap_or_else(|| self.name.to_owned()), rows.next()))
    }

    pub(crate) fn explain_refusal(&self, error: StatementError, operation: &str) -> StatementError {
        let advice = format!(", because it cannot {operation} rows; its role needs {PRIVILEGES} on {}", self.name);
        explain_error::<E>(error, &advice)
    }
}

fn explain_error<E: TableError>(error: StatementError, advice: &str) -> StatementError {
    let advice = if error.verdict().is_retryable() { "" } else { advice };
    let source = E::new(format!("the {} could not be opened{advice}", E::OWNER), Some(error.source));
    StatementError { source: source.into(), ..error }
}

fn create_statement_error<E: TableError>(message: String, source: Option<BoxError>) -> StatementError {
    StatementError { source: E::new(message, source).into(), diagnosis: None, is_timeout: false }
}
