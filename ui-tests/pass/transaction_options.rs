use retry_runtime::{Ledger, retry_transient};
use sqlx::{Executor, PgPool, Result};

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn no_pool(pool: &PgPool) -> Result<()> {
    tx.execute("DELETE FROM carts").await.map(drop)
}

#[retry_transient(classify = pg, transaction(tx = pool, read_only))]
pub async fn pool_not_first(pool: &PgPool) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool, isolation = repeatable_read))]
pub async fn unknown_level(pool: &PgPool) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool, read_only))]
pub async fn unknown_key(pool: &PgPool) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = db))]
pub async fn not_a_pool(db: &std::sync::Arc<PgPool>) -> Result<()> { Ok(()) }

async fn helper(_: &mut sqlx::PgTransaction<'_>) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn helper_with_a_lifetime(pool: &PgPool) -> Result<()> { helper(&mut tx).await }

#[retry_transient(classify = pg, transaction(tx = ledger, key = id, request = ()))]
pub async fn key_alone(ledger: &Ledger<PgPool>, id: u64) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = ledger, key = id, request = note))]
pub async fn request_alone(ledger: &Ledger<PgPool>, id: u64, note: String) -> Result<usize> { Ok(note.len()) }

#[retry_transient(classify = pg, transaction(tx = ledger, read_only))]
pub async fn key_on_a_read(ledger: &Ledger<PgPool>) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool, key = id, request = ()))]
pub async fn key_on_a_pool(pool: &std::sync::Arc<Ledger<PgPool>>, id: u64) -> Result<()> { Ok(()) }
