//! A CBOR serializer that limits nesting, validates keys, and can produce a canonical encoding.
//!
//! In plain CBOR, hash maps and sets have a random order, and `None`, `Some(None)` and `Some(())` are all null.

use std::any::type_name;
use std::fmt::{self, Display};
use std::hash::{DefaultHasher, Hasher};

use ciborium_ll::Header;
use serde::ser::{self, Serialize, Serializer};

/// The maximum number of nested arrays, maps and tags. It equals the limit of ciborium's deserializer.
const MAX_CONTAINER_DEPTH: usize = 256;
/// The maximum number of nested `Some`s and newtype structs, which use stack space but add no CBOR container.
const MAX_WRAPPER_DEPTH: usize = 1024;
/// The start of the map `{"Some": content}`.
const SOME_PREFIX: &[u8] = b"\xa1\x64Some";
/// The enum name that ciborium uses to represent CBOR tags.
const TAG_ENUM: &str = "@@TAG@@";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// Canonical CBOR: lengths are definite, and maps and `HashSet`s are sorted.
    Request,
    /// The same bytes as `Request`, but a part that distinct requests could share by accident is an error.
    Key,
    /// The same bytes as ciborium writes, except that `HashSet`s are sorted.
    Stored,
    /// Bytes for comparing two values within one process. They include type names, and ignore the order of
    /// sequences and maps, because a deserialized hash table iterates in a different order.
    Fingerprint { is_human_readable: bool },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Error {
    /// The value's `Serialize` failed. Its message is discarded, because it could quote the value.
    Custom,
    TooDeep,
    /// In `Mode::Stored`, the content of a `Some` encodes as null.
    AmbiguousSome,
    /// In `Mode::Key`, the whole value is `None`.
    NoKey,
    NoneInKey,
    EmptyStringInKey,
    UnitStructInKey,
    SkippedFieldInKey,
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl std::error::Error for Error {}

impl ser::Error for Error {
    fn custom<T: Display>(_: T) -> Self {
        Self::Custom
    }
}

type Result<T = Kind> = std::result::Result<T, Error>;
type Name = &'static str;

pub(super) fn serialize(value: &impl Serialize, mode: Mode) -> Result<Vec<u8>> {
    let mut encoder = Encoder { bytes: Vec::with_capacity(128), mode, container_depth: 0, wrapper_depth: 0 };
    match encoder.write_value(value)? {
        Kind::None if mode == Mode::Key => Err(Error::NoKey),
        _ => Ok(encoder.bytes),
    }
}

/// What a value serialized as. All kinds except `NotNull` are null in plain CBOR.
#[derive(PartialEq)]
enum Kind {
    None,
    Unit,
    OtherNull,
    NotNull,
}

struct Encoder {
    bytes: Vec<u8>,
    mode: Mode,
    container_depth: usize,
    wrapper_depth: usize,
}

impl Encoder {
    fn reject_in_key(&self, condition: bool, error: Error) -> Result<()> {
        if condition && self.mode == Mode::Key { Err(error) } else { Ok(()) }
    }

    fn write_type_name(&mut self, name: Name) {
        if let Mode::Fingerprint { .. } = self.mode {
            self.bytes.extend_from_slice(name.as_bytes());
        }
    }

    fn write_scalar<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        self.write_type_name(type_name::<T>());
        ciborium::into_writer(value, &mut self.bytes).map(|()| Kind::NotNull).map_err(ser::Error::custom)
    }

    fn write_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result {
        match value.serialize(&mut *self)? {
            Kind::Unit => {
                // `serde_json::Value::Null` and untagged unit variants also serialize as `()`.
                self.reject_in_key(!type_name::<T>().trim_end_matches('>').ends_with("()"), Error::NoneInKey)?;
                Ok(Kind::OtherNull)
            }
            kind => Ok(kind),
        }
    }

    /// Writes the content of a `Some` or a newtype struct.
    fn write_wrapped<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Result {
        if self.wrapper_depth == MAX_WRAPPER_DEPTH {
            return Err(Error::TooDeep);
        }
        self.write_type_name(name);
        self.wrapper_depth += 1;
        let kind = self.write_value(value);
        self.wrapper_depth -= 1;
        kind
    }

    /// Writes the start of the map `{variant: content}`.
    fn write_variant(&mut self, name: Name, variant: Name) -> Result<()> {
        self.write_type_name(name);
        write_header(&mut self.bytes, Header::Map(Some(1)))?;
        self.write_scalar(variant).map(drop)
    }

    /// Starts a container that adds `depth` levels of nesting.
    fn begin_container(&mut self, layout: Layout, length: Option<usize>, depth: usize) -> Result<Container<'_>> {
        if self.container_depth + depth > MAX_CONTAINER_DEPTH {
            return Err(Error::TooDeep);
        }
        self.container_depth += depth;
        let header_start = self.bytes.len();
        layout.write_header(&mut self.bytes, length)?;
        let body_start = self.bytes.len();
        Ok(Container {
            encoder: self,
            layout,
            depth,
            declared_length: length,
            length: 0,
            header_start,
            body_start,
            entry_start: body_start,
            entries: Vec::new(),
            hash_sum: 0,
        })
    }
}

