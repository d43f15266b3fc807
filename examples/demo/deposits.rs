//! Deposits over a connection that breaks at COMMIT, with a plain retry loop and with `transaction`.

use retry_runtime::{CommitUnknown, retry_transient};
use sqlx::{PgConnection, PgPool};
use testbed::{Fault, Postgres, Proxy, contains};

const DEPOSITS: i32 = 400;

async fn record(connection: &mut PgConnection, id: i32) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO deposits VALUES ($1)").bind(id).execute(connection).await.map(drop)
}

async fn deposit_in_a_loop(pool: &PgPool, id: i32) -> sqlx::Result<()> {
    let attempt = async || {
        let mut tx = pool.begin().await?;
        record(&mut tx, id).await?;
        tx.commit().await
    };
    for _ in 0..3 {
        if attempt().await.is_ok() {
            return Ok(());
        }
    }
    attempt().await
}

#[retry_transient(base_ms = 5, classify = pg, transaction(tx = pool))]
async fn deposit(pool: &PgPool, id: i32) -> sqlx::Result<()> {
    record(&mut tx, id).await
}

pub(crate) async fn compare(server: &Postgres) -> anyhow::Result<()> {
    println!("{DEPOSITS} deposits, with every fifth COMMIT cut, in turn before and after the server has it\n");
    println!("{:<24}{:>8}{:>9}{:>8}{:>9}", "", "cuts", "doubled", "lost", "unknown");
    measure("a plain retry loop", server, deposit_in_a_loop).await?;
    measure("transaction(tx = pool)", server, deposit).await
}

async fn measure(
    label: &str,
    server: &Postgres,
    deposit: impl AsyncFn(&PgPool, i32) -> sqlx::Result<()>,
) -> anyhow::Result<()> {
    server.sql("DROP TABLE IF EXISTS deposits; CREATE TABLE deposits (id int)");
    let proxy = Proxy::to(server.port());
    let mut commits = 1..;
    proxy.rule(move |message| match contains(message, "COMMIT").then(|| commits.next())?? % 10 {
        5 => Some(Fault::CutBefore),
        0 => Some(Fault::CutAfter),
        _ => None,
    });

    let pool = PgPool::connect(&Postgres::url_at(proxy.port())).await?;
    let (mut doubled, mut lost, mut unknown) = (0, 0, 0);
    for id in 0..DEPOSITS {
        let result = deposit(&pool, id).await;
        let count = sqlx::query_scalar("SELECT count(*) FROM deposits WHERE id = $1").bind(id);
        match (result, count.fetch_one(&pool).await?) {
            (_, 2_i64..) => doubled += 1,
            (Err(error), _) if CommitUnknown::find(&error).is_some() => unknown += 1,
            (_, 0) => lost += 1,
            _ => {}
        }
    }
    println!("{label:<24}{:>8}{doubled:>9}{lost:>8}{unknown:>9}", proxy.faults());
    Ok(())
}
