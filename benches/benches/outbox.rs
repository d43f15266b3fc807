//! The outbox with its default options, in turns with graphile_worker at the settings of that crate's own fastest
//! benchmark. The server has `fsync` on.

use std::future::pending;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use benches::plot::{self, Series};
use benches::quantile;
use futures_util::future::try_join_all;
use graphile_worker::{
    IntoTaskHandlerResult, JobSpec, LocalQueueConfig, TaskHandler, WorkerContext, WorkerOptions, WorkerUtils,
};
use retry_runtime::{Message, Outbox, retry_transient};
use serde::{Deserialize, Serialize};
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Executor, PgPool};
use testbed::Postgres;
use tokio::time::{sleep, timeout};

const ROUND_COUNT: usize = 3;
const ROUND_TIMEOUT: Duration = Duration::from_secs(20);
const PRODUCER_COUNT: usize = 16;
const DRAIN_COUNT: usize = 100_000;

static START_TIME: LazyLock<Instant> = LazyLock::new(Instant::now);
static HANDLED_COUNT: AtomicUsize = AtomicUsize::new(0);
static LAST_HANDLED_TIME: Mutex<Duration> = Mutex::new(Duration::ZERO);

#[derive(Serialize, Deserialize)]
struct Receipt {
    order_id: i64,
    text: String,
}

fn handle_receipt() {
    *LAST_HANDLED_TIME.lock().unwrap() = START_TIME.elapsed();
    HANDLED_COUNT.fetch_add(1, Relaxed);
}

impl Message for Receipt {
    const NAME: &'static str = "receipt";
}

impl TaskHandler for Receipt {
    const IDENTIFIER: &'static str = "receipt";

    async fn run(self, _: WorkerContext) -> impl IntoTaskHandlerResult {
        handle_receipt();
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Ours,
    Graphile,
    NoMessage,
}

impl Kind {
    fn name(self) -> &'static str {
        if self == Self::Graphile { "graphile_worker" } else { "this crate" }
    }
}

/// One contender's queue, in a database of its own.
struct Queue {
    kind: Kind,
    pool: PgPool,
    outbox: Outbox<PgPool>,
    worker: graphile_worker::Worker,
    utils: WorkerUtils,
    text_size: usize,
}

impl Queue {
    async fn create(server: &Postgres, kind: Kind, text_size: usize) -> Result<Self> {
        server.sql("DROP DATABASE IF EXISTS queue WITH (FORCE)");
        server.sql("CREATE DATABASE queue");
        server.sql_in("queue", "CREATE TABLE orders (id bigserial PRIMARY KEY)");
        let url = format!("postgres://postgres@127.0.0.1:{}/queue", server.port());
        let pool = PgPoolOptions::new().max_connections(100).connect(&url).await?;
        let delay = Duration::from_millis(5);
        let options =
            WorkerOptions::default().pg_pool(pool.clone()).listen_os_shutdown_signals(false).define_job::<Receipt>();
        let options = options.concurrency(500).poll_interval(delay).complete_job_batch_delay(delay);
        let worker = options.local_queue(LocalQueueConfig::default().with_size(5000)).init().await?;
        HANDLED_COUNT.store(0, Relaxed);
        Ok(Self {
            kind,
            outbox: Outbox::open(pool.clone()).await?,
            pool,
            utils: worker.create_utils(),
            worker,
            text_size,
        })
    }

    /// Returns when the body ended.
    #[retry_transient(classify = pg, transaction(tx = self.pool), idempotent)]
    async fn place_order(&self) -> Result<Duration> {
        let order_id = sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id").fetch_one(&mut *tx).await?;
        let receipt = Receipt { order_id, text: create_text(self.text_size) };
        match self.kind {
            Kind::Ours => drop(self.outbox.enqueue(&mut tx, &receipt).await?),
            Kind::Graphile => {
                drop(self.utils.clone().with_executor(&mut tx).add_job(receipt, JobSpec::default()).await?)
            }
            Kind::NoMessage => {}
        }
        Ok(START_TIME.elapsed())
    }

