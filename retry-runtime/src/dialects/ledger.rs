//! The ledger's table, independent of the database. `docs/ledger.md` specifies its columns, which are a stored format.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::session::{Reply, StatementRunner};
use super::sql::Settings;
use super::table::{Id, Script, TableNames};

pub(crate) const VERSION: u32 = 1;

/// The most rows that one statement prunes.
pub(crate) const PRUNE_BATCH_SIZE: usize = 500;

pub(crate) const FOREIGN_COMMIT: &str = "a foreign server may have committed";

/// One ledger's table.
#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) dialect: &'static dyn LedgerDialect,
    /// Quoted for use in SQL.
    pub(crate) name: String,
    /// The pool's role as a SQL literal. A dedicated connection skips the pool hook that may have set it.
    pub(crate) role: Option<String>,
    /// How long a key is kept.
    pub(crate) retention: Duration,
    /// As last read from the server.
    pub(crate) identity: Mutex<TableIdentity>,
}

/// A ledger's table, which may not be open yet.
pub(crate) trait TableProvider: Send + Sync {
    fn get_table(&self) -> Reply<'_, Arc<Table>>;
}

/// Which table on which server. A row's absence is evidence only if neither has changed since it was inserted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TableIdentity {
    /// Derived from the version row, so it changes if the table is truncated, recreated or copied.
    pub(crate) epoch: Option<Id>,
    pub(crate) server: Option<Id>,
}

impl TableIdentity {
    pub(crate) fn parse<'a>(fields: &mut impl Iterator<Item = &'a str>) -> Option<Self> {
        Some(Self { epoch: Id::parse(fields.next()?), server: Id::parse(fields.next()?) })
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Digests {
    pub(crate) key: Id,
    pub(crate) request: Id,
}

/// The row that an attempt inserts. It exists afterwards only if the attempt committed.
#[derive(Clone)]
pub(crate) struct LedgerEntry {
    pub(crate) table: Arc<Table>,
    pub(crate) call_id: Id,
    pub(crate) digests: Option<Digests>,
    pub(crate) attempt_number: u32,
    pub(crate) lifetime: Duration,
    /// When the lifetime starts by this machine's clock, in Unix time. If the server's clock is ahead, it starts then.
    pub(crate) write_time: Duration,
    /// The table's identity before BEGIN. The attempt fails on any other server than this one.
    pub(crate) identity: TableIdentity,
}

impl LedgerEntry {
    pub(crate) fn row_id(&self) -> Id {
        self.digests.map_or(self.call_id, |digests| digests.key)
    }

    /// The Unix time before which the row cannot be pruned, whatever the server's clock was at the insert.
    pub(crate) fn min_expiry(&self) -> Duration {
        self.write_time + self.lifetime
    }

    /// Whether a duplicate request or an earlier attempt may have inserted the row.
    pub(crate) fn may_exist(&self) -> bool {
        self.digests.is_some() || self.attempt_number > 1
    }

    /// Returns the names and the values of the columns that only a keyed row has, each after a comma.
    pub(super) fn format_key_columns(&self) -> (&'static str, String) {
        self.digests
            .map_or_default(|digests| (", call_id, request", format!(", '{}', '{}'", self.call_id, digests.request)))
    }
}

/// A committed row.
#[cfg_attr(test, derive(Debug))]
pub(crate) struct LedgerRow {
    pub(crate) call_id: Id,
    pub(crate) attempt_number: u32,
    pub(crate) request: Option<Id>,
    /// In hexadecimal. It is empty if the body ended its transaction before a value was stored.
    pub(crate) value: String,
}

impl LedgerRow {
    pub(super) fn parse(row: &str) -> Option<Self> {
        let mut fields = row.split(' ');
        Some(Self {
            call_id: Id::parse(fields.next()?)?,
            attempt_number: fields.next()?.parse().ok()?,
            request: Id::parse(fields.next()?),
            value: fields.next()?.to_owned(),
        })
    }
}

/// The result of looking up a row.
pub(crate) enum Lookup {
    Found(LedgerRow),
    /// A transaction in progress may be inserting the row.
    Locked,
    /// The row was not found in this table at this Unix time, by the server's clock.
    Absent(TableIdentity, Duration),
    /// The row was not found, which for this reason does not show that its transaction aborted.
    Unverifiable(&'static str),
    /// The server is a standby or a demoted primary.
    ReadOnlyServer,
}

impl Lookup {
    /// Parses `<epoch> <server> <Unix time>`.
    pub(super) fn parse_absent(row: &str) -> Self {
        let fields = &mut row.split(' ');
        let identity = TableIdentity::parse(fields).unwrap_or_default();
        Self::Absent(
            identity,
            fields.next().and_then(|time| time.parse().ok()).map_or(Duration::MAX, Duration::from_secs),
        )
    }
}

/// Whose transaction makes a missing row count as [`Lookup::Locked`].
#[derive(Clone, Copy)]
pub(crate) enum LockHolder {
    /// Any transaction that inserts the row.
    Any,
    /// The session that holds the lock with this key.
    Session(u64),
}

/// One database's implementation of the ledger.
pub(crate) trait LedgerDialect: Sync + fmt::Debug {
    /// Whether a call without a key inserts a row.
    fn records_every_call(&self) -> bool {
        true
    }

    /// Creates the empty table.
    fn build_schema(&self, names: &TableNames) -> String;

    /// Returns `<version> <epoch> <server>`, or no row if the version row is missing.
    fn build_identity_query(&self, table: &Table) -> Script;

    /// Inserts the version row if it is missing, and gives it `epoch` if it has none.
    fn build_version_upsert(&self, table: &Table, epoch: Id) -> Script;

    /// Changes nothing, and fails unless the server and the role can write `entry` in each way that the ledger does.
    fn build_write_check(&self, entry: &LedgerEntry) -> Script;

    /// Sets the row's hexadecimal `value` and renews its lifetime. If [`Database::defers_queries`], it inserts the
    /// row, and returns no row if another call has done so.
    ///
    /// [`Database::defers_queries`]: super::database::Database::defers_queries
    fn build_store(&self, entry: &LedgerEntry, settings: &Settings, value: &str) -> Script;

    /// Commits the row by itself, with no value. It does nothing if the row exists.
    fn build_lone_insert(&self, entry: &LedgerEntry) -> Script;

    /// Finds a committed row, once no failover could lose it. `is_in_transaction` says that the session is in the
    /// transaction of `Database::begin_status_sql`, whose commit must succeed before a row is trusted.
    fn look_up<'a>(
        &self,
        runner: StatementRunner<'a>,
        entry: &'a LedgerEntry,
        holder: LockHolder,
        is_in_transaction: bool,
    ) -> Reply<'a, Lookup>;

    /// Deletes one batch of the rows that have expired by both the server's clock and this machine's, and returns
    /// `<count> <cursor>`. It skips locked rows, which an orphan may hold, and may skip those before `cursor`.
    fn build_prune(&self, table: &Table, cursor: i64) -> Script;
}

/// Changes nothing, and fails unless the role may insert, update and delete.
pub(super) fn build_privilege_check(Table { name, .. }: &Table) -> String {
    // MySQL's `sql_safe_updates` requires a key in the condition.
    let no_row = format!("id = '{}' AND attempt < 0", Id(1));
    format!(
        "INSERT INTO {name} (id, attempt) SELECT id, attempt FROM {name} WHERE {no_row}; \
         UPDATE {name} SET asked = asked WHERE {no_row}; DELETE FROM {name} WHERE {no_row}"
    )
}
