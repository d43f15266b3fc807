//! Renews leases, polls and claims, in that order of priority and on one connection.
//!
//! After an outage the renewal therefore comes first, and a worker does not claim a message that it is still running.

use std::future::pending;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::connection::{BACKOFF, DedicatedConnection};
use super::delivery::{ClaimedMessage, Context, MAX_TIMER_DELAY};
use super::leases::BATCH_SIZE;
use super::schedule::Cursor;
use super::store::create_row_error;
use crate::core::combinators::race;
use crate::dialects::outbox::{ClaimedRow, Lease};
use crate::dialects::session::StatementError;

/// With the statistics, an idle worker stays below one query a second.
const POLL_INTERVAL: Duration = Duration::from_millis(1050);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(10);

/// A worker prefetches as many messages as its handlers have finished in one or two of these periods.
const PREFETCH_PERIOD: Duration = Duration::from_millis(50);
const MAX_PREFETCH_COUNT: usize = 2 * BATCH_SIZE;

/// Claiming pauses while this many leases are for suspects or for outcomes that are not written yet.
const MAX_UNWRITTEN_COUNT: usize = 4 * BATCH_SIZE;

/// The pause after a claim that has caught up. Under load, one claim then serves many commits.
const CLAIM_INTERVAL: Duration = Duration::from_millis(3);

/// `run_until_idle` waits for a retry that is due this soon. The default policy's first delay is longer.
const IDLE_HORIZON: Duration = Duration::from_millis(500);

pub(super) struct Dispatcher {
    context: Arc<Context>,
    connection: DedicatedConnection,
    deliveries: JoinSet<bool>,
    /// They run one at a time, so they must not count against the prefetch of other messages.
    suspects: JoinSet<bool>,
    renewal_time: Instant,
    poll_time: Instant,
    claim_time: Instant,
    /// The numbers of attempts that ended in the previous and in the current prefetch period.
    attempt_counts: [usize; 2],
    period_start: Instant,
    /// Whether the last poll found no message within the idle horizon, and no claim has found one since.
    is_idle: bool,
}

impl Dispatcher {
    pub(super) fn new(context: Arc<Context>) -> Self {
        let (connection, now) = (DedicatedConnection::new(&context.store), Instant::now());
        Self {
            context,
            connection,
            deliveries: JoinSet::new(),
            suspects: JoinSet::new(),
            renewal_time: now,
            poll_time: now,
            claim_time: now,
            attempt_counts: [0; 2],
            period_start: now,
            is_idle: false,
        }
    }

    /// Returns once the worker holds no lease, and has been stopped or, with `until_idle`, finds no message.
    pub(super) async fn run(mut self, until_idle: bool) {
        let mut retry_index = 0;
        loop {
            let is_finished = self.context.stop.initialized() || (until_idle && self.is_idle);
            if is_finished && self.context.leases.count() == 0 {
                return;
            }
            match self.run_step(until_idle).await {
                Ok(()) => retry_index = 0,
                Err(error) => {
                    self.context.store.report_failure(&error);
                    sleep(BACKOFF.compute_delay(retry_index)).await;
                    retry_index = retry_index.saturating_add(1);
                }
            }
        }
    }

    /// Runs the most urgent statement, or waits until one may be needed.
    async fn run_step(&mut self, until_idle: bool) -> Result<(), StatementError> {
        let (timer, now) = (self.context.schedule.fire_timers(), Instant::now());
        let (limit, is_stopped) = (self.compute_claim_limit(now), self.context.stop.initialized());
        if now >= self.renewal_time {
            if self.context.leases.count() > 0 {
                return self.renew_leases().await;
            }
            self.renewal_time = now + self.context.settings.lease_duration / 4;
        }
        if !is_stopped {
            if now >= self.poll_time {
                return self.poll().await;
            }
            if limit > 0
                && now >= self.claim_time
                && let Some((name_index, cursor)) = self.context.schedule.take_claim()
            {
                let result = self.claim(name_index, cursor, limit).await;
                return result.inspect_err(|_| self.context.schedule.add_claim(name_index, cursor, Duration::ZERO));
            }
            let expects_claim = now < self.claim_time || timer.is_some_and(|time| time <= now + IDLE_HORIZON);
            if until_idle && !self.is_idle && !expects_claim && self.context.leases.count() == 0 {
                // A due row that is locked would otherwise cause a busy loop.
                sleep(IDLE_HORIZON / 100).await;
                return self.poll().await;
            }
        }
        let wake_time =
            [timer, (!is_stopped).then_some(self.poll_time), Some(self.claim_time).filter(|time| *time > now)]
                .into_iter()
                .flatten()
                .fold(self.renewal_time, Ord::min);
        let next_delivery = async {
            let Some(result) = self.deliveries.join_next().await else { return pending().await };
            self.attempt_counts[1] += usize::from(result.unwrap_or(false));
        };
        let _ = race(race(self.context.schedule.changed.notified(), next_delivery), sleep_until(wake_time)).await;
        Ok(())
    }

