//! The ledger on SQLite. Values stay in hexadecimal, which only recent versions could decode.

use super::table::build_index;
use crate::dialects::ledger::{
    LedgerDialect, LedgerEntry, LedgerRow, LockHolder, Lookup, PRUNE_BATCH_SIZE, Table, VERSION, build_privilege_check,
};
use crate::dialects::session::{Reply, StatementRunner};
use crate::dialects::sql::{Settings, Sql};
use crate::dialects::table::{Id, Script, TableNames};

#[derive(Debug)]
pub(super) struct SqliteLedger;

impl LedgerDialect for SqliteLedger {
    /// SQLite loses no reply, so only keys need rows.
    fn records_every_call(&self) -> bool {
        false
    }

    fn build_schema(&self, names @ TableNames { name, .. }: &TableNames) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {name} (
    id text PRIMARY KEY,
    attempt integer NOT NULL,
    asked integer,
    expires_at text,
    call_id text,
    request text,
    value text,
    version integer
);
{}",
            build_index(names, "expires_at")
        )
    }

    fn build_identity_query(&self, Table { name, .. }: &Table) -> Script {
        Script::new(
            "",
            format!("SELECT version || ' ' || coalesce(call_id, '-') || ' -' FROM {name} WHERE id = '{}'", Id(0)),
        )
    }

    fn build_version_upsert(&self, Table { name, .. }: &Table, epoch: Id) -> Script {
        let upsert = format!(
            "INSERT INTO {name} (id, attempt, version, call_id) VALUES ('{}', 0, {VERSION}, '{epoch}') \
             ON CONFLICT (id) DO UPDATE SET call_id = excluded.call_id WHERE call_id IS NULL",
            Id(0)
        );
        Script::new(upsert, "")
    }

    fn build_write_check(&self, entry: &LedgerEntry) -> Script {
        Script::new(build_privilege_check(&entry.table), "")
    }

    /// If an error rolled the transaction back, the body's later writes have committed one by one. The upsert then
    /// inserts a row without a value, which stops a repeated request from applying them again.
    fn build_store(&self, entry: &LedgerEntry, _: &Settings, value: &str) -> Script {
        let (name, expiry) = (&entry.table.name, build_expiry(entry));
        let query = format!(
            "INSERT INTO {name} (id, attempt, expires_at, call_id, request) VALUES (?2, 0, {expiry}, ?3, ?4) \
             ON CONFLICT (id) DO UPDATE SET value = ?1, expires_at = excluded.expires_at WHERE call_id = ?3"
        );
        let ids = [entry.row_id(), entry.call_id, entry.digests.map_or(Id(0), |digests| digests.request)];
        let parameters = [value.to_owned()].into_iter().chain(ids.map(|id| id.to_string())).collect();
        Script { commands: String::new(), query, parameters }
    }

    fn build_lone_insert(&self, entry: &LedgerEntry) -> Script {
        Script::new(format!("{} ON CONFLICT DO NOTHING", build_insert(entry)), "")
    }

    fn look_up<'a>(
        &self,
        mut runner: StatementRunner<'a>,
        entry: &'a LedgerEntry,
        _: LockHolder,
        _: bool,
    ) -> Reply<'a, Lookup> {
        let (name, id) = (&entry.table.name, entry.row_id());
        let query = format!(
            "SELECT call_id || ' ' || attempt || ' ' || request || ' ' || coalesce(value, '') FROM {name} WHERE id = '{id}'"
        );
        Box::pin(async move {
            let row = LedgerRow::parse(&runner.fetch_row(Sql::query(&query)).await?);
            Ok(row.map_or(Lookup::Absent(entry.identity, entry.write_time), Lookup::Found))
        })
    }

    fn build_prune(&self, Table { name, .. }: &Table, _: i64) -> Script {
        let batch = format!("SELECT id FROM {name} WHERE expires_at < datetime('now') LIMIT {PRUNE_BATCH_SIZE}");
        Script::new(format!("DELETE FROM {name} WHERE id IN ({batch})"), "SELECT cast(changes() AS text)")
    }
}

pub(super) fn build_insert(entry: &LedgerEntry) -> String {
    let (columns, values) = entry.format_key_columns();
    let (name, id, attempt, expiry) = (&entry.table.name, entry.row_id(), entry.attempt_number, build_expiry(entry));
    format!("INSERT INTO {name} (id, attempt, expires_at{columns}) VALUES ('{id}', {attempt}, {expiry}{values})")
}

fn build_expiry(entry: &LedgerEntry) -> String {
    format!("datetime('now', '+{} seconds')", entry.lifetime.as_secs())
}
