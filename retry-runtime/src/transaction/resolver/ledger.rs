//! Queries whether an attempt's ledger row exists.

use std::sync::Arc;
use std::time::Duration;

use crate::core::lock;
use crate::dialects::ledger::{Digests, LedgerEntry, LedgerRow, LockHolder, Lookup, Table};
use crate::dialects::session::{StatementError, StatementRunner};
use crate::dialects::table::{Id, get_unix_time};
use crate::transaction::status::CommitStatus;

/// How long a row outlives the time that its call may spend resolving its commit.
const LIFETIME_MARGIN: Duration = Duration::from_mins(5);

/// How far the clocks of a primary and its successor may differ.
const MAX_CLOCK_SKEW: Duration = Duration::from_mins(1);

/// The part of a ledger's row that all attempts of a call share.
#[derive(Clone, Copy)]
pub(in crate::transaction) struct CallIdentity {
    pub(in crate::transaction) call_id: Id,
    pub(in crate::transaction) digests: Option<Digests>,
}

impl CallIdentity {
    /// Returns `None` if the call needs no row.
    pub(in crate::transaction) fn create_entry(
        self,
        table: Arc<Table>,
        attempt_number: u32,
        resolution_timeout: Duration,
    ) -> Option<LedgerEntry> {
        let Self { call_id, digests } = self;
        let retention = if digests.is_some() { table.retention } else { Duration::ZERO };
        let (lifetime, identity) = (retention.max(resolution_timeout * 2 + LIFETIME_MARGIN), *lock(&table.identity));
        (digests.is_some() || table.dialect.records_every_call()).then(|| LedgerEntry {
            table,
            call_id,
            digests,
            attempt_number,
            lifetime,
            write_time: get_unix_time(),
            identity,
        })
    }
}

pub(super) async fn query_status(
    mut runner: StatementRunner<'_>,
    entry: &LedgerEntry,
    holder: LockHolder,
) -> Result<CommitStatus, StatementError> {
    Ok(interpret_lookup(entry, entry.table.dialect.look_up(runner.reborrow(), entry, holder, true).await?))
}

/// A missing row is evidence only if the table is the same one, and could still hold the row.
fn interpret_lookup(entry: &LedgerEntry, lookup: Lookup) -> CommitStatus {
    match lookup {
        Lookup::Found(row) => interpret_row(entry, row),
        Lookup::Locked => CommitStatus::InProgress,
        Lookup::ReadOnlyServer => CommitStatus::Inconclusive,
        Lookup::Unverifiable(reason) => CommitStatus::Unknown(reason),
        Lookup::Absent(found, _) if found.epoch.is_none() || found.epoch != entry.identity.epoch => {
            CommitStatus::Unknown("the ledger's table was truncated, recreated or not replicated")
        }
        Lookup::Absent(_, server_time) if server_time.saturating_add(MAX_CLOCK_SKEW) >= entry.min_expiry() => {
            CommitStatus::Unknown("by the server's clock, the ledger's row may have been pruned")
        }
        Lookup::Absent(found, _) if found.server.is_some() && found.server == entry.identity.server => {
            CommitStatus::Aborted
        }
        Lookup::Absent(..) => CommitStatus::AbsentOnOtherServer,
    }
}

pub(in crate::transaction) fn interpret_row(entry: &LedgerEntry, row: LedgerRow) -> CommitStatus {
    match row.call_id == entry.call_id {
        true => CommitStatus::Committed { attempt_number: row.attempt_number },
        false => CommitStatus::CommittedByDuplicate(row),
    }
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;
    use crate::dialects::dialect::Dialect;
    use crate::dialects::ledger::TableIdentity;

    const IDENTITY: TableIdentity = TableIdentity { epoch: Some(Id(1)), server: Some(Id(2)) };

    fn interpret_absence(found: TableIdentity, age: Duration) -> CommitStatus {
        let table = Table {
            dialect: Dialect::Postgres.database().ledger(),
            name: String::new(),
            role: None,
            retention: Duration::ZERO,
            identity: IDENTITY.into(),
        };
        let call = CallIdentity { call_id: Id(3), digests: None };
        let entry = call.create_entry(table.into(), 1, Duration::from_secs(30)).unwrap();
        interpret_lookup(&entry, Lookup::Absent(found, entry.write_time + age))
    }

    #[test]
    fn an_absent_row_shows_an_abort_only_in_the_same_table_on_the_same_server_before_it_can_expire() {
        let age = Duration::from_secs(60);
        assert_matches!(interpret_absence(IDENTITY, age), CommitStatus::Aborted);
        assert_matches!(interpret_absence(IDENTITY, age * 5), CommitStatus::Unknown(_));
        for other in [None, Some(Id(9))] {
            assert_matches!(
                interpret_absence(TableIdentity { epoch: other, ..IDENTITY }, age),
                CommitStatus::Unknown(_)
            );
            let status = interpret_absence(TableIdentity { server: other, ..IDENTITY }, age);
            assert_matches!(status, CommitStatus::AbsentOnOtherServer);
        }
    }
}
