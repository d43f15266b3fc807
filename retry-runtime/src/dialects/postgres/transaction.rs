//! Transactions on PostgreSQL.
//!
//! Two markers show that a transaction is still the one that the attempt began. A transaction-local setting ends with
//! it, and is checked before COMMIT. An error resets that setting, so the transaction is also made `DEFERRABLE`, which
//! has no effect on one that can write. That property survives an error if it was inherited through `AND CHAIN`.
//!
//! A transaction's first query fixes its snapshot. At READ COMMITTED that is harmless, so the ledger's row and the
//! transaction's ID come before the body, where they also expose a COMMIT by the body. At other levels they follow it.

use std::time::Duration;

use super::errors::{BODY_ENDED_TRANSACTION, FOREIGN_WRITE};
use super::ledger::{self, MARKER, PostgresLedger, defers_queries};
use super::sessions::{query_session, terminate_session};
use super::transaction_id::{ID_QUERY, TransactionId};
use crate::core::diagnosis::Diagnosis;
use crate::dialects::database::{
    Attempt, BeginScript, CommitScript, CommitStatement, Database, Probe, StatusSource, probe_transaction,
};
use crate::dialects::ledger::LedgerDialect;
use crate::dialects::restrictions::Restrictions;
use crate::dialects::session::{Reply, SessionId, SessionStatus, StatementRunner};
use crate::dialects::sql::{Begin, Isolation, Settings, Sql};

/// Returns a row if a transaction began before this message, except on CockroachDB, whose timestamps always differ.
/// It must be sent as a simple query.
pub(crate) const IS_IN_TRANSACTION: Sql<'_> =
    Sql::query("SELECT 'yes' WHERE now() <> statement_timestamp() AND strpos(version(), 'CockroachDB') = 0");

/// Ends the session of a client host that has vanished after about 25 s, which frees its idempotency key.
const KEEPALIVES: &str = "SET LOCAL tcp_keepalives_idle = 10; SET LOCAL tcp_keepalives_interval = 5; \
                          SET LOCAL tcp_keepalives_count = 3; SET LOCAL tcp_user_timeout = 25000";

/// `pg_lock_status` is slow, so it is called only for a database that has a foreign table.
const HAS_FOREIGN_WRITE: &str = "(SELECT true FROM pg_foreign_table WHERE ftrelid IN (SELECT relation FROM pg_lock_status() \
     WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock' OFFSET 0) IS TRUE LIMIT 1)";

pub(crate) struct Postgres;