    async fn preload(&self, count: usize) -> Result<()> {
        let (payload, rows) = (
            "json_build_object('order_id', n, 'text', md5(n::text))",
            format!("FROM generate_series(1, {count}) AS n"),
        );
        let insert = match self.kind {
            Kind::Graphile => format!(
                "SELECT count(*) FROM graphile_worker.add_jobs(ARRAY(SELECT ('receipt', {payload}, NULL, NULL, NULL, NULL, NULL, \
                 NULL)::graphile_worker.job_spec {rows}))"
            ),
            // The IDs are as `enqueue` would make them, at 100 messages a millisecond.
            _ => format!(
                "INSERT INTO retry_outbox (id, name, payload, trace_context, created_at, due_at) SELECT \
                 (to_hex(17592186044416 + n / 100) || left(md5(n::text), 20))::uuid, 'receipt', {payload}, '', now(), clock_timestamp() {rows}"
            ),
        };
        self.pool.execute(AssertSqlSafe(insert)).await?;
        self.pool.execute("VACUUM ANALYZE").await?;
        Ok(self.pool.execute("CHECKPOINT").await.map(drop)?)
    }

    /// Runs the worker during `measure`.
    async fn run_worker<T>(&self, measure: impl Future<Output = Result<T>>) -> Result<T> {
        if self.kind == Kind::Graphile {
            let measure = async { (measure.await, self.worker.request_shutdown()).0 };
            let (stopped, result) = tokio::join!(self.worker.run(), measure);
            return stopped.map_err(Into::into).and(result);
        }
        let worker = self.outbox.worker().handle(|_: Receipt, _| async {
            handle_receipt();
            anyhow::Ok(())
        });
        let task = tokio::spawn(worker.run(pending::<()>()));
        (measure.await, task.abort()).0
    }

    /// Waits until `count` messages are handled, and their rows deleted. Returns the number handled over time.
    async fn wait_until_deleted(&self, count: usize) -> Result<Vec<(f64, f64)>> {
        let progress = wait_until_handled(count).await;
        let query = match self.kind {
            Kind::Graphile => "SELECT id FROM graphile_worker._private_jobs ORDER BY id DESC LIMIT 1",
            _ => "SELECT id FROM retry_outbox WHERE name = 'receipt' ORDER BY due_at DESC LIMIT 1",
        };
        while self.pool.fetch_optional(query).await?.is_some() {
            sleep(Duration::from_millis(5)).await;
        }
        Ok(progress)
    }
}

fn create_text(size: usize) -> String {
    (0..size).map(|_| rand::random_range('a'..='z')).collect()
}

async fn wait_until_handled(count: usize) -> Vec<(f64, f64)> {
    let (start_time, mut progress) = (Instant::now(), vec![(0.0, 0.0)]);
    while HANDLED_COUNT.load(Relaxed) < count {
        sleep(Duration::from_millis(5)).await;
        progress.push((start_time.elapsed().as_secs_f64() * 1e3, HANDLED_COUNT.load(Relaxed) as f64));
    }
    progress
}

/// Returns the time for each message, from the first transaction to the last delete.
async fn measure_end_to_end(queue: &Queue, count: usize) -> Result<Duration> {
    queue
        .run_worker(async {
            try_join_all((0..PRODUCER_COUNT).map(|_| queue.place_order())).await?;
            queue.wait_until_deleted(PRODUCER_COUNT).await?;
            let start_time = Instant::now();
            let produce = async || {
                for _ in 0..count / PRODUCER_COUNT {
                    queue.place_order().await?;
                }
                anyhow::Ok(())
            };
            try_join_all((0..PRODUCER_COUNT).map(|_| produce())).await?;
            queue.wait_until_deleted(PRODUCER_COUNT + count).await?;
            Ok(start_time.elapsed() / count as u32)
        })
        .await
}

/// Returns the median time to a handler from the end of its transaction's body, or from the end of the commit. There
/// is one message at a time.
async fn measure_latency(queue: &Queue, includes_commit: bool) -> Result<Duration> {
    queue
        .run_worker(async {
            let mut samples = Vec::new();
            for count in 1..=200 {
                sleep(Duration::from_micros(rand::random_range(5_000..15_000))).await;
                let body_end = queue.place_order().await?;
                let start = if includes_commit { body_end } else { START_TIME.elapsed() };
                wait_until_handled(count).await;
                samples.push(LAST_HANDLED_TIME.lock().unwrap().saturating_sub(start));
            }
            Ok(quantile(&mut samples, 0.5))
        })
        .await
}

/// Returns the median time of a transaction, with no worker running.
async fn measure_transaction(queue: &mut Queue) -> Result<[Duration; 3]> {
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..2000 {
        for (kind, samples) in [Kind::Ours, Kind::Graphile, Kind::NoMessage].into_iter().zip(&mut samples) {
            queue.kind = kind;
            let start_time = Instant::now();
            queue.place_order().await?;
            samples.push(start_time.elapsed());
        }
    }
    Ok(samples.map(|mut samples| quantile(&mut samples, 0.5)))
}

