//! A connection outside the pool. Handlers can occupy the whole pool, and must not keep a worker from renewing their
//! leases.

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::store::{STATEMENT_TIMEOUT, Store};
use crate::connection::watchdog::Watchdog;
use crate::core::decision::Deadline;
use crate::core::policy::Policy;
use crate::dialects::session::{Session, SessionId, StatementError};
use crate::dialects::table::Script;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The delays after a failed statement.
pub(super) const BACKOFF: Policy = Policy::new().base(Duration::from_millis(20)).cap(Duration::from_secs(1));

pub(super) struct DedicatedConnection {
    store: Arc<Store>,
    watchdog: Watchdog,
    /// `None` before the first statement, and after one that failed or was dropped.
    session: Mutex<Option<Box<dyn Session>>>,
}

impl DedicatedConnection {
    pub(super) fn new(store: &Arc<Store>) -> Self {
        let watchdog = Watchdog::new(Some(Arc::clone(&store.connector)), store.table.database, &BACKOFF);
        Self { store: Arc::clone(store), watchdog, session: Mutex::default() }
    }

    pub(super) async fn run(&self, script: &Script) -> Result<Vec<String>, StatementError> {
        self.run_all(slice::from_ref(script)).await
    }

    /// Runs `scripts`, which must be idempotent, until they all succeed. Returns the rows of the last one.
    pub(super) async fn run_with_retries(&self, scripts: &[Script]) -> Vec<String> {
        let mut retry_index = 0;
        loop {
            match self.run_all(scripts).await {
                Ok(rows) => return rows,
                Err(error) => self.store.report_failure(&error),
            }
            sleep(BACKOFF.compute_delay(retry_index)).await;
            retry_index = retry_index.saturating_add(1);
        }
    }

    async fn run_all(&self, scripts: &[Script]) -> Result<Vec<String>, StatementError> {
        let (mut idle_session, mut rows) = (self.session.lock().await, Vec::new());
        // An embedded database may exist only on the pool's connections.
        if self.store.table.database.is_embedded() {
            for script in scripts {
                rows = self.store.run_on_pool(script).await?;
            }
            return Ok(rows);
        }
        let mut session = match idle_session.take() {
            Some(session) => session,
            None => timeout(CONNECT_TIMEOUT, self.store.connector.connect())
                .await
                .unwrap_or_else(|_| Err(StatementError::unreachable()))?,
        };
        for script in scripts {
            let parameters = script.parameters();
            let sql = script.bind(&parameters);
            let reply = session.execute(sql, Deadline::after(Some(STATEMENT_TIMEOUT)));
            rows = self.watchdog.watch(Some(&SessionId::from_statement(sql.text())), reply).await?;
        }
        *idle_session = Some(session);
        Ok(rows)
    }
}
