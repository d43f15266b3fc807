use sqlx::{Executor, PgPool, Result};

pub const PURGE: &str = "DELETE FROM builds WHERE id IN (SELECT id FROM builds LIMIT 100)";

pub async fn count_builds(pool: &PgPool) -> Result<i64> {
    sqlx::query_scalar("SELECT count(*) FROM builds").fetch_one(pool).await
}

pub async fn create_build(pool: &PgPool) -> Result<()> {
    insert(pool).await
}

async fn insert(pool: &PgPool) -> Result<()> {
    pool.execute("INSERT INTO builds DEFAULT VALUES").await.map(drop)
}