/// Prints the median of each contender's rounds, as `format` shows it.
async fn compare(
    server: &Postgres,
    (label, text_size): (&str, usize),
    format: fn(Duration) -> String,
    mut measure: impl AsyncFnMut(&Queue) -> Result<Duration>,
) -> Result<()> {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..ROUND_COUNT {
        for (kind, samples) in [Kind::Ours, Kind::Graphile].into_iter().zip(&mut samples) {
            // graphile_worker occasionally stops handling jobs.
            loop {
                let queue = Queue::create(server, kind, text_size).await?;
                let result = timeout(ROUND_TIMEOUT, measure(&queue)).await;
                let _ = timeout(Duration::from_secs(1), queue.pool.close()).await;
                match result {
                    Ok(sample) => break samples.push(sample?),
                    Err(_) if kind == Kind::Graphile => println!("graphile_worker stalled, so its round is repeated"),
                    Err(_) => anyhow::bail!("the outbox stalled"),
                }
            }
        }
    }
    let [ours, theirs] = samples.map(|mut samples| quantile(&mut samples, 0.5));
    println!("{label:<44}{:>12}{:>18}{:>16.2}", format(ours), format(theirs), theirs.div_duration_f64(ours));
    Ok(())
}

fn format_rate(time: Duration) -> String {
    format!("{:.0}/s", 1.0 / time.as_secs_f64())
}

fn read_peak_megabytes() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap_or_default();
    Ok(kilobytes.trim_suffix("kB").trim().parse::<u64>()? / 1000)
}

/// It runs first, while the process's peak memory is still the worker's.
async fn measure_backlogs(server: &Postgres) -> Result<()> {
    println!("{:<44}{:>12}{:>18}", "draining, this crate alone", "rate", "peak memory");
    for (count, has_snapshot) in [(DRAIN_COUNT, false), (1_000_000, false), (1_000_000, true)] {
        let queue = Queue::create(server, Kind::Ours, 0).await?;
        queue.preload(count).await?;
        let mut snapshot = queue.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
        if has_snapshot {
            snapshot.execute("SELECT 1").await?;
        }
        let start_time = Instant::now();
        queue.run_worker(async { Ok(wait_until_handled(count).await) }).await?;
        let label = format!("{count} rows{}", if has_snapshot { ", under a held snapshot" } else { "" });
        println!(
            "{label:<44}{:>12}{:>15} MB",
            format_rate(start_time.elapsed() / count as u32),
            read_peak_megabytes()?
        );
        snapshot.rollback().await?;
        queue.pool.close().await;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let server = Postgres::start_with(&["fsync = on", "shared_buffers = 1GB", "max_wal_size = 4GB"]);
    measure_backlogs(&server).await?;

    println!("\n{:<44}{:>12}{:>18}{:>16}", "", "this crate", "graphile_worker", "times better");
    let mut series = Vec::new();
    let drain = async |queue: &Queue| {
        queue.preload(DRAIN_COUNT).await?;
        let start_time = Instant::now();
        let (points, elapsed) = queue
            .run_worker(async { Ok((queue.wait_until_deleted(DRAIN_COUNT).await?, start_time.elapsed())) })
            .await?;
        series.push(Series { name: queue.kind.name(), points });
        Ok(elapsed / DRAIN_COUNT as u32)
    };
    compare(&server, ("draining 100,000", 0), format_rate, drain).await?;
    plot::lines("outbox", ["Draining a backlog", "milliseconds", "messages handled"], &series[series.len() - 2..])?;
    compare(&server, ("end to end", 32), format_rate, async |queue| measure_end_to_end(queue, 4000).await).await?;
    compare(&server, ("end to end, 100 kB each", 100_000), format_rate, async |queue| {
        measure_end_to_end(queue, 320).await
    })
    .await?;
    for (label, includes_commit) in [("median latency", true), ("the same, after the commit", false)] {
        let format = |time: Duration| format!("{} µs", time.as_micros());
        compare(&server, (label, 32), format, async |queue| measure_latency(queue, includes_commit).await).await?;
    }

    let [ours, theirs, bare] = measure_transaction(&mut Queue::create(&server, Kind::Ours, 32).await?).await?;
    let label = "a transaction, over one with no message";
    println!("{label:<44}{:>12.2}{:>18.2}", ours.div_duration_f64(bare), theirs.div_duration_f64(bare));
    Ok(())
}
