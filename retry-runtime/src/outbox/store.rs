//! An open table and its pool, without the driver's type.

use std::sync::Arc;
use std::time::Duration;

use crate::call::report;
use crate::connection::session::Connector;
use crate::connection::source::ConnectionSource;
use crate::core::decision::Deadline;
use crate::core::event::Event;
use crate::dialects::outbox::OutboxTable;
use crate::dialects::session::{Session, StatementError};
use crate::dialects::table::Script;
use crate::driver::Pool;

pub(super) const STATEMENT_TIMEOUT: Duration = Duration::from_mins(1);

pub(super) struct Store {
    pub(super) table: OutboxTable,
    pub(super) connector: Arc<dyn Connector>,
    create_pool_session: Box<dyn Fn() -> Box<dyn Session> + Send + Sync>,
}

impl Store {
    pub(super) fn new(pool: impl Pool, table: OutboxTable) -> Self {
        let connector = Arc::new(pool.clone());
        Self {
            table,
            connector,
            create_pool_session: Box::new(move || Box::new(ConnectionSource::from_pool(pool.clone()))),
        }
    }

    pub(super) async fn run_on_pool(&self, script: &Script) -> Result<Vec<String>, StatementError> {
        let (parameters, mut session) = (script.parameters(), (self.create_pool_session)());
        session.execute(script.bind(&parameters), Deadline::after(Some(STATEMENT_TIMEOUT))).await
    }

    pub(super) fn report_failure(&self, error: &StatementError) {
        let code = error.diagnosis.as_ref().and_then(|diagnosis| diagnosis.code.as_deref());
        report::emit_event(Event::OutboxFailed { table: &self.table.name, code });
    }
}

pub(super) fn create_row_error() -> StatementError {
    StatementError::other("the outbox's table returned a row of an unexpected form")
}
