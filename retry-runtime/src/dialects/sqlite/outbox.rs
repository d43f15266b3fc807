//! The outbox on SQLite. Times are Unix microseconds, from a clock that counts milliseconds.

use super::table::build_index;
use super::transaction::Sqlite;
use crate::dialects::outbox::{ClaimClauses, OutboxDialect, OutboxTable};
use crate::dialects::table::{Script, TableNames};

impl OutboxDialect for Sqlite {
    fn build_outbox_schema(&self, names @ TableNames { name, .. }: &TableNames) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {name} (
    id text PRIMARY KEY,
    name text NOT NULL,
    payload text NOT NULL,
    trace_context text NOT NULL,
    created_at integer NOT NULL,
    due_at integer,
    started_at integer,
    lease_id integer,
    leased_until integer,
    failure_count integer NOT NULL DEFAULT 0,
    crash_count integer NOT NULL DEFAULT 0,
    last_error text,
    version integer
);
{}",
            build_index(names, "name, due_at")
        )
    }

    fn now(&self) -> &'static str {
        "(cast(round((julianday('now') - 2440587.5) * 86400000) AS integer) * 1000)"
    }

    fn unix_epoch(&self) -> &'static str {
        "0"
    }

    fn add_micros(&self, time: &str, micros: i64) -> String {
        format!("{time} + {micros}")
    }

    fn to_unix_micros(&self, time: &str) -> String {
        time.to_owned()
    }

    fn join_fields(&self, fields: &[&str]) -> String {
        fields.iter().map(|field| format!("cast({field} AS text)")).collect::<Vec<_>>().join(" || char(10) || ")
    }

    /// `octet_length` needs SQLite 3.43.
    fn payload_size(&self) -> &'static str {
        "length(cast(payload AS blob))"
    }

    fn apply_settings(&self, _: &OutboxTable, commands: &str, query: &str) -> Script {
        Script::new(commands, query)
    }

    fn build_transaction_bounds(&self, _: &OutboxTable) -> [Option<Script>; 2] {
        [None, None]
    }

    fn build_claim(&self, OutboxTable { name, .. }: &OutboxTable, clauses: &ClaimClauses) -> Script {
        let ClaimClauses { range, is_free, order_and_limit, assignments, crash_count, fields, .. } = clauses;
        let batch = format!("SELECT id FROM {name} WHERE {range} AND {is_free} {order_and_limit}");
        let update = format!("UPDATE {name} SET {assignments}, crash_count = {crash_count} WHERE id IN ({batch})");
        Script::new("", format!("{update} RETURNING {fields}"))
    }
}
