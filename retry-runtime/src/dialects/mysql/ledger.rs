//! The ledger on MySQL and MariaDB. An extra column, `session`, holds the ID of the connection that inserted the row.

use super::sessions::format_lock_name;
use super::table::{COMMIT, READ_COMMITTED, UNIX_EPOCH, allow_derived_table, build_script};
use crate::dialects::ledger::{
    LedgerDialect, LedgerEntry, LedgerRow, LockHolder, Lookup, PRUNE_BATCH_SIZE, Table, VERSION, build_privilege_check,
};
use crate::dialects::session::{Reply, StatementRunner};
use crate::dialects::sql::Settings;
use crate::dialects::table::{Id, Script, TableNames, get_unix_time};

/// Identifies the server across restarts.
const SERVER_ID: &str = "hex(crc32(concat_ws(' ', @@hostname, @@port, @@server_id, @@datadir)))";

#[derive(Debug)]
pub(super) struct MySqlLedger;

impl LedgerDialect for MySqlLedger {
    fn build_schema(&self, TableNames { name, .. }: &TableNames) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS {name} (
    id char(32) PRIMARY KEY,
    attempt integer NOT NULL,
    asked integer,
    expires_at datetime,
    call_id char(32),
    request char(32),
    value mediumblob,
    version smallint,
    session bigint unsigned,
    INDEX (expires_at)
) ENGINE = InnoDB, CHARACTER SET ascii;"
        )
    }

    fn build_identity_query(&self, Table { name, .. }: &Table) -> Script {
        build_script(&format!(
            "SET @retry_answer = (SELECT concat_ws(' ', version, coalesce(call_id, '-'), {SERVER_ID}) FROM {name} WHERE id = '{}')",
            Id(0)
        ))
    }

    fn build_version_upsert(&self, Table { name, .. }: &Table, epoch: Id) -> Script {
        build_script(&format!(
            "INSERT INTO {name} (id, attempt, version, call_id) VALUES ('{}', 0, {VERSION}, '{epoch}') \
             ON DUPLICATE KEY UPDATE call_id = coalesce(call_id, '{epoch}')",
            Id(0)
        ))
    }

    fn build_write_check(&self, entry: &LedgerEntry) -> Script {
        build_script(&build_privilege_check(&entry.table))
    }

    /// The savepoint shows whether the row was rolled back.
    fn build_store(&self, entry: &LedgerEntry, _: &Settings, value: &str) -> Script {
        let query = format!(
            "UPDATE {} SET value = unhex(?), expires_at = {} \
             WHERE id = convert(? USING ascii) AND coalesce(call_id, id) = convert(? USING ascii)",
            entry.table.name,
            build_expiry(entry, "cast(? AS unsigned)")
        );
        let min_expiry = entry.min_expiry().as_secs().to_string();
        let parameters = vec![value.to_owned(), min_expiry, entry.row_id().to_string(), entry.call_id.to_string()];
        Script { commands: String::new(), query, parameters }
    }

    fn build_lone_insert(&self, entry: &LedgerEntry) -> Script {
        build_script(&format!(
            "{} ON DUPLICATE KEY UPDATE id = id",
            format_insert(entry, &entry.attempt_number.to_string())
        ))
    }

    /// A failed insert keeps a shared lock on the row, indefinitely if its connection then breaks. So this does not
    /// lock the row, and inserts an expired one to wait for a semi-synchronous replica. A read-only server refuses
    /// that statement even when it inserts nothing.
    fn look_up<'a>(
        &self,
        mut runner: StatementRunner<'a>,
        entry: &'a LedgerEntry,
        holder: LockHolder,
        _: bool,
    ) -> Reply<'a, Lookup> {
        let (name, id) = (&entry.table.name, entry.row_id());
        let session_lock = if let LockHolder::Session(key) = holder {
            format!("is_used_lock({})", format_lock_name(key))
        } else {
            "NULL".to_owned()
        };
        let fields = "'found', coalesce(call_id, id), attempt, coalesce(request, '-'), coalesce(hex(value), ' ')";
        let absent = format!(
            "concat_ws(' ', 'absent', coalesce((SELECT call_id FROM {name} WHERE id = '{}'), '-'), {SERVER_ID}, \
             timestampdiff(SECOND, {UNIX_EPOCH}, utc_timestamp()))",
            Id(0)
        );
        let lookup = build_script(&format!(
            "SET @retry_holder = {session_lock}; {READ_COMMITTED}; \
             SELECT coalesce((SELECT concat_ws(' ', {fields}) FROM {name} WHERE id = '{id}'), \
             if(@retry_holder IS NULL, {absent}, 'locked')) INTO @retry_answer; \
             {COMMIT}; INSERT INTO {name} (id, attempt, expires_at) SELECT '{}', 0, utc_timestamp() FROM DUAL \
             WHERE @retry_answer LIKE 'found%'",
            Id::generate()
        ));
        let lock_test = build_script(&format!(
            "SELECT count(*) INTO @retry_answer FROM {name} WHERE id = '{id}' FOR UPDATE NOWAIT"
        ));
        Box::pin(async move {
            let lookup = match runner.fetch_replicated_row(lookup.as_sql()).await?.split_once(' ') {
                Some(("found", fields)) if let Some(row) = LedgerRow::parse(fields) => Lookup::Found(row),
                Some(("absent", fields)) => Lookup::parse_absent(fields),
                _ => Lookup::Locked,
            };
            let (Lookup::Absent(..), LockHolder::Any) = (&lookup, holder) else { return Ok(lookup) };
            match runner.fetch_row(lock_test.as_sql()).await {
                Ok(row_count) if row_count == "0" => Ok(lookup),
                Err(error) if !error.is_conflict() => Err(error),
                _ => Ok(Lookup::Locked),
            }
        })
    }

    /// Without the hints, a small table is scanned, and the scan waits for each locked row.
    fn build_prune(&self, Table { name, .. }: &Table, _: i64) -> Script {
        build_script(&format!(
            "{} {name} \
             FROM (SELECT id AS expired FROM {name} \
             WHERE expires_at < least(utc_timestamp(), {UNIX_EPOCH} + INTERVAL {} SECOND) \
             ORDER BY expires_at LIMIT {PRUNE_BATCH_SIZE} FOR UPDATE SKIP LOCKED) AS batch \
             STRAIGHT_JOIN {name} FORCE INDEX (PRIMARY) ON id = expired; \
             SET @retry_answer = cast(row_count() AS char)",
            allow_derived_table("DELETE"),
            get_unix_time().as_secs()
        ))
    }
}

