//! Transfers over HTTP while replies are lost, the bank is killed and its database fails over. `SOAK_TRANSFERS` and
//! `SOAK_SEED` configure the run.

use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;
use std::{env, future, thread};

use futures_util::{StreamExt, stream};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest::{Client, StatusCode};
use retry_runtime::Policy;
use retry_runtime::http::RequestBuilderExt;
use serde_json::json;
use testbed::{Fault, Postgres, Proxy, Replicated, free_port};

/// An outage lasts longer than the default three retries.
const POLICY: Policy = Policy::new().max(100).cap(Duration::from_millis(500));

const CLIENT_COUNT: u64 = 8;

/// Each transfer has its own recipient, so that a doubled transfer cannot hide a lost one.
const FIRST_RECIPIENT: u64 = 1000;
const FIRST_PAYER: u64 = 100;

/// Killed when dropped.
struct Bank(Child);

impl Bank {
    fn start(database: &Proxy, port: u16) -> Self {
        let variables = [("DATABASE_URL", Postgres::url_at(database.port())), ("PORT", port.to_string())];
        Self(Command::new(env!("CARGO_BIN_EXE_bank")).envs(variables).stdout(Stdio::null()).spawn().unwrap())
    }
}

impl Drop for Bank {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn read_setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// Sends every transfer, and returns a description of each one that did not end with 201.
async fn send_transfers(client: &Client, port: u16, transfer_count: u64, finished_count: &AtomicU64) -> Vec<String> {
    let send_transfer = |index: u64| async move {
        let transfer = json!({ "from": FIRST_PAYER + index % CLIENT_COUNT, "to": FIRST_RECIPIENT + index, "cents": 1 });
        let request = client.post(format!("http://127.0.0.1:{port}/transfers")).json(&transfer);
        let result = request.idempotency_key(index).send_with_retry(POLICY).await.map(|response| response.status());
        finished_count.fetch_add(1, SeqCst);
        (!matches!(result, Ok(StatusCode::CREATED))).then(|| format!("transfer {index}: {result:?}"))
    };
    let results = stream::iter(0..transfer_count).map(send_transfer).buffer_unordered(CLIENT_COUNT as usize);
    results.filter_map(future::ready).collect().await
}

#[test]
fn keyed_transfers_are_neither_doubled_nor_lost() {
    let (transfer_count, seed) = (read_setting("SOAK_TRANSFERS", 600), read_setting("SOAK_SEED", 1));
    let (mut database, bank_port) = (Replicated::start(), free_port());
    let (database_proxy, bank_proxy) = (Proxy::to(database.primary().port()), Proxy::to(bank_port));
    let mut bank = Bank::start(&database_proxy, bank_port);

    let (runtime, client) = (tokio::runtime::Runtime::new().unwrap(), Client::builder().no_proxy().build().unwrap());
    let readiness = client.get(format!("http://127.0.0.1:{bank_port}/ready")).send_with_retry(POLICY);
    assert_eq!(runtime.block_on(readiness).unwrap().status(), StatusCode::OK);
    database.primary().sql(&format!(
        "INSERT INTO accounts SELECT {FIRST_PAYER} + generate_series(0, {CLIENT_COUNT} - 1), {transfer_count};
         INSERT INTO accounts SELECT {FIRST_RECIPIENT} + generate_series(0, {transfer_count} - 1), 0"
    ));

    let faults = [Fault::CutAfter, Fault::CutAfter, Fault::CutAnswerAt(20), Fault::CutDuring, Fault::Reset];
    let mut random = StdRng::seed_from_u64(seed);
    bank_proxy.rule(move |_| random.random_ratio(1, 10).then(|| faults[random.random_range(0..faults.len())]));

    let (finished_count, mut kill_count, mut failover_count) = (AtomicU64::new(0), 0, 0);
    let outage_interval = (transfer_count / 20).max(100).min(transfer_count / 5);
    let failures = thread::scope(|scope| {
        let transfers = send_transfers(&client, bank_proxy.port(), transfer_count, &finished_count);
        let clients = scope.spawn(|| runtime.block_on(transfers));
        while !clients.is_finished() {
            let next_outage_at = (kill_count + failover_count + 1) * outage_interval;
            if !(next_outage_at..transfer_count).contains(&finished_count.load(SeqCst)) {
                thread::sleep(Duration::from_millis(2));
            } else if kill_count == failover_count {
                bank.0.kill().and_then(|()| bank.0.wait()).unwrap();
                bank = Bank::start(&database_proxy, bank_port);
                kill_count += 1;
            } else {
                database.fail_over(&database_proxy);
                failover_count += 1;
            }
        }
        clients.join().unwrap()
    });

    let doubled_and_lost = database.primary().sql(&format!(
        "SELECT count(*) FILTER (WHERE cents > 1), count(*) FILTER (WHERE cents < 1) FROM accounts
         WHERE id >= {FIRST_RECIPIENT}"
    ));
    let fault_count = bank_proxy.faults() as u64;
    println!(
        "{transfer_count} transfers, {fault_count} connection faults, {kill_count} kills, {failover_count} failovers"
    );
    assert_eq!((&*doubled_and_lost, failures), ("0|0", Vec::new()));
    assert!(fault_count > transfer_count / 20 && kill_count >= 2 && failover_count >= 2);
}
