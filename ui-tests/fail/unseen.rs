use retry_runtime::retry_transient;
use sqlx::{AssertSqlSafe, Executor, PgPool, Result};

async fn run(pool: &PgPool, sql: &str) -> Result<()> {
    pool.execute(AssertSqlSafe(sql)).await.map(drop)
}

#[retry_transient(classify = pg)]
pub async fn run_time_sql(pool: &PgPool, sql: &str) -> Result<()> {
    run(pool, sql).await // error
}

#[retry_transient(classify = pg)]
pub async fn sql_function(pool: &PgPool) -> Result<()> {
    run(pool, "SELECT find_report(1)").await // error
}

#[retry_transient(classify = pg)]
pub async fn callback(on_start: &dyn Fn()) -> Result<()> {
    on_start(); // error
    Ok(())
}

pub trait Store {
    fn load(&self) -> impl Future<Output = Result<()>>;
}

#[retry_transient(classify = pg)]
pub async fn trait_without_impl(store: &impl Store) -> Result<()> {
    store.load().await // error
}

#[retry_transient(classify = pg)]
pub async fn third_party(pool: &PgPool) -> Result<()> {
    sqlx::postgres::PgListener::connect_with(pool).await.map(drop) // error
}

#[retry_transient(when = |_| true)]
pub async fn commit_of_unseen_sql(pool: &PgPool, sql: &str) -> Result<()> {
    let mut tx = pool.begin().await?;
    tx.execute(AssertSqlSafe(sql)).await?; // error
    tx.commit().await
}

#[retry_transient(classify = pg, read_only)]
pub async fn visible_write(pool: &PgPool) -> Result<()> {
    run(pool, "DELETE FROM carts").await // error
}

#[retry_transient(classify = pg, read_only, idempotent)] // error
pub async fn conflicting_options() -> Result<()> {
    Ok(())
}

#[retry_transient(classify = pg, read_only, transaction(tx = pool))] // error
pub async fn misplaced_option(pool: &PgPool) -> Result<()> {
    Ok(())
}

fn main() {}
