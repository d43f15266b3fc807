//! Encodes the table's texts.

use super::message::Message;
use crate::core::{DynError, chain};
use crate::ledger::canonical;
use crate::ledger::encoding::compute_fingerprints;

const MAX_PAYLOAD_BYTES: usize = 1 << 20;
const MAX_ERROR_CHARS: usize = 1000;
const MAX_TRACE_CONTEXT_BYTES: usize = 1024;

const NOT_SERIALIZABLE: &str = "the message cannot be serialized as JSON; check for a map whose keys are not strings";
const TOO_LARGE: &str = "the message is over 1 MiB as JSON; store the data elsewhere, and enqueue its ID";
const NOT_READ_BACK: &str = "the message would not be read back from JSON as the same value; check for NaN, infinity, \
    `Some(None)`, overlapping `untagged` variants, `skip_deserializing` fields, and nesting deeper than 127 levels";

/// Fails unless a handler would receive an equal message. The errors quote nothing from it.
pub(super) fn encode_payload<M: Message>(message: &M) -> Result<String, &'static str> {
    let fingerprints = compute_fingerprints(message);
    // `serde_json`'s serializer has no depth limit.
    (!fingerprints.contains(&Err(canonical::Error::TooDeep))).ok_or(NOT_READ_BACK)?;
    let payload = serde_json::to_string(message).map_err(|_| NOT_SERIALIZABLE)?;
    (payload.len() <= MAX_PAYLOAD_BYTES).ok_or(TOO_LARGE)?;
    let decoded: M = serde_json::from_str(&payload).map_err(|_| NOT_READ_BACK)?;
    (compute_fingerprints(&decoded) == fingerprints).ok_or(NOT_READ_BACK).map(|()| payload)
}

/// Returns the start of the messages in `error`'s chain, as one line of ASCII. A character that the database cannot
/// store would keep the failure from being recorded.
pub(super) fn encode_error(error: &DynError) -> String {
    let encode_char = |c: char| if is_printable(c) { c.to_string() } else { c.escape_default().to_string() };
    chain::format_messages(error).chars().take(MAX_ERROR_CHARS).map(encode_char).collect()
}

/// An unusable trace context must not fail the transaction, so it is left out.
pub(super) fn encode_trace_context(context: Option<String>) -> String {
    context
        .filter(|context| context.len() <= MAX_TRACE_CONTEXT_BYTES && context.chars().all(is_printable))
        .unwrap_or_default()
}

fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~')
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde::de::DeserializeOwned;
    use serde::{Deserialize, Serialize};

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Wrapper<T>(T);

    impl<T: Serialize + DeserializeOwned + 'static> Message for Wrapper<T> {
        const NAME: &'static str = "wrapper";
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_round_trips_without_nul(map in any::<HashMap<String, Vec<char>>>(), number in prop::num::f64::NORMAL) {
            let message = Wrapper((map, number));
            let payload = encode_payload(&message).unwrap();
            prop_assert!(!payload.contains('\0'));
            prop_assert_eq!(serde_json::from_str::<Wrapper<_>>(&payload).unwrap(), message);
        }

        #[test]
        fn error_is_one_bounded_line(text in prop::collection::vec(any::<char>(), 0..1500)) {
            let encoded = encode_error(&std::io::Error::other(String::from_iter(text)));
            prop_assert!(encoded.len() <= 10 * MAX_ERROR_CHARS && encoded.bytes().all(|byte| matches!(byte, b' '..=b'~')));
        }
    }

    #[test]
    fn message_that_json_would_change_is_refused() {
        assert_eq!(encode_payload(&Wrapper(Some(f64::NAN))), Err(NOT_READ_BACK));
        assert_eq!(encode_payload(&Wrapper(f64::INFINITY)), Err(NOT_READ_BACK));
        assert_eq!(encode_payload(&Wrapper(Some(None::<u8>))), Err(NOT_READ_BACK));
        assert_eq!(encode_payload(&Wrapper(HashMap::from([((1, 2), 3)]))), Err(NOT_SERIALIZABLE));
        for depth in [200, 2000] {
            let nested = (0..depth).fold(serde_json::Value::Null, |inner, _| vec![inner].into());
            assert_eq!(encode_payload(&Wrapper(nested)), Err(NOT_READ_BACK));
        }
    }

    #[test]
    fn size_limit_applies_to_the_stored_text() {
        assert!(encode_payload(&Wrapper("a".repeat(MAX_PAYLOAD_BYTES - 2))).is_ok());
        assert_eq!(encode_payload(&Wrapper("a".repeat(MAX_PAYLOAD_BYTES - 1))), Err(TOO_LARGE));
        assert_eq!(encode_payload(&Wrapper("é".repeat(MAX_PAYLOAD_BYTES / 2))), Err(TOO_LARGE));
    }
}
