//! The health of one server, shared by all calls to it.

mod wait_queue;
pub(crate) mod waiter;

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

use self::wait_queue::WaitQueue;
use super::event::Event;
use super::failure::CallSite;
use super::lock;

/// Retries are queued after this many consecutive failures. A single call reaches it with the default `max`.
const FAILURE_THRESHOLD: u32 = 3;

/// Consecutive failures are reported as an outage only after this long without a success.
const MIN_OUTAGE_DURATION: Duration = Duration::from_millis(500);

/// An outage expires after this long without a failure: a service that sheds all load never sees a success.
const OUTAGE_EXPIRY: Duration = Duration::from_secs(5);

/// A circuit breaker for one server, which makes retries wait during an outage instead of failing.
///
/// After three consecutive failures to reach the server, retries wait in a queue, and count toward neither `max` nor a
/// [`Budget`](crate::Budget). One retry at a time probes the server, and the first success releases the others. A call
/// waits until its policy's deadline (default 30 s). First attempts are never delayed.
///
/// A server that refuses writes is down until a write succeeds. Otherwise any successful call marks it as up, so share a `Health` only among calls to the same server.
///
/// ```
/// use retry_runtime::{Health, Policy};
///
/// static DB: Health = Health::new().name("orders");
/// static POLICY: Policy = Policy::new().ride_out(&DB);
///
/// assert!(!DB.is_down());
/// ```
#[derive(Debug)]
#[doc(alias("circuit breaker", "failover", "outage"))]
pub struct Health {
    name: &'static str,
    max_waiting: usize,
    /// Whether `State::failures` is `Some`, so that a successful call needs no lock.
    has_recent_failure: AtomicBool,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    failures: Option<ConsecutiveFailures>,
    /// How often a success has reset `failures`, how many of those were writes, and how many ended an outage.
    reset_count: u64,
    write_reset_count: u64,
    recovery_count: u64,
    queue: WaitQueue,
}

/// The failures since the server last responded.
#[derive(Debug)]
struct ConsecutiveFailures {
    first_at: Instant,
    last_at: Instant,
    count: u32,
    /// Pool timeouts make retries wait too, but are no evidence of an outage.
    pool_timeout_count: u32,
    /// When the server last refused a write because it is read-only.
    read_only_at: Option<Instant>,
    /// Whether any call has failed for another reason since the last successful read.
    has_other_failure: bool,
    /// The first function that timed out. Its timeouts are not counted, because it may only be slow.
    slow_site: Option<&'static CallSite>,
    is_down: bool,
}

/// How a failed attempt counts toward an outage.
#[derive(Clone, Copy)]
pub(crate) enum FailureKind {
    /// This many attempts, including those of a nested call, were refused or interrupted.
    Failures(u32),
    Timeout(&'static CallSite),
    ReadOnly,
    PoolTimeout,
    /// The failure is specific to the call, and does not indicate an outage.
    CallSpecific,
}

impl Health {
    /// Creates a `Health` whose server is up, and on which up to 10,000 calls may wait.
    pub const fn new() -> Self {
        let state =
            State { failures: None, reset_count: 0, write_reset_count: 0, recovery_count: 0, queue: WaitQueue::new() };
        Self {
            name: "default",
            max_waiting: 10_000,
            has_recent_failure: AtomicBool::new(false),
            state: Mutex::new(state),
        }
    }

    /// Sets the name that events and the gauge show.
    #[must_use]
    pub const fn name(mut self, name: &'static str) -> Self {
        self.name = name;
        self
    }

    /// Sets how many calls may wait. Further calls retry normally, up to their `max`.
    #[must_use]
    pub const fn max_waiting(mut self, calls: usize) -> Self {
        self.max_waiting = calls;
        self
    }

    #[inline]
    pub(crate) fn has_recent_failure(&self) -> bool {
        self.has_recent_failure.load(Relaxed)
    }

    /// Whether retries wait in the queue.
    pub(crate) fn is_queueing_retries(&self) -> bool {
        self.has_recent_failure() && lock(&self.state).is_queueing_retries()
    }

