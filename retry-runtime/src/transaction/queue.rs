use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Mutex;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

use crate::core::lock;
use crate::core::policy::Policy;

/// The backoff for conflicts while no call in this queue commits, such as conflicts with another process.
const CONFLICT_BACKOFF: Policy = Policy::new().base(Duration::from_millis(2));

/// An adaptive concurrency limit for transactions that contend for the same rows.
///
/// A call acquires a permit before its connection, in FIFO order, and a retry keeps its position. The number of permits
/// starts at 4, decreases with conflicts and increases with successes. Conflicts do not count toward `max`: they are
/// retried until the deadline (default 30 s), with backoff only while no other call commits.
///
/// Share a queue only among functions that use the same rows, or uncontended calls wait behind contended ones.
///
/// ```
/// use retry_runtime::Queue;
///
/// static ACCOUNTS: Queue = Queue::new();
/// ```
#[derive(Debug)]
#[doc(alias("concurrency limit", "semaphore", "admission control"))]
pub struct Queue(Mutex<State>);

#[derive(Debug)]
struct State {
    limit: f64,
    running_count: u32,
    next_position: u64,
    commit_count: u64,
    waiting: BTreeMap<u64, Waker>,
    frozen_until: Option<Instant>,
}

/// The outcomes of an attempt that adjust the concurrency limit.
#[derive(Clone, Copy)]
pub(super) enum AttemptOutcome {
    Success,
    Race,
    Lock,
}

impl Queue {
    /// Creates an empty queue.
    pub const fn new() -> Self {
        Self(Mutex::new(State {
            limit: 4.0,
            running_count: 0,
            next_position: 0,
            commit_count: 0,
            waiting: BTreeMap::new(),
            frozen_until: None,
        }))
    }

    pub(super) fn create_permit(&self) -> Permit<'_> {
        let mut state = lock(&self.0);
        state.next_position += 1;
        let (position, last_commit_count) = (state.next_position, state.commit_count);
        Permit { queue: self, position, acquired_at: None, last_commit_count, stalled_conflict_count: 0 }
    }
}

impl Default for Queue {
    fn default() -> Self {
        Self::new()
    }
}

impl State {
    fn has_capacity(&self) -> bool {
        f64::from(self.running_count + 1) <= self.limit
    }

    fn adjust_limit(&mut self, outcome: AttemptOutcome, duration: Duration) {
        let now = Instant::now();
        let factor = match outcome {
            AttemptOutcome::Success
                if self.waiting.is_empty() || self.frozen_until.is_some_and(|until| now < until) =>
            {
                1.0
            }
            // Grow by 1 % per millisecond of the attempt, up to 5 %. Short attempts have little latency to overlap, so
            // more permits would add conflicts without adding throughput.
            AttemptOutcome::Success => 1.0 + (duration.as_secs_f64() * 10.0).min(0.05),
            AttemptOutcome::Race => 0.95,
            // A deadlock blocks other calls until the server detects it, so reduce the limit sharply.
            AttemptOutcome::Lock => {
                self.frozen_until = Some(now + (duration * 10).min(Duration::from_secs(10)));
                0.5
            }
        };
        // Successes can occur faster than waiters wake up, so the limit never grows beyond the demand.
        let demand = f64::from(self.running_count) + self.waiting.len() as f64;
        self.limit = (self.limit * factor).clamp(1.0, self.limit.max(demand));
    }

    fn wake_oldest(&self) {
        if let Some(waker) = self.waiting.values().next().filter(|_| self.has_capacity()) {
            waker.wake_by_ref();
        }
    }
}

/// One call's position in the queue, which it keeps for all of its attempts.
pub(super) struct Permit<'q> {
    queue: &'q Queue,
    position: u64,
    /// When the permit was acquired, or `None` if it is not held.
    acquired_at: Option<Instant>,
    last_commit_count: u64,
    /// The number of consecutive conflicts during which no call in the queue committed.
    stalled_conflict_count: u32,
}

