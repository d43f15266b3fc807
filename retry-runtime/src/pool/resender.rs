//! Sends one statement for a `RetryPool`, and decides whether and how it may be resent.

use std::future::pending;
use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::RetryPool;
use crate::call::rules::{ErrorType, Rules};
use crate::call::{AttemptResult, Call, retry_loop};
use crate::connection::error::ConnectionError;
use crate::connection::source::ConnectionSource;
use crate::connection::state::ConnectionState;
use crate::core::combinators::race;
use crate::core::decision::{Deadline, Pacing};
use crate::core::diagnosis::Condition;
use crate::core::failure::{CallSite, Reason};
use crate::core::scope;
use crate::core::verdict::Verdict;
use crate::dialects::postgres::replay::{BEGIN_REPLAY, END_REPLAY, REACHES_VOLATILE};
use crate::dialects::postgres::statement::{StatementKind, extract_names};
use crate::dialects::session::{Session, SessionId, StatementError};
use crate::driver::{BoxFuture, FromIo, Pool, Sql};
use crate::transaction::error::CommitUnknown;

static SITE: CallSite = CallSite::internal("RetryPool");

/// An adapter's function that sends a query of type `Q` on a connection.
pub(crate) type SendFn<P, Q, T> =
    for<'a> fn(&'a mut <P as Pool>::Connection, &'a Q, &'a Progress) -> BoxFuture<'a, Result<T, ConnectionError<P>>>;

/// How far the latest attempt got, as the adapter reports it.
pub(crate) struct Progress {
    may_write: bool,
    is_sent: AtomicBool,
    is_row_yielded: AtomicBool,
}

impl Progress {
    /// Called before the statement is sent, so that it counts even if the future is dropped.
    pub(crate) fn record_send(&self) {
        self.is_sent.store(true, Relaxed);
        if self.may_write {
            scope::record_write(SITE.function);
        }
    }

    /// The caller is about to see a row, and must never see it again.
    pub(crate) fn record_row(&self) {
        self.is_row_yielded.store(true, Relaxed);
    }

    fn has_yielded_row(&self) -> bool {
        self.is_row_yielded.load(Relaxed)
    }
}

impl<P: Pool<Error: From<ConnectionError<P>>>> RetryPool<P> {
    /// Sends `query`, whose text is `sql`, until it succeeds or may not be resent.
    pub(crate) async fn resend<Q, T>(&self, sql: &str, query: &Q, send: SendFn<P, Q, T>) -> Result<T, P::Error> {
        let (target, kind) = (self.skip_failed_pools(), StatementKind::from_sql(sql));
        let may_write = kind != StatementKind::Read && !self.idempotent;
        let mut resender = Resender {
            source: target.create_source(sql),
            target,
            should_fall_back: false,
            sql,
            kind,
            idempotent: self.idempotent,
            progress: Progress { may_write, is_sent: false.into(), is_row_yielded: false.into() },
            in_doubt_error: None,
            may_have_written: false,
        };
        let result = retry_loop!(
            &resender.target.policy,
            call = Call::with_deadline(Deadline::after(target.find_call_timeout())),
            {
                let result = resender.run_attempt(query, send).await;
                resender.complete_attempt(call, result).await
            },
            |_| Rules::new(&SITE, ErrorType::sendable(|error: &Arc<P::Error>| Some(&**error)))
                .io_conversion(Some(|error| Arc::new(ConnectionError::<P>::from_io(error).into()))),
        );
        result.map_err(|latest| {
            let error =
                Arc::into_inner(resender.in_doubt_error.take().unwrap_or(latest)).expect("the loop keeps no error");
            if !resender.may_have_written {
                return error;
            }
            let unknown =
                CommitUnknown::with_cause("the reply to a statement that may write was lost", None, error.into());
            StatementError::other(unknown).into_error::<P, P::Error>()
        })
    }
}

impl<P: Pool> RetryPool<P> {
    /// Returns this pool or the first of its fallbacks that is not known to be down, or else the last one.
    fn skip_failed_pools(&self) -> &Self {
        match &self.fallback {
            Some(fallback) if fallback.should_skip(self) => fallback.pool.skip_failed_pools(),
            _ => self,
        }
    }

    fn find_call_timeout(&self) -> Option<Duration> {
        self.policy.call_timeout().or_else(|| self.fallback.as_ref()?.pool.find_call_timeout())
    }

