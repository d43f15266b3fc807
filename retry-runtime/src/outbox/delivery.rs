//! Delivers one claimed message: waits for a slot, runs the handler, and records the outcome.

use std::mem::{self, DropGuard};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Mutex, Semaphore, SetOnce};
use tokio::time::Instant;
use tracing::Instrument;

use super::connection::DedicatedConnection;
use super::handler::{Handler, HandlerError};
use super::leases::Leases;
use super::message::{Delivery, MessageId};
use super::payload::encode_error;
use super::schedule::Schedule;
use super::store::Store;
use crate::adapters;
use crate::call::report;
use crate::call::rules::Hooks;
use crate::core::classify::{self, Classifier};
use crate::core::combinators::race;
use crate::core::create_timeout_error;
use crate::core::decision::{Deadline, FailureContext, decide};
use crate::core::event::Event;
use crate::core::failure::{Failure, Reason};
use crate::core::health::waiter::Waiter;
use crate::core::policy::Policy;
use crate::core::verdict::Verdict;
use crate::dialects::outbox::{ClaimedRow, Counts, Lease, SUSPECT_CRASH_COUNT};

/// A message becomes a dead letter at this `crash_count`.
const MAX_CRASH_COUNT: u32 = 5;

/// A crash can expire a lease whose handler never started, so it gets this long whatever the deadline is.
const RESTART_ALLOWANCE: Duration = Duration::from_mins(10);

/// A longer delay is left to the poll.
pub(super) const MAX_TIMER_DELAY: Duration = Duration::from_secs(2);

/// What a worker's options set.
pub(super) struct Settings {
    pub(super) handlers: Vec<Handler>,
    pub(super) policy: Policy,
    pub(super) classifier: Option<Box<dyn Classifier + Send + Sync>>,
    pub(super) concurrency: usize,
    pub(super) lease_duration: Duration,
}

/// The state that a running worker shares with its deliveries.
pub(super) struct Context {
    pub(super) store: Arc<Store>,
    pub(super) settings: Settings,
    pub(super) schedule: Arc<Schedule>,
    pub(super) leases: Leases,
    /// Records outcomes, so that a claim never waits for their commits.
    pub(super) writer: DedicatedConnection,
    pub(super) stop: SetOnce<()>,
    pub(super) running_count: AtomicUsize,
    slots: Semaphore,
    /// Held by the one running suspect, so that a crash counts against no other.
    suspect_lock: Mutex<()>,
}

impl Context {
    pub(super) fn new(store: Arc<Store>, settings: Settings) -> Self {
        let schedule = Arc::new(Schedule::new(settings.handlers.iter().map(|handler| handler.site.function).collect()));
        Self {
            leases: Leases::new(Arc::clone(&schedule)),
            schedule,
            writer: DedicatedConnection::new(&store),
            stop: SetOnce::new(),
            running_count: AtomicUsize::new(0),
            slots: Semaphore::new(settings.concurrency),
            suspect_lock: Mutex::new(()),
            store,
            settings,
        }
    }
}

pub(super) struct ClaimedMessage {
    pub(super) context: Arc<Context>,
    pub(super) name_index: usize,
    pub(super) row: ClaimedRow,
    pub(super) lease: Lease,
    pub(super) claim_time: Instant,
}

impl ClaimedMessage {
    /// Returns `false` if no attempt was made.
    pub(super) async fn deliver(mut self) -> bool {
        let (context, lease) = (Arc::clone(&self.context), self.lease);
        let (Context { leases, writer, stop, settings, .. }, table) = (&*context, &context.store.table);
        // Unless a batch takes it over, the lease must not be renewed after this task has ended, even by a panic.
        let guard = DropGuard::new(lease, |lease| leases.remove(&[lease]));
        let is_suspect = self.is_suspect();

        // Before a last attempt, the other handlers finish, so that a crash in it cannot be theirs.
        let is_last_attempt = self.row.counts.crash_count == MAX_CRASH_COUNT - 1;
        let acquire_slots = async {
            let suspect_guard = if is_suspect { Some(context.suspect_lock.lock().await) } else { None };
            (
                suspect_guard,
                context.slots.acquire_many(if is_last_attempt { settings.concurrency as u32 } else { 1 }).await,
            )
        };
        // A message that waits this long may be taken by an idle worker, or may have lost its lease in an outage.
        let start_deadline = Deadline((!is_last_attempt).then(|| self.claim_time + settings.lease_duration / 2));
        let _slots = start_deadline.run_until(pin!(race(acquire_slots, stop.wait()))).await;
        if stop.initialized() || start_deadline.has_passed() {
            leases.queue_release(DropGuard::dismiss(guard));
            return false;
        }

        let span = self.create_span();
        if let Some((reason, error)) = self.find_exceeded_limit() {
            Box::pin(self.record_failure(HandlerError::other(error), Some(reason))).instrument(span).await;
            return true;
        }
        if (is_suspect || self.row.payload.is_empty()) && !Box::pin(self.prepare_attempt()).await {
            return false;
        }
        match self.run_handler().instrument(span.clone()).await {
            Ok(()) => {
                report::emit_event(Event::MessageDelivered { name: self.handler().site.function });
                match is_suspect {
                    // The next suspect may kill the process before a batch is written.
                    true => drop(Box::pin(writer.run_with_retries(&[table.build_delete(&[lease])])).await),
                    false => leases.queue_delete(DropGuard::dismiss(guard)),
                }
            }
            Err(error) => Box::pin(self.record_failure(error, None)).instrument(span).await,
        }
        true
    }

