//! Looks for the ledger row of an earlier or a concurrent request with the same idempotency key.

use std::mem;
use std::time::Duration;

use tokio::time::sleep;

use super::recovery::{POLL_BACKOFF, Recovery};
use super::resolver::ledger::interpret_row;
use super::status::CommitStatus;
use crate::core::decision::Deadline;
use crate::dialects::ledger::{FOREIGN_COMMIT, LedgerEntry, LockHolder, Lookup};
use crate::dialects::session::{Session, StatementError, StatementRunner};

/// How long to wait for a duplicate request if the policy has no deadline.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) const KEY_IS_UNCHECKED: &str = "the ledger could not show whether an earlier call with this key committed";

pub(super) const DUPLICATE_IS_RUNNING: &str =
    "timed out waiting for a concurrent request with the same idempotency key";

/// What a call does after its ledger row was refused.
pub(super) enum ConflictResolution {
    Committed(CommitStatus),
    Repeat,
    /// No other request explains the refusal, so it is the call's error.
    Refused,
    LookupFailed(StatementError),
    TimedOut,
}

/// One call's wait for duplicate requests, across its attempts.
#[derive(Default)]
pub(super) struct DuplicateWait {
    deadline: Deadline,
    poll_count: u32,
    /// Whether the previous refusal was unexplained too. One can be, if the row is pruned before the lookup.
    was_unexplained: bool,
}

/// The call that is waiting.
pub(super) struct Waiting<'r> {
    /// Releases its connection after each statement, so that waiting calls do not fill the pool.
    pub(super) pool: &'r mut dyn Session,
    pub(super) recovery: &'r Recovery,
    pub(super) entry: &'r LedgerEntry,
    pub(super) call_deadline: Deadline,
    pub(super) key_doubt: &'r mut Option<&'static str>,
    /// Whether an orphan of the call itself may hold the row. Only a new attempt terminates that.
    pub(super) has_orphan: bool,
}

impl DuplicateWait {
    pub(super) async fn resolve_conflict(&mut self, call: Waiting<'_>, refusal: &StatementError) -> ConflictResolution {
        if self.deadline.0.is_none() {
            self.deadline = if call.call_deadline.0.is_some() {
                call.call_deadline
            } else {
                Deadline::after(Some(DEFAULT_TIMEOUT))
            };
        }
        loop {
            let lookup = match look_up_key(call.pool, call.recovery, call.entry).await {
                Ok(Lookup::Found(row)) => return ConflictResolution::Committed(interpret_row(call.entry, row)),
                Ok(lookup) => lookup,
                Err(error) => return ConflictResolution::LookupFailed(error),
            };
            let is_locked = matches!(lookup, Lookup::Locked);
            match lookup {
                Lookup::Locked => *call.key_doubt = call.entry.digests.and(Some(DUPLICATE_IS_RUNNING)),
                Lookup::Absent(..) | Lookup::Unverifiable(FOREIGN_COMMIT) => *call.key_doubt = None,
                _ => {}
            }
            // On a server, a lock conflict comes from a request that has just rolled back. On SQLite it is any writer's.
            let is_embedded = call.recovery.database.is_embedded();
            let is_unexplained = !is_locked && (!refusal.is_conflict() || is_embedded);
            if is_unexplained && (mem::replace(&mut self.was_unexplained, true) || refusal.is_conflict()) {
                return ConflictResolution::Refused;
            }
            self.was_unexplained = is_unexplained;
            if self.deadline.has_passed() {
                return if is_locked { ConflictResolution::TimedOut } else { ConflictResolution::Refused };
            }
            sleep(POLL_BACKOFF.compute_delay(self.poll_count)).await;
            self.poll_count = self.poll_count.saturating_add(1);
            if !is_locked || call.has_orphan {
                return ConflictResolution::Repeat;
            }
        }
    }
}

/// Takes one round trip, unless a pooler refuses that form or routes it to a replica.
pub(super) async fn look_up_key(
    pool: &mut dyn Session,
    recovery: &Recovery,
    entry: &LedgerEntry,
) -> Result<Lookup, StatementError> {
    let (dialect, database) = (entry.table.dialect, recovery.database);
    let deadline = Deadline::after(Some(recovery.policy.attempt_timeout().unwrap_or(DEFAULT_TIMEOUT)));
    let lookup = dialect.look_up(StatementRunner::new(pool, deadline), entry, LockHolder::Any, false).await;
    let is_misrouted =
        lookup.as_ref().map_or_else(StatementError::is_rejection, |lookup| matches!(lookup, Lookup::ReadOnlyServer));
    if !is_misrouted || database.begin_status_sql().is_none() {
        return lookup;
    }
    let mut connection = recovery.open_connection(true, deadline).await?;
    let mut runner = StatementRunner::new(&mut *connection, deadline);
    database.begin_status_transaction(&mut runner).await?;
    let lookup = dialect.look_up(runner.reborrow(), entry, LockHolder::Any, true).await?;
    database.end_status_transaction(&mut runner).await?;
    connection.release();
    Ok(lookup)
}
