use retry_runtime::retry_transient;

pub struct Status(u16);

#[retry_transient(classify = io)]
pub async fn not_an_error() -> Result<(), Status> { Err(Status(503)) } // error

#[retry_transient(classify = io, timeout_ms = 500)] // error
pub async fn cannot_time_out() -> std::fmt::Result { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn missing_from_driver_error(pool: &sqlx::PgPool) -> std::io::Result<()> { Ok(()) } // error

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn missing_from_pool_error(pool: &deadpool_postgres::Pool) -> Result<(), deadpool_postgres::tokio_postgres::Error> { Ok(()) } // error

fn main() {}
