//! Ledger tests beyond those that the conformance suite runs on every pool.

mod duplicate_requests;
mod events;
mod keys;
mod mariadb_soak;
mod missing_rows;
mod mysql;
mod opening;
mod protocol;
mod pruning;

use retry_runtime::Ledger;
use sqlx::PgPool;

use crate::support::database::{Database, sqlx_pool};

async fn open_ledger(db: &Database, size: u32) -> Ledger<PgPool> {
    Ledger::open(sqlx_pool(&db.url(), size)).await.unwrap()
}
