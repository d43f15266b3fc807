use retry_runtime::{Ledger, retry_transient};
use sqlx::{Executor, PgPool, Result};

#[retry_transient(classify = pg, transaction)] // error
pub async fn no_pool(pool: &PgPool) -> Result<()> {
    tx.execute("DELETE FROM carts").await.map(drop)
}

#[retry_transient(classify = pg, transaction(read_only, tx = pool))] // error
pub async fn pool_not_first(pool: &PgPool) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool, isolation = snapshot))] // error
pub async fn unknown_level(pool: &PgPool) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool, readonly))] // error
pub async fn unknown_key(pool: &PgPool) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = db))] // error
pub async fn not_a_pool(db: &str) -> Result<()> { Ok(()) }

async fn helper(_: &mut sqlx::PgTransaction<'static>) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool))]
pub async fn helper_with_a_lifetime(pool: &PgPool) -> Result<()> { helper(&mut tx).await } // error

#[retry_transient(classify = pg, transaction(tx = ledger, key = id))] // error
pub async fn key_alone(ledger: &Ledger<PgPool>, id: u64) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = ledger, request = id))] // error
pub async fn request_alone(ledger: &Ledger<PgPool>, id: u64) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = ledger, read_only, key = id, request = ()))] // error
pub async fn key_on_a_read(ledger: &Ledger<PgPool>, id: u64) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, transaction(tx = pool, key = id, request = ()))] // error
pub async fn key_on_a_pool(pool: &PgPool, id: u64) -> Result<()> { Ok(()) }

fn main() {}
