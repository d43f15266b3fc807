//! An idempotency key, without the serialization that produced it.

use super::error::KeyReused;
use crate::core::BoxError;
use crate::dialects::ledger::{Digests, LedgerRow};

/// Encodes a keyed call's return value for storage.
pub(crate) type EncodeFn<T> = fn(&T) -> Result<String, &'static str>;

/// The digests of a call's key and request, and the codec of its value.
pub struct Key<T> {
    /// An error says why they cannot be computed.
    pub(crate) digests: Result<Digests, &'static str>,
    pub(crate) encode: EncodeFn<T>,
    pub(crate) decode: fn(&str) -> Option<T>,
}

impl<T> Key<T> {
    /// Returns the value of the call that used this key first, or `None` if that stored none.
    pub(super) fn decode_stored_value(&self, row: &LedgerRow) -> Result<Option<T>, BoxError> {
        if row.request != self.digests.ok().map(|digests| digests.request) {
            return Err(KeyReused::new().into());
        }
        if row.value.is_empty() {
            return Ok(None);
        }
        let value = (self.decode)(&row.value);
        value.map(Some).ok_or("the value stored for this key does not fit the function's return type".into())
    }
}
