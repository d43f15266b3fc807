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
        self.pool.execute("DELETE FROM carts").await?; // error
        Ok(())
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn sends_rollback(&self) -> Result<()> {
        tx.execute("ROLLBACK; BEGIN").await?; // error
        Ok(())
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn commits(&self) -> Result<()> {
        Ok(tx.commit().await?) // error
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn side_effect(&self) -> Result<()> {
        Ok(charge().await?) // error
    }

    #[retry_transient(classify = pg)]
    pub async fn write_without_transaction(&self) -> Result<()> {
        Ok(debit(&mut ()).await?) // error
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn audit(&self) -> Result<()> { Ok(()) }

    #[retry_transient(classify = pg)]
    pub async fn calls_a_transaction(&self) -> Result<()> {
        self.audit().await // error
    }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn sweep(&self) -> Result<()> { Ok(()) }

    #[retry_transient(classify = pg, transaction(tx = self.pool))]
    pub async fn nests_a_transaction(&self) -> Result<()> {
        self.sweep().await // error
    }
}

fn main() {}
