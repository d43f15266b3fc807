//! Opens a ledger's table, creates it if necessary, and checks that the role and the server can use it.

use std::sync::Arc;
use std::time::Duration;

use crate::core::lock;
use crate::dialects::database::Database;
use crate::dialects::ledger::{LedgerEntry, LockHolder, Table, TableIdentity, VERSION};
use crate::dialects::session::{StatementError, StatementRunner};
use crate::dialects::table::Id;
use crate::table::error::LedgerError;
use crate::table::name::TableName;
use crate::table::open::TableOpener;

/// The error's source is a [`LedgerError`].
pub(super) async fn open_table(
    mut runner: StatementRunner<'_>,
    database: &'static dyn Database,
    name: &TableName,
    retention: Duration,
) -> Result<Arc<Table>, StatementError> {
    let (dialect, names) = (database.ledger(), name.quote(database));
    let mut table = Table { dialect, name: names.name.clone(), role: None, retention, identity: Default::default() };
    let opener = TableOpener::<LedgerError>::new(database, &names.name);
    opener.create_if_missing(&mut runner, &dialect.build_identity_query(&table), &dialect.build_schema(&names)).await?;
    let version = refresh_identity(runner.reborrow(), &table).await;
    opener.check_version(version.map_err(|error| opener.explain_refusal(error, "read"))?, VERSION)?;
    (table.name, table.role) = opener.query_name_and_role(&mut runner).await?;

    let (table, zero) = (Arc::new(table), Duration::ZERO);
    let identity = *lock(&table.identity);
    let entry = LedgerEntry {
        table,
        call_id: Id(1),
        digests: None,
        attempt_number: 1,
        lifetime: zero,
        write_time: zero,
        identity,
    };
    runner
        .run(dialect.build_write_check(&entry).as_sql())
        .await
        .map_err(|error| opener.explain_refusal(error, "write"))?;
    if let Err(error) = dialect.look_up(runner.reborrow(), &entry, LockHolder::Any, true).await {
        return Err(opener.explain_refusal(error, "look up"));
    }
    // A cursor in the year 2255 matches no row.
    let prune = dialect.build_prune(&entry.table, 1 << 53);
    runner.run(prune.as_sql()).await.map_err(|error| opener.explain_refusal(error, "prune"))?;
    Ok(entry.table)
}

/// Reads the table's identity, first writing the version row or its epoch if that is missing. Returns the version.
pub(super) async fn refresh_identity(mut runner: StatementRunner<'_>, table: &Table) -> Result<u32, StatementError> {
    let query = table.dialect.build_identity_query(table);
    let parse_row = |row: String| {
        let fields = &mut row.split(' ');
        Some((fields.next()?.parse::<u32>().ok()?, TableIdentity::parse(fields)?))
    };
    let mut row = parse_row(runner.fetch_row(query.as_sql()).await?);
    if row.is_none_or(|(version, identity)| version == VERSION && identity.epoch.is_none()) {
        // The upsert conflicts with a concurrent one above READ COMMITTED, which has then written the row.
        let upsert = runner.run(table.dialect.build_version_upsert(table, Id::generate()).as_sql()).await;
        upsert.map(drop).or_else(|error| error.is_conflict().ok_or(error))?;
        row = parse_row(runner.fetch_row(query.as_sql()).await?);
    }
    let (version, identity) =
        row.ok_or_else(|| StatementError::other("the ledger's version row is hidden or has no version"))?;
    *lock(&table.identity) = identity;
    Ok(version)
}
