//! Transactions and `RetryPool` compared with the bare drivers, with no faults. Samples are interleaved, so drift in
//! the machine's speed affects both equally.

use std::fmt::Display;
use std::time::{Duration, Instant};

use anyhow::Result;
use benches::quantile;
use deadpool_postgres::{Manager, Pool};
use diesel::ExpressionMethods;
use diesel_async::pooled_connection::AsyncDieselConnectionManager;
use diesel_async::{AsyncConnection, AsyncPgConnection};
use retry_runtime::{Queue, RetryPool, retry_transient};
use sea_orm::{ConnectionTrait, DatabaseConnection, DbBackend, Statement, TransactionTrait};
use sqlx::postgres::PgPoolOptions;
use sqlx::sqlite::SqlitePoolOptions;
use sqlx::{PgPool, SqlitePool};
use testbed::Postgres;

type DieselPool = diesel_async::pooled_connection::deadpool::Pool<AsyncPgConnection>;

const WRITE: &str = "INSERT INTO deposits VALUES ($1)";
const READ: &str = "SELECT id, name FROM users WHERE id <= $1";
static QUEUE: Queue = Queue::new();

/// Returns the median durations of `bare` and `ours`.
async fn measure<A, B>(
    rounds: usize,
    bare: impl AsyncFn() -> Result<A>,
    ours: impl AsyncFn() -> Result<B>,
) -> Result<[Duration; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for _ in 0..2 * rounds {
        let (side, started_at) = (usize::from(rand::random::<bool>()), Instant::now());
        if side == 0 {
            drop(bare().await?)
        } else {
            drop(ours().await?)
        }
        times[side].push(started_at.elapsed());
    }
    Ok(times.map(|mut times| quantile(&mut times, 0.5)))
}

async fn compare<A, B>(
    name: &str,
    rounds: usize,
    bare: impl AsyncFn() -> Result<A>,
    ours: impl AsyncFn() -> Result<B>,
) -> Result<()> {
    let [bare, ours] = measure(rounds, bare, ours).await?;
    println!("{name:<40}{bare:>10.1?}{ours:>10.1?}{:>8.3}", ours.div_duration_f64(bare));
    Ok(())
}

fn print_row<T: Display>(name: &str, cells: impl IntoIterator<Item = T>) {
    println!("{name:<20}{}", cells.into_iter().map(|cell| format!("{cell:>14}")).collect::<String>());
}

/// Declares a transaction without and with the attribute, for a pool that has a `begin` method.
macro_rules! transactions {
    ($bare:ident, $ours:ident, $pool:ty, $classify:ident, |$tx:ident, $id:ident| $write:expr) => {
        async fn $bare(pool: &$pool, statements: i32) -> Result<()> {
            #[allow(unused_mut, reason = "SeaORM's is shared")]
            let mut $tx = pool.begin().await?;
            for $id in 0..statements {
                $write.await?;
            }
            Ok($tx.commit().await?)
        }

        #[retry_transient(classify = $classify, transaction($tx = pool))]
        async fn $ours(pool: &$pool, statements: i32) -> Result<()> {
            for $id in 0..statements {
                $write.await?;
            }
            Ok(())
        }
    };
}

transactions!(sqlx_plain, sqlx_ours, PgPool, pg, |tx, id| sqlx::query(WRITE).bind(id).execute(&mut *tx));
transactions!(old_plain, old_ours, sqlx_0_8::PgPool, pg, |tx, id| sqlx_0_8::query(WRITE).bind(id).execute(&mut *tx));
transactions!(sqlite_plain, sqlite_ours, SqlitePool, sqlite, |tx, id| sqlx::query(WRITE).bind(id).execute(&mut *tx));
transactions!(orm_plain, orm_ours, DatabaseConnection, pg, |tx, id| tx.execute_raw(orm_write(id)));

fn orm_write(id: i32) -> Statement {
    Statement::from_sql_and_values(DbBackend::Postgres, WRITE, [id.into()])
}

#[retry_transient(classify = pg, transaction(tx = pool, queue = QUEUE))]
async fn sqlx_queued(pool: &PgPool, statements: i32) -> Result<()> {
    for id in 0..statements {
        sqlx::query(WRITE).bind(id).execute(&mut *tx).await?;
    }
    Ok(())
}

diesel::table!(deposits (id) { id -> Integer });

async fn diesel_plain(pool: &DieselPool, statements: i32) -> Result<()> {
    let connection: &mut AsyncPgConnection = &mut *pool.get().await?;
    connection.transaction(async |tx| diesel_body(tx, statements).await).await
}

