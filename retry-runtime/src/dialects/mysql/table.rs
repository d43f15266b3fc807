//! Names a table on MySQL and MariaDB, and runs statements on it from a pooled connection.

use super::transaction::MySql;
use crate::dialects::table::{Script, TableDialect};

/// A server can be configured to chain by default.
pub(super) const COMMIT: &str = "COMMIT AND NO CHAIN";

pub(super) const READ_COMMITTED: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED";

pub(super) const UNIX_EPOCH: &str = "timestamp('1970-01-01')";

impl TableDialect for MySql {
    fn quote_name(&self, name: &str) -> String {
        format!("`{name}`")
    }

    fn build_name_query(&self, name: &str) -> String {
        match name.contains('.') {
            true => format!("SELECT '{name}'"),
            false => format!("SELECT concat('`', replace(database(), '`', '``'), '`.{name}')"),
        }
    }
}

/// `sql_safe_updates` refuses a derived table. MariaDB and MySQL each read one of the two comments that disable it.
pub(super) fn allow_derived_table(keyword: &str) -> String {
    format!("/*M! SET STATEMENT sql_safe_updates = 0 FOR */ {keyword} /*+ SET_VAR(sql_safe_updates = 0) */")
}

/// Runs `statements` outside any transaction that SeaORM has begun, commits them even if autocommit is off, and
/// returns `@retry_answer`. The query's text is constant, so SeaORM prepares it only once. That matters because
/// sqlx can hang on a connection whose future was dropped while it prepared a statement.
pub(super) fn build_script(statements: &str) -> Script {
    Script::new(format!("{COMMIT}; {statements}; {COMMIT}"), "SELECT cast(@retry_answer AS char)")
}
