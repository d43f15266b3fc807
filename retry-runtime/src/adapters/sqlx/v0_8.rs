//! What differs in sqlx 0.8.

#![allow(dead_code, unused_imports, reason = "what is used depends on the databases that are enabled")]

pub(super) use std::convert::identity as trusted;

use super::sqlx::{Database, TransactionManager};

pub(super) const DROPS_STALE_STATEMENTS: bool = false;

/// With its statement cache disabled, sqlx 0.8 leaks each persistent statement on the server.
pub(super) const HONOURS_DISABLED_CACHE: bool = false;

/// Queues a ROLLBACK if sqlx has counted a transaction that no `Transaction` value owns.
pub(super) fn roll_back_leaked_transaction<DB: Database>(connection: &mut DB::Connection) {
    DB::TransactionManager::start_rollback(connection);
}
