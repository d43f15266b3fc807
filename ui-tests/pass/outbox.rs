use retry_runtime::{Message, Outbox, retry_transient};
use sqlx::{PgConnection, PgPool};

#[derive(serde::Serialize, serde::Deserialize)]
struct Receipt;

impl Message for Receipt {
    const NAME: &'static str = "receipt";
}

async fn enqueue_receipt(connection: &mut PgConnection, outbox: &Outbox<PgPool>) -> sqlx::Result<()> {
    outbox.enqueue(connection, &Receipt).await.map(drop)
}

#[retry_transient(classify = pg, transaction(tx = pool))]
async fn in_its_transaction(pool: &PgPool, outbox: &Outbox<PgPool>) -> sqlx::Result<()> {
    outbox.enqueue(&mut tx, &Receipt).await?;
    enqueue_receipt(&mut tx, outbox).await
}
