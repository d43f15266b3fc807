//! Helpers shared by the outage benchmarks.

use std::time::Duration;

use backon::ExponentialBuilder;

/// A backon schedule with retry-runtime's default base and cap, and no limit on retries.
pub fn backon_backoff() -> ExponentialBuilder {
    let waits = ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_jitter();
    waits.with_max_delay(Duration::from_secs(5)).without_max_times()
}
