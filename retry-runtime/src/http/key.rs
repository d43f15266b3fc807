//! Writes and reads the `Idempotency-Key` header.

use std::fmt::{Display, Write};

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde::ser::{Error, Serialize, Serializer};

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// Returns a map, because setting one replaces an earlier key, whereas `RequestBuilder::header` would add a second.
pub(super) fn create_header(key: &dyn Display) -> Result<HeaderMap, InvalidKey> {
    let mut text = String::new();
    write!(text, "{key}").map_err(|_| InvalidKey)?;
    let is_printable = text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    let value = HeaderValue::try_from(text).ok().filter(|value| is_printable && !is_blank(value));
    Ok(HeaderMap::from_iter([(IDEMPOTENCY_KEY, value.ok_or(InvalidKey)?)]))
}

pub(super) fn has_key(headers: &HeaderMap) -> bool {
    headers.get(IDEMPOTENCY_KEY).is_some_and(|value| !is_blank(value))
}

/// A server strips the whitespace around a value, so it would see no key.
fn is_blank(value: &HeaderValue) -> bool {
    value.as_bytes().trim_ascii().is_empty()
}

/// Fails to serialize, so that `RequestBuilder::query` stores its message as the builder's error.
pub(super) struct InvalidKey;

impl Serialize for InvalidKey {
    fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(S::Error::custom("invalid `idempotency_key`: it must be printable ASCII, and not blank"))
    }
}
