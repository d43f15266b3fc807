//! Helpers shared by the benchmarks.

pub mod contenders;
pub mod http;
pub mod outage;
pub mod plot;
pub mod query;

use std::time::Duration;

/// Sorts `samples` and returns the quantile `fraction`, from 0 to 1.
pub fn quantile(samples: &mut [Duration], fraction: f64) -> Duration {
    samples.sort_unstable();
    samples[((samples.len() - 1) as f64 * fraction) as usize]
}
