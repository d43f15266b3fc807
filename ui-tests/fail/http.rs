use reqwest::Client;
use retry_runtime::http::RequestBuilderExt;
use retry_runtime::retry_transient;
use sqlx::PgPool;

#[retry_transient(classify = io)]
async fn create_order(client: &Client, url: &str) -> reqwest::Result<String> {
    client.post(url).send().await?.text().await // error
}

async fn notify(client: &Client, url: &str) -> reqwest::Result<()> {
    client.patch(url).send().await.map(drop)
}

#[retry_transient(classify = pg, transaction(tx = pool))]
async fn ship_order(pool: &PgPool, client: &Client, url: &str) -> anyhow::Result<()> {
    sqlx::query("UPDATE orders SET is_shipped = true").execute(&mut *tx).await?;
    Ok(notify(client, url).await?) // error
}

#[retry_transient(classify = http)]
async fn pay_order(client: &Client, url: &str) -> reqwest::Result<String> {
    let key = format!("{:?}", std::time::SystemTime::now()); // error
    client.post(url).idempotency_key(key).send().await?.text().await
}

fn main() {}
