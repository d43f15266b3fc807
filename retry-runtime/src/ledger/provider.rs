//! The state that a ledger's clones share: its table, opened on first use, and its maintenance task.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::task::AbortHandle;

use super::maintenance::run_maintenance;
use super::open::open_table;
use crate::connection::source::ConnectionSource;
use crate::core::decision::Deadline;
use crate::core::lock;
use crate::dialects::ledger::{Table, TableProvider};
use crate::dialects::session::{Reply, StatementError, StatementRunner};
use crate::driver::Pool;
use crate::table::error::LedgerError;
use crate::table::name::TableName;
use crate::table::open::detect_database;

pub(super) struct LazyTable<P> {
    pool: P,
    name: TableName,
    retention: Duration,
    table: OnceCell<Arc<Table>>,
    maintenance: Mutex<Option<AbortHandle>>,
}

impl<P: Pool> LazyTable<P> {
    pub(super) fn new(pool: P, name: TableName, retention: Duration) -> Self {
        Self { pool, name, retention, table: OnceCell::new(), maintenance: Mutex::default() }
    }

    async fn open(&self) -> Result<&Arc<Table>, StatementError> {
        let mut source = ConnectionSource::from_pool(self.pool.clone());
        // Outside the cell's lock, so that in an outage callers fail together and not one after another.
        let database = detect_database::<LedgerError, P>(&mut source).await?;
        let runner = StatementRunner::new(&mut source, Deadline::default());
        self.table.get_or_try_init(|| open_table(runner, database, &self.name, self.retention)).await
    }
}

impl<P: Pool> TableProvider for LazyTable<P> {
    fn get_table(&self) -> Reply<'_, Arc<Table>> {
        Box::pin(async {
            let table = match self.table.get() {
                Some(table) => table,
                None => Box::pin(self.open()).await?,
            };
            // The task ends with the runtime that it was spawned on, and the ledger may outlive that.
            let mut maintenance = lock(&self.maintenance);
            if maintenance.as_ref().is_none_or(AbortHandle::is_finished) {
                let pool = Box::new(ConnectionSource::from_pool(self.pool.clone()));
                *maintenance = Some(tokio::spawn(run_maintenance(pool, Arc::clone(table))).abort_handle());
            }
            Ok(Arc::clone(table))
        })
    }
}

impl<P> Drop for LazyTable<P> {
    fn drop(&mut self) {
        lock(&self.maintenance).iter().for_each(AbortHandle::abort);
    }
}
