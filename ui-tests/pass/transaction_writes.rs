use anyhow::Result;
use retry_runtime::{Ledger, after_commit, retry_transient};
use sqlx::{Acquire, PgExecutor, PgPool};

pub struct Bank {
    ledger: Ledger<PgPool>,
    pool: PgPool,
}

async fn purge(executor: impl PgExecutor<'_>) -> Result<()> {
    executor.execute("DELETE FROM carts").await?;
    Ok(())
}

impl Bank {
    #[retry_transient(classify = pg, transaction(tx = self.ledger))]
    pub async fn write_in_hook(&self) -> Result<()> {
        let pool = self.pool.clone();
        after_commit(async move { drop(purge(&pool).await) });
        Ok(())
    }

    #[retry_transient(classify = pg, transaction(tx = self.ledger))]
    pub async fn direct_write(&self) -> Result<()> {
        sqlx::query("UPDATE accounts SET cents = cents + 1").execute(&mut *tx).await?;
        Ok(())
    }

    #[retry_transient(classify = pg, transaction(tx = self.ledger))]
    pub async fn write_in_helper(&self) -> Result<()> {
        purge(&mut *tx).await
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn hook_and_savepoint(&self) -> Result<()> {
        let mut savepoint = tx.begin().await?;
        purge(&mut *savepoint).await?;
        savepoint.commit().await?;
        after_commit(async {});
        Ok(())
    }
}
