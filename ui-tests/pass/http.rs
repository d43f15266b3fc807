use reqwest::Client;
use retry_runtime::http::RequestBuilderExt;
use retry_runtime::{after_commit, retry_transient};
use sqlx::PgPool;

#[retry_transient(classify = io, idempotent)]
async fn search_orders(client: &Client, url: &str) -> reqwest::Result<String> {
    client.post(url).send().await?.text().await
}

async fn notify(client: &Client, url: &str) -> reqwest::Result<()> {
    client.patch(url).send().await.map(drop)
}

#[retry_transient(classify = pg, transaction(tx = pool))]
async fn ship_order(pool: &PgPool, client: &Client, url: &str) -> anyhow::Result<()> {
    sqlx::query("UPDATE orders SET is_shipped = true").execute(&mut *tx).await?;
    let (client, url) = (client.clone(), url.to_owned());
    after_commit(async move { _ = notify(&client, &url).await });
    Ok(())
}

#[retry_transient(classify = http)]
async fn pay_order(client: &Client, url: &str, key: &str) -> reqwest::Result<String> {
    client.post(url).idempotency_key(key).send().await?.text().await
}
