//! What scanning extracts from one function, constant or macro. It does not depend on any other item's body.

use std::path::PathBuf;
use std::range::Range;
use std::sync::Arc;

use super::effect::Effect;
use super::source::ItemId;
use super::source::files::FileId;

#[derive(Default)]
pub(super) struct Body {
    pub(super) operations: Vec<Operation>,
    /// Everything that is assigned or appended to each variable, in any order of execution.
    pub(super) variables: Vec<Text>,
    /// What is assigned to a field of any struct, by field name.
    pub(super) fields: Vec<(String, Text)>,
    pub(super) result: Text,
    pub(super) result_initializer: Initializer,
}

/// The expression that set the fields of a struct, if they cannot have been assigned since.
#[derive(Clone, Default)]
pub(super) enum Initializer {
    #[default]
    Unknown,
    /// A struct literal, with the text of each field.
    Literal(Vec<(String, Text)>),
    /// The call at this index in `Body::operations`.
    Call(usize),
}

impl Initializer {
    pub(super) fn find_field_text(&self, name: &str) -> Text {
        match self {
            Self::Unknown => Text::new(),
            Self::Literal(fields) => {
                fields.iter().find(|(field, _)| field == name).map_or_default(|(_, text)| text.clone())
            }
            Self::Call(index) => Origin::ResultField(*index, name.to_owned()).into_text(),
        }
    }
}

pub(super) struct Operation {
    pub(super) site: Site,
    pub(super) action: Action,
    /// The connection of the innermost transaction or savepoint that the body has open.
    pub(super) savepoint: Option<Parameters>,
    /// Whether the operation is part of an after-commit hook, and so not of the attempt.
    pub(super) is_deferred: bool,
}

pub(super) enum Action {
    /// An effect, and its connection if that is known.
    Effect(Effect, Option<Parameters>),
    /// A use of an argument, and the connection of that use if it is known.
    Use(Argument, Usage, Option<Parameters>),
    /// A reference to a function, constant or macro that is one of `callees`. A receiver is the first argument.
    Call { callees: Vec<ItemId>, arguments: Vec<Argument>, is_ambiguous: bool },
}

impl Operation {
    pub(super) fn callees(&self) -> &[ItemId] {
        if let Action::Call { callees, .. } = &self.action { callees } else { &[] }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Usage {
    /// Sent as SQL, so its statement kind must be known.
    Statement,
    /// Inserted into SQL, after the start of the statement.
    Fragment,
    /// Run as an ORM's query, which reads unless it was built as a write.
    OrmQuery,
    /// Any string, which counts only if it is clearly a write.
    Mention,
    Callback,
    /// Sent as an HTTP request.
    Request,
    IdempotencyKey,
}

/// The position of a token. `file` is `None` in the annotated function, whose text does not come from a file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Site {
    pub(super) file: Option<FileId>,
    pub(super) range: Range<usize>,
}

/// A set of parameter indices. `self` is parameter 0.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Parameters(u64);

impl Parameters {
    pub(super) const ALL: Self = Self(u64::MAX);

    /// Indices above 63 share a bit with a lower one.
    pub(super) fn from_index(index: usize) -> Self {
        Self(1 << (index % 64))
    }

    pub(super) fn contains(self, index: usize) -> bool {
        self.0 & Self::from_index(index).0 != 0
    }

    pub(super) fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// What an expression may evaluate to.
#[derive(Clone, Default)]
pub(super) struct Argument {
    pub(super) text: Text,
    /// The parameters that the value may be, or may borrow a connection from.
    pub(super) parameters: Parameters,
    /// Whether the value is a closure or a function whose body the search reaches anyway.
    pub(super) is_visible_function: bool,
}

/// The parts that a string or a query may consist of, in no particular order.
pub(super) type Text = Vec<Part>;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Part {
    pub(super) origin: Origin,
    /// Whether the text may start with this part, which then decides the statement kind.
    pub(super) is_leading: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    Literal(Arc<str>, Site),
    /// An ORM function that builds a write.
    OrmWrite(String, Site),
    /// The HTTP method POST or PATCH, or a request that has this method and no idempotency key.
    HttpWrite(&'static str, Site),
    /// A random value, a counter's value or the current time.
    Generated(Site),
    /// The result of a third-party function, which may be a query of any kind.
    ThirdParty(Site),
    Parameter(usize),
    Unknown,
    // Tracing replaces each of the following with the origins above.
    File(PathBuf),
    /// An index into `Body::variables`.
    Variable(usize),
    /// The result of the call at this index in `Body::operations`.
    Result(usize),
    /// A field of the struct that the call at this index returns.
    ResultField(usize, String),
    Field(ItemId, String),
}

impl Origin {
    pub(super) fn into_text(self) -> Text {
        vec![Part { origin: self, is_leading: true }]
    }
}

/// Returns the parts of `text`, for insertion at the start of another text (`is_leading`) or later in it.
pub(super) fn embed_text(text: &[Part], is_leading: bool) -> impl Iterator<Item = Part> {
    text.iter().map(move |part| Part { origin: part.origin.clone(), is_leading: is_leading && part.is_leading })
}
