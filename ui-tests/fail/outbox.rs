use retry_runtime::{Message, Outbox, retry_transient};
use sqlx::PgPool;

#[derive(serde::Serialize, serde::Deserialize)]
struct Receipt;

impl Message for Receipt {
    const NAME: &'static str = "receipt";
}

#[retry_transient(classify = pg)]
async fn in_a_plain_function(pool: &PgPool, outbox: &Outbox<PgPool>) -> sqlx::Result<()> {
    let mut tx = pool.begin().await?;
    outbox.enqueue(&mut tx, &Receipt).await?;
    tx.commit().await // error
}

#[retry_transient(classify = pg, transaction(tx = pool))]
async fn in_another_transaction(pool: &PgPool, other_pool: &PgPool, outbox: &Outbox<PgPool>) -> sqlx::Result<()> {
    let mut other = other_pool.begin().await?;
    outbox.enqueue(&mut other, &Receipt).await?; // error
    other.commit().await
}

async fn on_the_pool(pool: &PgPool, outbox: &Outbox<PgPool>) -> sqlx::Result<()> {
    outbox.enqueue(pool, &Receipt).await.map(drop) // error
}

fn main() {}
