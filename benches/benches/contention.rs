//! Serializable transfers by 64 clients, with backoff and with a queue.

use std::time::{Duration, Instant};

use anyhow::Result;
use benches::plot::{self, Series};
use benches::quantile;
use futures_util::future::join_all;
use retry_runtime::classifiers::pg;
use retry_runtime::{Isolation, Policy, Queue};
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use testbed::Postgres;

const CLIENTS: u32 = 64;
const ROUNDS: u32 = 3;
const ROUND: Duration = Duration::from_secs(4);

struct Scheme {
    name: &'static str,
    policy: Policy,
    queued: bool,
}

const SCHEMES: [Scheme; 3] = [
    Scheme { name: "queue", policy: Policy::new(), queued: true },
    Scheme { name: "backoff, no limit", policy: Policy::new().max(u32::MAX), queued: false },
    Scheme { name: "backoff, 3 retries", policy: Policy::new(), queued: false },
];

#[derive(Clone, Copy)]
struct Load {
    accounts: i32,
    /// Whether each transaction also sleeps, to simulate network latency.
    has_latency: bool,
}

#[derive(Default)]
struct Statistics {
    latencies: Vec<Duration>,
    /// Commits that finished within the round. Later ones count only towards `latencies`.
    commits: u32,
    failures: u32,
}

async fn transfer(
    pool: &PgPool,
    scheme: &Scheme,
    queue: &Queue,
    Load { accounts, has_latency }: Load,
) -> sqlx::Result<()> {
    let from = rand::random_range(0..accounts);
    let to = (from + rand::random_range(1..accounts)) % accounts;
    let transaction = scheme.policy.transaction(pool).isolation(Isolation::Serializable);
    let transaction = if scheme.queued { transaction.queue(queue) } else { transaction };
    let body = async |tx: &mut sqlx::PgTransaction<'_>| {
        // Rows are updated in ID order to avoid deadlocks.
        for id in [from.min(to), from.max(to)] {
            let update = sqlx::query("UPDATE accounts SET cents = cents + $1 WHERE id = $2");
            update.bind(if id == from { -1 } else { 1 }).bind(id).execute(&mut **tx).await?;
        }
        if has_latency {
            tokio::time::sleep(Duration::from_millis(4)).await;
        }
        Ok(())
    };
    transaction.run(pg, body).await
}

async fn run_round(pool: &PgPool, scheme: &Scheme, load: Load, statistics: &mut Statistics) {
    let (queue, end) = (Queue::new(), Instant::now() + ROUND);
    let client = async |_| {
        let mut calls = Vec::new();
        while Instant::now() < end {
            let started_at = Instant::now();
            calls.push((transfer(pool, scheme, &queue, load).await.is_ok(), started_at, Instant::now()));
        }
        calls
    };
    for (committed, started_at, ended) in join_all((0..CLIENTS).map(client)).await.into_iter().flatten() {
        statistics.latencies.push(ended - started_at);
        statistics.commits += u32::from(committed && ended < end);
        statistics.failures += u32::from(!committed);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let server = Postgres::start_with(&["fsync = on"]);
    let pool = PgPoolOptions::new().min_connections(CLIENTS).max_connections(CLIENTS).connect(&server.url()).await?;
    println!(
        "{:>9}  {:<20}{:>10}{:>9}{:>10}{:>10}{:>10}",
        "accounts", "", "commits/s", "failed", "p50", "p99", "longest"
    );
    for (has_latency, accounts) in
        [false, true].into_iter().flat_map(|has_latency| [2, 10, 1000].map(|accounts| (has_latency, accounts)))
    {
        let mut all_statistics = SCHEMES.map(|_| Statistics::default());
        for _ in 0..ROUNDS {
            for (scheme, statistics) in SCHEMES.iter().zip(&mut all_statistics) {
                server.sql(&format!(
                    "DROP TABLE IF EXISTS accounts; CREATE TABLE accounts (id int PRIMARY KEY, cents int) WITH (fillfactor = 50);
                     INSERT INTO accounts SELECT generate_series(0, {accounts} - 1), 0"
                ));
                run_round(&pool, scheme, Load { accounts, has_latency }, statistics).await;
                assert_eq!(server.sql("SELECT sum(cents) FROM accounts"), "0");
            }
        }
        let mut series = Vec::new();
        for (Scheme { name, .. }, Statistics { latencies, commits, failures }) in
            SCHEMES.iter().zip(&mut all_statistics)
        {
            let goodput = f64::from(*commits) / (ROUND * ROUNDS).as_secs_f64();
            let failed = 100.0 * f64::from(*failures) / latencies.len() as f64;
            let [p50, p99, longest] = [0.5, 0.99, 1.0].map(|fraction| quantile(latencies, fraction));
            let load = format!("{accounts}{}", if has_latency { ", far" } else { "" });
            println!("{load:>9}  {name:<20}{goodput:>10.0}{failed:>7.1} %{p50:>10.1?}{p99:>10.1?}{longest:>10.1?}");
            let at = |percentile: f64| (percentile, quantile(latencies, percentile / 100.0).as_secs_f64() * 1000.0);
            series.push(Series { name, points: (900..1000).map(|tenths| f64::from(tenths) / 10.0).map(at).collect() });
        }
        if accounts == 10 && !has_latency {
            let labels = ["Tail latency of 64 clients on 10 accounts", "percentile", "milliseconds"];
            plot::lines("tail-latency", labels, &series[..2])?;
        }
    }
    Ok(())
}