#[retry_transient(classify = pg, transaction(tx = pool))]
async fn diesel_ours(pool: &DieselPool, statements: i32) -> Result<()> {
    diesel_body(tx, statements).await
}

async fn diesel_body(tx: &mut AsyncPgConnection, statements: i32) -> Result<()> {
    for id in 0..statements {
        diesel_async::RunQueryDsl::execute(diesel::insert_into(deposits::table).values(deposits::id.eq(id)), tx)
            .await?;
    }
    Ok(())
}

async fn deadpool_plain(pool: &Pool, statements: i32) -> Result<()> {
    let mut client = pool.get().await?;
    let tx = client.transaction().await?;
    deadpool_body(&tx, statements).await?;
    Ok(tx.commit().await?)
}

#[retry_transient(classify = pg, transaction(tx = pool))]
async fn deadpool_ours(pool: &Pool, statements: i32) -> Result<()> {
    deadpool_body(&tx, statements).await
}

async fn deadpool_body(tx: &deadpool_postgres::Transaction<'_>, statements: i32) -> Result<()> {
    for id in 0..statements {
        tx.execute(WRITE, &[&id]).await?;
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let server = Postgres::start();
    server.sql(
        "CREATE TABLE deposits (id int); CREATE TABLE users (id int PRIMARY KEY, name text);
         INSERT INTO users SELECT id, md5(id::text) FROM generate_series(1, 100000) AS id; ANALYZE",
    );
    let sqlx = &PgPoolOptions::new().max_connections(1).connect(&server.url()).await?;
    let deadpool = &Pool::builder(Manager::new(server.url().parse()?, tokio_postgres::NoTls)).max_size(1).build()?;
    let old = &sqlx_0_8::postgres::PgPoolOptions::new().max_connections(1).connect(&server.url()).await?;
    let orm = &DatabaseConnection::from(sqlx.clone());
    let diesel = &DieselPool::builder(AsyncDieselConnectionManager::new(server.url())).max_size(1).build()?;
    let sqlite = &SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:").await?;
    sqlx::query("CREATE TABLE deposits (id int)").execute(sqlite).await?;

    for n in [1, 10] {
        let (names, times): (Vec<_>, Vec<_>) = [
            ("sqlx", measure(3000, || sqlx_plain(sqlx, n), || sqlx_ours(sqlx, n)).await?),
            ("sqlx, queue", measure(3000, || sqlx_plain(sqlx, n), || sqlx_queued(sqlx, n)).await?),
            ("sqlx 0.8", measure(3000, || old_plain(old, n), || old_ours(old, n)).await?),
            ("SeaORM", measure(3000, || orm_plain(orm, n), || orm_ours(orm, n)).await?),
            ("diesel-async", measure(3000, || diesel_plain(diesel, n), || diesel_ours(diesel, n)).await?),
            ("deadpool", measure(3000, || deadpool_plain(deadpool, n), || deadpool_ours(deadpool, n)).await?),
            ("SQLite", measure(3000, || sqlite_plain(sqlite, n), || sqlite_ours(sqlite, n)).await?),
        ]
        .into_iter()
        .unzip();
        print_row(&format!("transaction of {n}"), names);
        print_row("bare", times.iter().map(|[bare, _]| format!("{bare:.1?}")));
        print_row("ours", times.iter().map(|[_, ours]| format!("{ours:.1?}")));
        print_row("ratio", times.iter().map(|[bare, ours]| format!("{:.3}", ours.div_duration_f64(*bare))));
        println!();
    }

    println!("{:<40}{:>10}{:>10}{:>8}", "median", "bare", "ours", "ratio");
    let (over_sqlx, over_deadpool) = (&RetryPool::new(sqlx.clone()), &RetryPool::new(deadpool.clone()));
    for (rows, rounds) in [(1, 20_000), (100_000, 100)] {
        let name = |driver| format!("RetryPool, {rows} rows, {driver}");
        let (raw, typed) = (|| sqlx::query(READ).bind(rows), || sqlx::query_as::<_, (i32, String)>(READ).bind(rows));
        let (bare, ours) = (async || Ok(raw().fetch_all(sqlx).await?), async || Ok(raw().fetch_all(over_sqlx).await?));
        compare(&name("sqlx query"), rounds, bare, ours).await?;
        let bare = async || Ok(typed().fetch_all(sqlx).await?);
        compare(&name("sqlx query_as"), rounds, bare, async || Ok(typed().fetch_all(over_sqlx).await?)).await?;
        let bare = async || Ok(deadpool.get().await?.query(READ, &[&rows]).await?);
        compare(&name("deadpool"), rounds, bare, async || Ok(over_deadpool.query(READ, &[&rows]).await?)).await?;
    }
    Ok(())
}