    /// Records a response from the server. Returns any event, so that the caller reports it without the lock.
    pub(crate) fn record_success(&self, is_write: bool) -> Option<Event<'static>> {
        let state = &mut *lock(&self.state);
        let failures = state.failures.as_mut()?;
        // A read shows only that the server is reachable, which releases the other reads.
        if !is_write && failures.read_only_at.is_some_and(|time| time.elapsed() < OUTAGE_EXPIRY) {
            if mem::take(&mut failures.has_other_failure) {
                state.queue.release();
            }
            return None;
        }
        let failures = state.failures.take()?;
        state.write_reset_count += u64::from(is_write);
        self.has_recent_failure.store(false, Relaxed);
        state.reset_count += 1;
        state.recovery_count += u64::from(failures.is_down);
        state.queue.release();
        failures.is_down.then(|| Event::Up { health: self.name, after: failures.first_at.elapsed() })
    }

    pub(crate) fn record_failure(&self, kind: FailureKind) -> Option<Event<'static>> {
        let (state, now) = (&mut *lock(&self.state), Instant::now());
        let was_queueing = state.is_queueing_retries();
        self.has_recent_failure.store(true, Relaxed);
        let failures = state.failures.get_or_insert(ConsecutiveFailures {
            first_at: now,
            last_at: now,
            count: 0,
            pool_timeout_count: 0,
            read_only_at: None,
            has_other_failure: false,
            slow_site: None,
            is_down: false,
        });
        if failures.count == 0 {
            failures.first_at = now;
        }
        failures.last_at = now;
        let added_count = match kind {
            FailureKind::Failures(count) => count,
            FailureKind::Timeout(site) => u32::from(*failures.slow_site.get_or_insert(site) != site),
            // The server has stated it, so no further evidence is needed.
            FailureKind::ReadOnly => FAILURE_THRESHOLD,
            FailureKind::PoolTimeout | FailureKind::CallSpecific => 0,
        };
        failures.count = failures.count.saturating_add(added_count);
        match kind {
            FailureKind::ReadOnly => failures.read_only_at = Some(now),
            FailureKind::PoolTimeout => failures.pool_timeout_count = failures.pool_timeout_count.saturating_add(1),
            _ => {}
        }
        failures.has_other_failure |= !matches!(kind, FailureKind::ReadOnly);
        if !was_queueing && failures.is_queueing_retries() {
            state.queue.schedule_probe();
        }
        let has_lasted = failures.count >= FAILURE_THRESHOLD && now - failures.first_at >= MIN_OUTAGE_DURATION;
        let is_new_outage = !failures.is_down && has_lasted && !matches!(kind, FailureKind::PoolTimeout);
        failures.is_down |= is_new_outage;
        is_new_outage.then_some(Event::Down { health: self.name })
    }

    /// Returns whether the server is down, after expiring an outage that has no recent failure and no waiter.
    pub(crate) fn refresh_status(&self) -> (bool, Option<Event<'static>>) {
        let State { failures, queue, .. } = &mut *lock(&self.state);
        let Some(failures) = failures.as_mut().filter(|failures| failures.is_down) else { return (false, None) };
        // The failure count is kept, so that one more failure marks the server as down again.
        failures.is_down = !queue.is_empty() || failures.last_at.elapsed() < OUTAGE_EXPIRY;
        let event = Event::Up { health: self.name, after: failures.first_at.elapsed() };
        (failures.is_down, (!failures.is_down).then_some(event))
    }
}

impl Default for Health {
    fn default() -> Self {
        Self::new()
    }
}

impl State {
    fn is_queueing_retries(&self) -> bool {
        self.failures.as_ref().is_some_and(ConsecutiveFailures::is_queueing_retries)
    }
}

impl ConsecutiveFailures {
    fn is_queueing_retries(&self) -> bool {
        self.count.saturating_add(self.pool_timeout_count) >= FAILURE_THRESHOLD
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::sync::mpsc;

    use super::*;
    use crate::built_in;
    use crate::core::policy::Policy;

    #[test]
    fn success_on_healthy_server_takes_no_lock() {
        static DB: Health = Health::new();
        let (_guard, (sender, receiver)) = (lock(&DB.state), mpsc::channel());
        std::thread::spawn(move || {
            let call = Policy::new().ride_out(&DB).retry(built_in::io, || async { io::Result::Ok(()) });
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(call).unwrap();
            sender.send(DB.is_down())
        });
        assert_eq!(receiver.recv_timeout(Duration::from_secs(10)), Ok(false));
    }
}
