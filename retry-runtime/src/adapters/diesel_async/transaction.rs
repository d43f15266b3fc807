//! Keeps diesel's transaction depth correct. Its pools drop a connection that is released inside a transaction.

use std::num::NonZero;

use diesel::QueryResult;
use diesel::connection::{InstrumentationEvent, TransactionDepthChange, TransactionManagerStatus};
use diesel::result::Error;
use diesel_async::{
    AnsiTransactionManager as Manager, AsyncConnection, AsyncPgConnection, SimpleAsyncConnection, TransactionManager,
};
use futures_util::FutureExt;

use crate::driver::Sql;

pub(super) async fn begin(connection: &mut AsyncPgConnection, sql: &str) -> QueryResult<()> {
    if get_depth(connection)? > 0 {
        return Err(Error::AlreadyInTransaction);
    }
    // The connection's owner may have dropped a BEGIN, which diesel remembers without counting it.
    if Manager::is_broken_transaction_manager(connection) {
        return Err(Error::BrokenTransactionManager);
    }
    // A statement after BEGIN may be the one that failed.
    Manager::begin_transaction_sql(connection, sql).await.inspect_err(|_| abandon(connection))
}

pub(super) async fn commit(connection: &mut AsyncPgConnection) -> QueryResult<()> {
    reset_depth(connection)?;
    Manager::commit_transaction(connection).await
}

pub(super) async fn rollback(connection: &mut AsyncPgConnection) -> QueryResult<()> {
    reset_depth(connection)?;
    Manager::rollback_transaction(connection).await
}

/// Updates diesel's state after a COMMIT that was sent as text.
pub(super) fn record_commit(connection: &mut AsyncPgConnection) {
    connection.instrumentation().on_connection_event(InstrumentationEvent::commit_transaction(NonZero::<u32>::MIN));
    *connection.transaction_state() = Manager::default();
}

pub(super) fn abandon(connection: &mut AsyncPgConnection) {
    // The first poll queues the ROLLBACK ahead of the connection's next statement.
    connection.batch_execute(Sql::ROLLBACK.commands).now_or_never();
    *connection.transaction_state() = Manager::default();
}

/// Sets the depth to 1, so that diesel ends the whole transaction and not a savepoint.
fn reset_depth(connection: &mut AsyncPgConnection) -> QueryResult<()> {
    *connection.transaction_state() = Manager::default();
    get_status(connection).transaction_state()?.change_transaction_depth(TransactionDepthChange::IncreaseDepth)
}

pub(super) fn get_status(connection: &mut AsyncPgConnection) -> &mut TransactionManagerStatus {
    Manager::transaction_manager_status_mut(connection)
}

pub(super) fn get_depth(connection: &mut AsyncPgConnection) -> QueryResult<u32> {
    Ok(get_status(connection).transaction_depth()?.map_or(0, u32::from))
}
