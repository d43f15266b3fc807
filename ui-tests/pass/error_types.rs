use retry_runtime::retry_transient;

pub struct Status(u16);

#[retry_transient(when = |status| status.0 == 503)]
pub async fn not_an_error() -> Result<(), Status> { Err(Status(503)) }

#[retry_transient(classify = io, timeout_ms = 500)]
pub async fn cannot_time_out() -> std::io::Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn missing_from_driver_error(pool: &sqlx::PgPool) -> sqlx::Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn missing_from_pool_error(pool: &deadpool_postgres::Pool) -> Result<(), deadpool_postgres::PoolError> { Ok(()) }
