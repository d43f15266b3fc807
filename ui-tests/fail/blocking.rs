use std::io::Result;

use retry_runtime::retry_transient;

/// A blocking driver that the write search does not know.
pub struct Database;

impl Database {
    pub fn execute(&self, _sql: &str) -> Result<u64> { Ok(1) }
}

#[retry_transient(classify = io, timeout_ms = 500)] // error
pub fn with_timeout() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, policy = retry_runtime::Policy::new(), on_timeout = std::io::Error::other("late"))] // error
pub fn with_timeout_error() -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool))] // error
pub fn with_transaction(pool: &sqlx::PgPool) -> sqlx::Result<()> { Ok(()) }

#[retry_transient(classify = io)]
pub const fn constant() -> Result<()> { Ok(()) } // error

#[retry_transient(classify = io)]
pub fn returns_option() -> Option<u8> { None } // error

#[retry_transient(classify = io)]
pub fn calls_non_idempotent() -> Result<()> {
    ui_tests::print_label(); // error
    Ok(())
}

#[retry_transient(classify = io)]
pub fn writes(database: &Database) -> Result<u64> {
    database.execute("UPDATE users SET active = false") // error
}

fn deactivate(database: &Database) -> Result<u64> {
    let row_count = database.execute("UPDATE users SET active = false")?;
    Ok(row_count)
}

#[retry_transient(classify = io)]
pub fn writes_in_helper(database: &Database) -> Result<u64> {
    deactivate(database) // error
}

#[retry_transient(classify = io)]
pub fn consumes_reader(reader: &mut impl std::io::Read) -> Result<String> { // error
    std::io::read_to_string(reader)
}

fn main() {}
