//! Names a table's index on SQLite.

use super::transaction::Sqlite;
use crate::dialects::table::{TableDialect, TableNames};

impl TableDialect for Sqlite {}

/// SQLite qualifies the index's name with the schema, and not the table's.
pub(super) fn build_index(TableNames { name, index_name, .. }: &TableNames, columns: &str) -> String {
    let (schema, unqualified_name) = name.split_at(name.find('.').map_or(0, |dot| dot + 1));
    format!("CREATE INDEX IF NOT EXISTS {schema}{index_name} ON {unqualified_name} ({columns});")
}
