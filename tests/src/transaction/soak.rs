//! Transfers under random faults. `SOAK_TRANSFERS` and `SOAK_SEED` configure the run.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::{StreamExt, stream};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use testbed::{Fault, Postgres, Shutdown};

use super::{Driver, find_commit_unknown};
use crate::support::database::Database;
use crate::support::{Count, FAST_RETRY, ms, read_env_setting};

const SCHEMA: &str =
    "CREATE TABLE deposits (id int); CREATE TABLE accounts AS SELECT generate_series(0, 49) AS id, 1000 AS cents";

/// Returns the number of transfers with an unknown commit status.
async fn run_soak(db: Database, faults: &'static [Fault], has_server_faults: bool) -> usize {
    let (transfers, seed) = (read_env_setting("SOAK_TRANSFERS", 600), read_env_setting("SOAK_SEED", 1));
    let mut random = StdRng::seed_from_u64(seed);
    db.proxy.rule(move |_| random.random_ratio(1, 40).then(|| faults[random.random_range(0..faults.len())]));

    let (db, done, finished, server_fault_count) =
        (Arc::new(db), Count::default(), Arc::new(AtomicBool::new(false)), Count::default());
    let fault_thread = std::thread::spawn({
        let (db, done, finished, server_fault_count) =
            (Arc::clone(&db), done.clone(), Arc::clone(&finished), server_fault_count.clone());
        move || {
            while has_server_faults && !finished.load(SeqCst) {
                std::thread::sleep(ms(5));
                if done.get() / 100 > server_fault_count.get() {
                    match server_fault_count.increment() % 3 {
                        0 => drop(db.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND datname IS NOT NULL")),
                        1 => db.server.restart(Shutdown::Fast),
                        _ => db.server.restart(Shutdown::Immediate),
                    }
                }
            }
        }
    });

    let (drivers, policy) = (Driver::pools_of(&db.url(), 4), FAST_RETRY.max(200).cap(ms(200)).timeout(ms(500)));
    let mut random = StdRng::seed_from_u64(seed);
    let transfer = async |id: u64, low: u32, high: u32| {
        let statements = [
            format!("UPDATE accounts SET cents = cents - 7 WHERE id = {low}"),
            format!("UPDATE accounts SET cents = cents + 7 WHERE id = {high}"),
            format!("INSERT INTO deposits VALUES ({id})"),
        ];
        let result = drivers[id as usize % 2].run(policy, &statements.each_ref().map(String::as_str)).await;
        done.increment();
        (id, result)
    };
    let calls =
        stream::iter(0..transfers).map(|id| transfer(id, random.random_range(0..25), random.random_range(25..50)));
    let results: Vec<_> = calls.buffer_unordered(8).collect().await;
    finished.store(true, SeqCst);
    fault_thread.join().unwrap();

    let mut applied = HashMap::<u64, u64>::new();
    db.sql("TABLE deposits").lines().for_each(|id| *applied.entry(id.parse().unwrap()).or_default() += 1);
    for (id, result) in &results {
        let times = applied.get(id).copied().unwrap_or(0);
        let is_expected = if find_commit_unknown(result).is_some() { times <= 1 } else { result.is_ok() && times == 1 };
        assert!(is_expected, "transfer {id} was applied {times} times and gave {result:?}");
    }
    let moved = 7 * applied.len();
    assert_eq!(
        db.sql("SELECT sum(cents), sum(cents - 1000) FILTER (WHERE id >= 25) FROM accounts"),
        format!("50000|{moved}")
    );

    let unknown_commits = results.iter().filter(|(_, result)| find_commit_unknown(result).is_some()).count();
    println!(
        "{transfers} transfers, {} connection faults, {} server faults, {unknown_commits} unknown",
        db.proxy.faults(),
        server_fault_count.get()
    );
    assert!(db.proxy.faults() as u64 > transfers / 20 && (!has_server_faults || server_fault_count.get() >= 3));
    unknown_commits
}

#[tokio::test]
async fn all_faults_cause_no_duplicated_or_lost_transfer() {
    use Fault::*;
    let faults = &[CutBefore, CutAfter, CutBefore, CutAfter, CutDuring, Reset, Orphan, StallBefore, StallAfter];
    // A connection that stalls before its login delays a shutdown by `authentication_timeout`.
    let server = Postgres::start_from_template(&["authentication_timeout = 2s"]);
    run_soak(Database::on(server, SCHEMA), faults, true).await;
}

#[tokio::test]
async fn disconnects_alone_leave_no_commit_status_unknown() {
    assert_eq!(run_soak(Database::new(SCHEMA), &[Fault::CutBefore, Fault::CutAfter, Fault::CutDuring], false).await, 0);
}
