//! Transactions on MySQL and MariaDB.
//!
//! A deadlock ends the transaction without the driver noticing, so a body that ignored the error would continue in
//! autocommit and keep half of its work. Autocommit is therefore off while the body runs, and a missing savepoint
//! shows that the transaction has ended.

use super::errors::is_lock_timeout;
use super::ledger::{MySqlLedger, build_insert, build_own_row_query};
use super::sessions::{format_lock_name, query_session, terminate_session};
use crate::core::diagnosis::Diagnosis;
use crate::dialects::database::{
    Attempt, BeginScript, CommitScript, CommitStatement, Database, Probe, StatusSource, probe_transaction,
};
use crate::dialects::ledger::LedgerDialect;
use crate::dialects::restrictions::Restrictions;
use crate::dialects::session::{Reply, SessionId, SessionStatus, StatementError, StatementRunner};
use crate::dialects::sql::{Begin, Settings, Sql};

/// A statement can receive the error of an earlier one: an abandoned statement, or the rollback of a nested
/// transaction whose savepoint a deadlock removed. There is one such error for each level of nesting.
pub(crate) const MAX_STALE_ERROR_COUNT: u32 = 16;

/// Undoes the changes that [`MySql::build_begin`] made to the session.
macro_rules! restore_session {
    () => {
        "SET autocommit = @retry_autocommit, wait_timeout = @retry_wait, innodb_lock_wait_timeout = @retry_lock_wait, \
         @retry_lock = if(@retry_lock_name IS NULL, 0, release_lock(@retry_lock_name))"
    };
}

pub(crate) const ROLLBACK: Sql<'_> = Sql::commands(concat!("ROLLBACK; ", restore_session!()));

/// Counts the session's statements that commit, including DDL and statements in procedures. Nothing else tells a
/// commit from a deadlock, since both remove the savepoint. Only MariaDB counts temporary tables separately.
const COUNT_COMMITS: Sql<'_> = Sql::query(
    "SHOW SESSION STATUS WHERE value <> '0' AND substring_index(variable_name, '_', 2) IN ('Com_begin', 'Com_commit', \
     'Com_alter', 'Com_create', 'Com_drop', 'Com_rename', 'Com_truncate', 'Com_lock', 'Com_grant', 'Com_revoke', \
     'Com_analyze', 'Com_check', 'Com_optimize', 'Com_repair', 'Com_flush', 'Com_assign', 'Com_preload') \
     AND variable_name NOT LIKE '%temporary%'",
);

/// Records whether the previous statement lost a deadlock (1213), and whether it left a write to a non-transactional
/// table, such as MyISAM, in place (1196). That warning comes last.
macro_rules! record_failure {
    () => {
        "GET DIAGNOSTICS @retry_count = NUMBER; GET DIAGNOSTICS CONDITION 1 @retry_first = MYSQL_ERRNO; \
         GET DIAGNOSTICS CONDITION @retry_count @retry_last = MYSQL_ERRNO; \
         SET @retry_has_deadlock = @retry_has_deadlock OR (@retry_count > 0 AND @retry_first = 1213), \
         @retry_is_incomplete = @retry_is_incomplete OR (@retry_count > 0 AND @retry_last = 1196)"
    };
}

const UNDO_BODY: Sql<'_> =
    Sql::commands(concat!(record_failure!(), "; ROLLBACK TO SAVEPOINT retry_probe; ", record_failure!()));

const IS_ROLLBACK_INCOMPLETE: Sql<'_> = Sql::query("SELECT cast(@retry_is_incomplete AS char)");

const HAS_DEADLOCK: Sql<'_> = Sql::query("SELECT cast(@retry_has_deadlock AS char)");

/// Enabling autocommit commits, and is not counted.
const IS_AUTOCOMMIT_ON: Sql<'_> = Sql::query("SELECT cast(@@autocommit + 0 AS char)");

const DOES_TIMEOUT_ROLL_BACK: Sql<'_> = Sql::query("SELECT cast(@@innodb_rollback_on_timeout + 0 AS char)");

pub(crate) struct MySql;

