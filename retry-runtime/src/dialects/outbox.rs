//! The outbox's statements. `docs/outbox.md` specifies the table's columns, which are a stored format.
//!
//! Most statements have no parameters, so that they take one round trip and work behind any pooler. Their literals are
//! numbers, IDs and validated message names. A payload or an error's text is only ever a parameter.

use std::time::Duration;

use super::database::Database;
use super::table::{Id, Script, TableNames};

pub(crate) const VERSION: u32 = 1;

/// From this `crash_count`, a claim no longer increments it. The worker does, just before it starts the handler.
pub(crate) const SUSPECT_CRASH_COUNT: u32 = 2;

/// A claim leaves out a larger payload, which bounds the memory of prefetched messages.
const MAX_PREFETCHED_BYTES: usize = 16 << 10;

/// The parts of the outbox's SQL that differ between databases.
pub(crate) trait OutboxDialect: Sync {
    fn build_outbox_schema(&self, names: &TableNames) -> String;

    /// The server's time at the start of the statement.
    fn now(&self) -> &'static str;

    fn unix_epoch(&self) -> &'static str;

    fn add_micros(&self, time: &str, micros: i64) -> String;

    fn to_unix_micros(&self, time: &str) -> String;

    /// Joins expressions that are not NULL into one text, with newlines between them.
    fn join_fields(&self, fields: &[&str]) -> String;

    /// The size of the column `payload` in bytes.
    fn payload_size(&self) -> &'static str {
        "octet_length(payload)"
    }

    /// The placeholder of a text parameter. They are numbered from 1, in the order in which they appear.
    fn format_placeholder(&self, _number: u32) -> String {
        "?".to_owned()
    }

    /// Converts a text expression to the type of the column `id`.
    fn to_id(&self, text: &str) -> String {
        text.to_owned()
    }

    /// The clause that makes an INSERT skip an existing row.
    fn ignore_duplicate(&self) -> &'static str {
        "ON CONFLICT DO NOTHING"
    }

    fn match_ids(&self, ids: &[Id]) -> String {
        format!("id IN ({})", ids.iter().map(|id| format!("'{id}'")).collect::<Vec<_>>().join(","))
    }

    /// Updates those of the rows `ids` that match `condition`, and waits for the lock of no other row.
    fn format_update(&self, name: &str, ids: &[Id], assignments: &str, condition: &str) -> String {
        format!("UPDATE {name} SET {assignments} WHERE {} AND {condition}", self.match_ids(ids))
    }

    /// Like [`format_update`](Self::format_update).
    fn format_delete(&self, name: &str, ids: &[Id], condition: &str) -> String {
        format!("DELETE FROM {name} WHERE {} AND {condition}", self.match_ids(ids))
    }

    /// Runs `commands` and then `query`, either of which may be empty, with the settings that they need.
    fn apply_settings(&self, table: &OutboxTable, commands: &str, query: &str) -> Script;

    /// Runs a `query` of at most one row on a pooled connection.
    fn build_pooled_query(&self, table: &OutboxTable, query: &str) -> Script {
        self.apply_settings(table, "", query)
    }

    /// The commands to send before and after a statement that has parameters.
    fn build_transaction_bounds(&self, table: &OutboxTable) -> [Option<Script>; 2];

    /// Returns `1` if the UPDATE or DELETE `statement` changes a row.
    fn count_change(&self, table: &OutboxTable, statement: &str) -> Script {
        self.apply_settings(table, "", &format!("{statement} RETURNING '1'"))
    }

    /// Leases the selected rows without waiting for a locked one, and returns their fields.
    fn build_claim(&self, table: &OutboxTable, clauses: &ClaimClauses) -> Script;
}

/// The parts of a claim that are the same on every database.
pub(crate) struct ClaimClauses {
    /// Matches the due rows, leased or not.
    pub(super) range: String,
    pub(super) is_free: String,
    pub(super) order_and_limit: String,
    /// All assignments except that of `crash_count`.
    pub(super) assignments: String,
    /// The new `crash_count`, in terms of the row before the claim.
    pub(super) crash_count: String,
    pub(super) lease_id: i64,
    pub(super) fields: String,
}

