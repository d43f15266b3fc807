//! The calls that wait for a server. Selects the next probe, and staggers the retries after recovery.
//!
//! There is no background task, because the waiters may be on several runtimes, any of which can shut down.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

/// The delay between the end of one probe and the start of the next.
pub(super) const PROBE_INTERVAL: Range<Duration> = Duration::from_millis(50)..Duration::from_millis(90);

/// After this time another probe starts, and the slow one keeps running. Every waiter also checks the queue at this
/// interval, in case the next prober's future is not being polled.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// The interval between released waiters. It is reduced so that all start within [`MAX_RELEASE_DELAY`].
const RELEASE_INTERVAL: Duration = Duration::from_millis(1);
const MAX_RELEASE_DELAY: Duration = Duration::from_millis(100);

/// Releases a waiter after the delay that is sent. Dropping it makes the waiter check the queue again.
pub(super) type Notifier = oneshot::Sender<Duration>;

#[derive(Debug)]
pub(super) struct WaitQueue {
    /// The number of registered calls, whether they are waiting or running an attempt.
    call_count: usize,
    last_id: u64,
    /// Keyed by waiter ID, so oldest first. The value is `None` for a waiter that has been woken to check again.
    waiting: BTreeMap<u64, Option<Notifier>>,
    /// The ID of the last prober. Probing is round-robin, so that a call that always fails blocks no other.
    prober_id: u64,
    is_probing: bool,
    next_probe_at: Option<Instant>,
}

impl WaitQueue {
    pub(super) const fn new() -> Self {
        Self {
            call_count: 0,
            last_id: 0,
            waiting: BTreeMap::new(),
            prober_id: 0,
            is_probing: false,
            next_probe_at: None,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Returns a new waiter ID, or `None` if `limit` calls are already registered.
    pub(super) fn register(&mut self, limit: usize) -> Option<u64> {
        (self.call_count < limit).then(|| {
            self.call_count += 1;
            self.last_id += 1;
            self.last_id
        })
    }

    pub(super) fn unregister(&mut self, waiter_id: u64) {
        self.call_count -= 1;
        self.end_attempt(waiter_id);
        self.stop_waiting(waiter_id);
    }

    /// Makes `waiter_id` the prober and returns `None` if a probe is due. Otherwise returns when to check again.
    pub(super) fn try_start_probe(&mut self, waiter_id: u64, notifier: Notifier) -> Option<Duration> {
        let now = Instant::now();
        // Clamped, because a runtime whose paused clock is far ahead may have set `next_probe_at`.
        let due_at = *self.next_probe_at.insert(self.next_probe_at.unwrap_or(now).min(now + PROBE_TIMEOUT));
        if now < due_at {
            self.waiting.insert(waiter_id, Some(notifier));
            return Some(if self.find_next_prober() == Some(waiter_id) { due_at - now } else { PROBE_TIMEOUT });
        }
        (self.prober_id, self.is_probing, self.next_probe_at) = (waiter_id, true, Some(now + PROBE_TIMEOUT));
        self.stop_waiting(waiter_id);
        None
    }

    pub(super) fn stop_waiting(&mut self, waiter_id: u64) {
        self.waiting.remove(&waiter_id);
        self.wake_next_prober();
    }

    pub(super) fn end_attempt(&mut self, waiter_id: u64) {
        if self.is_probing && self.prober_id == waiter_id {
            self.schedule_probe();
        }
    }

    pub(super) fn schedule_probe(&mut self) {
        (self.is_probing, self.next_probe_at) = (false, Some(Instant::now() + rand::random_range(PROBE_INTERVAL)));
        self.wake_next_prober();
    }

    pub(super) fn release(&mut self) {
        let waiter_count = self.waiting.len();
        for (index, notifier) in mem::take(&mut self.waiting).into_values().flatten().enumerate() {
            let _ = notifier.send(compute_release_delay(index, waiter_count));
        }
    }

    fn find_next_prober(&self) -> Option<u64> {
        self.waiting.range(self.prober_id + 1..).chain(&self.waiting).next().map(|(&waiter_id, _)| waiter_id)
    }

    fn wake_next_prober(&mut self) {
        if let Some(waiter_id) = self.find_next_prober() {
            self.waiting.insert(waiter_id, None);
        }
    }
}

fn compute_release_delay(index: usize, waiter_count: usize) -> Duration {
    RELEASE_INTERVAL.min(MAX_RELEASE_DELAY.div_f64(waiter_count as f64)).mul_f64(index as f64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, ..Default::default() })]

        #[test]
        fn release_delays_increase_and_stay_within_the_maximum(
            (count, index) in prop_oneof![2..300usize, 2..100_000usize].prop_flat_map(|count| (Just(count), 1..count)),
        ) {
            let (previous, current) = (compute_release_delay(index - 1, count), compute_release_delay(index, count));
            prop_assert!(previous < current && current - previous <= RELEASE_INTERVAL && current <= MAX_RELEASE_DELAY);
        }
    }
}
