//! Workers in child processes that die. `SOAK_TRANSFERS` sets the soak's number of messages, and `SOAK_SEED` its seed.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use retry_runtime::{Delivery, Ledger, MessageId, Outbox, Policy, TransactionSource, retry_transient};
use sqlx::{AssertSqlSafe, Executor, MySql, MySqlPool, PgPool, Postgres};
use tempfile::TempDir;
use testbed::{Fault, MariaDb, Proxy, Replicated, Shutdown, contains};
use tokio::time::sleep;

use super::{Fixture, Note, Producer, SHORT_LEASE, count_rows, enqueue_many};
use crate::support::database::{Database, sqlx_pool};
use crate::support::drivers::any_database;
use crate::support::{Count, ms, pools, read_env_setting, wait_until};

/// No table has a unique constraint, which would hide a repeated write.
const CREATE_TABLES: &str = "CREATE TABLE orders (id int); CREATE TABLE effects (id int)";

trait Shop: Producer {
    /// Inserts the order `id` with its message. Every third order also has a message in a savepoint that is rolled
    /// back, and every tenth is rolled back as a whole.
    fn place_order<'a>(ledger: &'a Ledger<Self>, outbox: &'a Outbox<Self>, id: u64) -> BoxFuture<'a, Result<()>>;

    fn apply_effect(ledger: Ledger<Self>, order_id: String, key: MessageId) -> BoxFuture<'static, Result<()>>;
}

macro_rules! impl_shop {
    ($($pool:ty),*) => {$(
        impl Shop for $pool {
            fn place_order<'a>(ledger: &'a Ledger<Self>, outbox: &'a Outbox<Self>, id: u64) -> BoxFuture<'a, Result<()>> {
                #[retry_transient(classify = any_database, transaction(tx = source))]
                async fn cancel(source: impl TransactionSource<$pool>, outbox: &Outbox<$pool>, id: u64) -> Result<()> {
                    outbox.enqueue(&mut tx, &Note(format!("-{id}"))).await?;
                    anyhow::bail!("cancelled")
                }

                #[retry_transient(classify = any_database, policy = Policy::new().max(10), transaction(tx = ledger))]
                async fn place(ledger: &Ledger<$pool>, outbox: &Outbox<$pool>, id: u64) -> Result<()> {
                    tx.execute(AssertSqlSafe(format!("INSERT INTO orders VALUES ({id})"))).await?;
                    outbox.enqueue(&mut tx, &Note(id.to_string())).await?;
                    if id.is_multiple_of(3) {
                        cancel(&mut tx, outbox, id).await.or_else(|error| (error.to_string() == "cancelled").ok_or(error))?;
                    }
                    anyhow::ensure!(!id.is_multiple_of(10), "cancelled");
                    Ok(())
                }
                Box::pin(place(ledger, outbox, id))
            }

            fn apply_effect(ledger: Ledger<Self>, order_id: String, key: MessageId) -> BoxFuture<'static, Result<()>> {
                #[retry_transient(classify = any_database, transaction(tx = ledger, key = key, request = ()))]
                async fn apply(ledger: Ledger<$pool>, order_id: String, key: MessageId) -> Result<()> {
                    tx.execute(AssertSqlSafe(format!("INSERT INTO effects VALUES ({order_id})"))).await?;
                    Ok(())
                }
                Box::pin(apply(ledger, order_id, key))
            }
        }
    )*};
}

impl_shop!(PgPool, MySqlPool);

/// Appends each delivery to the file `log`. A message whose text is `poison` kills the process.
async fn run_worker<P: Shop>(pool: P, log: &str) {
    let outbox = Policy::new().max(100).cap(ms(200)).retry(any_database, || Outbox::open(pool.clone())).await.unwrap();
    let (ledger, log) = (Ledger::open_lazy(pool), File::options().create(true).append(true).open(log).unwrap());
    let mut worker = outbox.worker().handle(move |Note(text), delivery: Delivery| {
        (&log).write_all(format!("{text}\n").as_bytes()).unwrap();
        if text == "poison" {
            process::exit(1);
        }
        P::apply_effect(ledger.clone(), text, delivery.id)
    });
    if env::var("WORKER_HAS_SHORT_LEASE").is_ok() {
        worker = worker.lease(SHORT_LEASE);
    }
    // The parent holds the other end of standard input, so this process never outlives it.
    worker.run(tokio::task::spawn_blocking(|| std::io::stdin().read_line(&mut String::new()))).await;
}

