use std::io::Result;

use retry_runtime::retry_transient;

#[retry_transient(classify = grpc)] // error
pub async fn undeclared_rpc() -> Result<()> { Ok(()) }

#[retry_transient(classify = (io, redis))] // error
pub fn undeclared_command() -> Result<()> { Ok(()) }

#[retry_transient(classify = retry_runtime::classifiers::redis)] // error
pub async fn qualified() -> Result<()> { Ok(()) }

#[retry_transient(classify = (pg, grpc), transaction(tx = pool))] // error
pub async fn in_transaction(pool: &sqlx::PgPool) -> sqlx::Result<()> { Ok(()) }

fn main() {}