/// One claim's hold on one message.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Lease {
    pub(crate) message_id: Id,
    /// Random for each claim. A worker that has lost the lease can no longer update the row.
    pub(crate) id: i64,
}

/// One outbox's table.
pub(crate) struct OutboxTable {
    pub(crate) database: &'static dyn Database,
    /// Quoted for use in SQL.
    pub(crate) name: String,
    /// The pool's role as a SQL literal. A dedicated connection skips the pool hook that may have set it.
    pub(crate) role: Option<String>,
}

impl OutboxTable {
    /// Returns the version, or no text if the version row is missing.
    pub(crate) fn build_version_query(&self) -> Script {
        let version = self.database.join_fields(&["coalesce(version, 0)"]);
        self.database.build_pooled_query(self, &format!("SELECT {version} FROM {} WHERE id = '{}'", self.name, Id(0)))
    }

    /// Also fails if a column is missing.
    pub(crate) fn build_version_insert(&self) -> Script {
        self.build_command(&format!(
            "INSERT INTO {} (id, name, payload, trace_context, created_at, due_at, started_at, lease_id, leased_until, \
             failure_count, crash_count, last_error, version) \
             VALUES ('{}', '', '', '', {}, NULL, NULL, NULL, NULL, 0, 0, NULL, {VERSION}) {}",
            self.name,
            Id(0),
            self.database.now(),
            self.database.ignore_duplicate()
        ))
    }

    /// Changes nothing, and fails unless the server and the role can claim and delete.
    pub(crate) fn build_worker_checks(&self) -> [Script; 2] {
        [self.build_claim("", 0, 1, 0, Duration::ZERO), self.build_command(&self.format_empty_delete())]
    }

    /// Its parameters are the ID, the name, the payload and the trace context.
    pub(crate) fn build_insert(&self) -> String {
        let [id, name, payload, trace_context] = [1, 2, 3, 4].map(|number| self.database.format_placeholder(number));
        let (values, now) =
            (format!("{}, {name}, {payload}, {trace_context}", self.database.to_id(&id)), self.database.now());
        let columns = "id, name, payload, trace_context, created_at, due_at";
        format!("INSERT INTO {} ({columns}) VALUES ({values}, {now}, {now})", self.name)
    }

    /// Returns the server's time, and then for each name the earliest `due_at` of a row without a lease, or -1.
    pub(crate) fn build_poll(&self, message_names: &[&str]) -> Script {
        let (database, is_free) = (self.database, self.format_is_free());
        let earliest_times = message_names.iter().map(|message_name| {
            format!(
                "coalesce((SELECT {} FROM {} WHERE name = '{message_name}' AND due_at IS NOT NULL AND {is_free} \
                 ORDER BY due_at LIMIT 1), -1)",
                database.to_unix_micros("due_at"),
                self.name
            )
        });
        let fields: Vec<_> = [database.to_unix_micros(database.now())].into_iter().chain(earliest_times).collect();
        let query = format!("SELECT {}", database.join_fields(&fields.iter().map(String::as_str).collect::<Vec<_>>()));
        // A demoted primary refuses the DELETE. It would answer the query alone, and never have a new message.
        let delete = self.format_empty_delete();
        database.apply_settings(self, if database.is_embedded() { "" } else { &delete }, &query)
    }

