//! Single-statement transactions with a ledger, compared with the bare driver and with a hand-written key table.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use benches::quantile;
use deadpool_postgres::{Manager, Pool};
use futures_util::future::try_join_all;
use retry_runtime::{Ledger, retry_transient};
use sqlx::pool::PoolOptions;
use sqlx::{MySqlPool, PgPool};
use testbed::{MariaDb, Postgres};

const MODES: [&str; 5] = ["plain", "no table", "ledger", "key", "key table"];
const CONNECTIONS: usize = 8;

const CREATE_TABLES: &str =
    "CREATE TABLE deposits (id int); CREATE TABLE requests (id bigint PRIMARY KEY, response bigint)";

/// The deposit, and the hand-written key table's two statements.
const POSTGRES_SQL: [&str; 3] = [
    "INSERT INTO deposits VALUES ($1)",
    "INSERT INTO requests (id) VALUES ($1) ON CONFLICT DO NOTHING",
    "UPDATE requests SET response = $1 WHERE id = $2",
];
const MYSQL_SQL: [&str; 3] = [
    "INSERT INTO deposits VALUES (?)",
    "INSERT IGNORE INTO requests (id) VALUES (?)",
    "UPDATE requests SET response = ? WHERE id = ?",
];

/// Declares a function that makes one deposit in the mode `MODES[mode]`. `$begin` declares the driver's own `$tx`, and
/// `$execute` is a macro that runs a prepared statement in it.
macro_rules! deposit {
    ($name:ident, $pool:ty, $classify:ident, $sql:ident, $execute:ident, |$bare:ident, $tx:ident| { $($begin:tt)* }) => {
        async fn $name(ledger: &Ledger<$pool>, mode: usize) -> Result<()> {
            #[retry_transient(classify = $classify, transaction(tx = pool))]
            async fn no_table(pool: &$pool) -> Result<u64> {
                Ok($execute!(tx, $sql[0], 1_i32))
            }

            #[retry_transient(classify = $classify, transaction(tx = ledger))]
            async fn on_ledger(ledger: &Ledger<$pool>) -> Result<u64> {
                Ok($execute!(tx, $sql[0], 1_i32))
            }

            #[retry_transient(classify = $classify, transaction(tx = ledger, key = key, request = ()))]
            async fn keyed(ledger: &Ledger<$pool>, key: i64) -> Result<u64> {
                Ok($execute!(tx, $sql[0], 1_i32))
            }

            async fn plain($bare: &$pool, key: Option<i64>) -> Result<u64> {
                $($begin)*
                if let Some(key) = key {
                    anyhow::ensure!($execute!($tx, $sql[1], key) == 1, "the key exists");
                }
                let row_count = $execute!($tx, $sql[0], 1_i32);
                if let Some(key) = key {
                    $execute!($tx, $sql[2], row_count as i64, key);
                }
                $tx.commit().await?;
                Ok(row_count)
            }

            let result = match mode {
                0 => plain(ledger.inner(), None).await,
                1 => no_table(ledger.inner()).await,
                2 => on_ledger(ledger).await,
                3 => keyed(ledger, rand::random()).await,
                _ => plain(ledger.inner(), Some(rand::random())).await,
            };
            result.map(drop)
        }
    };
}

macro_rules! execute_on_sqlx {
    ($tx:ident, $sql:expr, $($value:expr),*) => {
        sqlx::query($sql)$(.bind($value))*.execute(&mut *$tx).await?.rows_affected()
    };
}

macro_rules! execute_on_deadpool {
    ($tx:ident, $sql:expr, $($value:expr),*) => {
        $tx.execute(&$tx.prepare_cached($sql).await?, &[$(&$value),*]).await?
    };
}

deposit!(on_sqlx, PgPool, pg, POSTGRES_SQL, execute_on_sqlx, |pool, tx| {
    let mut tx = pool.begin().await?;
});

deposit!(on_mariadb, MySqlPool, mysql, MYSQL_SQL, execute_on_sqlx, |pool, tx| {
    let mut tx = pool.begin().await?;
});

deposit!(on_deadpool, Pool, pg, POSTGRES_SQL, execute_on_deadpool, |pool, tx| {
    let mut client = pool.get().await?;
    let tx = client.transaction().await?;
});

