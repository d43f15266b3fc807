//! The backoff formula. It reads no clock, so it can be tested without one.

use std::ops::RangeInclusive;
use std::time::Duration;

/// How a retry delay is randomized, so that calls that failed together do not retry together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Jitter {
    /// The delay is not randomized.
    None,
    /// The delay is uniform within ± 25 % of its nominal value, and never above the cap.
    #[default]
    Proportional,
    /// The delay is uniform between zero and its nominal value.
    Full,
}

impl Jitter {
    const fn to_percent_range(self) -> (u8, u8) {
        match self {
            Self::None => (100, 100),
            Self::Proportional => (75, 125),
            Self::Full => (0, 100),
        }
    }
}

/// The parameters of the formula. Futures copy a `Policy`, and a float or an enum here would add instructions to that.
#[derive(Clone, Copy, Debug)]
pub(super) struct Backoff {
    pub(super) base_ms: u32,
    pub(super) cap_ms: u32,
    factor_percent: u16,
    /// The shortest and the longest delay, relative to the nominal one.
    jitter_percent: (u8, u8),
}

impl Backoff {
    pub(super) const MAX_FACTOR: f64 = 100.0;

    pub(super) const DEFAULT: Self = Self {
        base_ms: 100,
        cap_ms: 5000,
        factor_percent: 200,
        jitter_percent: Jitter::Proportional.to_percent_range(),
    };

    pub(super) const fn set_factor(&mut self, factor: f64) {
        let factor = if factor.is_nan() { 1.0 } else { factor.clamp(1.0, Self::MAX_FACTOR) };
        self.factor_percent = (factor * 100.0).round() as u16;
    }

    pub(super) const fn set_jitter(&mut self, jitter: Jitter) {
        self.jitter_percent = jitter.to_percent_range();
    }

    /// Returns a random delay for retry `retry_index`, counted from 0.
    pub(super) fn compute_delay(self, retry_index: u32) -> Duration {
        Duration::from_micros(rand::random_range(self.compute_delay_range(retry_index)))
    }

    /// Returns `min(base · factorⁿ, cap)` with jitter in microseconds, truncated at the cap. `n` is `retry_index`.
    fn compute_delay_range(self, retry_index: u32) -> RangeInclusive<u64> {
        let cap = u64::from(self.cap_ms) * 1000;
        let growth = (f64::from(self.factor_percent) / 100.0).powf(retry_index.into());
        // The cast saturates if `growth` is infinite.
        let nominal = ((f64::from(self.base_ms) * 1000.0 * growth).round() as u64).min(cap);
        let (low, high) = self.jitter_percent;
        nominal * u64::from(low) / 100..=(nominal * u64::from(high) / 100).min(cap)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::core::policy::Policy;

    fn any_millis() -> impl Strategy<Value = u32> {
        prop_oneof![1..10_000u32, 1..=u32::MAX, Just(u32::MAX)]
    }

    fn any_factor() -> impl Strategy<Value = f64> {
        prop_oneof![100..400, 100..=10_000, Just(100), Just(200)].prop_map(|percent| f64::from(percent) / 100.0)
    }

    fn any_jitter() -> impl Strategy<Value = Jitter> {
        prop_oneof![Just(Jitter::None), Just(Jitter::Proportional), Just(Jitter::Full)]
    }

    fn create_policy(base_ms: u32, cap_ms: u32) -> Policy {
        Policy::new().base(Duration::from_millis(base_ms.into())).cap(Duration::from_millis(cap_ms.into()))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, ..Default::default() })]

        #[test]
        fn delay_is_within_jitter_range_and_cap(
            base in any_millis(), cap in any_millis(), factor in any_factor(), jitter in any_jitter(),
            retry_index in 0..40u32,
        ) {
            let nominal_ms = (0..retry_index).fold(f64::from(base), |delay, _| delay * factor).min(f64::from(cap));
            let (low, high) = match jitter {
                Jitter::None => (1.0, 1.0),
                Jitter::Proportional => (0.75, 1.25),
                Jitter::Full => (0.0, 1.0),
            };
            let delay = create_policy(base, cap).factor(factor).jitter(jitter).compute_delay(retry_index);
            let (delay_ms, rounding_ms) = (delay.as_micros() as f64 / 1000.0, 0.002);
            prop_assert!((nominal_ms * low - rounding_ms..=nominal_ms * high + rounding_ms).contains(&delay_ms));
            prop_assert!(delay_ms <= f64::from(cap));
        }

        #[test]
        fn delay_range_never_decreases(
            base in any_millis(), cap in any_millis(), factor in any_factor(), jitter in any_jitter(),
            retry_index in prop_oneof![0..40u32, 0..u32::MAX],
        ) {
            let backoff = create_policy(base, cap).factor(factor).jitter(jitter).backoff;
            let [current, next] = [retry_index, retry_index + 1].map(|index| backoff.compute_delay_range(index));
            prop_assert!(current.start() <= next.start() && current.end() <= next.end());
        }

        #[test]
        fn any_factor_gives_a_delay_between_base_and_cap(
            base in any_millis(), cap in any_millis(), factor in prop::num::f64::ANY,
            retry_index in prop_oneof![0..40u32, any::<u32>()],
        ) {
            let delay = create_policy(base, cap).factor(factor).jitter(Jitter::None).compute_delay(retry_index);
            prop_assert!((base.min(cap).into()..=cap.into()).contains(&delay.as_millis()));
        }

        #[test]
        fn default_is_doubling_with_proportional_jitter(base in any_millis(), retry_index in 0..32u32) {
            let nominal_ms = (u128::from(base) << retry_index).min(u32::MAX.into());
            let delay = create_policy(base, u32::MAX).compute_delay(retry_index);
            prop_assert!((nominal_ms * 750..=nominal_ms * 1250).contains(&delay.as_micros()));
        }
    }

    #[test]
    fn delays_at_cap_are_uniform() {
        for (policy, floor_ms) in [(Policy::new(), 3750), (Policy::new().jitter(Jitter::Full), 0)] {
            let mut buckets = [0; 5];
            for _ in 0..10_000 {
                let above_floor = policy.compute_delay(20).as_millis() as usize - floor_ms;
                buckets[(above_floor * 5 / (5000 - floor_ms)).min(4)] += 1;
            }
            assert!(buckets.iter().all(|count| (1700..2300).contains(count)), "{buckets:?}");
        }
    }
}
