//! Runs a body in a savepoint of an open transaction. The outermost transaction commits it, and decides on any retry.
//!
//! A driver counts its savepoints. If a savepoint statement fails or is dropped, that count may be wrong, and later
//! statements could then commit or roll back the wrong work. The outermost transaction therefore must not commit.

use std::cell::Cell;
use std::future::poll_fn;
use std::mem::DropGuard;
use std::pin::pin;

use super::context::{CallContext, Protocol};
use super::hooks::CommitHooks;
use crate::connection::error::{FromDriverError, run_statement};
use crate::connection::session::BodyTransaction;
use crate::core::decision::Deadline;
use crate::core::scope::{self, Mode, WithMode};
use crate::dialects::database::Database;
use crate::dialects::session::{Session, StatementError};
use crate::driver::{Connection, Pool};

pub(super) const BROKEN_SAVEPOINT: &str =
    "a nested transaction's savepoint failed or was cancelled, so the enclosing transaction cannot continue";

const CONCURRENT_SAVEPOINTS: &str =
    "nested transactions cannot run concurrently: await each one before starting the next";

const UNDECLARED_ISOLATION: &str = "a transaction in a savepoint cannot raise the isolation level: declare at least the \
                                    same `isolation` on the outermost `transaction`";

const UNKNOWN_COMMIT_TIME: &str = "an `after_commit` hook cannot wait for a transaction that the caller began itself: \
                                   begin the outermost one with `transaction(tx = <pool>)`";

thread_local! {
    /// Those of the outermost transaction whose body is being polled.
    static CURRENT: Cell<Option<Savepoints>> = const { Cell::new(None) };
}

/// The savepoints of one attempt.
#[derive(Clone, Copy)]
pub(super) struct Savepoints {
    database: &'static dyn Database,
    open_count: u32,
    pub(super) is_broken: bool,
}

impl Savepoints {
    pub(super) fn new(database: &'static dyn Database) -> Self {
        Self { database, open_count: 0, is_broken: false }
    }

    pub(super) fn track_during<T>(&mut self, poll: impl FnOnce() -> T) -> T {
        let _guard =
            DropGuard::new(CURRENT.replace(Some(*self)), |outer| *self = CURRENT.replace(outer).unwrap_or(*self));
        poll()
    }

    fn update(change: impl FnOnce(&mut Self)) {
        if let Some(mut savepoints) = CURRENT.get() {
            change(&mut savepoints);
            CURRENT.set(Some(savepoints));
        }
    }
}

pub(super) async fn run_in_savepoint<P: Pool, T, E: FromDriverError<P>>(
    CallContext { source, protocol }: &mut CallContext<'_, P>,
    body: impl for<'c> AsyncFnOnce(BodyTransaction<'c, P>) -> (BodyTransaction<'c, P>, Result<T, E>),
) -> Result<T, E> {
    let (Protocol { site, policy, settings, is_idempotent, .. }, mode) = (&*protocol, scope::current_mode());
    let (site, timeout, is_write) = (*site, policy.attempt_timeout(), !settings.read_only && !is_idempotent);
    let to_error = StatementError::into_error::<P, E>;
    let refusal = match CURRENT.get() {
        Some(savepoints) if savepoints.is_broken => Some(BROKEN_SAVEPOINT),
        Some(savepoints) if savepoints.open_count > mode.savepoint_depth => Some(CONCURRENT_SAVEPOINTS),
        _ => settings.isolation.filter(|level| level.rank() > mode.isolation_rank).and(Some(UNDECLARED_ISOLATION)),
    };
    refusal.map_or(Ok(()), |message| Err(to_error(StatementError::permanent(message))))?;

    Savepoints::update(|savepoints| savepoints.open_count += 1);
    let _open = DropGuard::new((), |()| {
        Savepoints::update(|savepoints| savepoints.open_count = savepoints.open_count.saturating_sub(1))
    });
    protocol.is_savepoint_open = true;
    let tx = break_unless_ok(source.begin_savepoint(Deadline::after(timeout))).await.map_err(to_error)?;

    let mut hooks = CommitHooks::default();
    let output = {
        let enter = |mode: &mut Mode| (mode.in_transaction, mode.savepoint_depth) = (true, mode.savepoint_depth + 1);
        let mut body = pin!(WithMode::new(body(BodyTransaction(tx)), enter));
        Deadline::after(timeout).run_until(poll_fn(|cx| hooks.collect_during(|| body.as_mut().poll(cx)))).await
    };
    let (mut tx, mut result) = output.ok_or_else(|| to_error(StatementError::timed_out()))?;
    if result.is_ok() && !hooks.is_empty() && !mode.in_transaction {
        result = Err(to_error(StatementError::permanent(UNKNOWN_COMMIT_TIME)));
    }

    let should_release = result.is_ok();
    let ended = break_unless_ok(async {
        if let Some(sql) =
            CURRENT.get().and_then(|savepoints| savepoints.database.record_failure_sql()).filter(|_| !should_release)
        {
            tx.execute(sql, Deadline::after(timeout)).await?;
        }
        run_statement::<P::Connection, _>(Deadline::after(timeout), P::Connection::end_savepoint(tx.0, should_release))
            .await
    })
    .await;
    protocol.is_savepoint_open = ended.is_err();
    // If the rollback fails, the whole transaction has ended, and the body's error says why.
    let value = result?;
    ended.map_err(to_error)?;
    if is_write {
        scope::record_transactional_write(site.function);
    }
    hooks.pass_to_enclosing_transaction();
    Ok(value)
}

async fn break_unless_ok<T>(statement: impl Future<Output = Result<T, StatementError>>) -> Result<T, StatementError> {
    let guard = DropGuard::new((), |()| Savepoints::update(|savepoints| savepoints.is_broken = true));
    let value = statement.await?;
    DropGuard::dismiss(guard);
    Ok(value)
}