/// Inserts the row. On another server `attempt` is NULL, which the table refuses.
///
/// If the insert fails, the rollback restores the lock timeout. An insert that waits can be left with a gap lock, but
/// only MariaDB accepts a timeout of zero.
pub(super) fn build_insert(entry: &LedgerEntry, settings: &Settings) -> String {
    let number = entry.attempt_number;
    let attempt = entry
        .identity
        .server
        .map_or(number.to_string(), |id| format!("if({SERVER_ID} = '{:X}', {number}, NULL)", id.0));
    let insert = format_insert(entry, &attempt);
    if !settings.may_change_session || !entry.may_exist() {
        return insert;
    }
    format!(
        "SET @retry_body_wait = @@innodb_lock_wait_timeout, innodb_lock_wait_timeout = if(version() LIKE '%MariaDB%', 0, 1); \
         {insert}; SET innodb_lock_wait_timeout = @retry_body_wait"
    )
}

fn format_insert(entry: &LedgerEntry, attempt: &str) -> String {
    let (columns, values) = entry.format_key_columns();
    format!(
        "INSERT INTO {} (id, attempt, expires_at, session{columns}) VALUES ('{}', {attempt}, {}, connection_id(){values})",
        entry.table.name,
        entry.row_id(),
        build_expiry(entry, &entry.min_expiry().as_secs().to_string()),
    )
}

/// Returns a row if this attempt or an earlier one of the same call inserted the ledger's row.
pub(super) fn build_own_row_query(entry: &LedgerEntry) -> String {
    let LedgerEntry { table, call_id, attempt_number, .. } = entry;
    let is_own = format!("coalesce(call_id, id) = '{call_id}' AND attempt <= {attempt_number}");
    format!("SELECT cast(id AS char) FROM {} WHERE id = '{}' AND {is_own}", table.name, entry.row_id())
}

fn build_expiry(entry: &LedgerEntry, min_expiry: &str) -> String {
    let lifetime = entry.lifetime.as_secs();
    format!("greatest(utc_timestamp() + INTERVAL {lifetime} SECOND, {UNIX_EPOCH} + INTERVAL {min_expiry} SECOND)")
}