fn write_header(bytes: &mut Vec<u8>, header: Header) -> Result<()> {
    ciborium_ll::Encoder::from(bytes).push(header).map_err(ser::Error::custom)
}

/// serde serializes a set as a sequence, so only the type's name shows that its order is random.
fn is_hash_set<T>() -> bool {
    type_name::<T>().split('<').next().is_some_and(|path| path.ends_with("::HashSet"))
}

macro_rules! serialize_scalars {
    ($($method:ident($type:ty))*) => {$(
        fn $method(self, value: $type) -> Result {
            self.write_scalar(&value)
        }
    )*};
}

impl<'e> Serializer for &'e mut Encoder {
    type Ok = Kind;
    type Error = Error;
    type SerializeSeq = Container<'e>;
    type SerializeTuple = Container<'e>;
    type SerializeTupleStruct = Container<'e>;
    type SerializeTupleVariant = Container<'e>;
    type SerializeMap = Container<'e>;
    type SerializeStruct = Container<'e>;
    type SerializeStructVariant = Container<'e>;

    serialize_scalars! {
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_f32(f32) serialize_f64(f64) serialize_bool(bool) serialize_char(char)
    }

    fn serialize_str(self, value: &str) -> Result {
        self.reject_in_key(value.is_empty(), Error::EmptyStringInKey)?;
        self.write_scalar(value)
    }

    fn serialize_bytes(self, value: &[u8]) -> Result {
        self.reject_in_key(value.is_empty(), Error::EmptyStringInKey)?;
        write_header(&mut self.bytes, Header::Bytes(Some(value.len())))?;
        self.bytes.extend_from_slice(value);
        Ok(Kind::NotNull)
    }

    fn serialize_none(self) -> Result {
        self.write_scalar(&None::<()>).map(|_| Kind::None)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        let start = self.bytes.len();
        match self.write_wrapped("Some", value)? {
            Kind::NotNull => Ok(Kind::NotNull),
            _ if self.mode == Mode::Stored => Err(Error::AmbiguousSome),
            kind => {
                self.reject_in_key(kind == Kind::None, Error::NoneInKey)?;
                self.bytes.splice(start..start, SOME_PREFIX.iter().copied());
                Ok(Kind::OtherNull)
            }
        }
    }

    fn serialize_unit(self) -> Result {
        self.write_scalar(&()).map(|_| Kind::Unit)
    }

