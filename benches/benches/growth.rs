//! The size of a ledger's table under steady load. A row lives six minutes, so this takes twenty.

use std::time::Duration;

use anyhow::Result;
use retry_runtime::{Ledger, LedgerOptions, retry_transient};
use sqlx::PgPool;
use testbed::Postgres;
use tokio::task::JoinSet;
use tokio::time::interval;

const MINUTES: u32 = 20;
const CALLS_A_SECOND: u32 = 500;

#[retry_transient(classify = pg, transaction(tx = ledger))]
async fn without_key(ledger: &Ledger<PgPool>) -> sqlx::Result<()> {
    sqlx::query("SELECT 1").execute(&mut *tx).await.map(drop)
}

#[retry_transient(classify = pg, transaction(tx = ledger, key = key, request = ()))]
async fn with_key(ledger: &Ledger<PgPool>, key: u32) -> sqlx::Result<u32> {
    sqlx::query("SELECT 1").execute(&mut *tx).await.map(|_| key)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let server = Postgres::start();
    // With zero retention, rows with a key expire as early as rows without one.
    let ledger = LedgerOptions::new().retention(Duration::ZERO).open(PgPool::connect(&server.url()).await?).await?;
    let mut pace = interval(Duration::from_secs(1) / CALLS_A_SECOND);

    println!("{:>8}{:>10}{:>10}", "minute", "rows", "MB");
    for minute in 1..=MINUTES {
        let mut calls = JoinSet::new();
        for call in 0..60 * CALLS_A_SECOND {
            pace.tick().await;
            let (ledger, key) = (ledger.clone(), minute * 60 * CALLS_A_SECOND + call);
            calls.spawn(async move {
                if call % 2 == 0 { without_key(&ledger).await } else { with_key(&ledger, key).await.map(drop) }
            });
        }
        calls.join_all().await.into_iter().collect::<sqlx::Result<()>>()?;
        let size = sqlx::query_as("SELECT count(*), pg_total_relation_size('retry_ledger') FROM retry_ledger");
        let (rows, bytes): (i64, i64) = size.fetch_one(ledger.inner()).await?;
        println!("{minute:>8}{rows:>10}{:>10.1}", bytes as f64 / 1e6);
    }
    Ok(())
}
