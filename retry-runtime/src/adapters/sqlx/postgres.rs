//! sqlx on PostgreSQL.

use futures_util::FutureExt;

use super::connection::connection;
use super::sqlx::pool::PoolConnection;
use super::sqlx::postgres::{PgDatabaseError, PgSeverity};
use super::sqlx::{PgConnection, Postgres};
use super::{errors, version};
use crate::core::DynError;
use crate::core::diagnosis::{Condition, Diagnosis};
use crate::dialects::postgres::errors::{ErrorResponse, classify_message};
use crate::dialects::{self, postgres};
use crate::driver::CommitStyle;
use crate::driver::kinds::{Direct, IsConnection};

connection! {
    PgConnection, Postgres, Postgres, diagnose;

    const COMMIT_STYLE: CommitStyle = CommitStyle::Chained;

    // `tx` owns no resource, and dropping it would roll back.
    fn release_transaction(tx: Transaction<'_, Postgres>) -> bool {
        std::mem::forget(tx);
        true
    }

    fn commit_chained(&mut self) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(<<Postgres as sqlx::Database>::TransactionManager as super::TransactionManager>::commit(self))
    }

    // sqlx counts only the transactions that it began, so the server is queried for any other.
    fn is_in_transaction(&mut self) -> BoxFuture<'_, sqlx::Result<bool>> {
        Box::pin(async move {
            if sqlx::Connection::is_in_transaction(self) {
                return Ok(true);
            }
            match self.send(postgres::transaction::IS_IN_TRANSACTION).await {
                Err(error) if Condition::from_diagnosis(&dialects::diagnose(&error, diagnose)) == Condition::Aborted => Ok(true),
                rows => Ok(!rows?.is_empty()),
            }
        })
    }

    // Before 0.9.1 sqlx leaves a dropped BEGIN open. No other method queues a statement without waiting.
    fn abandon_transaction(&mut self) {
        sqlx::Connection::begin_with(self, Sql::ROLLBACK.commands).now_or_never();
    }
}

impl IsConnection<Direct> for PgConnection {}
impl IsConnection<Direct> for PoolConnection<Postgres> {}

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    let Some(error) = errors::downcast_server_error::<PgDatabaseError>(node) else {
        return errors::classify(node, classify_message).map(Diagnosis::from);
    };
    let is_non_fatal = error.severity() == PgSeverity::Error;
    let found = ErrorResponse { code: error.code(), message: error.message(), routine: error.routine(), is_non_fatal }
        .diagnose();
    Some(if version::DROPS_STALE_STATEMENTS { found } else { found.with_persistent_cache() })
}
