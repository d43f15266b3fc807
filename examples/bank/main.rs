//! A bank on axum and sqlx. A client may repeat a transfer with its idempotency key until it gets a response, and the
//! money moves once. Receipts and payouts go through an outbox, so they survive a crash.
//!
//! ```text
//! DATABASE_URL=postgres://localhost/bank PORT=3000 cargo run --bin bank
//! curl localhost:3000/transfers --header 'Idempotency-Key: a1' --json '{"from": 1, "to": 2, "cents": 250}'
//! curl localhost:3000/payouts --header 'Idempotency-Key: a2' --json '{"from": 1, "cents": 100}'
//! curl localhost:3000/accounts/2
//! curl localhost:3000/ready
//! ```
//!
//! Three variables are optional. `REPLICA_URL` names a standby for reads, and `RETRY_POLICY` is a policy in JSON, such
//! as `{"deadline": "20s", "timeout": "5s"}`. `PROVIDER_URL` receives the payouts, which wait in the outbox without it.

mod accounts;
mod http;
mod payouts;
mod receipts;
#[cfg(test)]
mod tests;

use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use retry_runtime::classifiers::pg;
use retry_runtime::{Health, Ledger, Outbox, Policy, Queue, RetryPool, Shutdown};
use sqlx::{Connection, PgConnection, PgPool};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::payouts::Provider;

static PRIMARY: Health = Health::new().name("primary");
static REPLICA: Health = Health::new().name("replica");
static SHUTDOWN: Shutdown = Shutdown::new();

struct Bank {
    policy: Policy,
    ledger: Ledger<PgPool>,
    reads: RetryPool<PgPool>,
    transfers: Queue,
    outbox: Outbox<PgPool>,
}

impl Bank {
    async fn open(policy: Policy, primary: PgPool, replica: Option<PgPool>) -> anyhow::Result<Self> {
        let [policy, replica_policy] = [&PRIMARY, &REPLICA].map(|health| policy.shutdown(&SHUTDOWN).ride_out(health));
        let mut reads = RetryPool::new(primary.clone()).with_policy(policy);
        if let Some(replica) = replica {
            reads = RetryPool::new(replica).with_policy(replica_policy).with_fallback(reads);
        }
        let ledger = policy.retry(pg, || Ledger::open(primary.clone())).await?;
        let outbox = policy.retry(pg, || Outbox::open(primary.clone())).await?;
        Ok(Self { policy, ledger, reads, transfers: Queue::new(), outbox })
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = env::var("DATABASE_URL").context("DATABASE_URL")?;
    let policy: Policy =
        serde_json::from_str(env::var("RETRY_POLICY").as_deref().unwrap_or("{}")).context("RETRY_POLICY")?;
    let primary = PgPool::connect_lazy(&url)?;
    let replica = env::var("REPLICA_URL").ok().map(|url| PgPool::connect_lazy(&url)).transpose()?;
    run_migrations(&url, policy).await?;
    let bank = Arc::new(Bank::open(policy, primary.clone(), replica).await?);

    let mut worker = bank.outbox.worker().handle(receipts::send_email);
    if let Ok(url) = env::var("PROVIDER_URL") {
        let (bank, provider) = (Arc::clone(&bank), Provider { client: reqwest::Client::new(), url });
        worker =
            worker.handle(move |message, delivery| Arc::clone(&bank).send_payout(provider.clone(), message, delivery));
    }

    let mut sigterm = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind(("127.0.0.1", env::var("PORT").context("PORT")?.parse()?)).await?;
    println!("listening on {}", listener.local_addr()?);
    let (stop_sender, stop_receiver) = watch::channel(());
    let wait_for_stop = |mut receiver: watch::Receiver<()>| async move { _ = receiver.changed().await };
    let server = axum::serve(listener, http::routes(Arc::clone(&bank)));
    let server = tokio::spawn(server.with_graceful_shutdown(wait_for_stop(stop_receiver.clone())).into_future());
    let worker = tokio::spawn(worker.run(wait_for_stop(stop_receiver)));
    sigterm.recv().await;

    // Draining ends the retries first, so that the open requests finish promptly even in an outage.
    SHUTDOWN.drain(Duration::ZERO).await;
    drop(stop_sender);
    let _ = timeout(Duration::from_millis(1500), async { tokio::join!(server, worker) }).await;

    // A transaction that is still running is rolled back safely by the exit, unless it has sent COMMIT.
    let mut unfinished = SHUTDOWN.drain(Duration::ZERO).await;
    if unfinished.commits + unfinished.hooks > 0 {
        unfinished = SHUTDOWN.drain(Duration::from_secs(30)).await;
    }
    let _ = timeout(Duration::from_millis(200), primary.close()).await;
    println!("stopped: {unfinished:?}");
    Ok(())
}

/// Waits for the database, and migrates it. Each attempt has its own connection, because a pooled one would keep
/// the migrator's lock after a failure.
async fn run_migrations(url: &str, policy: Policy) -> anyhow::Result<()> {
    let migrate = || async {
        let mut connection = PgConnection::connect(url).await?;
        sqlx::migrate!("bank/migrations").run(&mut connection).await?;
        anyhow::Ok(connection.close().await?)
    };
    // A migration may take longer than the timeout of a request.
    policy.ride_out(&PRIMARY).timeout(Duration::from_hours(1)).retry(pg, migrate).await
}