impl Database for Postgres {
    fn ledger(&self) -> &'static dyn LedgerDialect {
        &PostgresLedger
    }

    fn status_source(&self) -> StatusSource {
        StatusSource::TransactionId
    }

    fn defers_queries(&self, settings: &Settings) -> bool {
        defers_queries(settings)
    }

    fn build_begin(&self, Attempt { settings, lock_key, ledger_entry, .. }: &Attempt) -> BeginScript {
        let level = settings.isolation.map_or_default(|level| format!(" ISOLATION LEVEL {}", level.as_sql()));
        let begin = format!("BEGIN{level}{}", if settings.read_only { " READ ONLY" } else { "" });
        let (is_deferred, has_markers) = (defers_queries(settings), settings.has_markers());
        let (mut statements, mut query) = (Vec::new(), Sql::query(""));

        if is_deferred && has_markers {
            // A throwaway transaction on the same backend leaves its result where `SHOW`, which takes no snapshot, reads it.
            let checks = ledger_entry.as_ref().map_or_default(ledger::build_precheck);
            statements.push(format!(
                "SET TRANSACTION ISOLATION LEVEL read committed; SELECT set_config('retry.backend', pg_backend_pid() || ' ' || \
                 (date_part('epoch', statement_timestamp()) * 1e6)::int8, false), set_config('retry.has_committed', 'off', false){checks}; END; {begin}"
            ));
            query = Sql::query("SHOW retry.backend");
        }
        if has_markers && !settings.read_only {
            statements.push("SET TRANSACTION DEFERRABLE; END AND CHAIN".to_owned());
        }
        statements.extend(settings.get_server_timeout().map(build_timeouts));
        let is_keyed = ledger_entry.as_ref().is_some_and(|entry| entry.digests.is_some());
        if is_keyed && !settings.restrictions.contains(Restrictions::NO_TIMEOUTS) {
            statements.push(KEEPALIVES.to_owned());
        }

        let mut effects = format!("pg_try_advisory_xact_lock({lock_key})");
        if has_markers {
            // Setting the level fails if the session's default is another one, and the attempt is then repeated.
            effects += &format!(
                ", set_config('{MARKER}', '{MARKER}', true), set_config('transaction_isolation', 'read committed', true)"
            );
        }
        match ledger_entry {
            _ if is_deferred && has_markers => {
                statements.push(format!("SET LOCAL {MARKER} = '{MARKER}'; SET retry.has_committed = 'on'"));
            }
            Some(entry) => statements.push(format!("{} RETURNING {effects}", ledger::build_insert(entry, true))),
            None if is_deferred || is_minimal(settings) => {}
            None => {
                statements.push(format!("SELECT {effects}"));
                if !settings.read_only && !settings.restrictions.contains(Restrictions::NO_INTROSPECTION) {
                    query = Sql::query(ID_QUERY).cacheable(settings.may_prepare());
                }
            }
        }
        BeginScript { begin: Begin::new(begin, statements.join("; "), *settings), query }
    }

    /// COMMIT reports success for an aborted transaction, and any check fails there.
    fn build_commit(&self, Attempt { settings, lock_key, ledger_entry, .. }: &Attempt, _: i32) -> CommitScript {
        if !settings.has_markers() {
            // A savepoint also fails outside a transaction, but a server that refuses everything else may lack it.
            let check = if is_minimal(settings) { "SELECT 1" } else { "SAVEPOINT retry_probe" };
            return CommitScript { check: check.to_owned(), commit: CommitStatement::AfterCheck };
        }
        let mut check = format!(
            "SELECT current_setting(coalesce(nullif(current_setting('{MARKER}', true), ''), '{BODY_ENDED_TRANSACTION}'))"
        );
        if defers_queries(settings) {
            // The lock shows that a slow COMMIT is still running, even to a role that cannot see its session.
            check += &format!(", pg_try_advisory_xact_lock({lock_key})");
            if settings.isolation != Some(Isolation::RepeatableRead)
                && !settings.restrictions.contains(Restrictions::NO_LATE_ROLLBACK)
            {
                check += &format!(", CASE WHEN {HAS_FOREIGN_WRITE} THEN current_setting('{FOREIGN_WRITE}') END");
            }
        }
        if let Some(entry) = ledger_entry.as_ref().filter(|entry| defers_queries(settings) && entry.digests.is_none()) {
            check += &format!("; {}", ledger::build_insert_as_pool_role(entry));
        }
        CommitScript { check, commit: CommitStatement::WithCheck }
    }

    fn does_refused_commit_roll_back(&self) -> bool {
        true
    }

    fn undo_body<'a>(
        &self,
        mut tx: StatementRunner<'a>,
        attempt: &'a Attempt,
        _: Option<&'a Diagnosis>,
    ) -> Reply<'a, bool> {
        let Attempt { settings, ledger_entry, start_rows, .. } = attempt;
        let mut conditions = vec!["true".to_owned()];
        if settings.has_markers() && !settings.read_only {
            conditions.push("current_setting('transaction_deferrable') = 'on'".to_owned());
        }
        // A body's own `COMMIT AND CHAIN` keeps `DEFERRABLE`, but commits what preceded the body.
        match (ledger_entry, start_rows.last().and_then(|row| TransactionId::parse(row))) {
            _ if defers_queries(settings) && settings.has_markers() => {
                conditions.push("current_setting('retry.has_committed') = 'off'".to_owned());
            }
            (Some(entry), _) if !defers_queries(settings) => conditions.push(ledger::build_absence_condition(entry)),
            (None, Some(id)) => conditions.push(format!("txid_status({}) = 'aborted'", id.xid)),
            _ => {}
        }
        let query = format!("SELECT ({})::text", conditions.join(" AND "));
        Box::pin(async move {
            // Unlike a plain ROLLBACK, this fails outside a transaction.
            Ok(match probe_transaction(&mut tx, Sql::query(&query).after("ROLLBACK AND CHAIN"), 2).await? {
                Probe::Row(row) => row == "true",
                Probe::Unsupported => !settings.has_markers(),
                Probe::NoTransaction | Probe::UnrecognisedError => false,
            })
        })
    }

    /// A pooler that balances reads keeps a transaction on the primary, and on one backend.
    fn begin_status_sql(&self) -> Option<Sql<'static>> {
        Some(Sql::commands("BEGIN ISOLATION LEVEL read committed"))
    }

    fn identify_session(&self, attempt @ Attempt { settings, .. }: &Attempt) -> Option<SessionId> {
        let holds_lock = match attempt.ledger_entry {
            Some(_) => !defers_queries(settings) || !settings.has_markers(),
            None => !defers_queries(settings) && !is_minimal(settings),
        };
        if holds_lock {
            return Some(SessionId::Lock(attempt.lock_key));
        }
        let (pid, start_micros) = attempt.start_rows.last()?.split_once(' ')?;
        Some(SessionId::Backend { pid: pid.parse().ok()?, start_micros: start_micros.parse().ok()? })
    }

    fn query_session<'a>(&self, runner: StatementRunner<'a>, id: &'a SessionId) -> Reply<'a, SessionStatus> {
        Box::pin(query_session(runner, id))
    }

    fn terminate_session<'a>(&self, runner: StatementRunner<'a>, id: &'a SessionId) -> Reply<'a, bool> {
        Box::pin(terminate_session(runner, id))
    }
}

/// Whether the server has refused both the markers and the transaction's ID, and so gets only standard SQL.
fn is_minimal(settings: &Settings) -> bool {
    settings.restrictions.contains(Restrictions::NO_MARKERS | Restrictions::NO_INTROSPECTION)
}

/// Makes the server release an abandoned attempt's locks, since it may never notice that the client has gone.
fn build_timeouts(timeout: Duration) -> String {
    let to_millis = |duration: Duration| duration.as_millis().min(i32::MAX as u128);
    // Slightly longer than the client's timer, so that the caller sees a timeout and not a cancellation.
    let (idle, statement) = (to_millis(timeout), to_millis(timeout + timeout / 8 + Duration::from_millis(5)));
    format!("SET LOCAL idle_in_transaction_session_timeout = {idle}; SET LOCAL statement_timeout = {statement}")
}
