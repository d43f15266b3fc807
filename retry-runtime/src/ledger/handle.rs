//! The ledger's public types.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::provider::LazyTable;
use crate::connection::pool_handle::{LedgerHandle, PoolHandle};
use crate::connection::source::ConnectionSource;
use crate::dialects::dialect::Dialect;
use crate::dialects::ledger::TableProvider;
use crate::table::error::{LedgerError, TableError};
use crate::table::name::TableName;

/// A pool with a table that records which transactions committed. Use it in place of the pool.
///
/// A transaction on it always learns the status of its COMMIT once a primary can be reached, and can
/// have an idempotency key. Except on SeaORM, it takes no extra round trip. Clones are cheap, and
/// share the task that prunes the table.
///
/// ```
/// # #[cfg(feature = "sqlx-postgres")] mod example {
/// use retry_runtime::{Ledger, retry_transient};
/// use sqlx::PgPool;
///
/// #[retry_transient(classify = pg, transaction(tx = ledger, key = ("pay", user, request_id), request = cents))]
/// async fn pay(ledger: &Ledger<PgPool>, user: i64, request_id: &str, cents: i64) -> sqlx::Result<i64> {
///     let insert = sqlx::query_scalar("INSERT INTO payments (user_id, cents) VALUES ($1, $2) RETURNING id");
///     insert.bind(user).bind(cents).fetch_one(&mut *tx).await
/// }
///
/// async fn start(pool: PgPool) -> anyhow::Result<()> {
///     let ledger = Ledger::open(pool).await?;
///     assert_eq!(pay(&ledger, 7, "a1", 250).await?, pay(&ledger, 7, "a1", 250).await?);
///     Ok(())
/// }
/// # }
/// ```
#[derive(Clone)]
pub struct Ledger<P> {
    pool: P,
    table: Arc<dyn TableProvider>,
}

impl<P: PoolHandle> Ledger<P> {
    /// Opens the table `retry_ledger`, and creates it if it is missing. Keys are kept for 24 hours.
    /// [`LedgerOptions`] changes either.
    ///
    /// # Errors
    ///
    /// Fails if the server is unreachable, if the table cannot be created or has an unknown version, or if the role
    /// lacks a privilege on it. It does not retry.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe. The table may have been created.
    pub async fn open(pool: P) -> Result<Self, LedgerError> {
        LedgerOptions::new().open(pool).await
    }

    /// Like [`open`](Self::open), but does no I/O and needs no runtime. The first transaction opens the table, and
    /// retries a failure under its own policy.
    pub fn open_lazy(pool: P) -> Self {
        LedgerOptions::new().open_lazy(pool).expect("the default table's name is valid")
    }
}

impl<P> Ledger<P> {
    /// The pool itself.
    pub const fn inner(&self) -> &P {
        &self.pool
    }
}

impl<P: PoolHandle> PoolHandle for Ledger<P> {
    type Pool = P::Pool;

    fn as_pool(&self) -> &P::Pool {
        self.pool.as_pool()
    }

    fn create_connection_source(&self) -> ConnectionSource<'static, P::Pool> {
        self.pool.create_connection_source().with_ledger(Arc::clone(&self.table))
    }
}

impl<P> LedgerHandle for Ledger<P> {}

impl<P: fmt::Debug> fmt::Debug for Ledger<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ledger").field("pool", &self.pool).finish_non_exhaustive()
    }
}

const DAY: Duration = Duration::from_hours(24);

/// How a [`Ledger`] is opened.
///
/// ```
/// use retry_runtime::{LedgerOptions, driver::Dialect};
/// use std::time::Duration;
///
/// let options = LedgerOptions::new().table("billing.requests").retention(Duration::from_secs(7 * 86_400));
/// assert!(options.schema(Dialect::Postgres)?.starts_with(r#"CREATE TABLE "billing"."requests""#));
/// # Ok::<(), retry_runtime::LedgerError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LedgerOptions {
    table: String,
    retention: Duration,
}

impl LedgerOptions {
    /// The table `retry_ledger`, with keys kept for 24 hours.
    pub fn new() -> Self {
        Self { table: "retry_ledger".to_owned(), retention: DAY }
    }

    /// Sets the table's name, as `name` or `schema.name`. Each is up to 55 letters, digits and
    /// underscores, and is case-sensitive.
    pub fn table(mut self, name: impl Into<String>) -> Self {
        self.table = name.into();
        self
    }

    /// Keeps each key for at least this long after its commit, up to 100 years.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.retention = retention.min(DAY * 36_500);
        self
    }

    /// The statements that create the table, for a migration to run. It fails if the table's name is invalid.
    pub fn schema(&self, dialect: Dialect) -> Result<String, LedgerError> {
        let database = dialect.database();
        Ok(database.ledger().build_schema(&self.parse_name()?.quote(database)))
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
    pub async fn open<P: PoolHandle>(self, pool: P) -> Result<Ledger<P>, LedgerError> {
        let ledger = self.open_lazy(pool)?;
        ledger.table.get_table().await.map_err(|error| LedgerError::from_statement_error(error, "be opened"))?;
        Ok(ledger)
    }

    /// Like [`open`](Self::open), but does no I/O and needs no runtime. The first transaction opens the table.
    ///
    /// # Errors
    ///
    /// Fails if the table's name is invalid.
    pub fn open_lazy<P: PoolHandle>(self, pool: P) -> Result<Ledger<P>, LedgerError> {
        let table = LazyTable::new(pool.as_pool().clone(), self.parse_name()?, self.retention);
        Ok(Ledger { table: Arc::new(table), pool })
    }

    fn parse_name(&self) -> Result<TableName, LedgerError> {
        TableName::parse(&self.table, "expiry")
    }
}

impl Default for LedgerOptions {
    fn default() -> Self {
        Self::new()
    }
}
