//! The reply to COMMIT is lost during a failover.

use retry_runtime::{CommitUnknown, Policy};
use testbed::{Fault, Postgres, Shutdown};

use super::{
    CREATE_DEPOSITS, DEPOSIT, Driver, deposit_with_commit_fault, find_commit_unknown, wait_for_status_queries,
};
use crate::support::database::Database;
use crate::support::wait_until;

fn count_deposits(server: &Postgres, db: &Database) -> String {
    server.sql_in(&db.name, "SELECT count(*) FROM deposits")
}

/// Stops `standby` from replicating further commits.
fn stop_replication(standby: &Postgres) {
    standby.set("primary_conninfo", "");
    standby.restart(Shutdown::Fast);
}

#[tokio::test]
async fn demoted_primary_that_lacks_the_commit_is_not_trusted() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    let successor = db.server.standby();
    db.server.set("default_transaction_read_only", "on");
    successor.promote();
    for restarted in [false, true] {
        for driver in Driver::pools(&db.url()) {
            db.proxy.redirect(successor.port());
            let result = deposit_with_commit_fault(&db, &driver, Fault::CutAfter, async || {
                if restarted {
                    db.server.restart(Shutdown::Fast);
                }
                db.proxy.redirect(db.server.port());
                wait_for_status_queries(&db.proxy, 1).await;
                db.proxy.redirect(successor.port());
            });
            result.await.unwrap();
        }
    }
    assert_eq!(count_deposits(&successor, &db), "4");
}

#[tokio::test]
async fn promoted_standby_that_lacks_the_commit_is_not_trusted() {
    for driver_index in 0..2 {
        let db = Database::on_dedicated_server(CREATE_DEPOSITS);
        let standby = db.server.standby();
        stop_replication(&standby);
        let result =
            deposit_with_commit_fault(&db, &Driver::pools(&db.url())[driver_index], Fault::CutAfter, async || {
                wait_until("the old primary commits", async || db.count("deposits") == 1).await;
                db.server.stop(Shutdown::Immediate);
                db.proxy.redirect(standby.port());
                // Before its promotion, a standby that lacks the commit proves nothing, so the query is repeated.
                wait_for_status_queries(&db.proxy, 2).await;
                standby.promote();
            })
            .await;
        assert_eq!(
            find_commit_unknown(&result).map(CommitUnknown::why),
            Some("another server has taken over, and cannot tell")
        );
        assert_eq!(count_deposits(&standby, &db), "0");
    }
}

#[tokio::test]
async fn restarted_primary_that_lacks_the_commit_is_trusted() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    for driver in Driver::pools(&db.url()) {
        deposit_with_commit_fault(&db, &driver, Fault::Orphan, async || db.server.restart(Shutdown::Fast))
            .await
            .unwrap();
    }
    assert_eq!(db.count("deposits"), 2);
}

#[tokio::test]
async fn commit_succeeds_only_after_the_synchronous_standby_has_it() {
    for (driver_index, standby_returns) in [(0, true), (0, false), (1, true), (1, false)] {
        let db = Database::on_dedicated_server(CREATE_DEPOSITS);
        let standby = db.server.standby();
        let upstream = standby.sql("SHOW primary_conninfo");
        stop_replication(&standby);
        db.server.set("synchronous_standby_names", "*");

        let driver = &Driver::pools(&db.url())[driver_index];
        let operator = async {
            let waiting = "wait_event = 'SyncRep'";
            wait_until("COMMIT waits", async || db.count_sessions(waiting) == 1).await;
            db.sql(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {waiting}"));
            wait_until("the transaction has committed locally", async || db.count("deposits") == 1).await;
            wait_until("the status query waits for the standby", async || {
                db.count_sessions(&format!("{waiting} AND query <> 'COMMIT'")) == 1
            })
            .await;
            if standby_returns {
                standby.sql(&format!("ALTER SYSTEM SET primary_conninfo = $${upstream}$$"));
                standby.sql("SELECT pg_reload_conf()");
            } else {
                db.server.stop(Shutdown::Immediate);
                standby.promote();
                db.proxy.redirect(standby.port());
            }
        };
        let (result, ()) = tokio::join!(driver.run(Policy::new(), DEPOSIT), operator);
        if standby_returns {
            result.unwrap();
            standby.promote();
        } else {
            assert!(find_commit_unknown(&result).is_some(), "{result:?}");
        }
        assert_eq!(count_deposits(&standby, &db), u8::from(standby_returns).to_string());
    }
}
