use std::sync::Arc;

use super::connection::DedicatedConnection;
use super::handle::Outbox;
use super::store::Store;
use crate::connection::pool_handle::PoolHandle;
use crate::connection::source::ConnectionSource;
use crate::core::decision::Deadline;
use crate::dialects::dialect::Dialect;
use crate::dialects::outbox::{OutboxTable, VERSION};
use crate::dialects::session::{StatementError, StatementRunner};
use crate::driver::Pool;
use crate::table::error::{OutboxError, TableError};
use crate::table::name::TableName;
use crate::table::open::{TableOpener, detect_database};

/// How an [`Outbox`] is opened.
///
/// ```
/// use retry_runtime::{OutboxOptions, driver::Dialect};
///
/// let options = OutboxOptions::new().table("billing.messages");
/// assert!(options.schema(Dialect::Postgres)?.starts_with(r#"CREATE TABLE "billing"."messages""#));
/// # Ok::<(), retry_runtime::OutboxError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct OutboxOptions {
    table: String,
    capture_trace_context: fn() -> Option<String>,
}

impl OutboxOptions {
    /// The table `retry_outbox`.
    pub fn new() -> Self {
        Self { table: "retry_outbox".to_owned(), capture_trace_context: || None }
    }

    /// Sets the table's name, as `name` or `schema.name`. Each is up to 55 letters, digits and underscores, and is
    /// case-sensitive.
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.table = name.into();
        self
    }

    /// Calls `capture` in each `enqueue`, and gives its text, such as a W3C `traceparent`, to the handler as
    /// [`Delivery::trace_context`](crate::Delivery::trace_context). A text that is not printable ASCII of up to 1 KiB
    /// is left out.
    pub fn trace_context(mut self, capture: fn() -> Option<String>) -> Self {
        self.capture_trace_context = capture;
        self
    }

    /// Returns the statements that create the table, for a migration to run.
    ///
    /// # Errors
    ///
    /// Fails if the table's name is invalid.
    pub fn schema(&self, dialect: Dialect) -> Result<String, OutboxError> {
        let database = dialect.database();
        Ok(database.build_outbox_schema(&self.parse_name()?.quote(database)))
    }

    /// Opens the table, and creates it if it is missing. Any number of processes may do so concurrently.
    ///
    /// # Errors
    ///
    /// Fails if the server is unreachable, if the table cannot be created or has an unknown version, or if the role
    /// lacks a privilege on it. It does not retry.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe. The table may have been created.
    pub async fn open<P: PoolHandle>(self, pool: P) -> Result<Outbox<P>, OutboxError> {
        let store = open_store(pool.as_pool().clone(), self.parse_name()?).await;
        let store = store.map_err(|error| OutboxError::from_statement_error(error, "be opened"))?;
        Ok(Outbox::new(store, self.capture_trace_context))
    }

    fn parse_name(&self) -> Result<TableName, OutboxError> {
        TableName::parse(&self.table, "due")
    }
}

impl Default for OutboxOptions {
    fn default() -> Self {
        Self::new()
    }
}

async fn open_store<P: Pool>(pool: P, name: TableName) -> Result<Arc<Store>, StatementError> {
    let mut source = ConnectionSource::from_pool(pool.clone());
    let database = detect_database::<OutboxError, P>(&mut source).await?;
    let (names, mut runner) = (name.quote(database), StatementRunner::new(&mut source, Deadline::default()));
    let opener = TableOpener::<OutboxError>::new(database, &names.name);
    let mut table = OutboxTable { database, name: names.name.clone(), role: None };

    let schema = database.build_outbox_schema(&names);
    let mut rows = opener.create_if_missing(&mut runner, &table.build_version_query(), &schema).await?;
    if let Some(version) = rows.pop().filter(|version| !version.is_empty()) {
        opener.check_version(version.parse().unwrap_or(0), VERSION)?;
    }
    runner.run(table.build_version_insert().as_sql()).await.map_err(|error| opener.explain_refusal(error, "insert"))?;
    (table.name, table.role) = opener.query_name_and_role(&mut runner).await?;

    let store = Arc::new(Store::new(pool, table));
    let connection = DedicatedConnection::new(&store);
    for (check, operation) in store.table.build_worker_checks().iter().zip(["claim", "delete"]) {
        connection.run(check).await.map_err(|error| opener.explain_refusal(error, operation))?;
    }
    Ok(store)
}