    /// Leases up to `limit` due messages from the Unix time `cursor` on, and returns a [`ClaimedRow`] for each.
    pub(crate) fn build_claim(&self, name: &str, cursor: i64, limit: usize, lease_id: i64, lease: Duration) -> Script {
        let (database, now) = (self.database, self.database.now());
        let (start, due_at) = (database.add_micros(database.unix_epoch(), cursor), database.to_unix_micros("due_at"));
        let age = format!("{} - {}", database.to_unix_micros(now), database.to_unix_micros("started_at"));
        let payload =
            format!("CASE WHEN {} > {MAX_PREFETCHED_BYTES} THEN '' ELSE payload END", database.payload_size());
        let clauses = ClaimClauses {
            range: format!("name = '{name}' AND due_at BETWEEN {start} AND {now}"),
            is_free: self.format_is_free(),
            order_and_limit: format!("ORDER BY due_at LIMIT {limit}"),
            assignments: format!(
                "lease_id = {lease_id}, leased_until = {}, started_at = coalesce(started_at, {now})",
                self.format_time_after(lease)
            ),
            crash_count: format!(
                "crash_count + CASE WHEN lease_id IS NOT NULL AND crash_count < {SUSPECT_CRASH_COUNT} THEN 1 ELSE 0 END"
            ),
            lease_id,
            fields: database.join_fields(&[
                "id",
                &due_at,
                &age,
                "failure_count",
                "crash_count",
                "trace_context",
                &payload,
            ]),
        };
        database.build_claim(self, &clauses)
    }

    pub(crate) fn build_payload_query(&self, id: Id) -> Script {
        self.build_query(&format!(
            "SELECT {} FROM {} WHERE id = '{id}'",
            self.database.join_fields(&["payload"]),
            self.name
        ))
    }

    pub(crate) fn build_renewal(&self, leases: &[Lease], duration: Duration) -> Script {
        self.build_command(&self.format_update(leases, &format!("leased_until = {}", self.format_time_after(duration))))
    }

    /// Frees messages whose handlers never started.
    pub(crate) fn build_release(&self, leases: &[Lease]) -> Script {
        let started_at = "CASE WHEN failure_count + crash_count > 0 THEN started_at END";
        self.build_command(&self.format_update(leases, &format!("{NO_LEASE}, started_at = {started_at}")))
    }

    pub(crate) fn build_crash_count_update(&self, lease: Lease, crash_count: u32) -> Script {
        self.build_command(&self.format_update(&[lease], &format!("crash_count = {crash_count}")))
    }

    /// Deletes delivered messages, whichever worker holds them by now.
    pub(crate) fn build_delete(&self, leases: &[Lease]) -> Script {
        self.build_command(&self.database.format_delete(&self.name, &list_message_ids(leases), "true"))
    }

    /// Schedules a retry after `delay`, or without one makes a dead letter. An empty `error` keeps the earlier one.
    pub(crate) fn build_failure(
        &self,
        lease: Lease,
        counts: Counts,
        delay: Option<Duration>,
        error: String,
    ) -> Vec<Script> {
        let Counts { failure_count, crash_count } = counts;
        let due_at = delay.map_or("NULL".to_owned(), |delay| self.format_time_after(delay));
        let assignments = format!(
            "{NO_LEASE}, due_at = {due_at}, failure_count = {failure_count}, crash_count = {crash_count}, last_error = coalesce(nullif({}, ''), last_error)",
            self.database.format_placeholder(1)
        );
        let update = Script { parameters: vec![error], ..Script::new("", self.format_update(&[lease], &assignments)) };
        let [begin, commit] = self.database.build_transaction_bounds(self);
        [begin, Some(update), commit].into_iter().flatten().collect()
    }

    /// Returns the number of waiting messages, the age of the oldest in microseconds, and the number of dead letters.
    pub(crate) fn build_statistics(&self) -> Script {
        let database = self.database;
        let oldest = database.to_unix_micros("min(CASE WHEN due_at IS NOT NULL THEN created_at END)");
        let age = format!("coalesce({} - {oldest}, 0)", database.to_unix_micros(database.now()));
        let fields = database.join_fields(&["count(due_at)", &age, "count(*) - count(due_at)"]);
        self.build_query(&format!("SELECT {fields} FROM {} WHERE version IS NULL", self.name))
    }

