//! Injects a fault at every message of a transaction, from the login to the COMMIT.

use testbed::{Fault, Proxy};
use tokio::sync::oneshot;

use super::ledger::is_commit;
use crate::support::FAST_RETRY;
use crate::support::drivers::{Driver, find_commit_unknown};

/// Asserts that each call is applied at most once, and returns the number of calls with an unknown commit status.
pub async fn inject_fault_at_each_message(
    proxy: &Proxy,
    faults: &[Fault],
    connect: impl AsyncFn() -> Driver,
    read_deposit_ids: impl Fn() -> String,
) -> usize {
    let (mut expected, mut unknown_commits, mut calls) = (Vec::new(), Vec::new(), 0);
    for (&fault, max) in faults.iter().flat_map(|fault| [(fault, 0), (fault, 3)]) {
        for message in 0.. {
            calls += 1;
            let (insert, driver, before) =
                (format!("INSERT INTO deposits VALUES ({calls})"), connect().await, proxy.faults());
            proxy.at(message, fault);
            let result = driver.run(FAST_RETRY.max(max), &["SELECT 1", &insert]).await;
            proxy.rule(|_| None);
            match &result {
                Ok(()) => expected.push(calls.to_string()),
                _ if find_commit_unknown(&result).is_some() => unknown_commits.push(calls.to_string()),
                Err(error) => {
                    assert!(max == 0 || !driver.is_pool(), "{fault:?} at {message}: {error:?}")
                }
            }
            if proxy.faults() == before {
                assert!(message >= 5, "only {message} messages got a fault");
                break;
            }
            // Otherwise this driver's Terminate message would count as a message of the next driver.
            proxy.cut_all();
        }
        proxy.cut_all();
    }
    let deposit_ids = read_deposit_ids();
    let mut applied: Vec<_> = deposit_ids.lines().collect();
    for unknown in &unknown_commits {
        applied.iter().position(|id| id == unknown).map(|once| applied.remove(once));
    }
    assert_eq!(applied, expected);
    unknown_commits.len()
}

/// Runs `call` and injects `fault` at its COMMIT. Blocks every later message until `meanwhile` returns or replaces the
/// proxy's rule.
pub async fn inject_commit_fault<T>(
    proxy: &Proxy,
    fault: Fault,
    call: impl Future<Output = T>,
    meanwhile: impl AsyncFnOnce(),
) -> T {
    let (sender, receiver) = oneshot::channel();
    let mut sender = Some(sender);
    proxy.rule(move |message| match sender.take_if(|_| is_commit(message)) {
        Some(sender) => sender.send(()).ok().and(Some(fault)),
        None => sender.is_none().then_some(Fault::CutBefore),
    });
    let outage = async {
        receiver.await.unwrap();
        meanwhile().await;
        proxy.rule(|_| None);
    };
    tokio::join!(call, outage).0
}

pub const SELECT_DEPOSIT_IDS: &str = "SELECT id FROM deposits ORDER BY id";
pub const DISCONNECT_FAULTS: &[Fault] = &[Fault::CutBefore, Fault::CutAfter, Fault::CutDuring, Fault::Orphan];
