//! The ledger on PostgreSQL.
//!
//! A transaction that has inserted a key holds an advisory lock on it, so that a concurrent duplicate request fails at
//! once and does not occupy a connection.

use super::errors::{ROW_IS_TAKEN, SERVER_CHANGED};
use super::transaction_id::{HAS_FOREIGN_SERVERS, WAIT_FOR_STANDBY};
use crate::dialects::ledger::{
    FOREIGN_COMMIT, LedgerDialect, LedgerEntry, LedgerRow, LockHolder, Lookup, PRUNE_BATCH_SIZE, Table, VERSION,
    build_privilege_check,
};
use crate::dialects::restrictions::Restrictions;
use crate::dialects::session::{Reply, StatementRunner};
use crate::dialects::sql::{Isolation, Settings};
use crate::dialects::table::{Id, Script, TableNames, get_unix_time};

/// A setting that holds its own name until the attempt's transaction ends.
pub(super) const MARKER: &str = "retry.marker";

/// Identifies the server from one start to the next.
const SERVER_ID: &str = "(date_part('epoch', pg_postmaster_start_time()) * 1e6)::int8";

/// The version row's `xmin` changes when the row is copied, but not on a physical standby.
const EPOCH: &str = "md5(call_id::text || xmin)";

const ROW_FIELDS: &str = "concat(coalesce(call_id, id), ' ', attempt, ' ', request, ' ', encode(value, 'hex'))";

#[derive(Debug)]
pub(super) struct PostgresLedger;

