//! The outbox on PostgreSQL.

use super::transaction::Postgres;
use crate::dialects::outbox::{ClaimClauses, OutboxDialect, OutboxTable};
use crate::dialects::sql::join_statements;
use crate::dialects::table::{Id, Script, TableNames};

/// A claim that a crash undoes only repeats a delivery, so it need not wait for the disk. It does wait for a
/// synchronous standby, which may lack a message that is visible here.
const RELAX_DURABILITY: &str = "(SELECT set_config('synchronous_commit', 'off', true) \
     WHERE current_setting('synchronous_standby_names') = '')";

impl OutboxDialect for Postgres {
    /// A lease changes no indexed column, and the fill factor leaves room for the new row version on the same page. So
    /// a claim writes to no index.
    fn build_outbox_schema(&self, TableNames { name, index_name }: &TableNames) -> String {
        format!(
            "CREATE TABLE {name} (
    id uuid PRIMARY KEY,
    name text COLLATE \"C\" NOT NULL,
    payload text NOT NULL,
    trace_context text NOT NULL,
    created_at timestamptz NOT NULL,
    due_at timestamptz,
    started_at timestamptz,
    lease_id bigint,
    leased_until timestamptz,
    failure_count integer NOT NULL DEFAULT 0,
    crash_count integer NOT NULL DEFAULT 0,
    last_error text,
    version smallint
) WITH (fillfactor = 40);
CREATE INDEX {index_name} ON {name} (name, due_at);"
        )
    }

    fn now(&self) -> &'static str {
        "statement_timestamp()"
    }

    fn unix_epoch(&self) -> &'static str {
        "timestamptz 'epoch'"
    }

    fn add_micros(&self, time: &str, micros: i64) -> String {
        format!("{time} + interval '1 us' * float8 '{micros}'")
    }

    fn to_unix_micros(&self, time: &str) -> String {
        format!("(date_part('epoch', {time}) * 1e6)::int8")
    }

    /// A function takes at most 100 arguments.
    fn join_fields(&self, fields: &[&str]) -> String {
        let join = |fields: &[&str]| format!("concat_ws(E'\\n', {})", fields.join(", "));
        fields.chunks(99).map(join).collect::<Vec<_>>().join(" || E'\\n' || ")
    }

    fn format_placeholder(&self, number: u32) -> String {
        format!("${number}::text")
    }

    fn to_id(&self, text: &str) -> String {
        format!("{text}::uuid")
    }

    /// A list would be parsed and estimated one element at a time.
    fn match_ids(&self, ids: &[Id]) -> String {
        format!(
            "id = ANY ((SELECT '{{{}}}'::uuid[])::uuid[])",
            ids.iter().map(Id::to_string).collect::<Vec<_>>().join(",")
        )
    }

    fn apply_settings(&self, table: &OutboxTable, commands: &str, query: &str) -> Script {
        Script::new(join_statements(&build_settings(table), commands), query)
    }

    /// Some drivers prepare in a round trip of its own, and a pooler keeps a backend only for a transaction.
    fn build_transaction_bounds(&self, table: &OutboxTable) -> [Option<Script>; 2] {
        [format!("BEGIN; {}", build_settings(table)), "COMMIT".to_owned()]
            .map(|commands| Some(Script::new(commands, "")))
    }

    fn build_claim(&self, table @ OutboxTable { name, .. }: &OutboxTable, clauses: &ClaimClauses) -> Script {
        let ClaimClauses { range, is_free, order_and_limit, assignments, crash_count, fields, .. } = clauses;
        let batch =
            format!("SELECT id FROM {name} WHERE {range} AND {is_free} {order_and_limit} FOR UPDATE SKIP LOCKED");
        let update = format!(
            "UPDATE {name} SET {assignments}, crash_count = {crash_count} WHERE id = ANY (ARRAY({batch})) \
             RETURNING {RELAX_DURABILITY}, {fields}"
        );
        self.apply_settings(table, "", &update)
    }
}

/// At SERIALIZABLE, a claim could make producers fail. The table's size changes faster than its statistics, which
/// would lead the planner to scan or sort a whole backlog. The timeouts end a transaction whose client has gone.
fn build_settings(table: &OutboxTable) -> String {
    let role = table.role.as_ref().map_or_default(|role| format!("; SET LOCAL role = {role}"));
    format!(
        "SET TRANSACTION ISOLATION LEVEL read committed; SET LOCAL enable_seqscan = off; \
         SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off; SET LOCAL jit = off; \
         SET LOCAL lock_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '5s'{role}"
    )
}
