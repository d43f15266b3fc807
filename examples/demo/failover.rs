//! Deposits while the primary crashes and its standby takes over ten seconds later.

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use futures_util::future::join_all;
use retry_runtime::{Health, Ledger, Policy, retry_transient};
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use testbed::{Postgres, Proxy, Replicated, Shutdown};

const CALLERS: i64 = 50;
const OUTAGE: Duration = Duration::from_secs(10);

static DATABASE: Health = Health::new();
static POLICY: Policy = Policy::new().ride_out(&DATABASE);

#[retry_transient(classify = pg, policy = POLICY, transaction(tx = ledger))]
async fn deposit(ledger: &Ledger<PgPool>, id: i64) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO deposits VALUES ($1)").bind(id).execute(&mut *tx).await.map(drop)
}

pub(crate) async fn ride_out() -> anyhow::Result<()> {
    println!("{CALLERS} callers, while the primary crashes and its standby takes over {OUTAGE:?} later\n");
    let mut servers = Replicated::start();
    servers.primary().sql("CREATE TABLE deposits (id bigint)");
    let proxy = Proxy::to(servers.primary().port());
    let ledger = Ledger::open(PgPoolOptions::new().connect(&Postgres::url_at(proxy.port())).await?).await?;

    let failover = thread::spawn(move || {
        thread::sleep(Duration::from_secs(1));
        servers.primary().stop(Shutdown::Immediate);
        thread::sleep(OUTAGE);
        servers.promote(&proxy);
        thread::sleep(Duration::from_secs(1));
        (servers, proxy)
    });
    let caller = async |first: i64| {
        let mut results = Vec::new();
        for id in (first..).step_by(CALLERS as usize).take_while(|_| !failover.is_finished()) {
            let started_at = tokio::time::Instant::now();
            results.push((id, deposit(&ledger, id).await.is_ok(), started_at.elapsed()));
        }
        results
    };
    let results: Vec<_> = join_all((0..CALLERS).map(caller)).await.into_iter().flatten().collect();
    let (servers, _proxy) = failover.join().expect("the standby did not take over");

    let mut applied = HashMap::<i64, u32>::new();
    for id in servers.primary().sql("TABLE deposits").lines() {
        *applied.entry(id.parse()?).or_default() += 1;
    }
    let errors = results.iter().filter(|(_, is_ok, _)| !is_ok).count();
    let doubled = applied.values().filter(|&&times| times > 1).count();
    let lost = results.iter().filter(|(id, is_ok, _)| *is_ok && !applied.contains_key(id)).count();
    let longest = results.iter().map(|(.., elapsed)| elapsed.as_millis()).max().unwrap_or(0);
    println!("{:<24}{:>8}{:>8}{:>9}{:>6}{:>14}", "", "calls", "errors", "doubled", "lost", "longest call");
    println!("{:<24}{:>8}{errors:>8}{doubled:>9}{lost:>6}{longest:>11} ms", "a ledger and a Health", results.len());
    Ok(())
}
