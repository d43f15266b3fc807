use retry_runtime::retry_transient;
use sqlx::{Executor, PgConnection, PgPool, Result};

#[path = "../helpers/operations.rs"]
mod operations;

pub struct Builds {
    pool: PgPool,
}

impl Builds {
    #[retry_transient(classify = pg, idempotent)]
    pub async fn create(&self) -> Result<()> {
        operations::count_builds(&self.pool).await?;
        operations::create_build(&self.pool).await
    }

    #[retry_transient(classify = pg, idempotent)]
    pub async fn purge(&self) -> Result<()> {
        self.pool.execute(operations::PURGE).await.map(drop)
    }

    #[retry_transient(classify = pg, idempotent)]
    pub async fn claim(&self) -> Result<()> {
        self.pool.execute(include_str!("../helpers/claim.sql")).await.map(drop)
    }

    #[retry_transient(classify = pg)]
    pub async fn count(&self) -> Result<i64> {
        self.purge().await?;
        operations::count_builds(&self.pool).await
    }

    async fn commit_transaction(&self) -> Result<()> {
        let mut tx = self.pool.begin().await?;
        tx.execute(operations::PURGE).await?;
        tx.commit().await
    }
}

#[async_trait::async_trait]
pub trait Ledger {
    async fn close(&self) -> Result<()>;
}

#[async_trait::async_trait]
impl Ledger for Builds {
    #[retry_transient(classify = pg, idempotent)]
    async fn close(&self) -> Result<()> {
        self.commit_transaction().await
    }
}

async fn finish(connection: &mut PgConnection) -> Result<()> {
    connection.execute("ROLLBACK TO before").await.map(drop)
}

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn ended_by_a_helper(pool: &PgPool) -> Result<()> {
    finish(&mut tx).await
}
