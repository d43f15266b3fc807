use std::io::Result;

use retry_runtime::retry_transient;

#[retry_transient(classify = grpc, read_only)]
pub async fn undeclared_rpc() -> Result<()> { Ok(()) }

#[retry_transient(classify = (io, redis), idempotent)]
pub fn undeclared_command() -> Result<()> { Ok(()) }

#[retry_transient(classify = retry_runtime::classifiers::redis, read_only)]
pub async fn qualified() -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn in_transaction(pool: &sqlx::PgPool) -> sqlx::Result<()> { Ok(()) }

#[retry_transient(classify = (pg, grpc), transaction(tx = pool, read_only))]
pub async fn in_read_only_transaction(pool: &sqlx::PgPool) -> sqlx::Result<()> { Ok(()) }
