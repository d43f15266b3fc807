use anyhow::Result;
use retry_runtime::{TransactionSource, after_commit, retry_transient};
use sqlx::{Executor, PgPool, PgTransaction};

#[retry_transient(classify = pg, transaction(tx = source))]
pub async fn clear_carts<S: TransactionSource<PgPool>>(source: S) -> Result<()> {
    tx.execute("DELETE FROM carts").await?;
    after_commit(async {});
    Ok(())
}

#[retry_transient(classify = pg, transaction(tx = tx))]
pub async fn clear_orders(tx: &mut PgTransaction<'_>, reason: String) -> Result<String> {
    tx.execute("DELETE FROM orders").await?;
    clear_carts(&mut tx).await?;
    Ok(reason)
}

pub async fn alone(pool: &PgPool) -> Result<()> {
    clear_carts(pool).await
}

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn nested(pool: &PgPool) -> Result<String> {
    clear_carts(&mut tx).await?;
    clear_orders(&mut tx, String::new()).await
}