    fn serialize_unit_struct(self, name: Name) -> Result {
        self.reject_in_key(true, Error::UnitStructInKey)?;
        self.write_type_name(name);
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, name: Name, _: u32, variant: Name) -> Result {
        self.write_type_name(name);
        self.write_scalar(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Result {
        self.write_wrapped(name, value)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, name: Name, _: u32, variant: Name, value: &T) -> Result {
        if (name, variant) == (TAG_ENUM, "@@UNTAGGED@@") {
            return self.write_wrapped(name, value);
        }
        self.write_type_name(name);
        let mut map = self.begin_container(Layout::Map, Some(1), 1)?;
        map.write_field(variant, value)?;
        map.finish()
    }

    fn serialize_seq(self, length: Option<usize>) -> Result<Container<'e>> {
        self.begin_container(Layout::Sequence, length, 1)
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result {
        self.write_type_name(type_name::<I>());
        let items = items.into_iter();
        let (min_length, max_length) = items.size_hint();
        let length = max_length.filter(|&max_length| max_length == min_length);
        // serde serializes `Vec<u8>` and `[u8]` as sequences, not as byte strings.
        self.reject_in_key(length == Some(0) && type_name::<I::Item>() == "&u8", Error::EmptyStringInKey)?;
        if !is_hash_set::<I>() {
            return self.begin_container(Layout::Sequence, length, 1)?.write_all(items);
        }
        if self.mode != Mode::Stored {
            return self.begin_container(Layout::Set, length, 1)?.write_all(items);
        }
        // The items are ordered by their canonical encodings, which differ from the bytes that are written.
        let mut items: Vec<_> = items.collect();
        items.sort_by_cached_key(|item| {
            let mut encoder = Encoder { bytes: Vec::new(), mode: Mode::Request, ..*self };
            encoder.write_value(item).ok().map(|_| encoder.bytes)
        });
        self.begin_container(Layout::Sequence, Some(items.len()), 1)?.write_all(items)
    }

    fn serialize_tuple(self, length: usize) -> Result<Container<'e>> {
        self.begin_container(Layout::Tuple, Some(length), 1)
    }

    fn serialize_tuple_struct(self, name: Name, length: usize) -> Result<Container<'e>> {
        self.reject_in_key(length == 0, Error::UnitStructInKey)?;
        self.write_type_name(name);
        self.serialize_tuple(length)
    }

    fn serialize_tuple_variant(self, name: Name, _: u32, variant: Name, length: usize) -> Result<Container<'e>> {
        if (name, variant) == (TAG_ENUM, "@@TAGGED@@") {
            return self.begin_container(Layout::Tag, Some(length), 1);
        }
        self.write_variant(name, variant)?;
        self.begin_container(Layout::Tuple, Some(length), 2)
    }

    fn serialize_map(self, length: Option<usize>) -> Result<Container<'e>> {
        self.begin_container(Layout::Map, length, 1)
    }

    fn serialize_struct(self, name: Name, length: usize) -> Result<Container<'e>> {
        self.reject_in_key(length == 0, Error::UnitStructInKey)?;
        self.write_type_name(name);
        self.serialize_map(Some(length))
    }

    fn serialize_struct_variant(self, name: Name, _: u32, variant: Name, length: usize) -> Result<Container<'e>> {
        self.write_variant(name, variant)?;
        self.begin_container(Layout::Map, Some(length), 2)
    }

    fn is_human_readable(&self) -> bool {
        self.mode == Mode::Fingerprint { is_human_readable: true }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Tuple,
    Sequence,
    Set,
    Map,
    /// A tag number and its content, with no other header.
    Tag,
}

impl Layout {
    fn write_header(self, bytes: &mut Vec<u8>, length: Option<usize>) -> Result<()> {
        match self {
            Self::Tuple | Self::Sequence | Self::Set => write_header(bytes, Header::Array(length)),
            Self::Map => write_header(bytes, Header::Map(length)),
            Self::Tag => Ok(()),
        }
    }
}

/// The offsets of a map entry or a set item in `Encoder::bytes`. Its sort key is `start..key_end`.
struct Entry {
    start: usize,
    key_end: usize,
    end: usize,
}

/// An array, a map or a tag that is being written.
struct Container<'e> {
    encoder: &'e mut Encoder,
    layout: Layout,
    depth: usize,
    declared_length: Option<usize>,
    length: usize,
    header_start: usize,
    body_start: usize,
    entry_start: usize,
    /// The entries to sort. It is empty unless this is a map or a set in canonical CBOR.
    entries: Vec<Entry>,
    /// In a fingerprint, the sum of the entries' hashes, which is independent of their order.
    hash_sum: u64,
}

