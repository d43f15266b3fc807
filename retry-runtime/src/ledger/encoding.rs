//! Computes digests of keys and requests, and encodes return values. Both are part of the stored format.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::canonical::{Error, Mode, serialize};
use crate::dialects::table::Id;

const MAX_VALUE_BYTES: usize = 1 << 20;
/// Precedes a value that is stored as JSON. No CBOR item starts with this byte, so version 0.2 fails to decode it.
const JSON_PREFIX: u8 = 0x1c;

const VALUE_NOT_SERIALIZABLE: &str = "the function's value cannot be serialized, so it cannot be stored for its key";
const VALUE_TOO_LARGE: &str = "the function's value is over 1 MiB, so it cannot be stored for its key";
const VALUE_TOO_DEEP: &str = "the function's value is nested more than 256 levels deep (or in more than 1,024 `Some`s \
    and newtypes), so it cannot be stored for its key";
const VALUE_HAS_AMBIGUOUS_SOME: &str =
    "the function's value holds `Some(())` or `Some(None)`, which would be stored as `None`; use a `bool` or an enum";
const VALUE_NOT_DESERIALIZABLE: &str = "the function's value cannot be read back once it is stored";
const VALUE_CHANGED: &str = "the function's value would be read back as a different value, so it cannot be stored for \
    its key; check for overlapping `untagged` variants and for `skip_deserializing` fields";

/// Returns `None` if `key` is `None` as a whole.
pub(super) fn compute_key_digest(key: &impl Serialize) -> Option<Result<Id, &'static str>> {
    Some(Err(match compute_digest(key, Mode::Key) {
        Ok(digest) => return Some(Ok(digest)),
        Err(Error::NoKey) => return None,
        Err(Error::NoneInKey) => {
            "the idempotency key contains `None` or null, so distinct requests could share it; to run without a key, \
             make the whole key `None`, as in `id.map(|id| (\"pay\", id))`, or use `()` for a part that is meant to \
             be absent"
        }
        Err(Error::EmptyStringInKey) => {
            "the idempotency key is or contains an empty string or byte string, so distinct requests could share it; \
             reject an empty ID, or make the whole key `None` to run without a key"
        }
        Err(Error::UnitStructInKey) => {
            "the idempotency key is or contains `PhantomData` or a struct with no serialized fields, whose type is \
             not part of the digest, so distinct requests could share it; use a string or an enum variant"
        }
        Err(Error::SkippedFieldInKey) => {
            "the idempotency key has a field that `skip_serializing_if` omits, so distinct requests could share it; \
             remove that attribute, or make the whole key `None` to run without a key"
        }
        Err(Error::TooDeep) => {
            "the idempotency key is nested more than 256 levels deep (or in more than 1,024 `Some`s and newtypes)"
        }
        Err(Error::Custom | Error::AmbiguousSome) => "the idempotency key cannot be serialized",
    }))
}

pub(super) fn compute_request_digest(request: &impl Serialize) -> Result<Id, &'static str> {
    compute_digest(request, Mode::Request).map_err(|error| match error {
        Error::TooDeep => {
            "the request is nested more than 256 levels deep (or in more than 1,024 `Some`s and newtypes)"
        }
        _ => "the request cannot be serialized",
    })
}

fn compute_digest(value: &impl Serialize, mode: Mode) -> Result<Id, Error> {
    let hash: [u8; 32] = Sha256::digest(serialize(value, mode)?).into();
    Ok(Id(u128::from_be_bytes(std::array::from_fn(|index| hash[index]))))
}

/// Encodes `value` as CBOR if that round-trips, because version 0.2 reads only CBOR, and otherwise as JSON.
pub(super) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<String, &'static str> {
    let fingerprints = compute_fingerprints(value);
    // This also protects `serde_json`, whose serializer has no depth limit.
    if fingerprints.contains(&Err(Error::TooDeep)) {
        return Err(VALUE_TOO_DEEP);
    }
    // Failing here rolls back one call. Failing after the commit would fail every repeated request.
    let verify_round_trip = |bytes: Vec<u8>| {
        if bytes.len() > MAX_VALUE_BYTES {
            return Err(VALUE_TOO_LARGE);
        }
        let decoded: T = decode_bytes(&bytes).ok_or(VALUE_NOT_DESERIALIZABLE)?;
        if compute_fingerprints(&decoded) == fingerprints { Ok(hex::encode(bytes)) } else { Err(VALUE_CHANGED) }
    };
    let cbor = serialize(value, Mode::Stored).map_err(|error| match error {
        Error::AmbiguousSome => VALUE_HAS_AMBIGUOUS_SOME,
        _ => VALUE_NOT_SERIALIZABLE,
    });
    cbor.and_then(verify_round_trip).or_else(|cbor_error| match encode_json(value).map(verify_round_trip) {
        Some(result @ (Ok(_) | Err(VALUE_TOO_LARGE))) => result,
        _ => Err(cbor_error),
    })
}

fn encode_json<T: Serialize + DeserializeOwned>(value: &T) -> Option<Vec<u8>> {
    let mut bytes = vec![JSON_PREFIX];
    serde_json::to_writer(&mut bytes, value).ok()?;
    // If `T` replaces a deserialization error with a default value, version 0.2 would return that default.
    ciborium::from_reader::<T, _>(&bytes[..]).is_err().then_some(bytes)
}

/// Substitutes for `PartialEq`, which a return type need not implement. Both of serde's representations are needed:
/// only the human-readable one distinguishes an `Ipv4Addr` from a `[u8; 4]`, but it can be less precise.
pub(crate) fn compute_fingerprints(value: &impl Serialize) -> [Result<Vec<u8>, Error>; 2] {
    [false, true].map(|is_human_readable| serialize(value, Mode::Fingerprint { is_human_readable }))
}

pub(super) fn decode<T: DeserializeOwned>(digits: &str) -> Option<T> {
    decode_bytes(&hex::decode(digits).ok()?)
}

fn decode_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    match bytes {
        [JSON_PREFIX, json @ ..] => serde_json::from_slice(json).ok(),
        cbor => ciborium::from_reader(cbor).ok(),
    }
}

#[cfg(test)]
mod tests;
