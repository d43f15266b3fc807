//! Transfers with default options during repeated failovers. `SOAK_TRANSFERS` and `SOAK_SEED` configure the run.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use retry_runtime::Policy;
use testbed::{Fault, Postgres, Proxy, Replicated, contains};
use tokio::time::timeout;

use super::{Driver, find_commit_unknown};
use crate::support::{Count, ms, read_env_setting, wait_until};

const CALLERS: usize = 24;
const CONNECTIONS: u32 = 4;
const TRANSFERS_PER_FAULT: u32 = 250;
/// Longer than four pool timeouts plus the time limit for resolving an in-doubt commit.
const HANG_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Outcome {
    Ok,
    Error,
    Unknown,
    Dropped,
}

/// Injects one server fault per [`TRANSFERS_PER_FAULT`] transfers: a switchover, session termination or a failover.
fn inject_server_faults(
    servers: &mut Replicated,
    proxy: &Proxy,
    done: &Count,
    server_fault_count: &Count,
    transfers: u32,
) {
    for fault_index in 1..transfers.div_ceil(TRANSFERS_PER_FAULT) {
        while done.get() < fault_index * TRANSFERS_PER_FAULT - TRANSFERS_PER_FAULT / 2 {
            std::thread::sleep(ms(5));
        }
        match fault_index % 3 {
            0 => servers.fail_over(proxy),
            1 => servers.switch_over(proxy),
            _ => drop(servers.primary().sql(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
                 WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()",
            )),
        }
        server_fault_count.increment();
    }
}

async fn transfer(driver: &Driver, id: u32, from: u32, cancel_after: Option<Duration>) -> Outcome {
    let statements = [
        format!("UPDATE accounts SET cents = cents - 7 WHERE id = {from}"),
        format!("UPDATE accounts SET cents = cents + 7 WHERE id = {}", 100 + id % 100),
        format!("INSERT INTO deposits VALUES ({id})"),
    ];
    let statements = statements.each_ref().map(String::as_str);
    match timeout(cancel_after.unwrap_or(HANG_TIMEOUT), driver.run(Policy::new(), &statements)).await {
        Ok(Ok(())) => Outcome::Ok,
        Ok(result) if find_commit_unknown(&result).is_some() => Outcome::Unknown,
        Ok(_) => Outcome::Error,
        Err(_) if cancel_after.is_some() => Outcome::Dropped,
        Err(_) => panic!("transfer {id} hung"),
    }
}

#[tokio::test]
async fn failovers_cause_no_duplicated_lost_or_hung_transfer() {
    run_soak(false).await;
}

#[tokio::test]
async fn failovers_with_a_ledger_leave_no_commit_status_unknown() {
    assert!(!run_soak(true).await.contains_key(&Outcome::Unknown));
}

async fn run_soak(has_ledger: bool) -> HashMap<Outcome, u32> {
    let (transfers, seed) = (read_env_setting("SOAK_TRANSFERS", 1500) as u32, read_env_setting("SOAK_SEED", 1));
    let mut servers = Replicated::start();
    servers.primary().sql(
        "CREATE TABLE deposits (id int); CREATE TABLE accounts AS SELECT generate_series(0, 199) AS id, 0 AS cents",
    );
    let proxy = std::sync::Arc::new(Proxy::to(servers.primary().port()));
    let mut drivers = Driver::pools_of(&Postgres::url_at(proxy.port()), CONNECTIONS);
    for driver in drivers.iter_mut().filter(|_| has_ledger) {
        *driver = driver.with_ledger().await.unwrap();
    }
    let mut random = StdRng::seed_from_u64(seed);
    proxy.rule(move |message| {
        let faults = [Fault::CutBefore, Fault::CutAfter, Fault::Reset, Fault::CutDuring, Fault::Orphan];
        let (faults, one_in) = match contains(message, "COMMIT") {
            // The empty transaction after sqlx's chained COMMIT holds no locks, so it is not terminated if orphaned.
            true if !contains(message, "retry.marker") => (&faults[..3], 15),
            true => (&faults[..], 15),
            false if contains(message, "accounts") || contains(message, "INTO") => (&faults[..], 80),
            false => (&faults[..3], 80),
        };
        random.random_ratio(1, one_in).then(|| faults[random.random_range(0..faults.len())])
    });

    let (done, server_fault_count) = (Count::default(), Count::default());
    let fault_thread = std::thread::spawn({
        let (proxy, done, server_fault_count) = (proxy.clone(), done.clone(), server_fault_count.clone());
        move || {
            inject_server_faults(&mut servers, &proxy, &done, &server_fault_count, transfers);
            servers
        }
    });
    let mut random = StdRng::seed_from_u64(seed);
    let calls = stream::iter(0..transfers).map(|id| {
        let from = if random.random_ratio(1, 3) { 0 } else { random.random_range(1..100) };
        let cancel_after = random.random_ratio(1, 10).then(|| ms(random.random_range(0..150)));
        let (driver, done, server_fault_count) = (&drivers[id as usize % 2], &done, &server_fault_count);
        async move {
            // Waits so that every server fault overlaps with transfers, however fast they run.
            wait_until("the server fault has been injected", async || {
                server_fault_count.get() >= id / TRANSFERS_PER_FAULT
            })
            .await;
            let started_at = Instant::now();
            let outcome = transfer(driver, id, from, cancel_after).await;
            done.increment();
            (id, outcome, started_at.elapsed())
        }
    });
    let results: Vec<_> = calls.buffer_unordered(CALLERS).collect().await;
    let servers = tokio::task::spawn_blocking(|| fault_thread.join().unwrap()).await.unwrap();

    let primary = servers.primary();
    // A session that is orphaned before its set-up or after a chained COMMIT stays in an empty transaction.
    let open =
        "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' AND backend_xid IS NOT NULL";
    wait_until("no transaction is open", async || primary.sql(open) == "0").await;
    let mut applied = HashMap::<u32, u32>::new();
    primary.sql("TABLE deposits").lines().for_each(|id| *applied.entry(id.parse().unwrap()).or_default() += 1);
    let mut outcomes = HashMap::<Outcome, u32>::new();
    for &(id, outcome, _) in &results {
        *outcomes.entry(outcome).or_default() += 1;
        let expected = match outcome {
            Outcome::Ok => 1..=1,
            Outcome::Error => 0..=0,
            Outcome::Unknown | Outcome::Dropped => 0..=1,
        };
        let times = applied.get(&id).copied().unwrap_or(0);
        assert!(expected.contains(&times), "transfer {id} ended as {outcome:?}, and was applied {times} times");
    }
    let sums = primary.sql("SELECT sum(cents), sum(cents) FILTER (WHERE id >= 100) FROM accounts");
    assert_eq!(sums, format!("0|{}", 7 * applied.len()));

    let longest = results.iter().map(|&(.., elapsed)| elapsed).max().unwrap();
    println!(
        "{transfers} transfers, {} connection faults: {outcomes:?}; the longest took {longest:.1?}",
        proxy.faults()
    );
    assert!(proxy.faults() as u32 > transfers / 20 && outcomes[&Outcome::Dropped] > 0);
    assert!(outcomes[&Outcome::Ok] > transfers / 2);
    assert_ne!(primary.sql("SELECT pg_walfile_name(pg_current_wal_lsn())")[..8], *"00000001");
    outcomes
}
