//! What the ledger's table and the outbox's have in common.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::sql::Sql;

/// A table's names, quoted for use in SQL.
#[derive(Debug)]
pub(crate) struct TableNames {
    pub(crate) name: String,
    pub(crate) index_name: String,
}

/// How one database names and creates a table.
pub(crate) trait TableDialect: Sync {
    fn quote_name(&self, name: &str) -> String {
        format!("\"{name}\"")
    }

    /// Runs the statements `schema` outside a migration, with any precautions that this needs.
    fn build_create(&self, _name: &str, schema: &str) -> Script {
        Script::new(schema, "")
    }

    /// Returns the table's qualified name, and then the current role if the database has one.
    fn build_name_query(&self, name: &str) -> String {
        format!("SELECT '{name}'")
    }
}

/// A row's ID or a digest. It displays as 32 hexadecimal digits, so it is safe to interpolate into SQL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id(pub(crate) u128);

impl Id {
    /// The high 48 bits are a timestamp, so that new rows are appended to the index.
    pub(crate) fn generate() -> Self {
        Self(get_unix_time().as_millis() << 80 | rand::random::<u128>() >> 48)
    }

    pub(crate) fn parse(digits: &str) -> Option<Self> {
        u128::from_str_radix(&digits.replace('-', ""), 16).ok().map(Self)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

pub(crate) fn get_unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// An owned query, the commands that precede it, and its parameters.
#[derive(Default)]
pub(crate) struct Script {
    pub(super) commands: String,
    pub(super) query: String,
    pub(super) parameters: Vec<String>,
}

impl Script {
    pub(super) fn new(commands: impl Into<String>, query: impl Into<String>) -> Self {
        Self { commands: commands.into(), query: query.into(), parameters: Vec::new() }
    }

    pub(crate) fn parameters(&self) -> Vec<&str> {
        self.parameters.iter().map(String::as_str).collect()
    }

    /// `parameters` is the result of [`parameters`](Self::parameters).
    pub(crate) fn bind<'a>(&'a self, parameters: &'a [&'a str]) -> Sql<'a> {
        Sql { parameters, ..self.as_sql() }
    }

    pub(crate) fn as_sql(&self) -> Sql<'_> {
        Sql::query(&self.query).after(&self.commands)
    }
}
