use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use tokio::time::Instant;

/// A retry budget, shared between calls, that stops retries while most calls are failing.
///
/// It is a token bucket: a retry takes a token and a successful call returns one. An empty budget still allows one
/// retry per second, so that a service with little traffic can recover.
///
/// ```
/// use retry_runtime::{Budget, Policy};
///
/// static ORDERS_DB: Budget = Budget::new();
/// static POLICY: Policy = Policy::new().budget(&ORDERS_DB);
/// ```
#[derive(Debug)]
#[doc(alias("token bucket", "retry quota", "throttle"))]
pub struct Budget {
    reserve: u32,
    used_tokens: AtomicU32,
    first_exhausted_at: OnceLock<Instant>,
    /// The last second, counted from `first_exhausted_at`, in which the empty budget allowed a retry.
    last_retry_second: AtomicU64,
}

impl Budget {
    /// Creates a budget with a reserve of 50 retries.
    pub const fn new() -> Self {
        Self::with_reserve(50)
    }

    /// Creates a budget that allows `retries` consecutive retries without a successful call.
    pub const fn with_reserve(retries: u32) -> Self {
        Self {
            reserve: retries,
            used_tokens: AtomicU32::new(0),
            first_exhausted_at: OnceLock::new(),
            last_retry_second: AtomicU64::new(0),
        }
    }

    /// Returns one token. A full budget is only read, so successful calls do not contend.
    #[inline]
    pub(crate) fn deposit(&self) {
        let _ = self.used_tokens.try_update(Relaxed, Relaxed, |used_tokens| used_tokens.checked_sub(1));
    }

    pub(crate) fn withdraw(&self) -> bool {
        let take_token = |used_tokens| (used_tokens < self.reserve).then(|| used_tokens + 1);
        self.used_tokens.try_update(Relaxed, Relaxed, take_token).is_ok() || self.try_minimum_rate()
    }

    fn try_minimum_rate(&self) -> bool {
        let second = self.first_exhausted_at.get_or_init(Instant::now).elapsed().as_secs();
        self.last_retry_second.fetch_max(second, Relaxed) < second
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new()
    }
}
