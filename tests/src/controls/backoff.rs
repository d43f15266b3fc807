//! The delays that `factor`, `jitter` and `Retry-After` produce.

use std::cell::{Cell, RefCell};
use std::io;

use retry_runtime::{Marked, Policy, Reason, Verdict, retry_transient};
use tokio::time::Instant;

use crate::support::{Count, connection_reset, ms, new_health};

/// Returns the delays of a call that always fails, in microseconds.
macro_rules! collect_delays {
    ($($options:tt)*) => {{
        #[retry_transient($($options)*, classify = io, on_retry = |failure| delays.borrow_mut().extend(failure.wait()))]
        async fn fail(delays: &RefCell<Vec<std::time::Duration>>) -> io::Result<()> {
            Err(connection_reset())
        }
        let delays = RefCell::default();
        fail(&delays).await.unwrap_err();
        delays.take().iter().map(|delay| delay.as_micros()).collect::<Vec<_>>()
    }};
}

#[tokio::test(start_paused = true)]
async fn factor_is_an_integer_a_float_or_a_constant() {
    const CONSTANT: f64 = 1.0;
    assert_eq!(collect_delays!(factor = 3, cap_ms = 500, jitter = none), [100_000, 300_000, 500_000]);
    assert_eq!(collect_delays!(factor = 1.5, jitter = none), [100_000, 150_000, 225_000]);
    assert_eq!(collect_delays!(factor = CONSTANT, jitter = none), [100_000; 3]);
}

#[tokio::test(start_paused = true)]
async fn jitter_selects_the_range_of_delays() {
    for (delays, minimum_range, maximum_range) in [
        (collect_delays!(max = 500, factor = 1, jitter = proportional), 75_000..80_000, 120_000..=125_000),
        (collect_delays!(max = 500, factor = 1, jitter = full), 0..10_000, 90_000..=100_000),
    ] {
        assert!(minimum_range.contains(delays.iter().min().unwrap()), "{delays:?}");
        assert!(maximum_range.contains(delays.iter().max().unwrap()), "{delays:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_above_the_cap_needs_a_deadline_that_allows_it() {
    #[retry_transient(policy = policy, classify = io, on_give_up = |failure| reason.set(failure.reason()))]
    async fn throttled(policy: Policy, calls: &Count, reason: &Cell<Option<Reason>>) -> Result<(), Marked> {
        calls.fail_first(1).map_err(|error| Marked::new(Verdict::UNAVAILABLE.after(ms(20_000)), error))
    }
    for (policy, expected_ms, expected_reason) in [
        (Policy::new().deadline(ms(21_000)), 20_000, None),
        (Policy::new().deadline(ms(19_000)), 0, Some(Reason::RetryAfter)),
        (Policy::new(), 0, Some(Reason::RetryAfter)),
        // The default time limit of a wait for the server is not a deadline.
        (Policy::new().ride_out(new_health()), 0, Some(Reason::RetryAfter)),
    ] {
        let (reason, started_at) = (Cell::new(None), Instant::now());
        let result = throttled(policy, &Count::default(), &reason).await;
        assert_eq!((started_at.elapsed(), reason.get()), (ms(expected_ms), expected_reason));
        assert_eq!(result.is_ok(), expected_reason.is_none());
    }
}
