//! Injects faults into a temporary PostgreSQL server under load, and prints the callers' results.

mod deposits;
mod failover;
mod mail;
mod restart;

use std::sync::Arc;

use testbed::Postgres;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    if let [_, url, mode] = &std::env::args().collect::<Vec<_>>()[..] {
        return mail::run_shop(url, mode).await;
    }
    let server = Arc::new(Postgres::start());
    restart::compare(&server).await?;
    println!();
    deposits::compare(&server).await?;
    println!();
    mail::compare(&server)?;
    println!();
    failover::ride_out().await
}