    /// Slow handlers get no prefetch, which leaves the rows to other workers. Fast ones get it in large batches.
    fn compute_claim_limit(&mut self, now: Instant) -> usize {
        let elapsed = now - self.period_start;
        if elapsed >= PREFETCH_PERIOD {
            let [_, last_count] = mem::take(&mut self.attempt_counts);
            self.attempt_counts[0] = if elapsed < 2 * PREFETCH_PERIOD { last_count } else { 0 };
            self.period_start = now;
        }
        while let Some(result) = self.deliveries.try_join_next().or_else(|| self.suspects.try_join_next()) {
            self.attempt_counts[1] += usize::from(result.unwrap_or(false));
        }
        let (prefetch_count, task_count) =
            (MAX_PREFETCH_COUNT.min(self.attempt_counts.iter().sum()), self.deliveries.len());
        let free_count = (self.context.settings.concurrency + prefetch_count).saturating_sub(task_count);
        let has_room =
            free_count > prefetch_count / 2 && self.context.leases.count() < task_count + MAX_UNWRITTEN_COUNT;
        if has_room { free_count.min(BATCH_SIZE) } else { 0 }
    }

    async fn renew_leases(&mut self) -> Result<(), StatementError> {
        let (start_time, duration) = (Instant::now(), self.context.settings.lease_duration);
        for leases in self.context.leases.list().chunks(BATCH_SIZE) {
            self.connection.run(&self.context.store.table.build_renewal(leases, duration)).await?;
        }
        // A lease counts from the start of its statement, so a slow renewal is repeated before anything else.
        self.renewal_time = start_time + duration / 4;
        Ok(())
    }

    /// Finds the oldest free message of each name: one of another process, an expired lease, or a retry.
    async fn poll(&mut self) -> Result<(), StatementError> {
        let (Context { store, schedule, leases, .. }, start_time) = (&*self.context, Instant::now());
        let held_no_lease = leases.count() == 0;
        schedule.expire_spans();
        let row = self.connection.run(&store.table.build_poll(&schedule.names)).await?.pop().unwrap_or_default();
        let times: Result<Vec<Cursor>, _> = row.lines().map(str::parse).collect();
        let Ok([server_time, due_times @ ..]) = times.as_deref() else { return Err(create_row_error()) };
        schedule.set_clock(*server_time);
        self.is_idle = held_no_lease;
        for (name_index, &due_at) in due_times.iter().enumerate().filter(|(_, due_at)| **due_at >= 0) {
            let delay = Duration::from_micros((due_at - server_time).try_into().unwrap_or(0));
            self.is_idle &= delay > IDLE_HORIZON;
            if delay <= MAX_TIMER_DELAY {
                schedule.add_claim(name_index, due_at, delay);
            }
        }
        // A poll has no cursor, so under an old snapshot it reads past every deleted row. That gets 5 % of the time.
        self.poll_time = Instant::now() + (start_time.elapsed() * 20).clamp(POLL_INTERVAL, MAX_POLL_INTERVAL);
        Ok(())
    }

    async fn claim(&mut self, name_index: usize, cursor: Cursor, limit: usize) -> Result<(), StatementError> {
        let Context { store, schedule, settings, leases, .. } = &*self.context;
        let lease_id = rand::random_range(1..i64::MAX);
        let claim =
            store.table.build_claim(schedule.names[name_index], cursor, limit, lease_id, settings.lease_duration);
        let (texts, claim_time) = (self.connection.run(&claim).await?, Instant::now());
        // A row that was edited into an unreadable form must not hold up the others.
        let mut rows: Vec<_> = texts.iter().filter_map(|text| ClaimedRow::parse(text)).collect();
        if rows.len() < texts.len() {
            store.report_failure(&create_row_error());
        }
        rows.sort_by_key(|row| row.due_at);
        match rows.last().filter(|_| texts.len() == limit) {
            Some(last) => schedule.add_claim(name_index, last.due_at, Duration::ZERO),
            None => self.claim_time = claim_time + CLAIM_INTERVAL,
        }
        self.is_idle &= rows.is_empty();
        for row in rows {
            let (context, lease) = (Arc::clone(&self.context), Lease { message_id: row.id, id: lease_id });
            leases.insert(lease);
            let message = ClaimedMessage { context, name_index, row, lease, claim_time };
            if message.is_suspect() { &mut self.suspects } else { &mut self.deliveries }.spawn(message.deliver());
        }
        Ok(())
    }
}
