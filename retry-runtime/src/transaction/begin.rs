//! Begins an attempt's transaction, and decides what to do if the server refuses its set-up.

use std::mem;

use super::outcome::{Cause, Outcome, Rollback};
use super::recovery::TransactionRecord;
use super::resolver::CommitResolver;
use super::rollback::ActiveAttempt;
use crate::connection::error::run_statement;
use crate::connection::session::BodyTransaction;
use crate::connection::state::ConnectionState;
use crate::core::decision::Deadline;
use crate::core::diagnosis::Condition;
use crate::core::lock;
use crate::dialects::database::{BeginScript, StatusSource};
use crate::dialects::ledger::LockHolder;
use crate::dialects::postgres::transaction_id::TransactionId;
use crate::dialects::restrictions::Restrictions;
use crate::dialects::session::{Reply, Session, SessionId, StatementError};
use crate::driver::{CommitStyle, Connection, Pool};

/// The reply to set-up statements that were queued ahead of the body, and how to find them on the server.
pub(super) type PendingSetUp = (Reply<'static, Vec<String>>, SessionId);

impl ActiveAttempt<'_> {
    pub(super) async fn begin<'c, P: Pool>(
        &mut self,
        connection: &'c mut P::Connection,
        deadline: Deadline,
    ) -> Result<(BodyTransaction<'c, P>, Option<PendingSetUp>), StatementError> {
        let attempt_number = self.protocol.progress.state.begin_attempt();
        self.protocol.progress.current = TransactionRecord { attempt_number, ..TransactionRecord::default() };
        self.update_record();

        let BeginScript { mut begin, query } = self.database.build_begin(&self.attempt);
        let id = SessionId::from_statement(format!("{}; {}", begin.text(), query.query));
        let is_pipelined = self.commit_style == CommitStyle::Pipelined;
        // A pooler that refuses the markers may also defer a BEGIN that has other statements in its message.
        let set_up = if is_pipelined || !self.attempt.settings.has_markers() {
            mem::take(&mut begin.set_up)
        } else {
            String::new()
        };
        let sql = query.after(&set_up);

        let tx = run_statement::<P::Connection, _>(deadline, connection.begin(begin));
        let mut tx = BodyTransaction(self.watchdog.watch(Some(&id), tx).await?);
        if is_pipelined && self.may_start_body_early() {
            let reply = run_statement::<P::Connection, _>(deadline, P::Connection::queue_in(&mut tx.0, sql));
            return Ok((tx, Some((Box::pin(reply), id))));
        }
        let rows = match sql.text().is_empty() {
            true => Vec::new(),
            false => self.watchdog.watch(Some(&id), tx.execute(sql, deadline)).await?,
        };
        self.complete_set_up(rows);
        Ok((tx, None))
    }

    /// The body must not run for a key that may be taken, or in a session that could not be found if it were orphaned.
    fn may_start_body_early(&self) -> bool {
        let protocol = &self.protocol;
        let has_key = protocol.identity.is_some_and(|identity| identity.digests.is_some());
        protocol.trusts_set_up && !has_key && protocol.progress.current.session.is_some()
    }

    pub(super) fn complete_set_up(&mut self, rows: Vec<String>) {
        (self.attempt.start_rows, self.protocol.key_doubt) = (rows, None);
        self.update_record();
    }

    /// Records what is known so far about how to find the transaction.
    pub(super) fn update_record(&mut self) {
        let record = &mut self.protocol.progress.current;
        record.session = self.database.identify_session(&self.attempt);
        let holder = match record.session {
            Some(SessionId::Lock(_) | SessionId::Backend { .. }) => LockHolder::Session(self.attempt.lock_key),
            _ => LockHolder::Any,
        };
        record.keyed_entry = self.attempt.ledger_entry.as_ref().filter(|entry| entry.digests.is_some()).cloned();
        record.resolver = match (&self.attempt.ledger_entry, self.attempt.start_rows.last()) {
            (Some(entry), _) if !self.database.is_embedded() => CommitResolver::Ledger(entry.clone(), holder),
            (_, Some(row)) if self.database.status_source() == StatusSource::TransactionId => {
                TransactionId::parse(row).map_or_default(CommitResolver::TransactionId)
            }
            _ => CommitResolver::None,
        };
    }

    /// `state` is that of the connection, if the failed transaction has already been ended.
    pub(super) fn handle_set_up_error<T, E>(
        &mut self,
        mut error: StatementError,
        state: Option<ConnectionState>,
    ) -> Outcome<T, E> {
        if let Some(diagnosis) = &mut error.diagnosis
            && matches!(diagnosis.condition, Condition::Aborted | Condition::LeakedTransaction)
        {
            diagnosis.condition = Condition::LeakedTransaction;
            return Outcome::Failed(
                Cause::Statement(error),
                Rollback::Confirmed(state.unwrap_or(ConnectionState::NeedsReset)),
            );
        }
        let (condition, has_written) = (error.condition(), self.call.write_name().is_some());
        let is_refusal = error.is_rejection() || error.is_conflict();
        self.protocol.trusts_set_up &= !is_refusal;
        let state = state.unwrap_or(match error.verdict() {
            _ if condition == Condition::StaleSession => ConnectionState::Broken,
            _ if is_refusal => ConnectionState::NeedsReset,
            // The driver itself refused, and a borrowed connection must be left as it was.
            verdict if !verdict.is_retryable() && !self.attempt.settings.may_change_session => ConnectionState::Healthy,
            verdict if verdict.may_have_applied() => ConnectionState::Stale,
            _ => ConnectionState::Broken,
        });
        let should_repeat = match (condition, &self.attempt.ledger_entry) {
            (_, Some(entry))
                if entry.may_exist() && (error.is_conflict() || condition == Condition::Rejected) && !has_written =>
            {
                return Outcome::RowConflict(entry.clone(), error);
            }
            // Until the pruning task has identified the new server, no attempt claims to know which one it is on.
            (Condition::ServerChanged, Some(entry)) => {
                lock(&entry.table.identity).server = None;
                entry.identity.server.is_some()
            }
            (Condition::SnapshotTaken, _) => self.protocol.restrict(Restrictions::NO_EARLY_QUERY),
            (Condition::Unsupported | Condition::StaleSession | Condition::Other, _) => {
                error.is_rejection() && self.try_fallback()
            }
            _ => false,
        };
        match state {
            _ if should_repeat && !has_written => Outcome::Repeat(state),
            // The error is the call's only if the key is free.
            _ if let Some(entry) = self
                .attempt
                .ledger_entry
                .take_if(|entry| entry.digests.is_some() && error.is_rejection() && !has_written) =>
            {
                Outcome::RowConflict(entry, error)
            }
            // An orphan that has not reached the body holds no lock, except on its ledger row.
            _ if state.is_usable() || self.attempt.ledger_entry.is_none() => {
                Outcome::Failed(Cause::Statement(error), Rollback::Confirmed(state))
            }
            _ => Outcome::Failed(Cause::Statement(error), Rollback::Unconfirmed(state)),
        }
    }

    /// Advances to the next fallback that changes the set-up, and returns whether there is one.
    fn try_fallback(&mut self) -> bool {
        let describe = |script: BeginScript| (script.begin.set_up, script.query.query, script.query.is_cacheable);
        let refused = describe(self.database.build_begin(&self.attempt));
        self.attempt.settings = self.protocol.settings;
        let unrestricted = describe(self.database.build_begin(&self.attempt));
        while self.protocol.fallback_count < Restrictions::FALLBACKS.len() {
            self.protocol.fallback_count += 1;
            self.attempt.settings = self.protocol.get_settings();
            let candidate = describe(self.database.build_begin(&self.attempt));
            if candidate != refused && candidate != unrestricted {
                return true;
            }
        }
        self.protocol.fallback_count = 0;
        false
    }
}
