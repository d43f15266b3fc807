use anyhow::Result;
use retry_runtime::{TransactionSource, after_commit, retry_transient};
use sqlx::{Acquire, Executor, PgPool};

#[retry_transient(classify = pg, transaction(tx = source))]
pub async fn clear_carts(source: impl TransactionSource<PgPool>) -> Result<()> {
    tx.execute("DELETE FROM carts").await?;
    after_commit(async {});
    Ok(())
}

#[retry_transient(classify = pg, idempotent)]
pub async fn without_a_transaction(pool: &PgPool) -> Result<()> {
    clear_carts(pool).await // error
}

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn inside_a_savepoint_of_the_driver(pool: &PgPool) -> Result<()> {
    let mut savepoint = Acquire::begin(&mut tx).await?;
    clear_carts(&mut savepoint).await?; // error
    Ok(savepoint.commit().await?)
}

fn main() {}