impl Database for MySql {
    fn ledger(&self) -> &'static dyn LedgerDialect {
        &MySqlLedger
    }

    fn status_source(&self) -> StatusSource {
        StatusSource::SessionMarker("SELECT cast(@retry_mark AS char)")
    }

    fn build_begin(&self, attempt @ Attempt { settings, lock_key, ledger_entry, .. }: &Attempt) -> BeginScript {
        let level =
            settings.isolation.map_or_default(|level| format!("SET TRANSACTION ISOLATION LEVEL {}; ", level.as_sql()));
        let statement = format!("{level}START TRANSACTION{}", if settings.read_only { " READ ONLY" } else { "" });
        let changes = match settings.get_server_timeout().map(|timeout| timeout.as_secs() + 1) {
            _ if !settings.may_change_session => String::new(),
            None => ", autocommit = 0".to_owned(),
            // Without the cast, MySQL computes a decimal and refuses it.
            Some(seconds) => format!(
                ", autocommit = 0, wait_timeout = {seconds}, \
                 innodb_lock_wait_timeout = cast(least(@@innodb_lock_wait_timeout, {seconds}) AS unsigned)"
            ),
        };
        let lock = match format_lock_name(*lock_key) {
            name if holds_lock(settings) => format!("{name}, @retry_lock = get_lock({name}, 0)"),
            _ => "NULL".to_owned(),
        };
        let insert = ledger_entry.as_ref().map_or_default(|entry| format!("; {}", build_insert(entry, settings)));
        let set_up = format!(
            "SET @retry_autocommit = @@autocommit, @retry_wait = @@wait_timeout, @retry_lock_wait = @@innodb_lock_wait_timeout, \
             @retry_has_deadlock = 0, @retry_is_incomplete = 0, @retry_lock_name = {lock}{changes}; \
             SAVEPOINT retry_probe{insert}"
        );
        let query = if counts_commits(attempt) { COUNT_COMMITS } else { Sql::query("") };
        BeginScript { begin: Begin::new(statement, set_up, *settings), query }
    }

    /// The server stops at the first failing statement. A cluster never refuses the `SET`, so a refusal precedes
    /// the commit.
    fn build_commit(&self, _: &Attempt, marker: i32) -> CommitScript {
        let commit = CommitStatement::Text(format!("COMMIT; {}, @retry_mark = {marker}", restore_session!()));
        CommitScript { check: "RELEASE SAVEPOINT retry_probe".to_owned(), commit }
    }

    fn undo_body<'a>(
        &self,
        mut tx: StatementRunner<'a>,
        attempt: &'a Attempt,
        cause: Option<&'a Diagnosis>,
    ) -> Reply<'a, bool> {
        Box::pin(async move {
            let is_rolled_back = match probe_transaction(&mut tx, UNDO_BODY, MAX_STALE_ERROR_COUNT).await? {
                Probe::Row(_) | Probe::Unsupported => true,
                Probe::NoTransaction => was_rolled_back_by_server(&mut tx, attempt, cause).await?,
                Probe::UnrecognisedError => false,
            };
            Ok(is_rolled_back && tx.fetch_row(IS_ROLLBACK_INCOMPLETE).await? != "1")
        })
    }

    fn record_failure_sql(&self) -> Option<Sql<'static>> {
        Some(Sql::commands(record_failure!()))
    }

    fn rollback_sql(&self) -> Option<Sql<'static>> {
        Some(ROLLBACK)
    }

    fn identify_session(&self, attempt: &Attempt) -> Option<SessionId> {
        holds_lock(&attempt.settings).then_some(SessionId::Lock(attempt.lock_key))
    }

    fn query_session<'a>(&self, runner: StatementRunner<'a>, id: &'a SessionId) -> Reply<'a, SessionStatus> {
        Box::pin(query_session(runner, id))
    }

    fn terminate_session<'a>(&self, runner: StatementRunner<'a>, id: &'a SessionId) -> Reply<'a, bool> {
        Box::pin(terminate_session(runner, id))
    }
}

fn holds_lock(settings: &Settings) -> bool {
    settings.may_change_session && settings.has_markers()
}

/// A commit makes a ledger's row permanent, so a ledger needs no counters.
fn counts_commits(attempt: &Attempt) -> bool {
    attempt.ledger_entry.is_none() && !attempt.settings.restrictions.contains(Restrictions::NO_INTROSPECTION)
}

/// Either a deadlock or a commit has removed the savepoint. Returns `true` for a deadlock.
async fn was_rolled_back_by_server(
    tx: &mut StatementRunner<'_>,
    attempt: &Attempt,
    cause: Option<&Diagnosis>,
) -> Result<bool, StatementError> {
    let has_committed = match &attempt.ledger_entry {
        Some(entry) => !tx.run(Sql::query(&build_own_row_query(entry))).await?.is_empty(),
        None => {
            (counts_commits(attempt) && tx.run(COUNT_COMMITS).await? != attempt.start_rows)
                || (attempt.settings.may_change_session && tx.fetch_row(IS_AUTOCOMMIT_ON).await? == "1")
        }
    };
    // Not every commit is counted, so there must also be an error that rolls back.
    Ok(match cause {
        _ if has_committed => false,
        Some(cause) if is_lock_timeout(cause) => tx.fetch_row(DOES_TIMEOUT_ROLL_BACK).await? == "1",
        Some(cause) if cause.verdict.is_retryable() => true,
        _ => tx.fetch_row(HAS_DEADLOCK).await? == "1",
    })
}
