use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::mem::ManuallyDrop;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::thread;
use std::time::Duration;

use ciborium::Value;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer, Serializer};

use super::*;

#[test]
fn some_with_null_content_differs_from_none() {
    let patches = [None, Some(None), Some(Some(None)), Some(Some(Some(())))];
    let digests: HashSet<_> =
        patches.map(|patch| compute_request_digest(&[Ok::<_, ()>(("name", patch))]).unwrap().0).into();
    assert_eq!(digests.len(), patches.len());
    assert_eq!(patches.map(|patch| encode(&vec![patch]).is_ok()), [true, false, false, false]);
}

/// Changing a digest would invalidate the idempotency keys that users have stored.
#[test]
fn digests_match_format_version_1() {
    #[derive(Serialize)]
    struct Unit;
    #[derive(Serialize)]
    struct Wrapped<T>(T);
    #[derive(Serialize)]
    struct Pair(u8, Option<Unit>);
    #[derive(Serialize)]
    struct Order {
        quantity: u8,
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<u8>,
        id: Option<Wrapped<Option<u8>>>,
    }
    #[derive(Serialize)]
    struct Flat {
        z: u8,
        #[serde(flatten)]
        order: Order,
    }
    #[derive(Serialize)]
    enum Kind {
        Unit,
        One(Option<()>),
        Two(u8, Option<()>),
        Named { b: u8, a: Option<()> },
    }
    let order = || Order { quantity: 1, note: None, id: Some(Wrapped(None)) };
    let digests = [
        compute_request_digest(&(
            true,
            -1_i8,
            300_u16,
            i64::MIN,
            u64::MAX,
            7_u128,
            u128::MAX,
            i128::MIN,
            0.1_f32,
            0.1,
            1.0,
        )),
        compute_request_digest(&(
            'é',
            "text",
            c"bytes",
            Ipv4Addr::LOCALHOST,
            Duration::from_secs(1),
            format_args!("{}", 1),
        )),
        compute_request_digest(&((), Unit, Wrapped(1), Pair(1, Some(Unit)), order(), Flat { z: 1, order: order() })),
        compute_request_digest(&[
            Kind::Unit,
            Kind::One(Some(())),
            Kind::Two(1, Some(())),
            Kind::Named { b: 1, a: Some(()) },
        ]),
        compute_request_digest(&[None, Some(None), Some(Some(None)), Some(Some(Some(1)))]),
        compute_request_digest(&(
            vec![2, 1],
            BTreeSet::from([-1, 0, 1]),
            BTreeMap::from([("aa", 1), ("b", 2)]),
            HashSet::from([1]),
        )),
    ];
    let expected = [
        "1bad733e3b0c98ea30efa941c2982bf8",
        "ac079b06f2c121176627b506f7ecd512",
        "0db22ca4550a6ac20dd2074ae8760a08",
        "fda6d1df00283984748d7c3ae01920c7",
        "b30e2143a3f16016ed9521a2aefb2434",
        "fa1e5fe70f96eb96774caa2a0694161d",
    ];
    assert_eq!(digests.map(|digest| digest.unwrap().to_string()), expected);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn digest_ignores_map_order(a: Vec<(i8, Vec<(u8, i8)>)>, b: Vec<(i8, Vec<(u8, i8)>)>) {
        // Each map has its own hash seed, and therefore its own iteration order.
        let nested = |entries: &[(i8, Vec<(u8, i8)>)]| -> Vec<HashMap<_, HashMap<_, _>>> {
            vec![entries.iter().map(|(key, inner)| ((*key, ()), inner.iter().copied().collect())).collect()]
        };
        prop_assert_eq!(compute_request_digest(&nested(&a)).unwrap(), compute_request_digest(&nested(&a)).unwrap());
        prop_assert_eq!(compute_request_digest(&nested(&a)) == compute_request_digest(&nested(&b)), nested(&a) == nested(&b));
    }

    #[test]
    fn digest_ignores_set_order(a: Vec<Vec<(u8, bool)>>, b: Vec<Vec<(u8, bool)>>) {
        let nested = |sets: &[Vec<(u8, bool)>]| -> HashMap<_, Option<HashSet<_>>> {
            sets.iter().map(|set| Some(set.iter().copied().collect())).enumerate().collect()
        };
        prop_assert_eq!(compute_request_digest(&nested(&a)).unwrap(), compute_request_digest(&nested(&a)).unwrap());
        prop_assert_eq!(compute_request_digest(&nested(&a)) == compute_request_digest(&nested(&b)), nested(&a) == nested(&b));
    }

    #[test]
    fn value_round_trips(value: (f64, u128, String, Option<Vec<i64>>)) {
        prop_assert_eq!(decode(&encode(&value).unwrap()), Some(value));
    }
}

