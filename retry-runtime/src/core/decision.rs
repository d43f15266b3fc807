//! Decides, for every entry point, whether to retry and after what delay.

use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::diagnosis::Diagnosis;
use super::failure::Reason;
use super::health::waiter::Waiter;
use super::policy::Policy;
use super::scope;
use super::verdict::Verdict;

/// The instant after which a call starts no retry, or at which an internal statement is cancelled.
#[derive(Clone, Copy, Default)]
pub(crate) struct Deadline(pub(crate) Option<Instant>);

impl Deadline {
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.map(|timeout| Instant::now() + timeout))
    }

    pub(crate) fn has_passed(self) -> bool {
        self.0.is_some_and(|expiry| expiry <= Instant::now())
    }

    fn allows(self, delay: Duration) -> bool {
        self.0.is_none_or(|expiry| {
            expiry.checked_duration_since(Instant::now()).is_some_and(|remaining| delay <= remaining)
        })
    }

    /// Returns `None` at the deadline. `future` is `Unpin` because an async fn stores its argument several times.
    pub(crate) async fn run_until<T>(self, future: impl Future<Output = T> + Unpin) -> Option<T> {
        match self.0 {
            Some(expiry) => timeout_at(expiry, future).await.ok(),
            None => Some(future.await),
        }
    }
}

/// What the entry point knows about a failed attempt, in addition to its error.
#[derive(Default)]
pub(crate) struct FailureContext {
    /// Overrides the classifier's verdict.
    pub(crate) verdict: Option<Verdict>,
    /// Set if the entry point has diagnosed the error already.
    pub(crate) diagnosis: Option<Diagnosis>,
    /// The name of the non-idempotent write that the attempt executed.
    pub(crate) write_name: Option<&'static str>,
    /// Prevents a retry even if the error is transient.
    pub(crate) give_up_reason: Option<Reason>,
    /// The work may have committed, so giving up for any reason is reported as `CommitUnknown`.
    pub(crate) is_in_doubt: bool,
    pub(crate) pacing: Pacing,
    /// The server refused a write because it is read-only.
    pub(crate) is_read_only: bool,
    /// The server is up, so the retry backs off and does not probe for its recovery.
    pub(crate) is_throttled: bool,
}

/// Selects how the retry delay is computed.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Pacing {
    #[default]
    Policy,
    /// A `Queue` limits concurrency, so a conflict is retried after this delay and does not count toward `max`.
    Queue(Duration),
    /// Only another attempt can settle an in-doubt commit, so it follows after this delay and does not count toward `max`.
    Recovery(Duration),
    /// The next attempt goes to another server, so it starts at once and does not count toward `max`.
    Fallback,
    /// `Reconnecting` is recovering: its verdict overrides a `Mark`, and `Retry-After` may exceed the cap.
    Reconnect,
}

impl Pacing {
    /// A shutdown waits for a commit in doubt, and allows a first attempt on another server.
    pub(crate) fn ignores_shutdown(self) -> bool {
        matches!(self, Self::Recovery(_) | Self::Fallback)
    }
}

/// Returns the delay before the next attempt and increments `retries`, or returns the reason to give up. During an
/// outage `retries` is unchanged, and the caller must also wait for `waiter`.
pub(crate) fn decide(
    policy: &Policy,
    deadline: Deadline,
    retries: &mut u32,
    waiter: &mut Waiter,
    verdict: Verdict,
    context: &FailureContext,
) -> Result<Duration, Reason> {
    (context.give_up_reason != Some(Reason::CommitUnknown)).ok_or(Reason::CommitUnknown)?;
    verdict.is_retryable().ok_or(Reason::Permanent)?;
    context.write_name.is_none().ok_or(Reason::Write)?;
    context.give_up_reason.map_or(Ok(()), Err)?;
    if context.pacing == Pacing::Fallback {
        return deadline.allows(Duration::ZERO).ok_or(Reason::Deadline).map(|()| Duration::ZERO);
    }
    (!scope::current_mode().in_transaction).ok_or(Reason::InTransaction)?;
    (!policy.is_shutting_down() || context.pacing.ignores_shutdown()).ok_or(Reason::Shutdown)?;

    let min_delay = verdict.retry_after().unwrap_or_default();
    let may_exceed_cap = context.pacing == Pacing::Reconnect || (deadline.0.is_some() && deadline.allows(min_delay));
    (min_delay <= policy.max_delay() || may_exceed_cap).ok_or(Reason::RetryAfter)?;
    if let Pacing::Queue(delay) | Pacing::Recovery(delay) = context.pacing
        && (verdict.is(Verdict::CONFLICT) || context.pacing == Pacing::Recovery(delay))
    {
        let delay = delay.min(policy.max_delay()).max(min_delay);
        return deadline.allows(delay).ok_or(Reason::Deadline).map(|()| delay);
    }
    // Under `testing::without_waits`, waiting for the server would busy-loop until the deadline.
    if let Some(health) = policy.health.filter(|_| policy.max > 0 && !scope::current_mode().without_waits)
        && !verdict.is(Verdict::CONFLICT)
        && !context.is_throttled
        && waiter.try_enqueue(health, deadline.0, min_delay, context.is_read_only)?
    {
        return Ok(min_delay);
    }

    (*retries < policy.max).ok_or(Reason::Attempts)?;
    let delay = policy.compute_delay(*retries).max(min_delay);
    deadline.allows(delay).ok_or(Reason::Deadline)?;
    // Checked last, so that a token is taken only for a retry that happens.
    policy.budget.is_none_or(|budget| budget.withdraw()).ok_or(Reason::Budget)?;
    *retries += 1;
    Ok(delay)
}
