//! The time from a real server's recovery to the success of each waiting caller.

use std::time::{Duration, Instant};

use anyhow::Result;
use backon::Retryable;
use benches::outage::backon_backoff;
use benches::plot::{self, Series};
use benches::quantile;
use deadpool_postgres::{Manager, Pool};
use futures_util::future::try_join_all;
use retry_runtime::classifiers::pg;
use retry_runtime::{Health, Policy, RetryPool};
use sqlx::PgPool;
use testbed::{Fault, Postgres, Proxy};
use tokio_postgres::NoTls;

const CALLERS: usize = 200;

/// Several durations, because a backoff schedule can happen to align with any single one.
const OUTAGES_MS: [u64; 5] = [3000, 4500, 6000, 8000, 10_000];

static DB: Health = Health::new();
static POLICY: Policy = Policy::new().ride_out(&DB);

/// Pools of 10 connections, which are opened on demand.
struct Pools {
    sqlx: PgPool,
    deadpool: Pool,
}

impl Pools {
    fn new(url: &str) -> Result<Self> {
        let deadpool = Pool::builder(Manager::new(url.parse()?, NoTls)).max_size(10).build()?;
        Ok(Self { sqlx: PgPool::connect_lazy(url)?, deadpool })
    }

    async fn on_deadpool(&self) -> Result<()> {
        Ok(self.deadpool.get().await?.batch_execute("SELECT 1").await?)
    }
}

async fn on_sqlx(executor: impl sqlx::PgExecutor<'_>) -> Result<()> {
    Ok(sqlx::query("SELECT 1").execute(executor).await.map(drop)?)
}

/// Prints one table row, and returns the cumulative distribution of recovery delays.
async fn measure(name: &'static str, server: &Postgres, call: impl AsyncFn(&Pools) -> Result<()>) -> Result<Series> {
    let (mut delays, mut firsts) = (Vec::new(), Vec::new());
    for millis in OUTAGES_MS {
        // The proxy recovers at a known instant, unlike a restarting server.
        let proxy = Proxy::to(server.port());
        let pools = Pools::new(&Postgres::url_at(proxy.port()))?;
        proxy.refuse();
        let outage = async {
            tokio::time::sleep(Duration::from_millis(millis)).await;
            proxy.accept();
            Instant::now()
        };
        let callers = try_join_all((0..CALLERS).map(async |_| call(&pools).await.map(|()| Instant::now())));
        let (returned, successes) = tokio::join!(outage, callers);
        let these: Vec<_> = successes?.into_iter().map(|success| success - returned).collect();
        firsts.extend(these.iter().min());
        delays.extend(these);
    }
    let [median, p99] = [0.5, 0.99].map(|fraction| quantile(&mut delays, fraction).as_millis());
    println!("{name:<36}{:>16}{median:>10}{p99:>10}", quantile(&mut firsts, 1.0).as_millis());
    let point = |percent: u32| (quantile(&mut delays, f64::from(percent) / 100.0).as_secs_f64() * 1e3, percent.into());
    Ok(Series { name, points: (0..=100).map(point).collect() })
}

/// Runs reads from all callers for `duration`, and returns the latency of each.
async fn measure_reads(pool: &RetryPool<PgPool>, duration: Duration) -> Result<Vec<Duration>> {
    let end = Instant::now() + duration;
    let callers = (0..CALLERS).map(async |_| {
        let mut latencies = Vec::new();
        while let started_at = Instant::now()
            && started_at < end
        {
            on_sqlx(pool).await?;
            latencies.push(started_at.elapsed());
        }
        anyhow::Ok(latencies)
    });
    Ok(try_join_all(callers).await?.concat())
}

/// Prints the latencies of reads whose replica fails. A read that fails ends the benchmark.
async fn measure_fallback(name: &str, primary: &Postgres, fail: impl FnOnce(&Proxy)) -> Result<()> {
    let (standby, duration) = (primary.standby(), Duration::from_secs(3));
    let proxy = Proxy::to(standby.port());
    let fallback = RetryPool::new(PgPool::connect_lazy(&primary.url())?);
    let reads = RetryPool::new(PgPool::connect_lazy(&Postgres::url_at(proxy.port()))?).with_fallback(fallback.clone());
    let fail_replica = async {
        tokio::time::sleep(duration / 2).await;
        fail(&proxy);
    };
    let longest = quantile(&mut tokio::join!(measure_reads(&reads, duration), fail_replica).0?, 1.0);
    let p99 = quantile(&mut measure_reads(&reads, duration).await?, 0.99);
    let primary_p99 = quantile(&mut measure_reads(&fallback, duration).await?, 0.99);
    println!("{name:<36}{:>16}{:>10}{:>14}", longest.as_millis(), p99.as_millis(), primary_p99.as_millis());
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let server = &Postgres::start();
    println!("{:<36}{:>16}{:>10}{:>14}", "ms for a read whose replica is", "longest", "then p99", "primary's p99");
    measure_fallback("killed", server, Proxy::refuse).await?;
    measure_fallback("unresponsive", server, |proxy| proxy.rule(|_| Some(Fault::StallBefore))).await?;

    println!("\n{:<36}{:>16}{:>10}{:>10}", "ms after the server's return", "slowest first", "median", "p99");
    measure("deadpool, Health", server, async |pools| POLICY.retry(pg, || pools.on_deadpool()).await).await?;
    let on_deadpool =
        measure("deadpool, backon", server, async |pools| (|| pools.on_deadpool()).retry(backon_backoff()).await)
            .await?;
    let ours = measure("sqlx, Health and RetryPool", server, async |pools| {
        on_sqlx(&RetryPool::new(pools.sqlx.clone()).with_policy(POLICY)).await
    })
    .await?;
    measure("sqlx, Health around its own pool", server, async |pools| POLICY.retry(pg, || on_sqlx(&pools.sqlx)).await)
        .await?;
    let on_sqlx =
        measure("sqlx, backon", server, async |pools| (|| on_sqlx(&pools.sqlx)).retry(backon_backoff()).await).await?;
    let labels = ["200 callers, after outages of 3 to 10 s", "ms since the server returned", "% that have succeeded"];
    plot::lines("recovery", labels, &[ours, on_deadpool, on_sqlx])
}
