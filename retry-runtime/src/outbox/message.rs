//! The types that producers and handlers share.

use std::fmt;
use std::str::FromStr;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::core::failure::CallSite;
use crate::dialects::table::Id;
use crate::table::error::{OutboxError, TableError};

/// A type of message, which is stored as JSON.
pub trait Message: Serialize + DeserializeOwned + 'static {
    /// Selects the handler of a stored message, so it must not change while any is stored. It is 1 to 100 ASCII
    /// letters, digits and characters of `_-.:/`, which is checked at compile time.
    const NAME: &'static str;
}

/// Returns `M`'s name in the form that events take. The name is safe to interpolate into SQL.
pub(super) const fn get_call_site<M: Message>() -> &'static CallSite {
    const {
        assert!(
            is_valid_name(M::NAME),
            "`Message::NAME` must be 1 to 100 ASCII letters, digits and characters of `_-.:/`"
        );
        &CallSite { module: "retry_runtime::outbox", function: M::NAME }
    }
}

const fn is_valid_name(name: &str) -> bool {
    let mut rest = name.as_bytes();
    while let [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'-' | b'.' | b':' | b'/', tail @ ..] = rest {
        rest = tail;
    }
    rest.is_empty() && matches!(name.len(), 1..=100)
}

/// A message's ID, which is the same in each of its deliveries. Use it as an idempotency key.
///
/// It is displayed and serialized as 32 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId(pub(super) Id);

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MessageId({self})")
    }
}

/// Also accepts the hyphens with which PostgreSQL shows the column `id`.
impl FromStr for MessageId {
    type Err = OutboxError;

    fn from_str(text: &str) -> Result<Self, OutboxError> {
        let id = Id::parse(text).filter(|id| id.to_string().eq_ignore_ascii_case(&text.replace('-', "")));
        id.map(Self).ok_or_else(|| OutboxError::new("a message's ID is 32 hexadecimal digits".to_owned(), None))
    }
}

// Ledgers store digests of this form, so it cannot change.
impl Serialize for MessageId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_string())
    }
}

impl<'de> Deserialize<'de> for MessageId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

/// What a handler is told about one attempt to deliver a message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The message's ID.
    pub id: MessageId,
    /// The number of this attempt, from 1. A database crash can make a number repeat.
    pub attempt: u32,
    /// What [`OutboxOptions::trace_context`](crate::OutboxOptions::trace_context) captured at `enqueue`.
    pub trace_context: Option<String>,
}

/// The first attempt of a new message, for calling a handler in a test.
impl Default for Delivery {
    fn default() -> Self {
        Self { id: MessageId(Id::generate()), attempt: 1, trace_context: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_that_could_leave_a_sql_literal_is_invalid() {
        assert!(["a", "billing/charge.v2", "mail:Receipt_1-b", &"n".repeat(100)].into_iter().all(is_valid_name));
        assert!(!["", "a'b", "a\\", "a b", "a\n", "é", &"n".repeat(101)].into_iter().any(is_valid_name));
    }

    #[test]
    fn id_is_parsed_only_from_32_digits() {
        let id = MessageId(Id(0x0198_0000_0000_0000_0000_0000_0000_00ab));
        assert_eq!(serde_json::to_string(&id).unwrap(), r#""019800000000000000000000000000ab""#);
        for text in ["019800000000000000000000000000ab", "01980000-0000-0000-0000-0000000000AB"] {
            assert_eq!(text.parse::<MessageId>().unwrap(), id);
        }
        for text in ["", "ab", "+19800000000000000000000000000ab", "0019800000000000000000000000000ab"] {
            assert!(text.parse::<MessageId>().is_err(), "{text}");
        }
    }
}
