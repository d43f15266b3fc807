//! Transfers on a ledger with default options, under disconnects, orphaned sessions and MariaDB crashes.

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use retry_runtime::Policy;
use testbed::{Fault, MariaDb, Proxy};

use crate::support::drivers::{Driver, find_commit_unknown};
use crate::support::{Count, ms, pools, read_env_setting, wait_until};

const TRANSFERS_PER_FAULT: u32 = 400;

#[tokio::test]
async fn no_transfer_is_duplicated_lost_or_unknown() {
    let (transfers, seed) = (read_env_setting("SOAK_TRANSFERS", 1200) as u32, read_env_setting("SOAK_SEED", 1));
    let mut server = MariaDb::start();
    server.sql(
        "CREATE DATABASE bank; USE bank; CREATE TABLE deposits (id int);
         CREATE TABLE accounts (id int PRIMARY KEY, cents int) SELECT seq AS id, 0 AS cents FROM seq_0_to_49",
    );
    let proxy = Proxy::to(server.port());
    let pool = pools::sqlx::<sqlx::MySql>(&format!("mysql://root@127.0.0.1:{}/bank", proxy.port()), 4);
    let ledger = Driver::of(pool).with_ledger().await.unwrap();
    let mut random = StdRng::seed_from_u64(seed);
    let faults = [Fault::CutBefore, Fault::CutAfter, Fault::Reset, Fault::CutDuring, Fault::Orphan];
    proxy.rule(move |_| random.random_ratio(1, 60).then(|| faults[random.random_range(0..faults.len())]));

    let (done, crashes) = (Count::default(), Count::default());
    let fault_thread = std::thread::spawn({
        let (done, crashes) = (done.clone(), crashes.clone());
        move || {
            for turn in 1..transfers.div_ceil(TRANSFERS_PER_FAULT) {
                while done.get() < turn * TRANSFERS_PER_FAULT - TRANSFERS_PER_FAULT / 2 {
                    std::thread::sleep(ms(5));
                }
                server.crash_and_recover();
                crashes.increment();
            }
            server
        }
    });
    let transfer = async |id: u32| {
        wait_until("the server has crashed", async || crashes.get() >= id / TRANSFERS_PER_FAULT).await;
        let account = if id.is_multiple_of(3) { 0 } else { id % 50 };
        let statements = [
            format!("UPDATE accounts SET cents = cents + 1 WHERE id = {account}"),
            format!("INSERT INTO deposits VALUES ({id})"),
        ];
        let result =
            tokio::time::timeout(ms(45_000), ledger.run(Policy::new(), &statements.each_ref().map(String::as_str)))
                .await;
        done.increment();
        (id, result.expect("a transfer hung"))
    };
    let results: Vec<_> = stream::iter(0..transfers).map(transfer).buffer_unordered(16).collect().await;
    let server = fault_thread.join().unwrap();

    let mut applied = HashMap::<u32, u32>::new();
    server
        .sql("SELECT id FROM bank.deposits")
        .lines()
        .for_each(|id| *applied.entry(id.parse().unwrap()).or_default() += 1);
    for (id, result) in &results {
        let times = applied.get(id).copied().unwrap_or(0);
        assert!(
            find_commit_unknown(result).is_none() && times == u32::from(result.is_ok()),
            "transfer {id}, applied {times} times: {result:?}"
        );
    }
    assert_eq!(server.sql("SELECT sum(cents) FROM bank.accounts"), applied.len().to_string());
    println!(
        "{transfers} transfers, {} connection faults, {} crashes, {} succeeded",
        proxy.faults(),
        crashes.get(),
        applied.len()
    );
    assert!(proxy.faults() as u32 > transfers / 20 && crashes.get() > 0 && applied.len() as u32 > transfers / 2);
}