/// A value of any shape in serde's data model.
#[derive(Clone, Debug)]
enum Node {
    Scalar(Value),
    OtherScalars(u128, i128, f32, char),
    None,
    UnitStruct,
    Some(Box<Node>),
    Newtype(Box<Node>),
    Variant(u8, Box<Node>),
    Tag(Option<u64>, Box<Node>),
    /// The `bool` is whether the length is known in advance.
    Sequence(bool, Vec<Node>),
    Map(bool, Vec<(Node, Node)>),
    Set(Vec<Node>),
}

/// Iterates in a fixed, unsorted order, and is detected as a set by its name.
mod unsorted {
    pub(super) struct HashSet<T>(pub(super) Vec<T>);

    impl<T> IntoIterator for HashSet<T> {
        type Item = T;
        type IntoIter = std::vec::IntoIter<T>;

        fn into_iter(self) -> Self::IntoIter {
            self.0.into_iter()
        }
    }
}

/// Serializes a `Node`. If the `bool` is set, it applies version 1's rules for `Some` and `HashSet` itself.
#[derive(Clone, Copy)]
struct View<'n>(&'n Node, bool);

impl Serialize for View<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        enum Variant<T> {
            Unit,
            Newtype(T),
            Tuple(u8, T),
            Struct { long: u8, z: T },
        }
        let Self(node, is_reference) = *self;
        let view = |node| View(node, is_reference);
        match node {
            Node::Scalar(value) => value.serialize(serializer),
            Node::OtherScalars(a, b, c, d) => (a, b, c, d).serialize(serializer),
            Node::None => serializer.serialize_none(),
            Node::UnitStruct => serializer.serialize_unit_struct("Unit"),
            Node::Some(inner) if is_reference && to_cbor(&View(inner, false)) == [0xf6] => {
                serializer.collect_map([("Some", view(inner))])
            }
            Node::Some(inner) => serializer.serialize_some(&view(inner)),
            Node::Newtype(inner) => serializer.serialize_newtype_struct("Newtype", &view(inner)),
            Node::Variant(0, _) => Variant::<()>::Unit.serialize(serializer),
            Node::Variant(1, inner) => Variant::Newtype(view(inner)).serialize(serializer),
            Node::Variant(2, inner) => Variant::Tuple(1, view(inner)).serialize(serializer),
            Node::Variant(_, inner) => Variant::Struct { long: 1, z: view(inner) }.serialize(serializer),
            Node::Tag(tag, inner) => ciborium::tag::Captured(*tag, view(inner)).serialize(serializer),
            Node::Sequence(true, items) => serializer.collect_seq(items.iter().map(view)),
            Node::Sequence(false, items) => serializer.collect_seq(items.iter().map(view).filter(|_| true)),
            Node::Map(is_sized, entries) => {
                let entries = entries.iter().map(|(key, value)| (view(key), view(value)));
                if *is_sized {
                    serializer.collect_map(entries)
                } else {
                    serializer.collect_map(entries.filter(|_| true))
                }
            }
            Node::Set(items) => {
                let mut items: Vec<_> = items.iter().map(view).collect();
                if is_reference {
                    items.sort_by_cached_key(|item| encode_reference(item.0));
                }
                serializer.collect_seq(unsorted::HashSet(items))
            }
        }
    }
}

