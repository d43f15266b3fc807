use retry_runtime::retry_transient;
use sqlx::{AssertSqlSafe, Connection, Executor, PgPool, Result};

#[retry_transient(classify = pg)]
pub async fn insert(pool: &PgPool) -> Result<()> {
    pool.execute("INSERT INTO orders (id) VALUES (1) ON CONFLICT DO NOTHING").await.map(drop) // error
}

#[retry_transient(classify = pg)]
pub async fn raw_string_with_comments(pool: &PgPool) -> Result<()> {
    let sql = r#"/* audit */ with added as (Insert into "Log" select $$on conflict$$ returning *) table added"#; // error
    pool.execute(sql).await.map(drop)
}

#[retry_transient(classify = pg)]
pub async fn after_a_read(pool: &PgPool) -> Result<()> {
    pool.execute("SELECT 1; UPDATE posts SET likes = likes + 1").await.map(drop) // error
}

#[retry_transient(classify = pg)]
pub async fn formatted(pool: &PgPool, table: &str) -> Result<()> {
    pool.execute(AssertSqlSafe(format!("INSERT INTO {table} DEFAULT VALUES"))).await.map(drop) // error
}

#[retry_transient(classify = pg)]
pub async fn concatenated(pool: &PgPool) -> Result<()> {
    pool.execute(concat!("UPDATE tasks SET done = ", "NOT done")).await.map(drop) // error
}

macro_rules! query {
    ($sql:literal) => { sqlx::query($sql) };
}

#[retry_transient(classify = pg)]
pub async fn in_a_macro(pool: &PgPool) -> Result<()> {
    query!("INSERT INTO tags SELECT 1").execute(pool).await.map(drop) // error
}

#[retry_transient(classify = pg)]
pub async fn copy(pool: &PgPool) -> Result<()> {
    pool.execute("COPY orders FROM STDIN").await.map(drop) // error
}

#[retry_transient(classify = pg)]
pub async fn explicit_commit(pool: &PgPool) -> Result<()> {
    let mut tx = pool.begin().await?;
    tx.execute("DELETE FROM carts").await?;
    tx.commit().await // error
}

async fn begin(pool: &PgPool) -> Result<sqlx::PgTransaction<'_>> {
    pool.begin().await
}

#[retry_transient(classify = pg)]
pub async fn begun_by_a_helper(pool: &PgPool) -> Result<()> {
    let mut tx = begin(pool).await?;
    tx.execute("DELETE FROM carts").await?;
    tx.commit().await // error
}

#[retry_transient(classify = pg)]
pub async fn closure_form(db: &mut sqlx::PgConnection) -> Result<()> {
    db.transaction(|tx| Box::pin(async { tx.execute("TRUNCATE t").await.map(drop) })).await // error
}

#[retry_transient(classify = pg)]
pub async fn closure_form_with_types(db: &mut sqlx::PgConnection) -> Result<()> {
    db.transaction::<_, (), sqlx::Error>(move |tx| Box::pin(async { tx.execute("TRUNCATE t").await.map(drop) })).await // error
}

#[retry_transient(classify = mysql)]
pub async fn escaped_quote(pool: &sqlx::MySqlPool) -> Result<()> {
    pool.execute(r"SELECT 'it\'s'; DELETE FROM t").await.map(drop) // error
}

fn main() {}
