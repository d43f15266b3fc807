use retry_runtime::retry_transient;
use sqlx::{AssertSqlSafe, Executor, PgPool, Result};

async fn run(pool: &PgPool, sql: &str) -> Result<()> {
    pool.execute(AssertSqlSafe(sql)).await.map(drop)
}

#[retry_transient(classify = pg, read_only)]
pub async fn run_time_sql(pool: &PgPool, sql: &str) -> Result<()> {
    run(pool, sql).await
}

#[retry_transient(classify = pg, read_only)]
pub async fn sql_function(pool: &PgPool) -> Result<()> {
    run(pool, "SELECT find_report(1)").await
}

#[retry_transient(classify = pg, read_only)]
pub async fn callback(on_start: &dyn Fn()) -> Result<()> {
    on_start();
    Ok(())
}

pub trait Store {
    fn load(&self) -> impl Future<Output = Result<()>>;
}

#[retry_transient(classify = pg, read_only)]
pub async fn trait_without_impl(store: &impl Store) -> Result<()> {
    store.load().await
}

#[retry_transient(classify = pg, read_only)]
pub async fn third_party(pool: &PgPool) -> Result<()> {
    sqlx::postgres::PgListener::connect_with(pool).await.map(drop)
}

#[retry_transient(classify = pg)]
pub async fn traced_sql(pool: &PgPool, order: &str) -> Result<()> {
    run(pool, &format!("SELECT count(*) FROM carts ORDER BY {order}")).await
}

#[retry_transient(classify = pg)]
pub async fn commit_of_reads(pool: &PgPool) -> Result<()> {
    let mut tx = pool.begin().await?;
    tx.execute("SELECT 1").await?;
    tx.commit().await
}

#[retry_transient(classify = io)]
pub async fn callback_without_database(on_start: &dyn Fn()) -> std::io::Result<()> {
    on_start();
    Ok(())
}
