//! What an expression may evaluate to, while its body is being scanned.

use super::drivers;
use super::types::Type;
use crate::analysis::body::{Argument, Initializer, Origin, Parameters, Part, Text, embed_text};

/// The default is the value of an expression that diverges, or of an empty string.
#[derive(Clone, Default)]
pub(super) struct Value {
    /// Empty if the type is unknown.
    pub(super) types: Vec<Type>,
    pub(super) text: Text,
    pub(super) initializer: Initializer,
    pub(super) parameters: Parameters,
    pub(super) is_visible_function: bool,
    /// Whether the value owns a transaction or a savepoint that this body began.
    pub(super) is_open_transaction: bool,
}

impl Value {
    pub(super) fn unknown() -> Self {
        Self::from_origin(Origin::Unknown)
    }

    pub(super) fn from_origin(origin: Origin) -> Self {
        Self { text: origin.into_text(), ..Self::default() }
    }

    pub(super) fn from_parameter(index: usize, types: Vec<Type>) -> Self {
        Self { types, parameters: Parameters::from_index(index), ..Self::from_origin(Origin::Parameter(index)) }
    }

    /// Returns an unknown value that may borrow from each of `inputs`.
    pub(super) fn derive_from<'v>(inputs: impl IntoIterator<Item = &'v Self>) -> Self {
        let parameters = inputs.into_iter().map(Self::as_connection).fold(Parameters::default(), Parameters::union);
        Self { parameters, ..Self::unknown() }
    }

    /// Returns a value that may be either `self` or `other`.
    pub(super) fn merge(mut self, other: Self) -> Self {
        let is_visible = |value: &Self| value.is_visible_function || value.text.is_empty();
        self.is_visible_function = is_visible(&self) && is_visible(&other);
        self.is_open_transaction |= other.is_open_transaction;
        self.parameters = self.parameters.union(other.parameters);
        self.text.extend(other.text);
        self.initializer = Initializer::Unknown;
        for ty in other.types {
            if !self.types.contains(&ty) {
                self.types.push(ty);
            }
        }
        self
    }

    /// Appends the text of `other`, which starts the result only if there is no text yet.
    pub(super) fn append(&mut self, other: &Self) {
        let is_leading = self.text.is_empty();
        self.text.extend(embed_text(&other.text, is_leading));
    }

    /// Adds `text` as parts that the value may contain. They are not leading, so they never decide a statement's kind.
    pub(super) fn include_text(&mut self, text: &[Part]) {
        self.text.extend(embed_text(text, false));
    }

    /// Returns the parameters that the value may borrow a connection from. A pool has its own connections.
    pub(super) fn as_connection(&self) -> Parameters {
        if drivers::is_pool(&self.types) { Parameters::default() } else { self.parameters }
    }

    pub(super) fn to_argument(&self) -> Argument {
        let Self { text, is_visible_function, .. } = self;
        Argument { text: text.clone(), parameters: self.as_connection(), is_visible_function: *is_visible_function }
    }
}