fn to_cbor(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).unwrap();
    bytes
}

/// Version 1's canonical encoding, computed through `ciborium::Value` as version 0.2 does.
fn encode_reference(node: &Node) -> Vec<u8> {
    fn sort_maps(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(sort_maps),
            Value::Tag(_, inner) => sort_maps(inner),
            Value::Map(entries) => {
                entries.iter_mut().flat_map(|(key, value)| [key, value]).for_each(sort_maps);
                entries.sort_by_cached_key(|(key, _)| to_cbor(key));
            }
            _ => {}
        }
    }
    let mut value = Value::serialized(&View(node, true)).unwrap();
    sort_maps(&mut value);
    to_cbor(&value)
}

fn generate_node() -> impl Strategy<Value = Node> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (any::<i64>(), 0..64).prop_map(|(integer, shift)| Value::from(integer >> shift)),
        proptest::num::f64::ANY.prop_map(Value::from),
        "[abé]{0,3}|a{20,30}".prop_map(Value::from),
        any::<Vec<u8>>().prop_map(Value::from),
    ];
    let leaf = prop_oneof![
        6 => scalar.prop_map(Node::Scalar),
        1 => any::<(u128, i128, f32, char)>().prop_map(|(a, b, c, d)| Node::OtherScalars(a, b, c, d)),
        1 => Just(Node::None),
        1 => Just(Node::UnitStruct),
    ];
    leaf.prop_recursive(5, 200, 3, |node| {
        let boxed = || node.clone().prop_map(Box::new);
        // A length of 24 or more needs a longer header.
        let length = || prop_oneof![9 => 0..4_usize, 1 => 23..26_usize];
        let items = |node: BoxedStrategy<Node>| length().prop_flat_map(move |length| vec(node.clone(), length));
        prop_oneof![
            boxed().prop_map(Node::Some),
            boxed().prop_map(Node::Newtype),
            (0..4_u8, boxed()).prop_map(|(index, inner)| Node::Variant(index, inner)),
            (any::<Option<u64>>(), boxed()).prop_map(|(tag, inner)| Node::Tag(tag, inner)),
            (any::<bool>(), items(node.clone())).prop_map(|(is_sized, items)| Node::Sequence(is_sized, items)),
            (any::<bool>(), vec((node.clone(), node.clone()), 0..5))
                .prop_map(|(is_sized, entries)| Node::Map(is_sized, entries)),
            items(node.clone()).prop_map(Node::Set),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 512,
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn digests_match_reference(node in generate_node()) {
        let expected = hex::encode(&Sha256::digest(encode_reference(&node))[..16]);
        prop_assert_eq!(&compute_request_digest(&View(&node, false)).unwrap().to_string(), &expected);
        if let Some(Ok(digest)) = compute_key_digest(&View(&node, false)) {
            prop_assert_eq!(digest.to_string(), expected);
        }
    }

    #[test]
    fn stored_bytes_match_reference(node in generate_node()) {
        let expected = to_cbor(&View(&node, true));
        let has_ambiguous_some = expected.windows(6).any(|window| window == b"\xa1\x64Some");
        let expected = if has_ambiguous_some { Err(Error::AmbiguousSome) } else { Ok(expected) };
        prop_assert_eq!(serialize(&View(&node, false), Mode::Stored), expected);
    }

    #[test]
    fn json_preserves_floats(number: f64) {
        assert_stored_as_json(&Tagged::Peer { address: ADDRESS, extra: number });
    }
}

const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 80);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
enum Tagged<T> {
    Peer { address: SocketAddr, extra: T },
}

#[track_caller]
fn assert_stored_as_json<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T) {
    let digits = encode(value).unwrap();
    assert_eq!(decode::<T>(&digits).as_ref(), Some(value));
    let bytes = hex::decode(digits).unwrap();
    assert!(ciborium::from_reader::<T, _>(&bytes[..]).is_err(), "version 0.2 must fail to decode it");
    assert!(ciborium::from_reader::<Option<IgnoredAny>, _>(&bytes[..]).is_err(), "it must not be valid CBOR");
}