impl LedgerDialect for PostgresLedger {
    fn build_schema(&self, TableNames { name, index_name }: &TableNames) -> String {
        format!(
            "CREATE TABLE {name} (
    id uuid PRIMARY KEY,
    attempt integer NOT NULL,
    asked integer,
    expires_at timestamptz,
    call_id uuid,
    request uuid,
    value bytea,
    version smallint
);
CREATE INDEX {index_name} ON {name} (expires_at);"
        )
    }

    fn build_identity_query(&self, Table { name, .. }: &Table) -> Script {
        let fields = format!("version, coalesce({EPOCH}, '-'), to_hex({SERVER_ID})");
        Script::new("", format!("SELECT concat_ws(' ', {fields}) FROM {name} WHERE id = '{}'", Id(0)))
    }

    fn build_version_upsert(&self, Table { name, .. }: &Table, epoch: Id) -> Script {
        let upsert = format!(
            "INSERT INTO {name} AS held (id, attempt, version, call_id) VALUES ('{}', 0, {VERSION}, '{epoch}') \
             ON CONFLICT (id) DO UPDATE SET call_id = excluded.call_id WHERE held.call_id IS NULL",
            Id(0)
        );
        Script::new(upsert, "")
    }

    fn build_write_check(&self, entry: &LedgerEntry) -> Script {
        Script::new(format!("{}; EXPLAIN {}", build_privilege_check(&entry.table), build_insert(entry, true)), "")
    }

    /// An `UPDATE` would read the index, and under SERIALIZABLE conflict with calls on neighbouring keys. If the body
    /// has ended the transaction, the row gets no value, which stops a repeated request from applying the work again.
    fn build_store(&self, entry: &LedgerEntry, settings: &Settings, value: &str) -> Script {
        let (inserted_value, updated_value) = match settings.has_markers() {
            true => (
                &*format!("CASE WHEN current_setting('{MARKER}', true) <> '' THEN decode($1::text, 'hex') END"),
                "excluded.value",
            ),
            false => ("NULL", "decode($1::text, 'hex')"),
        };
        let query = format!(
            "INSERT INTO {} AS held (id, attempt, expires_at, call_id, request, value) VALUES ($2::text::uuid, $3::text::int, \
             greatest(clock_timestamp() + $4::text::interval, to_timestamp($5::text::float8)), \
             nullif($6::text, $2::text)::uuid, nullif($7::text, '')::uuid, {inserted_value}) \
             ON CONFLICT (id) DO UPDATE SET value = {updated_value}, expires_at = excluded.expires_at \
             WHERE coalesce(held.call_id, held.id) = $6::text::uuid AND held.attempt = excluded.attempt RETURNING 'stored'::text",
            entry.table.name
        );
        let parameters = vec![
            value.to_owned(),
            entry.row_id().to_string(),
            entry.attempt_number.to_string(),
            format!("{} s", entry.lifetime.as_secs()),
            entry.min_expiry().as_secs().to_string(),
            entry.call_id.to_string(),
            entry.digests.map_or_default(|digests| digests.request.to_string()),
        ];
        Script { commands: String::new(), query, parameters }
    }

    fn build_lone_insert(&self, entry: &LedgerEntry) -> Script {
        Script::new(format!("{} ON CONFLICT DO NOTHING", build_insert(entry, false)), "")
    }

    /// The lock is tested first, so that the query's snapshot includes the commit that released it.
    fn look_up<'a>(
        &self,
        mut runner: StatementRunner<'a>,
        entry: &'a LedgerEntry,
        holder: LockHolder,
        is_in_transaction: bool,
    ) -> Reply<'a, Lookup> {
        let (table @ Table { name, .. }, row_id) = (&*entry.table, entry.row_id());
        let lock_key = if let LockHolder::Session(key) = holder { key } else { to_row_lock_key(entry) };
        // At SERIALIZABLE, a lookup could make other calls fail.
        let isolation = if is_in_transaction { "" } else { "SET TRANSACTION ISOLATION LEVEL read committed; " };
        let commands = format!("{isolation}{}", build_settings(table));
        let lookup = Script::new(
            format!(
                "{commands}, set_config('retry.is_unlocked', pg_try_advisory_xact_lock_shared({lock_key})::text, true)"
            ),
            format!(
                "SELECT CASE WHEN current_setting('transaction_read_only') = 'on' THEN 'read_only' \
                 WHEN id IS NOT NULL AND current_setting('synchronous_standby_names') <> '' THEN 'unconfirmed' \
                 WHEN id IS NOT NULL THEN 'found ' || {ROW_FIELDS} \
                 WHEN current_setting('retry.is_unlocked') = 'false' THEN 'locked' \
                 WHEN row_security_active(to_regclass($name${name}$name$)) THEN 'hidden' WHEN {HAS_FOREIGN_SERVERS} THEN 'foreign' \
                 ELSE concat_ws(' ', 'absent', coalesce((SELECT {EPOCH} FROM {name} WHERE id = '{}'), '-'), \
                 to_hex({SERVER_ID}), date_part('epoch', now())::int8) END \
                 FROM (SELECT) AS one_row LEFT JOIN {name} ON id = '{row_id}'",
                Id(0)
            ),
        );
        // This write's commit waits for the synchronous standby, which then has all earlier commits.
        let confirmation = Script::new(
            commands,
            format!(
                "UPDATE {name} SET asked = coalesce(asked, 0) + 1 WHERE id = '{row_id}' AND {WAIT_FOR_STANDBY} <> '' \
                 RETURNING 'found ' || {ROW_FIELDS}"
            ),
        );
        Box::pin(async move {
            let mut row = runner.fetch_row(lookup.as_sql()).await?;
            if row == "unconfirmed" {
                row = runner.fetch_replicated_row(confirmation.as_sql()).await?;
            }
            Ok(match row.split_once(' ').unwrap_or((&row, "")) {
                ("found", fields) if let Some(row) = LedgerRow::parse(fields) => Lookup::Found(row),
                ("absent", fields) => Lookup::parse_absent(fields),
                ("hidden", _) => Lookup::Unverifiable("row-level security may hide the ledger's row"),
                ("foreign", _) => Lookup::Unverifiable(FOREIGN_COMMIT),
                ("read_only", _) => Lookup::ReadOnlyServer,
                _ => Lookup::Locked,
            })
        })
    }

    /// Deleted rows stay in the index while an old snapshot exists, so each batch starts where the last one ended.
    fn build_prune(&self, table @ Table { name, .. }: &Table, cursor: i64) -> Script {
        let batch = format!(
            "SELECT id FROM {name} WHERE expires_at >= to_timestamp({cursor} / 1e6) AND expires_at < least(now(), to_timestamp({})) \
             ORDER BY expires_at LIMIT {PRUNE_BATCH_SIZE} FOR UPDATE SKIP LOCKED",
            get_unix_time().as_secs()
        );
        let query = format!(
            "WITH pruned AS (DELETE FROM {name} WHERE id = ANY (ARRAY({batch})) RETURNING expires_at) \
             SELECT concat_ws(' ', count(*), (date_part('epoch', max(expires_at)) * 1e6)::int8 - 1) FROM pruned"
        );
        Script::new(build_settings(table), query)
    }
}