    fn create_source(&self, sql: &str) -> ConnectionSource<'static, P> {
        let mut source = ConnectionSource::from_pool(self.pool.clone()).with_policy(&self.policy);
        source.set_statement(sql.to_owned());
        source
    }
}

struct Resender<'a, P: Pool> {
    source: ConnectionSource<'static, P>,
    /// The pool of the latest attempt.
    target: &'a RetryPool<P>,
    should_fall_back: bool,
    sql: &'a str,
    kind: StatementKind,
    idempotent: bool,
    progress: Progress,
    /// The error after which the statement may have been applied. From then on it is only replayed, and any later
    /// failure returns this error.
    in_doubt_error: Option<Arc<P::Error>>,
    /// A reply was lost, and the statement is not known to be a read.
    may_have_written: bool,
}

enum SendError<P: Pool> {
    Failed(StatementError),
    /// The statement looked like a read but may write, so its first error is returned.
    NotReplayable(Arc<P::Error>),
}

impl<P: Pool> From<StatementError> for SendError<P> {
    fn from(error: StatementError) -> Self {
        Self::Failed(error)
    }
}

impl<P: Pool<Error: From<ConnectionError<P>>>> Resender<'_, P> {
    async fn run_attempt<Q, T>(&mut self, query: &Q, send: SendFn<P, Q, T>) -> Result<T, SendError<P>> {
        if let Some(fallback) = self.target.fallback.as_ref().filter(|_| mem::take(&mut self.should_fall_back)) {
            self.target = fallback.pool.skip_failed_pools();
            self.source = self.target.create_source(self.sql);
        }
        let target = self.target;
        let deadline = Deadline::after(target.policy.attempt_timeout());
        self.progress.is_sent.store(false, Relaxed);
        let wait_for_failure = async || match &target.fallback {
            Some(fallback) => Box::pin(fallback.wait_for_failure(target)).await,
            None => pending().await,
        };
        let acquired = race(self.source.acquire(deadline), wait_for_failure()).await;
        let (connection, watchdog) = acquired.map_err(|()| StatementError::unreachable())??;
        if let Some(in_doubt_error) = &self.in_doubt_error {
            let id = SessionId::from_statement(REACHES_VOLATILE);
            self.may_have_written =
                !Box::pin(watchdog.watch(Some(&id), begin_replay(connection, self.sql, deadline))).await?;
            if self.may_have_written {
                return Err(SendError::NotReplayable(Arc::clone(in_doubt_error)));
            }
        }

        let mut sending = send(connection, query, &self.progress);
        // A write is not abandoned, because its reply may be the only evidence of its outcome.
        let wait_until_unresponsive = async {
            if target.fallback.is_none() || (self.kind >= StatementKind::Write && !self.idempotent) {
                return pending().await;
            }
            let id = SessionId::from_statement(self.sql);
            let _ = Box::pin(watchdog.watch(Some(&id), async {
                wait_for_failure().await;
                Ok(())
            }))
            .await;
        };
        let result = match deadline.run_until(pin!(race(&mut sending, wait_until_unresponsive))).await {
            Some(Ok(result)) => Ok(result),
            Some(Err(())) => Err(StatementError::unreachable()),
            None => Err(StatementError::timed_out()),
        };
        let result = match result {
            // No time limit applies to the rest of a stream, which its reader paces.
            Err(_) if self.progress.has_yielded_row() => (&mut sending).await,
            result => result?,
        };
        drop(sending);
        let value = result.map_err(StatementError::from_connection_error::<P::Connection>)?;

        if let Some(in_doubt_error) = &self.in_doubt_error {
            let deadline = Deadline::after(target.policy.attempt_timeout());
            let end_replay = connection.execute(END_REPLAY, deadline);
            let id = SessionId::from_statement(END_REPLAY.query);
            self.may_have_written = !Box::pin(watchdog.watch(Some(&id), end_replay)).await?.is_empty();
            if self.may_have_written {
                return Err(SendError::NotReplayable(Arc::clone(in_doubt_error)));
            }
        }
        Ok(value)
    }

    /// Releases the connection, and tells the retry loop whether the statement may be resent.
    async fn complete_attempt<T>(
        &mut self,
        mut call: Call,
        result: Result<T, SendError<P>>,
    ) -> AttemptResult<Result<T, Arc<P::Error>>> {
        let error = match (result, &self.in_doubt_error) {
            (Ok(value), _) => {
                self.source.release(ConnectionState::Healthy);
                if self.kind == StatementKind::Write {
                    call.record_accepted_write(&self.target.policy);
                }
                // Under `testing::replayed`, a statement that was declared idempotent is sent twice.
                let is_replayed = self.idempotent && !self.progress.has_yielded_row() && call.should_replay();
                return call.end_attempt((!is_replayed).then_some(Ok(value)));
            }
            // A standby is expected to refuse writes, so this is no failure.
            (Err(SendError::Failed(error)), None)
                if error.condition() == Condition::ReadOnly
                    && self.target.fallback.is_some()
                    && self.kind != StatementKind::Script
                    && !self.progress.has_yielded_row() =>
            {
                self.source.release(ConnectionState::Healthy);
                self.should_fall_back = true;
                return call.end_attempt(None);
            }
            (Err(SendError::NotReplayable(in_doubt_error)), _) => self.refuse_replay(in_doubt_error, &mut call),
            (Err(SendError::Failed(error)), Some(in_doubt_error)) if !error.verdict().is_retryable() => {
                self.may_have_written |= error.condition() == Condition::ReadOnly;
                self.refuse_replay(Arc::clone(in_doubt_error), &mut call)
            }
            (Err(SendError::Failed(error)), _) => Box::pin(self.fail(error, &mut call)).await,
        };
        call.end_attempt(Some(Err(error)))
    }

    fn refuse_replay(&mut self, in_doubt_error: Arc<P::Error>, call: &mut Call) -> Arc<P::Error> {
        self.source.release(ConnectionState::Broken);
        scope::record_write(SITE.function);
        let context = call.context();
        (context.verdict, context.write_name) = (Some(Verdict::INTERRUPTED), Some(SITE.function));
        in_doubt_error
    }

    async fn fail(&mut self, error: StatementError, call: &mut Call) -> Arc<P::Error> {
        let (condition, verdict) = (error.condition(), error.verdict());
        let state = match verdict {
            Verdict::CONFLICT | Verdict::PERMANENT if self.in_doubt_error.is_none() => ConnectionState::Healthy,
            // The connection failed at first use, so it may have been dead in the pool.
            _ if verdict.is(Verdict::INTERRUPTED) && !error.is_timeout && !self.progress.has_yielded_row() => {
                ConnectionState::Stale
            }
            _ => ConnectionState::after(&error),
        };
        if let Some(fallback) = &self.target.fallback {
            if state != ConnectionState::Healthy && condition != Condition::PoolTimeout {
                fallback.record_failure();
            }
            (self.should_fall_back, call.context().pacing) = (true, Pacing::Fallback);
        }
        self.source.release_after_error(state, condition).await;

        let verdict = if condition.needs_new_connection() { Verdict::UNAVAILABLE } else { verdict };
        let is_sent = self.progress.is_sent.load(Relaxed);
        self.may_have_written |=
            is_sent && verdict.may_have_applied() && self.kind != StatementKind::Read && self.in_doubt_error.is_none();
        // It may have been applied, and it is not declared idempotent.
        let is_in_doubt =
            is_sent && !self.idempotent && (verdict.may_have_applied() || self.kind == StatementKind::Script);
        let context = call.context();
        (context.verdict, context.diagnosis) = (Some(verdict), error.diagnosis.clone());
        if self.progress.has_yielded_row() || (is_in_doubt && self.kind >= StatementKind::Write) {
            context.give_up_reason = Some(Reason::Write);
        }

        let error = Arc::new(error.into_error::<P, P::Error>());
        if is_in_doubt && self.in_doubt_error.is_none() {
            self.in_doubt_error = Some(Arc::clone(&error));
        }
        error
    }
}

/// Returns whether the server finds `sql` safe to replay.
async fn begin_replay(connection: &mut dyn Session, sql: &str, deadline: Deadline) -> Result<bool, StatementError> {
    let Some(names) = extract_names(sql) else { return Ok(false) };
    // The transaction also keeps a pooler on one backend.
    connection.execute(BEGIN_REPLAY, deadline).await?;
    let names = names.each_ref().map(String::as_str);
    Ok(connection.execute(Sql::with_parameters(REACHES_VOLATILE, &names), deadline).await?.is_empty())
}

impl<P: Pool> Drop for Resender<'_, P> {
    fn drop(&mut self) {
        // Dropping a stream early is routine, and the pool drains the rest as usual.
        if self.progress.has_yielded_row() && self.in_doubt_error.is_none() {
            self.source.release(ConnectionState::Healthy);
        }
    }
}