#[test]
fn values_that_only_json_round_trips_are_stored() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged {
        Address(Ipv4Addr),
        Octets([u8; 4]),
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Flattened {
        #[serde(flatten)]
        peers: HashMap<String, SocketAddr>,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Patch {
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "deserialize_some")]
        name: Option<Option<u8>>,
    }
    fn deserialize_some<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<u8>>, D::Error> {
        Option::deserialize(deserializer).map(Some)
    }
    assert_stored_as_json(&Tagged::Peer { address: ADDRESS, extra: (0..50).collect::<HashSet<_>>() });
    // CBOR decodes this without an error, but as `Octets`.
    assert_stored_as_json(&Untagged::Address(Ipv4Addr::LOCALHOST));
    assert_stored_as_json(&Flattened { peers: (0..50).map(|index| (index.to_string(), ADDRESS)).collect() });
    assert_stored_as_json(&Patch { name: Some(None) });
}

#[test]
fn stored_forms_are_pinned() {
    let (cbor, value) =
        ("83a16256348284187f0000011850f97e00a1820102f5", (ADDRESS, f64::NAN, HashMap::from([((1, 2), true)])));
    assert_eq!(encode(&value).unwrap(), cbor);
    assert_eq!(decode::<(SocketAddr, f64, HashMap<(i32, i32), bool>)>(cbor).unwrap().2, value.2);
    let json = hex::encode(br#"{"type":"Peer","address":"127.0.0.1:80","extra":1}"#);
    assert_eq!(encode(&Tagged::Peer { address: ADDRESS, extra: 1 }).unwrap(), format!("1c{json}"));
}

#[test]
fn value_with_random_serialization_order_is_stored_as_cbor() {
    #[derive(Clone, Serialize, Deserialize)]
    #[serde(from = "Vec<u8>", into = "Vec<u8>")]
    struct Tags(HashSet<u8>);
    impl From<Vec<u8>> for Tags {
        fn from(tags: Vec<u8>) -> Self {
            Self(tags.into_iter().collect())
        }
    }
    impl From<Tags> for Vec<u8> {
        fn from(tags: Tags) -> Self {
            tags.0.into_iter().collect()
        }
    }
    assert!(encode(&Tags((0..50).collect())).unwrap().starts_with("9832"));
}

#[test]
fn value_that_would_change_is_rejected() {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Overlapping {
        Narrow(u32),
        Wide(u64),
        Set(BTreeSet<u8>),
        List(Vec<u8>),
    }
    #[derive(Serialize, Deserialize)]
    struct Skipped {
        #[serde(skip_deserializing)]
        total: u8,
    }
    #[derive(Serialize, Deserialize)]
    struct Lenient(#[serde(deserialize_with = "deserialize_or_none")] Option<Tagged<u8>>);
    fn deserialize_or_none<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Tagged<u8>>, D::Error> {
        Ok(Tagged::deserialize(deserializer).ok())
    }
    assert_eq!(encode(&Overlapping::Wide(1)), Err(VALUE_CHANGED));
    assert_eq!(encode(&Overlapping::List(vec![2, 1])), Err(VALUE_CHANGED));
    assert_eq!(encode(&[Skipped { total: 1 }]), Err(VALUE_CHANGED));
    assert_eq!(encode(&Lenient(Some(Tagged::Peer { address: ADDRESS, extra: 1 }))), Err(VALUE_CHANGED));
    assert_eq!(encode(&Some(())), Err(VALUE_HAS_AMBIGUOUS_SOME));
    // JSON writes NaN as null, which decodes as `None`.
    assert!(encode(&Tagged::Peer { address: ADDRESS, extra: Some(f64::NAN) }).is_err());
}

#[test]
fn size_limit_applies_to_both_forms() {
    assert!(encode(&"x".repeat(MAX_VALUE_BYTES - 5)).is_ok());
    assert_eq!(encode(&"x".repeat(MAX_VALUE_BYTES)), Err(VALUE_TOO_LARGE));
    // JSON escapes each NUL as six bytes.
    assert_eq!(encode(&Tagged::Peer { address: ADDRESS, extra: "\0".repeat(200_000) }), Err(VALUE_TOO_LARGE));
}

#[derive(PartialEq, Eq, Serialize, Deserialize)]
enum Tree {
    Leaf(u8),
    Newtype(Box<Tree>),
    Struct { child: Option<Box<Tree>> },
    List(Vec<Tree>),
    Map(BTreeMap<u8, Tree>),
    Set(HashSet<Tree>),
}

impl Hash for Tree {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// Asserts that the value is accepted at `max_depth` and rejected beyond it, on a 2 MiB stack.
fn assert_depth_limit<T: Serialize + DeserializeOwned>(max_depth: usize, build_value: impl Fn(usize) -> T + Sync) {
    let check_depths = || {
        for depth in [max_depth, max_depth + 1, 20_000] {
            // Dropping a deeply nested value would overflow the stack.
            let value = ManuallyDrop::new(build_value(depth));
            let key_error = compute_key_digest(&*value).unwrap().err();
            for error in [key_error, compute_request_digest(&*value).err(), encode(&*value).err()] {
                let is_too_deep = error.is_some_and(|message| message.contains("256 levels"));
                assert!(if depth > max_depth { is_too_deep } else { error.is_none() }, "depth {depth}: {error:?}");
            }
        }
    };
    thread::scope(|scope| drop(thread::Builder::new().stack_size(2 << 20).spawn_scoped(scope, check_depths).unwrap()));
}

#[test]
fn container_depth_is_limited() {
    let nest = |wrap: fn(Tree) -> Tree| move |depth| (0..depth).fold(Tree::Leaf(1), |tree, _| wrap(tree));
    assert_depth_limit(255, nest(|tree| Tree::Newtype(Box::new(tree))));
    assert_depth_limit(127, nest(|tree| Tree::Struct { child: Some(Box::new(tree)) }));
    assert_depth_limit(127, nest(|tree| Tree::List(vec![tree])));
    assert_depth_limit(127, nest(|tree| Tree::Map(BTreeMap::from([(1, tree)]))));
    assert_depth_limit(127, nest(|tree| Tree::Set(HashSet::from([tree, Tree::Leaf(2)]))));
    assert_depth_limit(256, |depth| {
        (0..depth).fold(serde_json::Value::from(1), |inner, _| serde_json::Value::from_iter([("child", inner)]))
    });
}

#[test]
fn wrapper_depth_is_limited() {
    #[derive(Serialize, Deserialize)]
    struct Newtype<T>(T);
    #[derive(Serialize, Deserialize)]
    struct Link {
        next: Newtype<Newtype<Newtype<Option<Box<Link>>>>>,
    }
    #[derive(Serialize)]
    struct Chain(Option<Box<Chain>>);
    let check_depths = || {
        // This reaches both limits at once: 256 structs, and 1,023 wrappers.
        let link = |next| Link { next: Newtype(Newtype(Newtype(next))) };
        assert!(encode(&(1..256).fold(link(None), |next, _| link(Some(Box::new(next))))).is_ok());
        for (depth, expected) in [(511, None), (512, Some(Error::TooDeep)), (20_000, Some(Error::TooDeep))] {
            let chain = ManuallyDrop::new((0..depth).fold(Chain(None), |next, _| Chain(Some(Box::new(next)))));
            assert_eq!(compute_digest(&*chain, Mode::Request).err(), expected);
        }
    };
    thread::Builder::new().stack_size(2 << 20).spawn(check_depths).unwrap().join().unwrap();
}
