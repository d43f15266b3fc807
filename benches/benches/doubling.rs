//! Deposits that are applied twice when the reply to COMMIT is lost.

use std::time::Duration;

use anyhow::Result;
use backon::{ConstantBuilder, Retryable};
use benches::plot::{self, Series};
use retry_runtime::retry_transient;
use sqlx::{PgConnection, PgPool};
use testbed::{Fault, Postgres, Proxy};

const DEPOSITS: i32 = 1000;

async fn record(tx: &mut PgConnection, id: i32) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO deposits VALUES ($1)").bind(id).execute(tx).await.map(drop)
}

async fn with_backon(pool: &PgPool, id: i32) -> sqlx::Result<()> {
    let attempt = || async {
        let mut tx = pool.begin().await?;
        record(&mut tx, id).await?;
        tx.commit().await
    };
    let waits = ConstantBuilder::new().with_delay(Duration::from_millis(1));
    attempt.retry(waits).when(|error| matches!(error, sqlx::Error::Io(_))).await
}

#[retry_transient(base_ms = 1, classify = pg, transaction(tx = pool))]
async fn with_ours(pool: &PgPool, id: i32) -> sqlx::Result<()> {
    record(&mut tx, id).await
}

async fn measure(name: &'static str, deposit: impl AsyncFn(&PgPool, i32) -> sqlx::Result<()>) -> Result<Series> {
    let server = Postgres::start();
    let proxy = Proxy::to(server.port());
    let pool = PgPool::connect(&Postgres::url_at(proxy.port())).await?;
    let mut points = Vec::new();
    for every in [100, 20, 10, 5] {
        server.sql("DROP TABLE IF EXISTS deposits; CREATE TABLE deposits (id int)");
        proxy.every(every, "COMMIT", Fault::CutAfter);
        for id in 0..DEPOSITS {
            deposit(&pool, id).await?;
        }
        let doubled = server.sql(&format!("SELECT count(*) - {DEPOSITS} FROM deposits")).parse()?;
        println!("{name:<28}1 in {every:<4} replies lost{doubled:>6} of {DEPOSITS} doubled");
        points.push((100.0 / every as f64, doubled));
    }
    Ok(Series { name, points })
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let ours = measure("transaction(tx = pool)", with_ours).await?;
    let theirs = measure("backon around begin/commit", with_backon).await?;
    plot::lines("doubled-writes", ["Doubled deposits in 1,000", "% of COMMIT replies lost", "doubled"], &[ours, theirs])
}
