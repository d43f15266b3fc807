//! sqlx on MySQL and MariaDB.

use super::connection::connection;
use super::errors;
use super::sqlx::mysql::MySqlDatabaseError;
use super::sqlx::pool::PoolConnection;
use super::sqlx::{MySql, MySqlConnection};
use crate::core::DynError;
use crate::core::diagnosis::Diagnosis;
use crate::dialects::mysql;
use crate::driver::kinds::{Direct, IsTransaction};

connection! {
    MySqlConnection, MySql, MySql, diagnose;

    // A dropped call could neither restore autocommit nor undo its BEGIN.
    const CAN_BE_BORROWED: bool = false;
}

// After a deadlock MySQL leaves no sign of the transaction that the connection may have been in.
impl IsTransaction<Direct> for MySqlConnection {}
impl IsTransaction<Direct> for PoolConnection<MySql> {}

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    match errors::downcast_server_error::<MySqlDatabaseError>(node) {
        Some(error) => Some(mysql::errors::diagnose(error.number(), error.message())),
        None => errors::classify(node, mysql::errors::classify_message).map(Diagnosis::from),
    }
}