#[tokio::test]
#[ignore = "the other tests run it as a child process"]
async fn worker_process() {
    let (url, log) = (env::var("WORKER_URL").unwrap(), env::var("WORKER_LOG").unwrap());
    if url.starts_with("mysql") {
        run_worker(pools::sqlx::<MySql>(&url, 8), &log).await;
    } else {
        run_worker(pools::sqlx::<Postgres>(&url, 8), &log).await;
    }
}

/// A worker process, which is killed on drop.
struct Process(Child);

impl Process {
    fn spawn(url: &str, log: &Path, variables: &[(&str, &str)]) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--ignored", "--exact", "outbox::processes::worker_process"])
            .env("WORKER_URL", url)
            .env("WORKER_LOG", log);
        Self(command.envs(variables.iter().copied()).stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn count_lines(text: &str) -> BTreeMap<&str, u32> {
    let mut counts = BTreeMap::new();
    text.lines().for_each(|line| *counts.entry(line).or_default() += 1);
    counts
}

#[tokio::test]
async fn message_that_kills_the_process_becomes_a_dead_letter_and_its_neighbours_are_delivered() {
    let (db, directory) = (Database::new(CREATE_TABLES), TempDir::new().unwrap());
    let (outbox, log) = (Fixture::open(sqlx_pool(&db.url(), 1)).await, directory.path().join("log"));
    enqueue_many(&outbox, 8).await;
    Producer::produce(&outbox, &["poison"]).await.unwrap();
    enqueue_many(&outbox, 40).await;

    let spawn = || Process::spawn(&db.url(), &log, &[("WORKER_HAS_SHORT_LEASE", "1")]);
    let (mut process, mut death_count) = (spawn(), 0);
    wait_until("no message is waiting", async || {
        if process.0.try_wait().unwrap().is_some() {
            (process, death_count) = (spawn(), death_count + 1);
        }
        count_rows(&outbox).await.0 == 0
    })
    .await;
    let [dead_letter] = &outbox.list_dead_letters(100).await.unwrap()[..] else { panic!("not one dead letter") };
    assert_eq!((&*dead_letter.payload, dead_letter.attempt_count, db.count("effects")), ("\"poison\"", 5, 48));
    assert_eq!(death_count, 5);
}

trait SoakServer: Send + 'static {
    fn sql(&self, sql: &str) -> String;

    /// Injects the fault with this index.
    fn inject_fault(&mut self, index: u64, proxy: &Proxy);
}

impl SoakServer for Replicated {
    fn sql(&self, sql: &str) -> String {
        self.primary().sql(sql)
    }

    fn inject_fault(&mut self, index: u64, proxy: &Proxy) {
        if index.is_multiple_of(2) { self.primary().restart(Shutdown::Immediate) } else { self.fail_over(proxy) }
    }
}

impl SoakServer for MariaDb {
    fn sql(&self, sql: &str) -> String {
        self.sql(&format!("USE shop; {sql}"))
    }

