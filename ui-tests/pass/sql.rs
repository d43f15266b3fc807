use retry_runtime::retry_transient;
use sqlx::{AssertSqlSafe, Connection, Executor, PgPool, Result};

#[retry_transient(classify = pg, idempotent)]
pub async fn insert(pool: &PgPool) -> Result<()> {
    pool.execute("INSERT INTO orders (id) VALUES (1) ON CONFLICT DO NOTHING").await.map(drop)
}

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn raw_string_with_comments(pool: &PgPool) -> Result<()> {
    let sql = r#"/* audit */ with added as (Insert into "Log" select $$on conflict$$ returning *) table added"#;
    tx.execute(sql).await.map(drop)
}

#[retry_transient(classify = pg)]
pub async fn after_a_read(pool: &PgPool) -> Result<()> {
    pool.execute("SELECT 1; SELECT likes FROM posts FOR UPDATE").await.map(drop)
}

#[retry_transient(classify = pg, idempotent)]
pub async fn formatted(pool: &PgPool, table: &str) -> Result<()> {
    pool.execute(AssertSqlSafe(format!("INSERT INTO {table} DEFAULT VALUES"))).await.map(drop)
}

#[retry_transient(classify = pg)]
pub async fn concatenated(pool: &PgPool) -> Result<()> {
    pool.execute(concat!("SELECT done ", "FROM tasks")).await.map(drop)
}

macro_rules! query {
    ($sql:literal) => { sqlx::query($sql) };
}

#[retry_transient(classify = pg)]
pub async fn in_a_macro(pool: &PgPool) -> Result<()> {
    query!("TABLE tags").execute(pool).await.map(drop)
}

#[retry_transient(classify = pg)]
pub async fn copy(pool: &PgPool) -> Result<()> {
    pool.execute("COPY orders TO STDOUT").await.map(drop)
}

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn explicit_commit(pool: &PgPool) -> Result<()> {
    tx.execute("DELETE FROM carts").await?;
    Ok(())
}

async fn begin(pool: &PgPool) -> Result<sqlx::PgTransaction<'_>> {
    pool.begin().await
}

#[retry_transient(classify = pg)]
pub async fn begun_by_a_helper(pool: &PgPool) -> Result<()> {
    begin(pool).await?.commit().await
}

#[retry_transient(classify = pg)]
pub async fn closure_form(db: &mut sqlx::PgConnection) -> Result<()> {
    db.transaction(|_| Box::pin(async { Ok(()) })).await
}

#[retry_transient(classify = pg)]
pub async fn closure_form_with_types(db: &mut sqlx::PgConnection) -> Result<()> {
    db.transaction::<_, (), sqlx::Error>(move |_| Box::pin(async { Ok(()) })).await
}

#[retry_transient(classify = mysql)]
pub async fn escaped_quote(pool: &sqlx::MySqlPool) -> Result<()> {
    pool.execute(r"SELECT 'it\'s'").await.map(drop)
}