impl Permit<'_> {
    pub(super) async fn acquire(&mut self) {
        if self.acquired_at.is_some() {
            return;
        }
        poll_fn(|cx| {
            let mut state = lock(&self.queue.0);
            let is_oldest = state.waiting.keys().next().is_none_or(|&oldest| self.position <= oldest);
            if !(is_oldest && state.has_capacity()) {
                state.waiting.insert(self.position, cx.waker().clone());
                return Poll::Pending;
            }
            state.waiting.remove(&self.position);
            state.running_count += 1;
            state.wake_oldest();
            self.acquired_at = Some(Instant::now());
            Poll::Ready(())
        })
        .await;
    }

    /// Releases the permit, or stops waiting for it.
    pub(super) fn release(&mut self, outcome: Option<AttemptOutcome>) {
        let mut state = lock(&self.queue.0);
        state.waiting.remove(&self.position);
        if let Some(acquired_at) = self.acquired_at.take() {
            if let Some(outcome) = outcome {
                state.adjust_limit(outcome, acquired_at.elapsed());
            }
            state.running_count -= 1;
        }
        state.commit_count += u64::from(matches!(outcome, Some(AttemptOutcome::Success)));
        state.wake_oldest();
    }

    /// The first conflict without a commit has no delay, since it can be reported before the commit that caused it.
    pub(super) fn compute_conflict_delay(&mut self) -> Duration {
        let commit_count = lock(&self.queue.0).commit_count;
        self.stalled_conflict_count =
            if commit_count == self.last_commit_count { self.stalled_conflict_count.saturating_add(1) } else { 0 };
        self.last_commit_count = commit_count;
        self.stalled_conflict_count
            .checked_sub(2)
            .map_or(Duration::ZERO, |retry_index| CONFLICT_BACKOFF.compute_delay(retry_index))
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.release(None);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn try_acquire(permit: &mut Permit<'_>) -> bool {
        permit.acquire().now_or_never().is_some()
    }

    fn get_limit(queue: &Queue) -> f64 {
        lock(&queue.0).limit
    }

    fn fill_queue(queue: &Queue) -> Vec<Permit<'_>> {
        let mut permits: Vec<_> = (0..8).map(|_| queue.create_permit()).collect();
        let acquired: Vec<_> = permits.iter_mut().map(try_acquire).collect();
        assert_eq!(acquired, [true, true, true, true, false, false, false, false]);
        permits
    }

    #[tokio::test]
    async fn permits_are_fifo_and_retry_keeps_its_position() {
        let queue = Queue::new();
        let mut permits = fill_queue(&queue);
        permits[0].release(None);
        assert!(!try_acquire(&mut permits[5]));
        assert!(try_acquire(&mut permits[0]));
        permits[1].release(None);
        assert!(try_acquire(&mut permits[4]));
    }

    #[tokio::test]
    async fn dropped_permits_are_released() {
        let queue = Queue::new();
        drop(fill_queue(&queue));
        fill_queue(&queue);
    }

    #[tokio::test(start_paused = true)]
    async fn deadlock_halves_limit_and_freezes_it_for_ten_attempt_durations() {
        let queue = Queue::new();
        let mut permits = fill_queue(&queue);
        tokio::time::advance(Duration::from_millis(100)).await;
        permits[0].release(Some(AttemptOutcome::Lock));
        tokio::time::advance(Duration::from_millis(999)).await;
        permits[1].release(Some(AttemptOutcome::Success));
        assert_eq!(get_limit(&queue), 2.0);
        tokio::time::advance(Duration::from_millis(1)).await;
        permits[2].release(Some(AttemptOutcome::Success));
        assert_eq!(get_limit(&queue), 2.0 * 1.05);
    }

    #[tokio::test(start_paused = true)]
    async fn short_attempt_raises_limit_less() {
        let queue = Queue::new();
        let mut permits = fill_queue(&queue);
        tokio::time::advance(Duration::from_millis(1)).await;
        permits[0].release(Some(AttemptOutcome::Success));
        assert_eq!(get_limit(&queue), 4.0 * 1.01);
    }

    #[tokio::test]
    async fn limit_stays_at_one_after_conflicts_and_uncontended_successes() {
        let queue = Queue::new();
        for outcome in [[AttemptOutcome::Race; 50], [AttemptOutcome::Success; 50]].concat() {
            let mut permit = queue.create_permit();
            assert!(try_acquire(&mut permit));
            permit.release(Some(outcome));
        }
        assert_eq!(get_limit(&queue), 1.0);
    }
}