    fn inject_fault(&mut self, _: u64, _: &Proxy) {
        self.crash_and_recover();
    }
}

async fn run_soak<P: Shop>(mut server: impl SoakServer, proxy: Proxy, url: String, pool: P) {
    let (order_count, seed) = (read_env_setting("SOAK_TRANSFERS", 600) * 10 / 9, read_env_setting("SOAK_SEED", 1));
    let server_fault_count = (order_count / 1000).max(2);
    let (proxy, directory) = (Arc::new(proxy), TempDir::new().unwrap());
    let log = directory.path().join("log");
    server.sql(CREATE_TABLES);
    let (ledger, outbox) = (Ledger::open(pool.clone()).await.unwrap(), Outbox::open(pool).await.unwrap());

    let mut random = StdRng::seed_from_u64(seed);
    let faults = [Fault::CutBefore, Fault::CutAfter, Fault::CutDuring, Fault::Orphan];
    proxy.rule(move |message| {
        let period = if contains(message, "COMMIT") { 25 } else { 300 };
        random.random_ratio(1, period).then(|| faults[random.random_range(0..faults.len())])
    });

    let (placed, server_faults, is_placing) = (Count::default(), Count::default(), Arc::new(AtomicBool::new(true)));
    let fault_thread = std::thread::spawn({
        let (proxy, placed, server_faults) = (Arc::clone(&proxy), placed.clone(), server_faults.clone());
        move || {
            for index in 0..server_fault_count {
                while u64::from(placed.get()) < (2 * index + 1) * order_count / (2 * server_fault_count + 2) {
                    std::thread::sleep(ms(5));
                }
                server.inject_fault(index, &proxy);
                server_faults.increment();
            }
            server
        }
    });
    let place_order = async |id: u64| {
        let has_faulted = async || u64::from(server_faults.get()) >= id * (server_fault_count + 1) / (order_count + 1);
        wait_until("the server has had its fault", has_faulted).await;
        // The table `orders` shows whether it committed.
        let _ = P::place_order(&ledger, &outbox, id).await;
        placed.increment();
    };
    let place_orders = async {
        stream::iter(1..=order_count).for_each_concurrent(8, place_order).await;
        is_placing.store(false, SeqCst);
    };

    // A process is killed just after it has logged a delivery, when it is likely to hold leases.
    let mut processes = [0, 1].map(|_| Process::spawn(&url, &log, &[]));
    let kill_processes = async {
        let (mut random, mut kill_count) = (StdRng::seed_from_u64(seed), 0);
        let get_log_size = || fs::metadata(&log).map_or(0, |metadata| metadata.len());
        while is_placing.load(SeqCst) || kill_count < 3 {
            let (size, start_time) = (get_log_size() + random.random_range(1..600), tokio::time::Instant::now());
            while get_log_size() < size && start_time.elapsed() < ms(3000) {
                sleep(ms(2)).await;
            }
            processes[random.random_range(0..2)] = Process::spawn(&url, &log, &[]);
            kill_count += 1;
        }
        kill_count
    };
    let ((), kill_count) = tokio::join!(place_orders, kill_processes);
    let server = fault_thread.join().unwrap();
    // The proxy answers keepalives, so the orphan of a killed process would hold its key forever.
    proxy.rule(|_| None);
    proxy.cut_all();
    let mut depth = u64::MAX;
    while depth > 0 {
        let previous_depth = depth;
        wait_until("the depth falls", async || {
            depth = server.sql("SELECT count(due_at) FROM retry_outbox").parse().unwrap();
            depth < previous_depth
        })
        .await;
    }
    assert!(processes.iter_mut().all(|process| process.0.try_wait().unwrap().is_none()), "a worker has exited");
    drop(processes);

    let (orders, effects, log) =
        (server.sql("SELECT id FROM orders"), server.sql("SELECT id FROM effects"), fs::read_to_string(log).unwrap());
    let (orders, deliveries) = (count_lines(&orders), count_lines(&log));
    let repeat_count = log.lines().count() - deliveries.len();
    println!(
        "{} messages, {repeat_count} repeated deliveries, {kill_count} process kills, {} connection faults, {server_fault_count} server faults",
        orders.len(),
        proxy.faults()
    );
    assert_eq!(server.sql("SELECT payload, last_error FROM retry_outbox WHERE version IS NULL"), "");
    assert_eq!(deliveries.keys().collect::<BTreeSet<_>>(), orders.keys().collect());
    assert_eq!(count_lines(&effects), orders);
    assert!(orders.values().all(|count| *count == 1) && orders.len() as u64 > order_count * 8 / 10);
    assert!(repeat_count > 0 && proxy.faults() as u64 > order_count / 20);
}

#[tokio::test]
async fn soak_on_postgres_loses_nothing_and_applies_each_effect_once() {
    let cluster = Replicated::start();
    let proxy = Proxy::to(cluster.primary().port());
    let url = testbed::Postgres::url_at(proxy.port());
    run_soak(cluster, proxy, url.clone(), pools::sqlx::<Postgres>(&url, 8)).await;
}

#[tokio::test]
async fn soak_on_mariadb_loses_nothing_and_applies_each_effect_once() {
    let server = MariaDb::start();
    server.sql("CREATE DATABASE shop");
    let proxy = Proxy::to(server.port());
    let url = format!("mysql://root@127.0.0.1:{}/shop", proxy.port());
    run_soak(server, proxy, url.clone(), pools::sqlx::<MySql>(&url, 8)).await;
}
