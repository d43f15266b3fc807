//! Conformance tests that a call ends under default options when its session is dead. They need a pool, since a
//! borrowed connection has no second one to check its session from.

use std::time::Duration;

use futures_util::future::join_all;
use retry_runtime::Policy;
use testbed::{Fault, free_port};
use tokio::time::timeout;

use super::ledger::is_commit;
use super::servers::Server;
use super::suite::{CREATE_HOT_ROW, Connect, INCREMENT, set_up};
use crate::support::drivers::{Driver, find_commit_unknown};
use crate::support::wait_until;

const TIME_LIMIT: Duration = Duration::from_secs(45);

/// The cases mostly wait, so they run concurrently.
pub async fn dead_sessions_end_without_a_timeout<S: Server>(connect: impl Connect) {
    let cases = [false, true].map(async |has_ledger| {
        let set_up = async || {
            let (db, driver) = set_up::<S>(CREATE_HOT_ROW, 4, &connect).await;
            (db, if has_ledger { driver.with_ledger().await.unwrap() } else { driver })
        };
        tokio::join!(
            async { orphan_a_body(set_up().await).await },
            async { terminate_a_session_silently(set_up().await).await },
            async { lose_the_server_during_commit(set_up().await).await },
        )
    });
    timeout(TIME_LIMIT, join_all(cases)).await.expect("a call did not end");
}

async fn orphan_a_body((db, driver): (impl Server, Driver)) {
    db.proxy().once("UPDATE hot", Fault::CutDuring);
    // The other calls fill the pool and wait for the orphan's lock. Above READ COMMITTED they also conflict.
    let results = join_all((0..8).map(|_| driver.run(Policy::new().max(12), INCREMENT))).await;
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert_eq!((db.sql("SELECT n FROM hot"), db.proxy().faults()), ("8".into(), 1));
}

async fn terminate_a_session_silently((db, driver): (impl Server, Driver)) {
    db.proxy().once("UPDATE hot", Fault::StallAfter);
    let terminate = async {
        wait_until("the body's statement is sent", async || db.proxy().faults() == 1).await;
        db.terminate_sessions();
    };
    tokio::join!(driver.run(Policy::new(), INCREMENT), terminate).0.unwrap();
    assert_eq!(db.sql("SELECT n FROM hot"), "1");
}

async fn lose_the_server_during_commit((db, driver): (impl Server, Driver)) {
    let mut fault = Some(Fault::StallAfter);
    db.proxy().rule(move |message| fault.take_if(|_| is_commit(message)));
    let disconnect = async {
        wait_until("COMMIT is sent", async || db.proxy().faults() == 1).await;
        db.proxy().redirect(free_port());
        db.proxy().rule(|_| Some(Fault::CutBefore));
    };
    let result = tokio::join!(driver.run(Policy::new().deadline(Duration::from_secs(3)), INCREMENT), disconnect).0;
    assert!(find_commit_unknown(&result).is_some(), "{result:?}");
    assert_eq!(db.sql("SELECT n FROM hot"), "1");
}
