//! The state of one call that waits for a server to recover.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Health;
use super::wait_queue::PROBE_INTERVAL;
use crate::core::combinators::race;
use crate::core::failure::Reason;
use crate::core::lock;
use crate::core::timer::sleep;

/// The time limit if the policy has no deadline. It starts at the first wait, so that a success reads no clock.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Waiter {
    /// `State::reset_count` and `State::write_reset_count` at the call's previous failure.
    reset_counts: Option<(u64, u64)>,
    entry: Option<Box<QueueEntry>>,
}

/// A call's entry in the wait queue, which lasts until the call ends.
struct QueueEntry {
    health: &'static Health,
    waiter_id: u64,
    deadline: Instant,
    recovery_count: u64,
    /// Completes when the next attempt may start. `None` while the call is not queued.
    retry_ready: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
}

impl Waiter {
    /// Queues the call's retry, to start after at least `min_delay`. Returns `false` if normal backoff applies.
    pub(crate) fn try_enqueue(
        &mut self,
        health: &'static Health,
        deadline: Option<Instant>,
        min_delay: Duration,
        is_read_only: bool,
    ) -> Result<bool, Reason> {
        let mut state = lock(&health.state);
        if let Some(entry) = &self.entry {
            state.queue.end_attempt(entry.waiter_id);
        }
        // If other calls succeed between this call's failures, the fault is its own, so `max` must apply.
        let counts = (state.reset_count, state.write_reset_count);
        let has_other_success = (self.reset_counts.replace(counts))
            .is_some_and(|previous| if is_read_only { previous.1 != counts.1 } else { previous != counts });
        if has_other_success || !state.is_queueing_retries() {
            return Ok(false);
        }

        let now = Instant::now();
        let deadline = self.entry.as_ref().map(|entry| entry.deadline).or(deadline).unwrap_or(now + DEFAULT_TIMEOUT);
        if deadline.saturating_duration_since(now) <= min_delay + PROBE_INTERVAL.end {
            return if self.has_waited() { Err(Reason::Deadline) } else { Ok(false) };
        }
        if self.entry.is_none() {
            let (waiter_id, recovery_count) = (state.queue.register(health.max_waiting), state.recovery_count);
            self.entry = waiter_id.map(|waiter_id| {
                Box::new(QueueEntry { health, waiter_id, deadline, recovery_count, retry_ready: None })
            });
        }
        let Some(entry) = &mut self.entry else { return Ok(false) };
        entry.retry_ready = Some(Box::pin(wait_for_retry(health, entry.waiter_id, deadline)));
        Ok(true)
    }

    pub(crate) fn is_queued(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| entry.retry_ready.is_some())
    }

    pub(crate) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(entry) = &mut self.entry
            && let Some(retry_ready) = &mut entry.retry_ready
        {
            ready!(retry_ready.as_mut().poll(cx));
            entry.retry_ready = None;
        }
        Poll::Ready(())
    }

    /// Leaves the queue.
    pub(crate) fn cancel(&mut self) {
        self.entry = None;
    }

    pub(crate) fn has_waited(&self) -> bool {
        self.entry.is_some()
    }

    /// Whether an outage has ended since the call first waited.
    pub(crate) fn has_seen_recovery(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| lock(&entry.health.state).recovery_count != entry.recovery_count)
    }
}

impl Drop for QueueEntry {
    fn drop(&mut self) {
        lock(&self.health.state).queue.unregister(self.waiter_id);
    }
}

/// Returns when the call becomes the prober, the server recovers, or `deadline` is imminent.
async fn wait_for_retry(health: &Health, waiter_id: u64, deadline: Instant) {
    let check_queue = || {
        let mut state = lock(&health.state);
        let (notifier, receiver) = state.is_queueing_retries().then(oneshot::channel)?;
        Some((state.queue.try_start_probe(waiter_id, notifier)?, receiver))
    };
    let waiting = async {
        while let Some((check_interval, receiver)) = check_queue() {
            // Retry even if a new outage has begun, or a call that always fails would never leave the queue.
            let Ok(Ok(delay)) = race(receiver, pin!(sleep(check_interval))).await else { continue };
            return sleep(delay).await;
        }
    };
    // Errors are not stored across a wait, so a last attempt just before the deadline produces the one to return.
    let timeout = (deadline - rand::random_range(PROBE_INTERVAL)).saturating_duration_since(Instant::now());
    if race(pin!(waiting), pin!(sleep(timeout))).await.is_err() {
        lock(&health.state).queue.stop_waiting(waiter_id);
    }
}