    /// Returns the ID, name, creation time, number of attempts, error and payload of the oldest dead letters.
    pub(crate) fn build_dead_letter_query(&self, limit: u32) -> Script {
        let (created_at, error) = (self.database.to_unix_micros("created_at"), "coalesce(last_error, '')");
        let fields =
            self.database.join_fields(&["id", "name", &created_at, "failure_count + crash_count", error, "payload"]);
        self.build_query(&format!(
            "SELECT {fields} FROM {} WHERE {IS_DEAD_LETTER} ORDER BY id LIMIT {limit}",
            self.name
        ))
    }

    pub(crate) fn build_dead_letter_retry(&self, id: Id) -> Script {
        let assignments = format!(
            "due_at = {}, started_at = NULL, failure_count = 0, crash_count = 0, last_error = NULL",
            self.database.now()
        );
        self.database.count_change(self, &self.database.format_update(&self.name, &[id], &assignments, IS_DEAD_LETTER))
    }

    pub(crate) fn build_dead_letter_delete(&self, id: Id) -> Script {
        self.database.count_change(self, &self.database.format_delete(&self.name, &[id], IS_DEAD_LETTER))
    }

    fn build_command(&self, command: &str) -> Script {
        self.database.apply_settings(self, command, "")
    }

    fn build_query(&self, query: &str) -> Script {
        self.database.apply_settings(self, "", query)
    }

    fn format_update(&self, leases: &[Lease], assignments: &str) -> String {
        let mut lease_ids: Vec<_> = leases.iter().map(|lease| lease.id.to_string()).collect();
        lease_ids.dedup();
        let is_held = format!("lease_id IN ({})", lease_ids.join(", "));
        self.database.format_update(&self.name, &list_message_ids(leases), assignments, &is_held)
    }

    /// No row has the ID 1.
    fn format_empty_delete(&self) -> String {
        self.database.format_delete(&self.name, &[Id(1)], "true")
    }

    fn format_is_free(&self) -> String {
        format!("(leased_until IS NULL OR leased_until < {})", self.database.now())
    }

    fn format_time_after(&self, duration: Duration) -> String {
        self.database.add_micros(self.database.now(), duration.as_micros() as i64)
    }
}

const NO_LEASE: &str = "lease_id = NULL, leased_until = NULL";

const IS_DEAD_LETTER: &str = "due_at IS NULL AND version IS NULL";

/// Sorted, so that two statements lock their rows in the same order.
fn list_message_ids(leases: &[Lease]) -> Vec<Id> {
    let mut ids: Vec<_> = leases.iter().map(|lease| lease.message_id).collect();
    ids.sort_unstable();
    ids
}

/// How a message's earlier attempts ended.
#[derive(Clone, Copy)]
pub(crate) struct Counts {
    /// The handler returned an error, panicked or timed out.
    pub(crate) failure_count: u32,
    /// The lease expired.
    pub(crate) crash_count: u32,
}

/// A message that a claim has leased.
pub(crate) struct ClaimedRow {
    pub(crate) id: Id,
    /// In Unix microseconds, by the server's clock.
    pub(crate) due_at: i64,
    /// The time since its first attempt.
    pub(crate) age: Duration,
    pub(crate) counts: Counts,
    pub(crate) trace_context: Option<String>,
    /// Empty if it is too large to prefetch.
    pub(crate) payload: String,
}

impl ClaimedRow {
    pub(crate) fn parse(row: &str) -> Option<Self> {
        let mut fields = row.splitn(7, '\n');
        Some(Self {
            id: Id::parse(fields.next()?)?,
            due_at: fields.next()?.parse().ok()?,
            age: parse_micros(fields.next()?)?,
            counts: Counts { failure_count: fields.next()?.parse().ok()?, crash_count: fields.next()?.parse().ok()? },
            trace_context: Some(fields.next()?.to_owned()).filter(|context| !context.is_empty()),
            payload: fields.next()?.to_owned(),
        })
    }
}

/// A negative number, from a clock that was set back, is read as zero.
pub(crate) fn parse_micros(field: &str) -> Option<Duration> {
    Some(Duration::from_micros(field.parse::<i64>().ok()?.try_into().unwrap_or(0)))
}
