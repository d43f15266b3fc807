//! Transactions on SQLite, which are always serializable.
//!
//! Some errors end the transaction, and later statements then run in autocommit. A missing savepoint shows that.

use super::ledger::{SqliteLedger, build_insert};
use crate::core::diagnosis::Diagnosis;
use crate::dialects::database::{
    Attempt, BeginScript, CommitScript, CommitStatement, Database, Probe, StatusSource, probe_transaction,
};
use crate::dialects::ledger::LedgerDialect;
use crate::dialects::session::{Reply, StatementRunner};
use crate::dialects::sql::{Begin, Sql, join_statements};

const SAVEPOINT: &str = "SAVEPOINT retry_probe";

/// Changes with each write on this connection. `PRAGMA query_only` would outlast the transaction, or override the
/// connection's own setting.
const COUNT_WRITES: Sql<'_> = Sql::query("SELECT total_changes() || ' ' || schema_version FROM pragma_schema_version");

pub(crate) struct Sqlite;

impl Database for Sqlite {
    fn ledger(&self) -> &'static dyn LedgerDialect {
        &SqliteLedger
    }

    fn status_source(&self) -> StatusSource {
        StatusSource::SessionMarker("PRAGMA temp.user_version")
    }

    fn is_embedded(&self) -> bool {
        true
    }

    /// A transaction that starts as a reader cannot wait for the write lock later, so a writer takes it at BEGIN.
    fn build_begin(&self, Attempt { settings, ledger_entry, .. }: &Attempt) -> BeginScript {
        let (statement, query) =
            if settings.read_only { ("BEGIN", COUNT_WRITES) } else { ("BEGIN IMMEDIATE", Sql::query("")) };
        let set_up = join_statements(SAVEPOINT, &ledger_entry.as_ref().map_or_default(build_insert)).into_owned();
        BeginScript { begin: Begin::new(statement.to_owned(), set_up, *settings), query }
    }

    /// The marker is private to the connection, and persists only if the transaction commits.
    fn build_commit(&self, attempt: &Attempt, marker: i32) -> CommitScript {
        let set_marker =
            if attempt.settings.read_only { String::new() } else { format!("; PRAGMA temp.user_version = {marker}") };
        CommitScript { check: format!("RELEASE retry_probe{set_marker}"), commit: CommitStatement::AfterCheck }
    }

    fn undo_body<'a>(&self, mut tx: StatementRunner<'a>, _: &'a Attempt, _: Option<&'a Diagnosis>) -> Reply<'a, bool> {
        Box::pin(async move {
            let probe = probe_transaction(&mut tx, Sql::commands("ROLLBACK TO retry_probe"), 2).await?;
            Ok(matches!(probe, Probe::Row(_) | Probe::Unsupported))
        })
    }

    /// If its ROLLBACK finds no transaction, sqlx miscounts the connection's transactions from then on.
    fn reopen_sql(&self) -> Option<Sql<'static>> {
        Some(Sql::commands(SAVEPOINT))
    }
}
