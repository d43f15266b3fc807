//! Tracks whether a pool that has a fallback is usable. A task probes it, so that no caller waits for a dead server.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::RetryPool;
use crate::call::report;
use crate::connection::session::Connector;
use crate::core::combinators::race;
use crate::core::decision::Deadline;
use crate::core::health::{FailureKind, Health};
use crate::core::lock;
use crate::driver::{Pool, Sql};

/// A statement that takes this long starts a probe, and another at each further interval.
const SLOW_STATEMENT_INTERVAL: Duration = Duration::from_millis(250);

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// The minimum delays between probes. Each probe opens a connection.
const INTERVAL_WHILE_UP: Duration = Duration::from_secs(2);
const INTERVAL_WHILE_DOWN: Duration = Duration::from_millis(100);

/// The pool to fall back to, and the state of the pool that comes before it.
#[derive(Debug)]
pub(super) struct Fallback<P> {
    pub(super) pool: RetryPool<P>,
    state: Mutex<State>,
    probe_failed: Notify,
}

#[derive(Debug, Default)]
struct State {
    is_first_pool_down: bool,
    next_probe_at: Option<Instant>,
}

impl<P> Fallback<P> {
    pub(super) fn new(pool: RetryPool<P>) -> Self {
        Self { pool, state: Mutex::default(), probe_failed: Notify::new() }
    }

    /// Makes callers skip the first pool until a probe succeeds.
    pub(super) fn record_failure(&self) {
        let mut state = lock(&self.state);
        if !state.is_first_pool_down {
            *state = State { is_first_pool_down: true, next_probe_at: None };
        }
    }
}

impl<P: Pool> Fallback<P> {
    pub(super) fn should_skip(self: &Arc<Self>, first: &RetryPool<P>) -> bool {
        let is_down = lock(&self.state).is_first_pool_down || first.policy.health.is_some_and(Health::is_down);
        if is_down {
            self.start_probe(first);
        }
        is_down
    }

    /// Returns once a probe has found `first` unreachable or unresponsive.
    pub(super) async fn wait_for_failure(self: &Arc<Self>, first: &RetryPool<P>) {
        let start_probes = async {
            loop {
                sleep(SLOW_STATEMENT_INTERVAL).await;
                self.start_probe(first);
            }
        };
        let Ok(()): Result<(), !> = race(self.probe_failed.notified(), start_probes).await;
    }

    /// Does nothing if a probe is running or is not due.
    fn start_probe(self: &Arc<Self>, first: &RetryPool<P>) {
        let (mut state, now) = (lock(&self.state), Instant::now());
        if state.next_probe_at.is_none_or(|due_at| due_at <= now) {
            // This expires by itself, in case the task's runtime shuts down.
            state.next_probe_at = Some(now + PROBE_TIMEOUT + INTERVAL_WHILE_DOWN);
            tokio::spawn(Arc::clone(self).run_probe(first.pool.clone(), first.policy.health));
        }
    }

    async fn run_probe(self: Arc<Self>, first: P, health: Option<&'static Health>) {
        let ping = async {
            let mut session = first.connect_or_acquire().await?;
            session.execute(Sql::PING, Deadline::default()).await.map(|_| session.release())
        };
        let is_down = !matches!(timeout(PROBE_TIMEOUT, ping).await, Ok(Ok(())));
        if is_down {
            self.probe_failed.notify_waiters();
            // They would be the first connections that callers get after the recovery.
            let _ = timeout(PROBE_TIMEOUT, first.discard_idle()).await;
        }
        let next_probe_at = Some(Instant::now() + if is_down { INTERVAL_WHILE_DOWN } else { INTERVAL_WHILE_UP });
        *lock(&self.state) = State { is_first_pool_down: is_down, next_probe_at };
        let record = |health: &Health| {
            if is_down { health.record_failure(FailureKind::Failures(1)) } else { health.record_success(false) }
        };
        health.and_then(record).map(report::emit_event);
    }
}
