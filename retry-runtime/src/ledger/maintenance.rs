//! The background task that prunes expired rows, and keeps the table's identity current.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::open::refresh_identity;
use crate::call::report;
use crate::core::decision::Deadline;
use crate::core::event::Event;
use crate::dialects::ledger::{PRUNE_BATCH_SIZE, Table};
use crate::dialects::session::{Session, StatementError, StatementRunner};

const INTERVAL: Duration = Duration::from_secs(10);
const STATEMENT_TIMEOUT: Duration = Duration::from_mins(1);

pub(super) async fn run_maintenance(mut pool: Box<dyn Session>, table: Arc<Table>) {
    loop {
        // Jitter keeps processes from pruning at the same time.
        sleep(INTERVAL.mul_f64(rand::random_range(0.5..1.5))).await;
        let refreshed = refresh_identity(create_runner(&mut *pool), &table).await;
        if let Err(error) = prune_table(&mut *pool, &table).await.and(refreshed) {
            let code = error.diagnosis.as_ref().and_then(|diagnosis| diagnosis.code.as_deref());
            report::emit_event(Event::PruneFailed { table: &table.name, code });
        }
    }
}

async fn prune_table(pool: &mut dyn Session, table: &Table) -> Result<(), StatementError> {
    let mut cursor = 0;
    loop {
        let row = create_runner(pool).fetch_row(table.dialect.build_prune(table, cursor).as_sql()).await?;
        let (row_count, next_cursor) = row.split_once(' ').unwrap_or((&row, ""));
        if row_count.parse() != Ok(PRUNE_BATCH_SIZE) {
            return Ok(());
        }
        cursor = next_cursor.parse().unwrap_or(cursor);
    }
}

fn create_runner(pool: &mut dyn Session) -> StatementRunner<'_> {
    StatementRunner::new(pool, Deadline::after(Some(STATEMENT_TIMEOUT)))
}
