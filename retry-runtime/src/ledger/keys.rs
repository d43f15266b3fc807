//! Gives a transaction its idempotency key and its request.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::encoding::{compute_key_digest, compute_request_digest, decode, encode};
use crate::connection::pool_handle::LedgerHandle;
use crate::dialects::ledger::Digests;
use crate::dialects::table::Id;
use crate::transaction::builder::{KeyState, TransactionBuilder};
use crate::transaction::key::Key;

/// Called by the code that the attribute generates.
#[doc(hidden)]
pub fn key<T: Serialize + DeserializeOwned>(key: &impl Serialize, request: &impl Serialize) -> Option<Key<T>> {
    NeedsRequest(compute_key_digest(key)).add_request(request).into_key()
}

/// The state of a builder that has a key but no request yet.
#[derive(Debug)]
pub struct NeedsRequest(Option<Result<Id, &'static str>>);

impl NeedsRequest {
    /// Serializes `request` only if there is a valid key.
    fn add_request(self, request: &impl Serialize) -> Keyed {
        Keyed(self.0.map(|key| Ok(Digests { key: key?, request: compute_request_digest(request)? })))
    }
}

/// The state of a builder that has a key and a request.
#[derive(Debug)]
pub struct Keyed(Option<Result<Digests, &'static str>>);

impl<'q, 'l, L> TransactionBuilder<'q, &'l L> {
    /// Makes the request happen once, across calls and processes. A later call with this key gets the
    /// first one's value, and runs neither the body nor its after-commit hooks.
    ///
    /// Put the operation and the tenant in it, since nothing else tells two keys apart. It needs a
    /// [`Ledger`](crate::Ledger), and [`request`](TransactionBuilder::request) comes next.
    ///
    /// If `key` is `None` as a whole, the call has no key. The call fails before anything is sent if `key` contains
    /// `None`, or if it is or contains an empty string or a unit struct, because distinct requests could share it.
    pub fn key(self, key: impl Serialize) -> TransactionBuilder<'q, &'l L, NeedsRequest>
    where
        L: LedgerHandle,
    {
        self.map_key(|_| NeedsRequest(compute_key_digest(&key)))
    }
}

impl<'q, S> TransactionBuilder<'q, S, NeedsRequest> {
    /// Sets the request's parameters. The same key with another request fails with
    /// [`KeyReused`](crate::KeyReused). Pass `()` to compare nothing.
    pub fn request(self, request: impl Serialize) -> TransactionBuilder<'q, S, Keyed> {
        self.map_key(|state| state.add_request(&request))
    }
}

impl<T: Serialize + DeserializeOwned> KeyState<T> for Keyed {
    fn into_key(self) -> Option<Key<T>> {
        self.0.map(|digests| Key { digests, encode, decode })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, HashSet};
    use std::marker::PhantomData;

    use super::*;

    #[derive(Serialize)]
    struct Newtype<T>(T);

    fn get_key_digest(value: impl Serialize) -> Option<Result<Id, &'static str>> {
        key::<()>(&value, &()).map(|key| key.digests.map(|digests| digests.key))
    }

    #[track_caller]
    fn assert_rejected(value: impl Serialize, expected: &str) {
        let message = get_key_digest(&value).unwrap().unwrap_err();
        assert!(message.contains(expected), "{message}");
        assert!(key::<()>(&1, &value).unwrap().digests.is_ok(), "a request may hold the value");
    }

    #[test]
    fn none_as_whole_key_means_no_key() {
        #[derive(Serialize)]
        #[serde(transparent)]
        struct Transparent(Option<u8>);
        assert_eq!(get_key_digest(None::<u8>), None);
        assert_eq!(get_key_digest(Box::new(Newtype(&Transparent(None)))), None);
    }

    #[test]
    fn none_inside_key_is_rejected() {
        #[derive(Serialize)]
        struct Sparse {
            user: u8,
            #[serde(skip_serializing_if = "Option::is_none")]
            id: Option<u8>,
        }
        let none = None::<u8>;
        assert_rejected(("pay", 7, none), "contains `None`");
        assert_rejected([Newtype(none)], "contains `None`");
        assert_rejected(Some(none), "contains `None`");
        assert_rejected(Ok::<_, ()>(none), "contains `None`");
        assert_rejected(BTreeMap::from([(none, 1)]), "contains `None`");
        assert_rejected(HashSet::from([none]), "contains `None`");
        assert_rejected(("pay", serde_json::Value::Null), "or null");
        assert_rejected(Sparse { user: 7, id: None }, "skip_serializing_if");
    }

    #[test]
    fn empty_string_in_key_is_rejected() {
        assert_rejected("", "empty string");
        assert_rejected(Some(""), "empty string");
        assert_rejected(("pay", format_args!("")), "empty string");
        assert_rejected(BTreeMap::from([("", 1)]), "empty string");
        assert_rejected(("pay", c""), "empty string");
        assert_rejected(("pay", Vec::<u8>::new()), "empty string");
        assert_rejected("".as_bytes(), "empty string");
    }

    #[test]
    fn struct_without_fields_in_key_is_rejected() {
        #[derive(Serialize)]
        struct Unit;
        #[derive(Serialize)]
        struct Braced {}
        #[derive(Serialize)]
        struct Tuple();
        assert_rejected(Unit, "no serialized fields");
        assert_rejected((Some(Unit), 7), "no serialized fields");
        assert_rejected((Braced {}, 7), "no serialized fields");
        assert_rejected((Tuple(), 7), "no serialized fields");
        assert_rejected((PhantomData::<u8>, 7), "PhantomData");
    }

    #[test]
    fn valid_keys_keep_their_digests() {
        #[derive(Serialize)]
        enum Operation {
            Pay,
        }
        let none = None::<u8>;
        assert_eq!(get_key_digest(()), Some(compute_request_digest(&none)));
        assert_eq!(
            get_key_digest(("pay", &(), Newtype(Box::new(())))),
            Some(compute_request_digest(&("pay", none, none)))
        );
        assert_eq!(get_key_digest(Some((Operation::Pay, Some(0)))), Some(compute_request_digest(&("Pay", 0))));
        assert!(get_key_digest(("pay", " ", Vec::<String>::new())).unwrap().is_ok());
    }

    #[test]
    fn serializer_message_is_not_reported() {
        struct Failing;
        impl Serialize for Failing {
            fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
                Err(serde::ser::Error::custom("secret"))
            }
        }
        assert_eq!(get_key_digest(Failing), Some(Err("the idempotency key cannot be serialized")));
        assert_eq!(key::<()>(&1, &Failing).unwrap().digests.err(), Some("the request cannot be serialized"));
        assert!(key::<()>(&None::<u8>, &Failing).is_none());
    }
}
