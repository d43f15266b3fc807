//! Acquires a connection from a pool. Waiting for a slot may take any time, but connecting may not.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::coop::unconstrained;
use tokio::time::{sleep, timeout};

use super::session::Connector;
use crate::core::combinators::race;
use crate::core::decision::Deadline;
use crate::core::diagnosis::Condition;
use crate::core::health::Health;
use crate::core::policy::Policy;
use crate::dialects::session::StatementError;
use crate::driver::Pool;

/// How long a pool may make no progress while it opens or tests a connection, if the policy has no timeout.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(10);

/// When to look for the error that a pool hides while it retries connecting. A healthy pool is usually faster.
const PROBE_DELAY: Duration = Duration::from_millis(250);
const PROBE_DELAY_IN_OUTAGE: Duration = Duration::from_millis(5);

const SHUTDOWN_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// The waker of the pool's future. A pool wakes a queued caller only to give it a slot, so a wake-up separates
/// waiting in the queue from waiting for the network.
#[derive(Default)]
struct Progress(Notify);

impl Wake for Progress {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// Why the pool's future was dropped.
enum Stall {
    /// It had a slot, and then made no progress.
    Connecting,
    /// It never made progress. Concurrent callers can make a queued one look as if it had taken a slot.
    ConnectingOrQueued,
}

pub(super) async fn acquire_lease<P: Pool>(
    pool: &P,
    deadline: Deadline,
    policy: &Policy,
) -> Result<P::Lease, StatementError> {
    match race(acquire_unless_stalled(pool, deadline, policy.health), detect_outage_in_shutdown(pool, policy))
        .await
        .flatten()
    {
        // A pool that retries connecting reports an outage as a timeout.
        Err(error) if error.condition() == Condition::PoolTimeout && !error.is_timeout && policy.health.is_some() => {
            Err(find_connect_error(pool, PROGRESS_TIMEOUT).await.unwrap_or(error))
        }
        result => result,
    }
}

/// A pool's own backoff, or a connection attempt that hangs, must not delay a shutdown.
async fn detect_outage_in_shutdown(connector: &dyn Connector, policy: &Policy) -> StatementError {
    if let Some(shutdown) = policy.shutdown {
        shutdown.wait_for_drain().await;
        sleep(get_probe_delay(policy.health)).await;
        if let Some(error) = find_connect_error(connector, SHUTDOWN_CONNECT_TIMEOUT).await {
            return error;
        }
    }
    pending().await
}

async fn acquire_unless_stalled<P: Pool>(
    pool: &P,
    deadline: Deadline,
    health: Option<&Health>,
) -> Result<P::Lease, StatementError> {
    for is_first_try in [true, false] {
        let stall = match poll_pool(pool, deadline, health).await? {
            Ok(lease) => return Ok(lease),
            Err(stall) => stall,
        };
        // If the pool was testing an idle connection, the others are probably unresponsive too.
        let _ = timeout(PROGRESS_TIMEOUT, Box::pin(pool.discard_idle())).await;
        if !is_first_try || deadline.has_passed() || matches!(stall, Stall::Connecting) {
            break;
        }
    }
    Err(StatementError::unreachable())
}

async fn poll_pool<P: Pool>(
    pool: &P,
    deadline: Deadline,
    health: Option<&Health>,
) -> Result<Result<P::Lease, Stall>, StatementError> {
    // Unconstrained, because tokio's cooperative yielding would look like progress.
    let mut lease =
        pin!(unconstrained(async { pool.lend().await.map(Ok).map_err(StatementError::from_pool_error::<P>) }));
    let Some(free_slot_count) = pool.free_places() else {
        return deadline.run_until(lease).await.ok_or_else(StatementError::timed_out)?;
    };
    let progress = Arc::new(Progress::default());
    let waker = Waker::from(Arc::clone(&progress));
    let mut poll_lease = || lease.as_mut().poll(&mut Context::from_waker(&waker));

    if let Poll::Ready(result) = poll_lease() {
        return result;
    }
    let is_queued = pool.free_places().is_none_or(|count| count >= free_slot_count);
    if is_queued {
        deadline.run_until(pin!(progress.0.notified())).await.ok_or_else(StatementError::pool_timed_out)?;
    }

    let connect = async {
        let mut stall = if is_queued { Stall::Connecting } else { Stall::ConnectingOrQueued };
        loop {
            if let Poll::Ready(result) = poll_lease() {
                return result;
            }
            let deadline = if deadline.0.is_some() { deadline } else { Deadline::after(Some(PROGRESS_TIMEOUT)) };
            if deadline.run_until(pin!(progress.0.notified())).await.is_none() {
                return Ok(Err(stall));
            }
            stall = Stall::Connecting;
        }
    };
    race(connect, find_hidden_error(pool, health.filter(|_| P::RETRIES_CONNECTING))).await.flatten()
}

/// Returns the error that the pool is backing off from, so that `health` paces the retries instead. Without a
/// `Health`, the pool's backoff is left to run.
async fn find_hidden_error(connector: &dyn Connector, health: Option<&Health>) -> StatementError {
    if health.is_some() {
        sleep(get_probe_delay(health)).await;
        if let Some(error) = find_connect_error(connector, Duration::MAX).await {
            return error;
        }
    }
    pending().await
}

fn get_probe_delay(health: Option<&Health>) -> Duration {
    if health.is_some_and(Health::is_queueing_retries) { PROBE_DELAY_IN_OUTAGE } else { PROBE_DELAY }
}

/// Opens a dedicated connection, and returns its error if that is transient.
async fn find_connect_error(connector: &dyn Connector, limit: Duration) -> Option<StatementError> {
    let result = timeout(limit, connector.connect()).await.unwrap_or_else(|_| Err(StatementError::unreachable()));
    result.err().filter(|error| error.verdict().is_retryable())
}
