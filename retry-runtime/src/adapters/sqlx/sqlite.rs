//! sqlx on SQLite.

use super::connection::connection;
use super::errors;
use super::sqlx::error::DatabaseError;
use super::sqlx::pool::PoolConnection;
use super::sqlx::sqlite::SqliteError;
use super::sqlx::{self, Connection as _, Sqlite, SqliteConnection};
use crate::core::DynError;
use crate::core::diagnosis::Diagnosis;
use crate::dialects::sqlite;
use crate::driver::kinds::{Direct, IsConnection};

connection! {
    SqliteConnection, Sqlite, Sqlite, diagnose;

    fn is_in_transaction(&mut self) -> BoxFuture<'_, sqlx::Result<bool>> {
        Box::pin(is_in_transaction(self))
    }

    fn abandon_transaction(&mut self) {
        super::version::roll_back_leaked_transaction::<Sqlite>(self);
    }
}

// A statement that finds the database busy does nothing and leaves any transaction as it was, so a
// plain function may run again on the same connection.
impl IsConnection<Direct> for SqliteConnection {}
impl IsConnection<Direct> for PoolConnection<Sqlite> {}

async fn is_in_transaction(connection: &mut SqliteConnection) -> sqlx::Result<bool> {
    // A worker thread keeps the depth, and may still have a dropped transaction to roll back.
    connection.ping().await?;
    if connection.is_in_transaction() {
        return Ok(true);
    }
    // sqlx counts only the transactions that it began. A plain BEGIN takes no lock, and fails only inside another.
    match connection.begin().await {
        Ok(tx) => tx.rollback().await.map(|()| false),
        Err(sqlx::Error::Database(_)) => Ok(true),
        Err(error) => Err(error),
    }
}

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    match errors::downcast_server_error::<SqliteError>(node) {
        Some(error) => Some(sqlite::errors::diagnose(error.code()?.parse().ok()?, error.message())),
        None => errors::classify(node, sqlite::errors::classify_message).map(Diagnosis::from),
    }
}
