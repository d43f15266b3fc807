//! The outbox on MySQL and MariaDB.

use super::table::{COMMIT, READ_COMMITTED, UNIX_EPOCH, allow_derived_table, build_script};
use super::transaction::MySql;
use crate::dialects::outbox::{ClaimClauses, OutboxDialect, OutboxTable};
use crate::dialects::table::{Id, Script, TableNames};

impl OutboxDialect for MySql {
    fn build_outbox_schema(&self, TableNames { name, .. }: &TableNames) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {name} (
    id char(32) PRIMARY KEY,
    name varchar(100) NOT NULL,
    payload mediumtext CHARACTER SET utf8mb4 NOT NULL,
    trace_context text NOT NULL,
    created_at datetime(6) NOT NULL,
    due_at datetime(6),
    started_at datetime(6),
    lease_id bigint,
    leased_until datetime(6),
    failure_count integer NOT NULL DEFAULT 0,
    crash_count integer NOT NULL DEFAULT 0,
    last_error text,
    version smallint,
    INDEX due (name, due_at)
) ENGINE = InnoDB, CHARACTER SET ascii COLLATE ascii_bin;"
        )
    }

    fn now(&self) -> &'static str {
        "utc_timestamp(6)"
    }

    fn unix_epoch(&self) -> &'static str {
        UNIX_EPOCH
    }

    fn add_micros(&self, time: &str, micros: i64) -> String {
        format!("timestampadd(MICROSECOND, {micros}, {time})")
    }

    fn to_unix_micros(&self, time: &str) -> String {
        format!("timestampdiff(MICROSECOND, {UNIX_EPOCH}, {time})")
    }

    /// The meaning of a backslash depends on `sql_mode`.
    fn join_fields(&self, fields: &[&str]) -> String {
        format!("cast(concat_ws(char(10 USING ascii), {}) AS char)", fields.join(", "))
    }

    fn ignore_duplicate(&self) -> &'static str {
        "ON DUPLICATE KEY UPDATE id = id"
    }

    fn format_update(&self, name: &str, ids: &[Id], assignments: &str, condition: &str) -> String {
        format!("{} {} SET {assignments} WHERE {condition}", allow_derived_table("UPDATE"), join_ids(name, ids))
    }

    fn format_delete(&self, name: &str, ids: &[Id], condition: &str) -> String {
        format!("{} {name} FROM {} WHERE {condition}", allow_derived_table("DELETE"), join_ids(name, ids))
    }

    /// At a higher level, gap locks would block producers. Autocommit may be off, so a query is committed too.
    fn apply_settings(&self, _: &OutboxTable, commands: &str, query: &str) -> Script {
        let statements = [commands, query].into_iter().filter(|statement| !statement.is_empty());
        let transactions: String =
            statements.map(|statement| format!("; {READ_COMMITTED}; {statement}; {COMMIT}")).collect();
        Script::new(format!("{COMMIT}{transactions}"), "")
    }

    fn build_pooled_query(&self, _: &OutboxTable, query: &str) -> Script {
        build_script(&format!("SET @retry_answer = ({query})"))
    }

    fn build_transaction_bounds(&self, _: &OutboxTable) -> [Option<Script>; 2] {
        [None, Some(Script::new(COMMIT, ""))]
    }

    fn count_change(&self, _: &OutboxTable, statement: &str) -> Script {
        build_script(&format!("{statement}; SET @retry_answer = cast(row_count() AS char)"))
    }

    /// There is no `UPDATE … RETURNING`, so a second statement finds the rows by their lease. The assignments of a
    /// joined UPDATE have no order, so the derived table computes the one that reads another's column.
    fn build_claim(&self, table @ OutboxTable { name, .. }: &OutboxTable, clauses: &ClaimClauses) -> Script {
        let ClaimClauses { range, is_free, order_and_limit, assignments, crash_count, lease_id, fields } = clauses;
        let due_rows = format!("FROM {name} FORCE INDEX (due) WHERE {range}");
        let batch = format!(
            "SELECT id AS batch_id, {crash_count} AS new_crash_count {due_rows} AND {is_free} {order_and_limit} FOR UPDATE SKIP LOCKED"
        );
        let update = format!(
            "{} {} SET {assignments}, crash_count = new_crash_count",
            allow_derived_table("UPDATE"),
            join_batch(name, &batch)
        );
        self.apply_settings(
            table,
            &update,
            &format!("SELECT {fields} {due_rows} AND lease_id = {lease_id} {order_and_limit}"),
        )
    }
}

/// With `id IN (…)`, even a forced index is scanned if the table is small, and the scan waits for each producer's
/// uncommitted row.
fn join_ids(name: &str, ids: &[Id]) -> String {
    let rows: Vec<_> = ids.iter().map(|id| format!("SELECT _ascii'{id}' COLLATE ascii_bin AS batch_id")).collect();
    join_batch(name, &rows.join(" UNION ALL "))
}

fn join_batch(name: &str, batch: &str) -> String {
    format!("({batch}) AS batch STRAIGHT_JOIN {name} FORCE INDEX (PRIMARY) ON id = batch_id")
}
