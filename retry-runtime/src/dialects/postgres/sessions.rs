//! Finds and terminates a PostgreSQL session from another one. Both run inside a transaction.

use crate::dialects::session::{SessionId, SessionStatus, StatementError, StatementRunner};
use crate::dialects::sql::Sql;

/// Under `SET ROLE`, `pg_stat_activity` hides even the login role's own sessions. The timeout ends this transaction if
/// it is orphaned too.
const USE_LOGIN_ROLE: &str =
    "SELECT set_config('role', 'none', true), set_config('idle_in_transaction_session_timeout', '5s', true)";

pub(super) async fn query_session(
    mut runner: StatementRunner<'_>,
    id: &SessionId,
) -> Result<SessionStatus, StatementError> {
    let may_exist = match id {
        // An aborted transaction has released its locks.
        SessionId::Lock(_) => {
            "state = 'idle in transaction (aborted)' AND usename = session_user AND datname = current_database()"
                .to_owned()
        }
        SessionId::Backend { pid, start_micros } => {
            format!("pid = {pid} AND backend_start <= {}", to_timestamp(*start_micros))
        }
        SessionId::Statement { .. } => "true".to_owned(),
    };
    let query = format!(
        "SELECT coalesce((SELECT min(CASE WHEN state = 'active' AND wait_event_type IS DISTINCT FROM 'Client' \
         THEN 'active' ELSE 'idle' END) FROM pg_stat_activity WHERE {}), \
         CASE WHEN EXISTS (SELECT FROM pg_stat_activity WHERE {may_exist}) THEN 'finished' \
         WHEN pg_is_in_recovery() THEN 'unknown' ELSE 'gone' END)",
        build_condition(id)
    );
    let row = if let SessionId::Statement { text, .. } = id {
        runner.run(Sql::commands(USE_LOGIN_ROLE)).await?;
        runner.fetch_row(Sql::with_parameters(&query, &[text])).await?
    } else {
        runner.fetch_row(Sql::query(&query).after(USE_LOGIN_ROLE)).await?
    };
    Ok(SessionStatus::parse(&row))
}

pub(super) async fn terminate_session(mut runner: StatementRunner<'_>, id: &SessionId) -> Result<bool, StatementError> {
    let query = format!(
        "SELECT coalesce(bool_or(pg_terminate_backend(pid)), false)::text FROM pg_stat_activity \
         WHERE {} AND NOT (state = 'active' AND query ~* '(^|; )commit( and chain)?$')",
        build_condition(id)
    );
    // The view is otherwise read only once in a transaction.
    let commands = format!("{USE_LOGIN_ROLE}, pg_stat_clear_snapshot()");
    Ok(runner.fetch_row(Sql::query(&query).after(&commands)).await? == "true")
}

/// Matches the session's row of `pg_stat_activity`. A statement's text is the parameter `$1`.
fn build_condition(id: &SessionId) -> String {
    match id {
        SessionId::Lock(key) => format!(
            "pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ExclusiveLock' \
             AND classid::int8 = {} AND objid::int8 = {} AND objsubid = 1)",
            key >> 32,
            key & 0xffff_ffff
        ),
        SessionId::Backend { pid, start_micros } => {
            format!("pid = {pid} AND xact_start = {}", to_timestamp(*start_micros))
        }
        // The view truncates a long text, and some drivers send a text in parts. The length excludes a bare COMMIT.
        SessionId::Statement { min_age, .. } => format!(
            "state = 'active' AND usename = session_user AND datname = current_database() AND length(query) > 6 \
             AND strpos($1::text, query) > 0 AND query_start <= clock_timestamp() - interval '{} ms'",
            min_age.as_millis()
        ),
    }
}

fn to_timestamp(micros: i64) -> String {
    format!("timestamptz 'epoch' + interval '{} s {} us'", micros / 1_000_000, micros % 1_000_000)
}
