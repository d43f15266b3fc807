//! What `Health::is_down` reports, on real servers.

use futures_util::future::join_all;
use retry_runtime::classifiers::pg;
use retry_runtime::{Ledger, Policy, RetryPool};
use sqlx::Executor;
use sqlx::postgres::PgPoolOptions;
use testbed::Shutdown;
use tokio::time::sleep;

use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::{Count, ms, new_health, wait_until};

#[tokio::test]
async fn mixed_calls_all_succeed_through_a_failover_with_a_read_only_period() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    let (standby, health, write_count) = (db.server.standby(), new_health(), Count::default());
    let (policy, drivers) = (Policy::new().ride_out(health), Driver::pools_of(&db.url(), 4));
    let reads = RetryPool::new(sqlx_pool(&db.url(), 4)).with_policy(policy);
    db.server.stop(Shutdown::Immediate);

    let write = async |driver: &Driver| {
        driver.run(policy, DEPOSIT).await.unwrap();
        write_count.increment();
    };
    let read = async |driver: &Driver| {
        while write_count.get() < 2 {
            reads.execute("TABLE deposits").await.unwrap();
            // It is not declared `read_only`, so only the server can tell that it wrote nothing.
            driver.run(policy, &["TABLE deposits"]).await.unwrap();
            sleep(ms(20)).await;
        }
    };
    let fail_over = async {
        wait_until("the outage is detected", async || health.is_down()).await;
        db.proxy.redirect(standby.port());
        sleep(ms(2000)).await;
        for _ in 0..80 {
            assert!(health.is_down(), "a read ended the outage");
            sleep(ms(100)).await;
        }
        standby.promote();
    };
    tokio::join!(join_all(drivers.iter().map(write)), join_all(drivers.iter().map(read)), fail_over);
    assert_eq!((standby.sql_in(&db.name, "SELECT count(*) FROM deposits"), health.is_down()), ("2".into(), false));
}

#[tokio::test]
async fn call_that_is_always_refused_does_not_mark_a_writable_server_down() {
    let (db, health) = (Database::new(CREATE_DEPOSITS), new_health());
    let (policy, [refused, healthy]) = (Policy::new().ride_out(health), Driver::pools(&db.url()));
    let body = ["SET TRANSACTION READ ONLY", DEPOSIT[0]];
    let write = async {
        loop {
            healthy.run(policy, DEPOSIT).await.unwrap();
        }
    };
    tokio::select! {
        result = tokio::time::timeout(ms(20_000), refused.run(policy, &body)) => result.expect("`max` did not apply").unwrap_err(),
        () = write => unreachable!(),
    };
    healthy.run(policy, DEPOSIT).await.unwrap();
    assert!(!health.is_down());
}

#[tokio::test]
async fn saturated_pool_is_no_outage() {
    let (db, health) = (Database::new(CREATE_DEPOSITS), new_health());
    let policy = Policy::new().ride_out(health);
    let sqlx = PgPoolOptions::new().max_connections(1).acquire_timeout(ms(1000)).connect(&db.url()).await.unwrap();
    let deadpool = deadpool(&db.url(), 1);
    let held = (sqlx.acquire().await.unwrap(), deadpool.get().await.unwrap());
    let (drivers, direct) =
        ([Driver::of(sqlx.clone()), Driver::of(deadpool.clone())], policy.retry(pg, || sqlx.execute("SELECT 1")));
    let sample = async move {
        for _ in 0..40 {
            assert!(!health.is_down());
            sleep(ms(100)).await;
        }
        drop(held);
    };
    let writes = join_all(drivers.iter().map(|driver| driver.run(policy.timeout(ms(1500)), DEPOSIT)));
    let (writes, direct, ()) = tokio::join!(writes, direct, sample);
    assert!(direct.is_ok() && writes.iter().all(Result::is_ok), "{direct:?} {writes:?}");
}

#[tokio::test]
async fn error_that_never_reached_the_server_does_not_end_an_outage() {
    let (db, health) = (Database::new(""), new_health());
    let (policy, closed) = (Policy::new().ride_out(health).deadline(ms(1500)), sqlx_pool(&db.url(), 1));
    let ledger = Ledger::open_lazy(deadpool(&db.url(), 1));
    closed.close().await;
    db.proxy.refuse();
    Driver::of(ledger.inner().clone()).run(policy, &[]).await.unwrap_err();
    assert!(health.is_down());

    policy.retry(pg, || closed.execute("SELECT 1")).await.unwrap_err();
    Driver::of(closed).run(policy, &[]).await.unwrap_err();
    policy.transaction(&ledger).key("").request(()).run(pg, async |_| anyhow::Ok(())).await.unwrap_err();
    assert!(health.is_down());
}
