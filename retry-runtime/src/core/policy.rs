use std::fmt;
use std::time::Duration;

use super::backoff::{Backoff, Jitter};
use super::budget::Budget;
use super::failure::Failure;
use super::health::Health;
use super::shutdown::Shutdown;

/// A retry policy: the retry limit, the backoff delays and the time limits.
///
/// The delay before retry `n`, counted from 0, is `min(base · factorⁿ, cap)` with [`Jitter`], and never above the cap.
///
/// ```
/// use retry_runtime::{Budget, Policy};
/// use std::time::Duration;
///
/// static BUDGET: Budget = Budget::new();
/// static POLICY: Policy = Policy::new().max(8).base(Duration::from_millis(50)).budget(&BUDGET);
/// ```
///
/// Every value is valid, so values can come directly from configuration. A duration is rounded up to whole milliseconds
/// and clamped to between 1 ms and 49 days. A base above the cap is treated as the cap.
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias("backoff", "retry strategy"))]
pub struct Policy {
    pub(crate) max: u32,
    pub(super) backoff: Backoff,
    /// 0 means no limit, here and in `timeout_ms`.
    deadline_ms: u32,
    timeout_ms: u32,
    pub(crate) budget: Option<&'static Budget>,
    pub(crate) health: Option<&'static Health>,
    pub(crate) shutdown: Option<&'static Shutdown>,
    pub(crate) on_retry: Option<fn(&Failure<'_>)>,
    pub(crate) on_give_up: Option<fn(&Failure<'_>)>,
    pub(crate) on_failure: Option<FailureHook>,
}

#[derive(Clone, Copy)]
pub(crate) struct FailureHook(pub(crate) &'static (dyn Fn(&Failure<'_>) + Sync));

impl fmt::Debug for FailureHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FailureHook")
    }
}

impl Policy {
    /// Creates the default policy: three retries, a base delay of 100 ms, a factor of 2, a cap of 5 s and ± 25 % jitter.
    pub const fn new() -> Self {
        Self {
            max: 3,
            backoff: Backoff::DEFAULT,
            deadline_ms: 0,
            timeout_ms: 0,
            budget: None,
            health: None,
            shutdown: None,
            on_retry: None,
            on_give_up: None,
            on_failure: None,
        }
    }

    /// Sets the number of retries after the first attempt.
    pub const fn max(mut self, retries: u32) -> Self {
        self.max = retries;
        self
    }

    /// Sets the first delay.
    pub const fn base(mut self, base: Duration) -> Self {
        self.backoff.base_ms = to_clamped_millis(base);
        self
    }

    /// Sets the maximum delay.
    pub const fn cap(mut self, cap: Duration) -> Self {
        self.backoff.cap_ms = to_clamped_millis(cap);
        self
    }

    /// Multiplies the delay by `factor` after each retry, so 1 gives a constant delay.
    ///
    /// It is rounded to two decimal places and clamped to between 1 and 100. NaN is treated as 1.
    #[doc(alias("multiplier", "exponent"))]
    pub const fn factor(mut self, factor: f64) -> Self {
        self.backoff.set_factor(factor);
        self
    }

    /// Sets how each delay is randomized.
    pub const fn jitter(mut self, jitter: Jitter) -> Self {
        self.backoff.set_jitter(jitter);
        self
    }

    /// Starts no retry once `deadline` has elapsed since the call began. A running attempt is not cancelled.
    ///
    /// A [`Retry-After`](crate::Verdict::after) delay may exceed the cap if it ends before this deadline.
    pub const fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline_ms = to_clamped_millis(deadline);
        self
    }

    /// Cancels an attempt after `timeout`, with the verdict [`INTERRUPTED`](crate::Verdict::INTERRUPTED).
    ///
    /// If the last attempt times out, the call must return a timeout error. The attribute creates one for any type that
    /// implements `From<io::Error>` or `From` a driver's error. [`Policy::retry`] creates one for `io::Error`, driver
    /// errors, boxed errors and `anyhow::Error`.
    ///
    /// For any other error type, give the attribute an `on_timeout`. Otherwise it returns the error of an earlier attempt.
    /// If there is none, or with `Policy::retry`, the last attempt keeps running and a warning is logged.
    ///
    /// It does not apply to a blocking call, whose attempt cannot be cancelled.
    pub const fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout_ms = to_clamped_millis(timeout);
        self
    }

    /// Takes a token from `budget` for each retry.
    pub const fn budget(mut self, budget: &'static Budget) -> Self {
        self.budget = Some(budget);
        self
    }

    /// Makes retries wait while the server that `health` tracks is down, until the deadline (default 30 s). These
    /// retries count toward neither `max` nor the budget. `max(0)` still disables retries.
    #[doc(alias("circuit breaker", "failover"))]
    pub const fn ride_out(mut self, health: &'static Health) -> Self {
        self.health = Some(health);
        self
    }

    /// Stops retrying once `shutdown` drains, and makes it wait for this policy's transactions.
    pub const fn shutdown(mut self, shutdown: &'static Shutdown) -> Self {
        self.shutdown = Some(shutdown);
        self
    }

    /// Calls `hook` before each retry delay. A panic in `hook` is caught and logged.
    pub const fn on_retry(mut self, hook: fn(&Failure<'_>)) -> Self {
        self.on_retry = Some(hook);
        self
    }

    /// Calls `hook` before any error is returned, even a permanent one. A panic in `hook` is caught and logged.
    pub const fn on_give_up(mut self, hook: fn(&Failure<'_>)) -> Self {
        self.on_give_up = Some(hook);
        self
    }

    /// Calls `hook` for each failed attempt, whether or not it is retried. Unlike the other two hooks, it can capture
    /// state. A panic in `hook` is caught and logged.
    ///
    /// ```
    /// use retry_runtime::{Failure, Policy};
    ///
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// let hook = Box::leak(Box::new(move |failure: &Failure| _ = sender.send(failure.verdict())));
    /// let policy = Policy::new().on_failure(hook);
    /// ```
    pub const fn on_failure(mut self, hook: &'static (dyn Fn(&Failure<'_>) + Sync)) -> Self {
        self.on_failure = Some(FailureHook(hook));
        self
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.shutdown.is_some_and(Shutdown::is_draining)
    }

    pub(crate) fn compute_delay(&self, retry_index: u32) -> Duration {
        self.backoff.compute_delay(retry_index)
    }

    pub(crate) fn max_delay(&self) -> Duration {
        Duration::from_millis(self.backoff.cap_ms.into())
    }

    #[inline]
    pub(crate) fn call_timeout(&self) -> Option<Duration> {
        to_optional_duration(self.deadline_ms)
    }

    #[inline]
    pub(crate) fn attempt_timeout(&self) -> Option<Duration> {
        to_optional_duration(self.timeout_ms)
    }

    /// Returns this policy with `max` as its only limit: no deadline, budget or `Health`.
    pub(crate) fn with_only_retry_limit(self, max: u32) -> Self {
        Self { max, deadline_ms: 0, budget: None, health: None, ..self }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::new()
    }
}

#[inline]
fn to_optional_duration(millis: u32) -> Option<Duration> {
    (millis != 0).then(|| Duration::from_millis(millis.into()))
}

const fn to_clamped_millis(duration: Duration) -> u32 {
    match duration.as_nanos().div_ceil(1_000_000) {
        0 => 1,
        millis if millis > u32::MAX as u128 => u32::MAX,
        millis => millis as u32,
    }
}
