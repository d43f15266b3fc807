//! The statements that a driver is asked to send.

use std::borrow::Cow;
use std::time::Duration;

use super::restrictions::Restrictions;

/// The settings of one transaction.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) isolation: Option<Isolation>,
    pub(crate) read_only: bool,
    /// The attempt's timeout, which the server enforces too.
    pub(crate) server_timeout: Option<Duration>,
    /// Whether session settings may be changed. That is safe only if the connection can be discarded when
    /// the future is dropped, since its next user would otherwise inherit them.
    pub(crate) may_change_session: bool,
    pub(crate) restrictions: Restrictions,
}

impl Settings {
    pub(super) fn get_server_timeout(&self) -> Option<Duration> {
        self.server_timeout.filter(|_| !self.restrictions.contains(Restrictions::NO_TIMEOUTS))
    }

    pub(crate) fn has_markers(&self) -> bool {
        !self.restrictions.contains(Restrictions::NO_MARKERS)
    }

    pub(crate) fn may_prepare(&self) -> bool {
        !self.restrictions.contains(Restrictions::NO_PREPARED_STATEMENTS)
    }
}

/// A transaction's isolation level. Without one, the server's default applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Each statement sees what was committed before it began.
    ReadCommitted,
    /// The whole transaction sees one snapshot.
    RepeatableRead,
    /// Transactions behave as if they ran one at a time, or fail with a conflict that is retried.
    Serializable,
}

impl Isolation {
    /// Higher for a stricter level. The lowest is 0, which any transaction provides.
    pub(crate) fn rank(self) -> u8 {
        self as u8
    }

    pub(super) fn as_sql(self) -> &'static str {
        match self {
            Self::ReadCommitted => "READ COMMITTED",
            Self::RepeatableRead => "REPEATABLE READ",
            Self::Serializable => "SERIALIZABLE",
        }
    }
}

/// Internal statements, to be sent in one round trip if the driver can. User data is only ever in `parameters`.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Sql<'a> {
    /// Any number of statements, separated by `;`. They run before `query`.
    pub commands: &'a str,
    /// One statement whose last column is text, or the empty string.
    pub query: &'a str,
    /// Text values to bind to `query`. If there are any, `commands` is empty.
    pub parameters: &'a [&'a str],
    /// Whether `query` has the same text for every call, so that the driver may keep it prepared.
    pub is_cacheable: bool,
}

impl<'a> Sql<'a> {
    /// Has no effect, and gets its reply after those of all earlier statements.
    pub(crate) const PING: Self = Self::commands("SELECT 1");

    pub(crate) const ROLLBACK: Self = Self::commands("ROLLBACK");

    pub(crate) const fn commands(commands: &'a str) -> Self {
        Self { commands, query: "", parameters: &[], is_cacheable: false }
    }

    pub(crate) const fn query(query: &'a str) -> Self {
        Self::with_parameters(query, &[])
    }

    pub(crate) const fn with_parameters(query: &'a str, parameters: &'a [&'a str]) -> Self {
        Self { commands: "", query, parameters, is_cacheable: false }
    }

    pub(crate) const fn after(self, commands: &'a str) -> Self {
        Self { commands, ..self }
    }

    pub(crate) const fn cacheable(self, is_cacheable: bool) -> Self {
        Self { is_cacheable, ..self }
    }

    /// `commands` and `query` as one string.
    pub fn text(&self) -> Cow<'a, str> {
        join_statements(self.commands, self.query)
    }
}

/// The statements that begin a transaction.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Begin {
    /// The isolation level, or `None` for the server's default.
    pub isolation: Option<Isolation>,
    /// Whether the server must refuse writes. If `false`, do not send `READ WRITE`, which would override the
    /// read-only default of a demoted primary.
    pub read_only: bool,
    /// Statements to send before the body's first one, or the empty string. Their rows are ignored.
    pub set_up: String,
    statement: String,
}

impl Begin {
    pub(super) fn new(statement: String, set_up: String, settings: Settings) -> Self {
        Self { isolation: settings.isolation, read_only: settings.read_only, set_up, statement }
    }

    /// All of the statements as one string, for a driver that accepts a custom BEGIN.
    pub fn text(&self) -> Cow<'_, str> {
        join_statements(&self.statement, &self.set_up)
    }

    /// The statements that remain, for a driver that has already sent its own plain BEGIN.
    pub fn text_after_plain_begin(&self) -> Cow<'_, str> {
        match self.statement.as_str() {
            "BEGIN" | "START TRANSACTION" => self.set_up.as_str().into(),
            _ => format!("COMMIT; {}", self.text()).into(),
        }
    }
}

pub(super) fn join_statements<'a>(first: &'a str, second: &'a str) -> Cow<'a, str> {
    match (first, second) {
        ("", only) | (only, "") => only.into(),
        _ => format!("{first}; {second}").into(),
    }
}