    /// Whether the message may have killed a process.
    pub(super) fn is_suspect(&self) -> bool {
        self.row.counts.crash_count >= SUSPECT_CRASH_COUNT
    }

    fn handler(&self) -> &Handler {
        &self.context.settings.handlers[self.name_index]
    }

    fn attempt_number(&self) -> u32 {
        self.row.counts.failure_count + self.row.counts.crash_count + 1
    }

    fn create_span(&self) -> tracing::Span {
        let parent = self.context.schedule.take_span(self.row.id);
        tracing::info_span!(
            target: "retry_runtime",
            parent: parent.as_ref().and_then(tracing::Span::id),
            "outbox_delivery",
            name = self.handler().site.function,
            message_id = %self.row.id,
            attempt = self.attempt_number(),
            trace_context = self.row.trace_context,
        )
    }

    /// The deadline applies to a retry that comes late too, since a ledger may have pruned the message's key by then.
    fn find_exceeded_limit(&self) -> Option<(Reason, &'static str)> {
        let (Counts { failure_count, crash_count }, age) = (self.row.counts, self.row.age);
        let is_late = self.context.settings.policy.call_timeout().is_some_and(|timeout| age > timeout);
        if crash_count >= MAX_CRASH_COUNT {
            Some((Reason::Attempts, "the lease expired 5 times, so the handler may be killing its process"))
        } else if is_late && failure_count > 0 {
            // The row keeps the handler's last error.
            Some((Reason::Deadline, ""))
        } else if is_late && crash_count > 0 && age > RESTART_ALLOWANCE {
            Some((Reason::Deadline, "the lease expired and then the deadline passed; the handler may not have run"))
        } else {
            None
        }
    }

    /// Loads a large payload, and counts a suspect's crash in advance. Returns `false` if the row is gone.
    async fn prepare_attempt(&mut self) -> bool {
        let (writer, table) = (&self.context.writer, &self.context.store.table);
        if self.row.payload.is_empty() {
            let Some(payload) = writer.run_with_retries(&[table.build_payload_query(self.row.id)]).await.pop() else {
                return false;
            };
            self.row.payload = payload;
        }
        if self.is_suspect() {
            writer
                .run_with_retries(&[table.build_crash_count_update(self.lease, self.row.counts.crash_count + 1)])
                .await;
        }
        true
    }

    async fn run_handler(&mut self) -> Result<(), HandlerError> {
        let (payload, trace_context) = (mem::take(&mut self.row.payload), self.row.trace_context.take());
        let delivery = Delivery { id: MessageId(self.row.id), attempt: self.attempt_number(), trace_context };
        let Context { running_count, settings, .. } = &*self.context;
        running_count.fetch_add(1, Relaxed);
        let _guard = DropGuard::new(running_count, |count| _ = count.fetch_sub(1, Relaxed));
        let call = pin!(self.handler().call(payload, delivery));
        let result = Deadline::after(settings.policy.attempt_timeout()).run_until(call).await;
        result.unwrap_or_else(|| Err(HandlerError::other(create_timeout_error())))
    }

    /// Schedules a retry or makes a dead letter. With `exceeded_limit`, no attempt was made.
    async fn record_failure(&self, error: HandlerError, exceeded_limit: Option<Reason>) {
        let Context { store, schedule, settings, writer, .. } = &*self.context;
        let (site, counts) = (self.handler().site, self.row.counts);
        let (text, decision) = {
            let error = error.as_dyn();
            let verdict = error.filter(|_| exceeded_limit.is_none()).map_or(Verdict::INTERRUPTED, |error| {
                let classified = || Some(classify::run_classifier(error, settings.classifier.as_deref()?));
                classify::find_mark(error).or_else(classified).unwrap_or(Verdict::UNKNOWN)
            });
            let decision = exceeded_limit.map_or_else(|| self.decide_retry(verdict), Err);
            let code = error.and_then(adapters::diagnose).and_then(|diagnosis| diagnosis.code);
            let (attempt, code) = (self.attempt_number(), code.as_deref());
            let failure = Failure { site, attempt, verdict, decision, error, code, write: None };
            report::report_failure(&failure, &settings.policy, Hooks::default());
            (error.map_or_default(encode_error), decision)
        };
        let counts = Counts { failure_count: counts.failure_count + u32::from(exceeded_limit.is_none()), ..counts };
        let write_time = Instant::now();
        writer.run_with_retries(&store.table.build_failure(self.lease, counts, decision.ok(), text)).await;
        match decision {
            Ok(delay) if delay <= MAX_TIMER_DELAY => schedule.wake(self.name_index, write_time, delay),
            Ok(_) => {}
            Err(reason) => report::emit_event(Event::DeadLetter { name: site.function, id: &self.row.id, reason }),
        }
    }

    fn decide_retry(&self, verdict: Verdict) -> Result<Duration, Reason> {
        let (policy, min_delay) = (self.context.settings.policy, verdict.retry_after().unwrap_or_default());
        let remaining = policy.call_timeout().map(|timeout| timeout.saturating_sub(self.row.age));
        let deadline = Deadline(remaining.map(|remaining| self.claim_time + remaining));
        // Delivery is at least once, so an unknown error is retried. No caller waits, so no `Retry-After` is too long.
        let verdict = if verdict.is(Verdict::UNKNOWN) { Verdict::INTERRUPTED.after(min_delay) } else { verdict };
        let mut policy = policy.with_only_retry_limit(policy.max).cap(policy.max_delay().max(min_delay));
        policy.shutdown = None;
        let mut retries = self.row.counts.failure_count;
        decide(&policy, deadline, &mut retries, &mut Waiter::default(), verdict, &FailureContext::default())
    }
}
