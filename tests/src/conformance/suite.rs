//! Conformance tests without a ledger. Each takes a function that connects, given a URL and a pool size.

use std::future::poll_fn;
use std::task::Poll;

use futures_util::future::{BoxFuture, join_all, try_join_all};
use retry_runtime::Policy;
use testbed::Fault;

use super::cuts::{DISCONNECT_FAULTS, SELECT_DEPOSIT_IDS, inject_fault_at_each_message};
use super::servers::Server;
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, find_commit_unknown};
use crate::support::{Count, ms, wait_until};

pub trait Connect: AsyncFn(&str, u32) -> Driver {}
impl<F: AsyncFn(&str, u32) -> Driver> Connect for F {}

pub const CREATE_HOT_ROW: &str = "CREATE TABLE hot AS SELECT 0 AS n";
pub const INCREMENT: &[&str] = &["UPDATE hot SET n = n + 1"];

pub(super) async fn set_up<S: Server>(tables: &str, size: u32, connect: impl Connect) -> (S, Driver) {
    let db = S::create_with(tables);
    let driver = connect(&db.url(), size).await;
    (db, driver)
}

pub fn count_deposits(db: &impl Server) -> usize {
    db.sql("SELECT count(*) FROM deposits").parse().unwrap()
}

/// Polls `call` at most `polls` times and drops it. Returns whether it completed.
pub async fn completes_within_polls<T>(polls: u32, mut call: BoxFuture<'_, anyhow::Result<T>>) -> bool {
    let polled = Count::default();
    poll_fn(|cx| match call.as_mut().poll(cx) {
        Poll::Pending if polled.increment() < polls => Poll::Pending,
        poll => Poll::Ready(poll.map(Result::unwrap).is_ready()),
    })
    .await
}

pub async fn conflicts_are_rerun_and_other_errors_roll_back<S: Server>(connect: impl Connect) {
    let (db, driver) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    driver.run(Policy::new(), &[DEPOSIT[0], S::CONFLICT]).await.unwrap();
    driver.run(Policy::new().max(1), &[DEPOSIT[0], S::CONFLICT]).await.unwrap_err();
    driver.run(Policy::new(), &[DEPOSIT[0], "nonsense"]).await.unwrap_err();
    driver.run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((count_deposits(&db), db.proxy().connections()), (2, 1));
}

pub async fn fault_at_any_message_commits_at_most_once<S: Server>(connect: impl Connect) {
    let (db, driver) = set_up::<S>(CREATE_DEPOSITS, 1, &connect).await;
    let is_always_resolved = S::CAN_QUERY_COMMIT_STATUS && driver.is_pool();
    let cuts = if is_always_resolved { DISCONNECT_FAULTS } else { &DISCONNECT_FAULTS[..2] };
    drop(driver);
    db.proxy().cut_all();
    let unknown_commits = inject_fault_at_each_message(
        db.proxy(),
        cuts,
        async || connect(&db.url(), 1).await,
        || db.sql(SELECT_DEPOSIT_IDS),
    )
    .await;
    // Without a status query, each fault at COMMIT gives an unknown status, both with and without retries.
    assert_eq!(unknown_commits, if is_always_resolved { 0 } else { 2 * cuts.len() });
}

pub async fn lost_commit_reply_is_not_replayed<S: Server>(connect: impl Connect) {
    let (db, driver) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    db.proxy().once("COMMIT", Fault::CutAfter);
    let result = driver.run(Policy::new(), DEPOSIT).await;
    let is_expected = if S::CAN_QUERY_COMMIT_STATUS && driver.is_pool() {
        result.is_ok()
    } else {
        find_commit_unknown(&result).is_some()
    };
    assert!(is_expected, "{result:?}");
    assert_eq!((count_deposits(&db), db.proxy().faults()), (1, 1));
}