pub(super) fn defers_queries(settings: &Settings) -> bool {
    settings.restrictions.contains(Restrictions::NO_EARLY_QUERY)
        || settings.isolation.is_some_and(|level| level != Isolation::ReadCommitted)
}

/// Inserts the row. With `has_checks`, it fails on another server, or if a concurrent request has the key.
pub(super) fn build_insert(entry: &LedgerEntry, has_checks: bool) -> String {
    let (columns, values) = entry.format_key_columns();
    let is_taken = entry.digests.map(|_| format!("NOT pg_try_advisory_xact_lock({})", to_row_lock_key(entry)));
    let attempt = if has_checks { build_checked_attempt(entry, is_taken) } else { entry.attempt_number.to_string() };
    format!(
        "INSERT INTO {} (id, attempt, expires_at{columns}) \
         VALUES ('{}', {attempt}, greatest(now() + interval '{} s', to_timestamp({})){values})",
        entry.table.name,
        entry.row_id(),
        entry.lifetime.as_secs(),
        entry.min_expiry().as_secs(),
    )
}

/// The body may have changed the role, and its deferred triggers must run under that one.
pub(super) fn build_insert_as_pool_role(entry: &LedgerEntry) -> String {
    format!(
        "SELECT set_config('retry.body_role', current_setting('role'), true), set_config('role', {}, true); {}; \
         SELECT set_config('role', current_setting('retry.body_role'), true)",
        entry.table.role.as_deref().unwrap_or("'none'"),
        build_insert(entry, false)
    )
}

/// An extra column for a query before the body, which fails where an insert would.
pub(super) fn build_precheck(entry: &LedgerEntry) -> String {
    let is_taken = entry.may_exist().then(|| {
        let (lock_key, name, id) = (to_row_lock_key(entry), &entry.table.name, entry.row_id());
        format!("NOT pg_try_advisory_xact_lock_shared({lock_key}) OR EXISTS (SELECT FROM {name} WHERE id = '{id}')")
    });
    format!(", {}", build_checked_attempt(entry, is_taken))
}

pub(super) fn build_absence_condition(entry: &LedgerEntry) -> String {
    let LedgerEntry { table, call_id, attempt_number, .. } = entry;
    let is_own = format!("coalesce(call_id, id) = '{call_id}' AND attempt = {attempt_number}");
    format!("NOT EXISTS (SELECT FROM {} WHERE id = '{}' AND {is_own})", table.name, entry.row_id())
}

/// An expression for the attempt's number, which fails on another server or if `is_taken` holds.
fn build_checked_attempt(entry: &LedgerEntry, is_taken: Option<String>) -> String {
    let has_server_changed = entry.identity.server.map(|server| format!("{SERVER_ID} <> {}", server.0));
    let cases: String = [(has_server_changed, SERVER_CHANGED), (is_taken, ROW_IS_TAKEN)]
        .into_iter()
        .filter_map(|(condition, error)| Some(format!("WHEN {} THEN length(current_setting('{error}')) ", condition?)))
        .collect();
    if cases.is_empty() {
        entry.attempt_number.to_string()
    } else {
        format!("CASE {cases}ELSE {} END", entry.attempt_number)
    }
}

/// Mixes in the table's name, so that equal keys in two tables do not block each other. The default table adds
/// nothing, so that its locks match those of a 0.2 process.
fn to_row_lock_key(entry: &LedgerEntry) -> u64 {
    let hash = |name: &str| name.bytes().fold(0_u64, |hash, byte| hash.wrapping_mul(257).wrapping_add(byte.into()));
    (entry.row_id().0 as u64 ^ hash(&entry.table.name) ^ hash("public.retry_ledger")) & i64::MAX as u64
}

/// Switches to the pool's role. The timeout releases the transaction's locks if the connection breaks before COMMIT.
fn build_settings(table: &Table) -> String {
    let role = table.role.as_ref().map_or_default(|role| format!(", set_config('role', {role}, true)"));
    format!("SELECT set_config('idle_in_transaction_session_timeout', '5s', true){role}")
}
