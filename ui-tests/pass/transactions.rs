use anyhow::Result;
use retry_runtime::retry_transient;
use sqlx::{Executor, PgPool};
use ui_tests::{charge, debit};

pub struct Bank {
    pool: PgPool,
}

impl Bank {
    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn uses_pool(&self) -> Result<()> {
        tx.execute("DELETE FROM carts").await?;
        Ok(())
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn sends_rollback(&self) -> Result<()> {
        tx.execute("SAVEPOINT s; ROLLBACK TO s").await?;
        Ok(())
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn commits(&self) -> Result<()> {
        Ok(())
    }

    pub async fn side_effect(&self) -> Result<()> {
        Ok(charge().await?)
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn write_without_transaction(&self) -> Result<()> {
        Ok(debit(&mut tx).await?)
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool, read_only))]
    pub async fn audit(&self) -> Result<()> { Ok(()) }

    #[retry_transient(classify = pg)]
    pub async fn calls_a_transaction(&self) -> Result<()> {
        self.audit().await
    }

    #[retry_transient(classify = pg, idempotent, transaction(tx = self.pool))]
    pub async fn sweep(&self) -> Result<()> { Ok(()) }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn nests_a_transaction(&self) -> Result<()> {
        self.sweep().await
    }
}