/// Prints median latencies, choosing each call's mode at random. The sleep between calls lets the previous connection
/// return to the pool.
async fn measure_latency(name: &str, calls: usize, deposit: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    let mut times = MODES.map(|_| Vec::new());
    for _ in 0..calls {
        let (mode, started_at) = (rand::random_range(0..MODES.len()), Instant::now());
        deposit(mode).await?;
        times[mode].push(started_at.elapsed());
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let [plain, others @ ..] = times.map(|mut times| quantile(&mut times, 0.5));
    println!("{name:<34}{plain:>10.0?}{}", format_ratios(others.map(|time| time.div_duration_f64(plain))));
    Ok(())
}

async fn measure_throughput(name: &str, deposit: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    const CALLS: usize = 50;
    let mut times = MODES.map(|_| Vec::new());
    for mode in (0..MODES.len()).cycle().take(9 * MODES.len()) {
        let caller = async |_| {
            for _ in 0..CALLS {
                deposit(mode).await?;
            }
            anyhow::Ok(())
        };
        let started_at = Instant::now();
        try_join_all((0..2 * CONNECTIONS).map(caller)).await?;
        times[mode].push(started_at.elapsed());
    }
    let [plain, others @ ..] = times.map(|mut times| quantile(&mut times, 0.5));
    let rate = (2 * CONNECTIONS * CALLS) as f64 / plain.as_secs_f64();
    println!("{name:<34}{rate:>8.0}/s{}", format_ratios(others.map(|time| plain.div_duration_f64(time))));
    Ok(())
}

fn format_ratios(ratios: [f64; 4]) -> String {
    ratios.map(|ratio| format!("{ratio:>10.2}")).concat()
}

/// Starts a proxy to `upstream` that delays each request by `delay`, and returns its port.
fn start_delay_proxy(upstream: u16, delay: Duration) -> Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port();
    thread::spawn(move || -> Result<()> {
        loop {
            let (client, server) = (listener.accept()?.0, TcpStream::connect((Ipv4Addr::LOCALHOST, upstream))?);
            relay(client.try_clone()?, server.try_clone()?, delay)?;
            relay(server, client, Duration::ZERO)?;
        }
    });
    Ok(port)
}

/// Copies `from` to `to` after `delay`. Reading continues meanwhile, so pipelined messages share one delay.
fn relay(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> Result<()> {
    to.set_nodelay(true)?;
    let (sender, in_flight) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in in_flight {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Both)
    });
    Ok(())
}

async fn open_ledgers(
    postgres_port: u16,
    mariadb_port: u16,
) -> Result<(Ledger<PgPool>, Ledger<Pool>, Ledger<MySqlPool>)> {
    let (url, mariadb_url) = (Postgres::url_at(postgres_port), format!("mysql://root@127.0.0.1:{mariadb_port}/bank"));
    let sqlx = PoolOptions::new().max_connections(CONNECTIONS as u32).connect(&url).await?;
    let deadpool = Pool::builder(Manager::new(url.parse()?, tokio_postgres::NoTls)).max_size(CONNECTIONS).build()?;
    let mariadb = PoolOptions::new().max_connections(CONNECTIONS as u32).connect(&mariadb_url).await?;
    Ok((Ledger::open(sqlx).await?, Ledger::open(deadpool).await?, Ledger::open(mariadb).await?))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let (server, mariadb_server) = (Postgres::start(), MariaDb::start());
    server.sql(CREATE_TABLES);
    mariadb_server.sql(&format!("CREATE DATABASE bank; USE bank; {CREATE_TABLES}"));
    println!("{:<34}{}", "", MODES.map(|mode| format!("{mode:>10}")).concat());

    let delay = |port| start_delay_proxy(port, Duration::from_millis(1));
    let (sqlx, deadpool, mariadb) = &open_ledgers(delay(server.port())?, delay(mariadb_server.port())?).await?;
    measure_latency("1 ms delay, sqlx", 1000, |mode| on_sqlx(sqlx, mode)).await?;
    measure_latency("1 ms delay, deadpool", 1000, |mode| on_deadpool(deadpool, mode)).await?;
    measure_latency("1 ms delay, MariaDB", 1000, |mode| on_mariadb(mariadb, mode)).await?;

    let (sqlx, deadpool, mariadb) = &open_ledgers(server.port(), mariadb_server.port()).await?;
    measure_latency("loopback, sqlx", 3000, |mode| on_sqlx(sqlx, mode)).await?;
    measure_latency("loopback, deadpool", 3000, |mode| on_deadpool(deadpool, mode)).await?;
    measure_latency("loopback, MariaDB", 3000, |mode| on_mariadb(mariadb, mode)).await?;
    measure_throughput("throughput, sqlx", |mode| on_sqlx(sqlx, mode)).await?;
    measure_throughput("throughput, deadpool", |mode| on_deadpool(deadpool, mode)).await?;
    measure_throughput("throughput, MariaDB", |mode| on_mariadb(mariadb, mode)).await?;

    server.sql(
        "INSERT INTO retry_ledger (id, attempt, expires_at, call_id, request, value)
         SELECT id, 1, now() + interval '1 day', id, id, 'v' FROM
         (SELECT md5(n::text)::uuid AS id FROM generate_series(1, 1000000) AS n) AS keys;
         INSERT INTO requests SELECT hashint8extended(n, 0), 1 FROM generate_series(1, 1000000) AS n; ANALYZE; CHECKPOINT",
    );
    measure_latency("loopback, a million keys, sqlx", 3000, |mode| on_sqlx(sqlx, mode)).await?;
    measure_latency("loopback, a million keys, deadpool", 3000, |mode| on_deadpool(deadpool, mode)).await
}