pub async fn dropped_future_leaves_no_open_transaction<S: Server>(connect: impl Connect) {
    let (db, driver) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    // Delayed replies make the future return `Pending` at every round trip.
    db.proxy().watch(|_| std::thread::sleep(ms(5)));
    for polls in 1.. {
        if completes_within_polls(polls, driver.run(Policy::new(), DEPOSIT)).await {
            assert!(polls > 3, "only {polls} polls were tested");
            break;
        }
        // The next call on this connection must not run inside the dropped call's transaction.
        driver.run(Policy::new(), &["INSERT INTO deposits VALUES (2)"]).await.unwrap();
        assert_eq!(db.sql("SELECT count(*) FROM deposits WHERE id = 2"), polls.to_string());
        wait_until("no transaction is open", async || db.count_open_transactions() == 0).await;
    }
}

pub async fn all_connections_to_a_demoted_primary_are_discarded<S: Server>(connect: impl Connect) {
    let (db, driver) = set_up::<S>(CREATE_DEPOSITS, 5, connect).await;
    // Delayed replies make the calls overlap, so that each acquires its own connection.
    db.proxy().watch(|_| std::thread::sleep(ms(5)));
    let connections = if driver.is_pool() { 5 } else { 1 };
    wait_until("every connection is demoted", async || {
        try_join_all((0..5).map(|_| driver.run(Policy::new(), &[S::DEMOTION]))).await.unwrap();
        db.proxy().connections() == connections
    })
    .await;

    let result = driver.run(Policy::new().max(2), DEPOSIT).await;
    assert_eq!((result.is_ok(), count_deposits(&db)), (driver.is_pool(), driver.is_pool().into()), "{result:?}");
}

pub async fn orphaned_transaction_blocks_no_call<S: Server>(connect: impl Connect) {
    let (db, driver) = set_up::<S>(CREATE_HOT_ROW, 4, connect).await;
    db.proxy().once("COMMIT", Fault::Orphan);
    if !(S::CAN_QUERY_COMMIT_STATUS && driver.is_pool()) {
        assert!(find_commit_unknown(&driver.run(Policy::new(), INCREMENT).await).is_some());
        return assert_eq!(db.sql("SELECT n FROM hot"), "0");
    }
    // The other calls occupy every connection and wait for the orphaned transaction's row lock. Above READ COMMITTED
    // they also conflict with each other.
    let calls = join_all((0..20).map(|_| driver.run(Policy::new().max(12), INCREMENT)));
    let results = tokio::time::timeout(ms(25_000), calls).await.expect("the calls did not finish within 25 s");
    assert!(results.iter().all(Result::is_ok), "{results:?}");

    // The orphaned transaction must also be terminated if its caller's future is dropped.
    db.proxy().once("COMMIT", Fault::StallBefore);
    tokio::select! {
        result = driver.run(Policy::new(), INCREMENT) => panic!("{result:?}"),
        () = wait_until("COMMIT is sent", async || db.proxy().faults() == 2) => {}
    }
    wait_until("the orphaned transaction is terminated", async || db.count_open_transactions() == 0).await;
    assert_eq!(db.sql("SELECT n FROM hot"), "20");
}

pub async fn timeout_recovers_from_an_unresponsive_connection<S: Server>(connect: impl Connect) {
    let (db, mut driver) = set_up::<S>(CREATE_HOT_ROW, 1, &connect).await;
    if driver.keeps_dead_connections() {
        driver = connect(&db.url(), 4).await;
    }
    let mut stalls = vec![("UPDATE", Fault::StallAfter)];
    if S::CAN_QUERY_COMMIT_STATUS && driver.is_pool() {
        stalls.extend([("COMMIT", Fault::StallBefore), ("COMMIT", Fault::StallAfter)]);
    }
    for &(text, fault) in &stalls {
        db.proxy().once(text, fault);
        // On a slow machine a healthy attempt can also time out, so `max` allows spare retries.
        let result = driver.run(Policy::new().timeout(ms(900)).max(10), INCREMENT).await;
        assert_eq!(result.is_ok(), driver.is_pool(), "{result:?}");
    }
    let applied = if driver.is_pool() { stalls.len() } else { 0 };
    assert_eq!((db.sql("SELECT n FROM hot"), db.proxy().faults()), (applied.to_string(), stalls.len()));
}
