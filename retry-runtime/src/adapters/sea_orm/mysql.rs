//! Pins a MySQL session while the body runs.
//!
//! Autocommit is off for the body, so the session must not return to the pool when a call is dropped. SeaORM releases
//! it with its outermost transaction, so the adapter keeps that one and gives the body a nested one.

use std::task::{Context, Waker};

use super::sea_orm::{ConnectionTrait, DatabaseTransaction, DbErr, TransactionTrait};
use crate::dialects::mysql;
use crate::driver::Begin;

/// The savepoint that sqlx rolls the nested transaction back to.
const SAVEPOINT: &str = "SAVEPOINT _sqlx_savepoint_1";

/// SeaORM also rolls back to that savepoint when a nested `begin` in the body fails. It must precede
/// `retry_probe`, so that such a rollback removes `retry_probe` and COMMIT is refused.
pub(super) async fn begin(pinned: &DatabaseTransaction, mut begin: Begin) -> Result<DatabaseTransaction, DbErr> {
    let nested = pinned.begin().await?;
    begin.set_up.insert_str(0, &format!("{SAVEPOINT}; "));
    nested.execute_unprepared(&format!("ROLLBACK; {}", begin.text())).await?;
    Ok(nested)
}

/// Dropping `nested` rolls back to its savepoint, which ended with the transaction. sqlx would close the connection
/// on that error, so a new savepoint of the same name is queued first.
pub(super) fn prepare_for_drop(nested: &DatabaseTransaction) {
    let sql = format!("START TRANSACTION; {SAVEPOINT}");
    let mut sending = nested.execute_unprepared(&sql);
    let _ = sending.as_mut().poll(&mut Context::from_waker(Waker::noop()));
}

/// Rolls back and restores the session's settings, before it returns to the pool.
pub(super) async fn restore_session(pinned: DatabaseTransaction) {
    // If a stale error remains after these tries, sqlx sees it and closes the connection.
    for _ in 0..mysql::transaction::MAX_STALE_ERROR_COUNT {
        if pinned.execute_unprepared(mysql::transaction::ROLLBACK.commands).await.is_ok() {
            return;
        }
    }
}
