//! A healthy session is not taken for dead, and recovery leaves a healthy pool alone.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use retry_runtime::Policy;
use testbed::replies::postgres_error;
use testbed::{Fault, contains};
use tokio::time::{sleep, timeout};

use super::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::database::{Database, client};
use crate::support::{ms, wait_until};

/// Injects `fault` at the next message that contains `text`, and refuses every login as a full server does.
fn refuse_logins(db: &Database, text: &'static str, fault: Fault) {
    let (mut fault, refusal) = (Some(fault), postgres_error("FATAL", "53300", "sorry, too many clients already"));
    db.proxy.rule(move |message| match contains(message, "user\0postgres") {
        true => Some(Fault::AnswerAndCut(refusal)),
        false => fault.take_if(|_| contains(message, text)),
    });
}

async fn fill_pool(db: &Database, driver: &Driver, size: usize) {
    wait_until("the pool is full", async || {
        try_join_all((0..size).map(|_| driver.run(Policy::new(), &["SELECT pg_sleep(0.05)"]))).await.unwrap();
        db.count_sessions("true") == size
    })
    .await;
}

#[tokio::test]
async fn commit_that_waits_for_an_idle_peer_outlasts_the_deadline() {
    let cases = [(0, false), (1, false), (0, true), (1, true)].map(async |(index, has_ledger)| {
        let db = Database::new("CREATE TABLE deposits (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)");
        let pool = Driver::pools(&db.url()).into_iter().nth(index).unwrap();
        let driver = if has_ledger { pool.with_ledger().await.unwrap() } else { pool };
        let peer = client(&db.url()).await.unwrap();
        peer.batch_execute(&format!("BEGIN; {}", DEPOSIT[0])).await.unwrap();
        let roll_back = async {
            wait_until("COMMIT waits", async || db.count_sessions("wait_event_type = 'Lock'") == 1).await;
            sleep(Duration::from_secs(9)).await;
            peer.batch_execute("ROLLBACK").await.unwrap();
        };
        tokio::join!(driver.run(Policy::new().max(0).deadline(ms(2000)), DEPOSIT), roll_back).0.unwrap();
        assert_eq!(db.count("deposits"), 1);
    });
    join_all(cases).await;
}

#[tokio::test]
async fn lost_commit_is_resolved_on_an_idle_connection_while_logins_are_refused() {
    for index in 0..2 {
        let db = Database::new(CREATE_DEPOSITS);
        let driver = Driver::pools_of(&db.url(), 4).into_iter().nth(index).unwrap();
        fill_pool(&db, &driver, 4).await;
        refuse_logins(&db, "COMMIT", Fault::CutAfter);
        driver.run(Policy::new(), DEPOSIT).await.unwrap();
        wait_until("only the broken connection is closed", async || db.count_sessions("true") == 3).await;
        assert_eq!((db.count("deposits"), db.proxy.faults()), (1, 1));
    }
}

#[tokio::test]
async fn unanswered_begin_ends_while_logins_are_refused() {
    let cases = [0, 1].map(async |index| {
        let db = Database::new(CREATE_DEPOSITS);
        let driver = Driver::pools(&db.url()).into_iter().nth(index).unwrap();
        fill_pool(&db, &driver, 1).await;
        refuse_logins(&db, ["BEGIN", "START TRANSACTION"][index], Fault::StallBefore);
        let result =
            timeout(ms(50_000), driver.run(Policy::new().max(0), DEPOSIT)).await.expect("the call did not end");
        assert!(result.is_err() && db.proxy.faults() > 1, "{result:?}");
    });
    join_all(cases).await;
}

#[tokio::test]
async fn lost_session_is_noticed_beside_an_aborted_one_and_through_a_standby() {
    let cases = [false, true].map(async |is_standby| {
        let db = Database::on_dedicated_server(CREATE_DEPOSITS);
        let (standby, [driver, _], aborted) =
            (db.server.standby(), Driver::pools(&db.url()), client(&db.url()).await.unwrap());
        aborted.batch_execute("BEGIN; SELECT 1 / 0").await.unwrap_err();
        db.proxy.once("INSERT", Fault::StallAfter);
        let terminate = async {
            let is_waiting = "state = 'idle in transaction' AND query LIKE 'INSERT%'";
            wait_until("the body's statement has run", async || db.count_sessions(is_waiting) == 1).await;
            db.sql(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {is_waiting}"));
            if is_standby {
                db.proxy.redirect(standby.port());
            }
        };
        let call = timeout(ms(90_000), driver.run(Policy::new().max(0), DEPOSIT));
        tokio::join!(call, terminate).0.expect("the call did not end").unwrap_err();
    });
    join_all(cases).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn callers_that_queue_for_longer_than_the_connect_timeout_all_succeed() {
    let db = Database::new("");
    let [_, pool] = Driver::pools_of(&db.url_at("postgres", db.server.port()), 2);
    let pool = std::sync::Arc::new(pool);
    let calls = (0..2000).map(|index| {
        let (pool, statement) = (pool.clone(), if index % 1000 < 2 { "SELECT pg_sleep(6)" } else { "SELECT 1" });
        tokio::spawn(async move { pool.run(Policy::new().max(0), &[statement]).await })
    });
    for result in join_all(calls).await {
        result.unwrap().unwrap();
    }
}

#[test]
fn no_transaction_stays_open_after_block_on_returns() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let db = Database::new(CREATE_DEPOSITS);
    let _context = runtime.enter();
    for driver in Driver::pools(&db.url()) {
        runtime.block_on(driver.run(Policy::new(), DEPOSIT)).unwrap();
        let has_ended = (0..500).any(|_| {
            std::thread::sleep(ms(10));
            db.count_sessions("state <> 'idle'") == 0
        });
        assert!(has_ended, "a session is still in a transaction");
    }
}
