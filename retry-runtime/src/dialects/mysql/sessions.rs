//! Finds and terminates a MySQL session from another one.
//!
//! A connection ID means nothing after a restart or behind a proxy, so a session is identified by a user-level lock.

use crate::dialects::session::{SessionId, SessionStatus, StatementError, StatementRunner};
use crate::dialects::sql::Sql;

pub(super) fn format_lock_name(key: u64) -> String {
    format!("'retry:{key}'")
}

pub(super) async fn query_session(
    mut runner: StatementRunner<'_>,
    id: &SessionId,
) -> Result<SessionStatus, StatementError> {
    let row = match id {
        SessionId::Lock(key) => {
            let holder = format!("is_used_lock({})", format_lock_name(*key));
            let query = format!(
                "SELECT coalesce((SELECT if(command = 'Sleep', 'idle', 'active') FROM information_schema.processlist \
                 WHERE id = {holder}), CASE WHEN {holder} IS NOT NULL THEN 'idle' WHEN @@read_only THEN 'unknown' ELSE 'gone' END)"
            );
            runner.fetch_row(Sql::query(&query)).await?
        }
        SessionId::Statement { text, min_age } => {
            let query = format!(
                "SELECT if(count(*) > 0, 'active', 'finished') FROM information_schema.processlist WHERE db <=> database() \
                 AND length(info) > 6 AND instr(cast(? AS binary), cast(info AS binary)) > 0 AND time >= {}",
                min_age.as_secs()
            );
            runner.fetch_row(Sql::with_parameters(&query, &[text])).await?
        }
        SessionId::Backend { .. } => String::new(),
    };
    Ok(SessionStatus::parse(&row))
}

pub(super) async fn terminate_session(mut runner: StatementRunner<'_>, id: &SessionId) -> Result<bool, StatementError> {
    let SessionId::Lock(key) = id else { return Ok(false) };
    let holder = format!("is_used_lock({})", format_lock_name(*key));
    let is_committing = format!(
        "SELECT cast(count(*) AS char) FROM information_schema.processlist WHERE id = {holder} AND info LIKE 'commit%'"
    );
    if runner.fetch_row(Sql::query(&is_committing)).await? != "0" {
        return Ok(false);
    }
    runner.run(Sql::commands(&format!("KILL CONNECTION {holder}"))).await.map(|_| true)
}