impl Container<'_> {
    fn write_part<T: Serialize + ?Sized>(&mut self, part: &T) -> Result<()> {
        let kind = self.encoder.write_value(part)?;
        self.encoder.reject_in_key(kind == Kind::None, Error::NoneInKey)
    }

    /// Writes an array's element, or the value of a map entry whose key is already written.
    fn write_element<T: Serialize + ?Sized>(&mut self, element: &T) -> Result<()> {
        let element_start = self.encoder.bytes.len();
        self.write_part(element)?;
        self.end_entry(element_start);
        Ok(())
    }

    fn write_field<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Result<()> {
        self.encoder.write_scalar(name)?;
        self.write_element(value)
    }

    fn write_all(mut self, items: impl IntoIterator<Item: Serialize>) -> Result {
        for item in items {
            self.write_element(&item)?;
        }
        self.finish()
    }

    fn end_entry(&mut self, element_start: usize) {
        let bytes = &mut self.encoder.bytes;
        let (start, end) = (self.entry_start, bytes.len());
        match (self.encoder.mode, self.layout) {
            (Mode::Request | Mode::Key, Layout::Map) => self.entries.push(Entry { start, key_end: element_start, end }),
            (Mode::Request | Mode::Key, Layout::Set) => self.entries.push(Entry { start, key_end: end, end }),
            (Mode::Fingerprint { .. }, Layout::Sequence | Layout::Set | Layout::Map) => {
                let mut hasher = DefaultHasher::new();
                hasher.write(&bytes[start..]);
                self.hash_sum = self.hash_sum.wrapping_add(hasher.finish());
                bytes.truncate(start);
            }
            // Changes the major type of the tag number from 0 (unsigned integer) to 6 (tag).
            (_, Layout::Tag) if self.length == 0 => bytes[start] |= 6 << 5,
            _ => {}
        }
        self.entry_start = bytes.len();
        self.length += 1;
    }

    fn sort_entries(&mut self) {
        let bytes = &mut self.encoder.bytes;
        let get_sort_key = |entry: &Entry| &bytes[entry.start..entry.key_end];
        if self.entries.is_sorted_by_key(get_sort_key) {
            return;
        }
        // The sort must be stable, because `#[serde(flatten)]` can produce duplicate keys.
        self.entries.sort_by_key(get_sort_key);
        let body = bytes.split_off(self.body_start);
        for entry in &self.entries {
            bytes.extend_from_slice(&body[entry.start - self.body_start..entry.end - self.body_start]);
        }
    }

    fn finish(mut self) -> Result {
        self.sort_entries();
        self.encoder.container_depth -= self.depth;
        let bytes = &mut self.encoder.bytes;
        match self.encoder.mode {
            Mode::Request | Mode::Key if self.declared_length != Some(self.length) => {
                let mut header = Vec::new();
                self.layout.write_header(&mut header, Some(self.length))?;
                bytes.splice(self.header_start..self.body_start, header);
            }
            Mode::Stored if self.declared_length.is_none() => write_header(bytes, Header::Break)?,
            Mode::Fingerprint { .. } => bytes.extend(self.hash_sum.to_le_bytes()),
            _ => {}
        }
        Ok(Kind::NotNull)
    }
}

/// Implements each container trait. `$method` forwards to `$target`.
macro_rules! impl_containers {
    ($($container:ident: $($method:ident($($name:ident)?) => $target:ident),+ $(, +$skip_field:ident)?;)*) => {$(
        impl ser::$container for Container<'_> {
            type Ok = Kind;
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> Result<()> {
                self.$target($($name,)? value)
            })+

            $(fn $skip_field(&mut self, _: Name) -> Result<()> {
                self.encoder.reject_in_key(true, Error::SkippedFieldInKey)
            })?

            fn end(self) -> Result {
                self.finish()
            }
        }
    )*};
}

impl_containers! {
    SerializeSeq: serialize_element() => write_element;
    SerializeTuple: serialize_element() => write_element;
    SerializeTupleStruct: serialize_field() => write_element;
    SerializeTupleVariant: serialize_field() => write_element;
    SerializeMap: serialize_key() => write_part, serialize_value() => write_element;
    SerializeStruct: serialize_field(name) => write_field, +skip_field;
    SerializeStructVariant: serialize_field(name) => write_field, +skip_field;
}
