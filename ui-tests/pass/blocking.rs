use std::io::Result;

use retry_runtime::retry_transient;

/// A blocking driver that the write search does not know.
pub struct Database;

impl Database {
    pub fn execute(&self, _sql: &str) -> Result<u64> { Ok(1) }
}

#[retry_transient(classify = io, deadline_ms = 500)]
pub fn with_timeout() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, policy = retry_runtime::Policy::new())]
pub fn with_timeout_error() -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn with_transaction(pool: &sqlx::PgPool) -> sqlx::Result<()> { Ok(()) }

#[retry_transient(classify = io)]
pub fn constant() -> Result<()> { Ok(()) }

#[retry_transient(classify = io)]
pub fn returns_option() -> Result<Option<u8>> { Ok(None) }

#[retry_transient(classify = io)]
pub fn calls_non_idempotent() -> Result<()> {
    Ok(())
}

#[retry_transient(classify = io, idempotent)]
pub fn writes(database: &Database) -> Result<u64> {
    database.execute("UPDATE users SET active = false")
}

fn deactivate(database: &Database) -> Result<u64> {
    let row_count = database.execute("UPDATE users SET active = false")?;
    Ok(row_count)
}

#[retry_transient(classify = io, idempotent)]
pub fn writes_in_helper(database: &Database) -> Result<u64> {
    deactivate(database)
}

#[retry_transient(classify = io)]
pub fn consumes_reader(mut reader: &[u8]) -> Result<String> {
    std::io::read_to_string(&mut reader)
}
