use super::database::Database;
use super::{mysql, postgres, sqlite};

/// The kind of database that a connection leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// PostgreSQL, and servers that speak its protocol.
    Postgres,
    /// MySQL and MariaDB.
    MySql,
    /// SQLite.
    Sqlite,
}

impl Dialect {
    pub(crate) fn database(self) -> &'static dyn Database {
        match self {
            Self::Postgres => &postgres::transaction::Postgres,
            Self::MySql => &mysql::transaction::MySql,
            Self::Sqlite => &sqlite::transaction::Sqlite,
        }
    }
}
