//! Parses the `Retry-After` header.

use std::time::{Duration, SystemTime};

use httpdate::parse_http_date;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};

/// Returns the delay that a response asks for, or `None` if the header is missing or invalid.
pub(super) fn parse_retry_after(headers: &HeaderMap) -> Option<Duration> {
    let get_text = |name| headers.get(name)?.to_str().ok();
    let text = get_text(RETRY_AFTER)?;
    if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        // Parsing fails only on overflow, and a delay that is too long to represent must not become none.
        return Some(Duration::from_secs(text.parse().unwrap_or(u32::MAX).into()));
    }
    // The server's own time is not affected by clock skew.
    let now = get_text(DATE).and_then(|date| parse_http_date(date).ok()).unwrap_or_else(SystemTime::now);
    Some(parse_http_date(text).ok()?.duration_since(now).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use httpdate::fmt_http_date;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(retry_after: &str, date: &str) -> Option<Duration> {
        let [retry_after, date] = [retry_after, date].map(|text| text.as_bytes().try_into().unwrap());
        parse_retry_after(&HeaderMap::from_iter([(RETRY_AFTER, retry_after), (DATE, date)]))
    }

    #[test]
    fn date_is_relative_to_local_clock_without_valid_date_header() {
        let delay = parse(&fmt_http_date(SystemTime::now() + Duration::from_hours(1)), "today").unwrap();
        assert!((3500..=3600).contains(&delay.as_secs()), "{delay:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn seconds_saturate(digits in "[0-9]{1,30}") {
            let expected = digits.parse::<u128>().unwrap().min(u32::MAX.into());
            prop_assert_eq!(parse(&digits, ""), Some(Duration::from_secs(expected as u64)));
        }

        #[test]
        fn date_is_relative_to_date_header(retry_at: u32, now: u32) {
            let format = |seconds: u32| fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into()));
            let expected = Duration::from_secs(retry_at.saturating_sub(now).into());
            prop_assert_eq!(parse(&format(retry_at), &format(now)), Some(expected));
        }

        #[test]
        fn other_text_is_ignored(text in "([0-9]{0,3}[-+.,:a-zé][ -~]{0,20})?") {
            prop_assert_eq!(parse(&text, ""), None);
        }
    }
}
