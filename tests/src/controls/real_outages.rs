//! Calls that share a `Health`, on a real server.

use std::sync::Mutex;

use futures_util::future::try_join_all;
use retry_runtime::classifiers::{io, pg};
use retry_runtime::{Failure, Policy, RetryPool, retry_transient};
use sqlx::PgPool;
use testbed::Shutdown;
use tokio::time::sleep;

use crate::support::database::{Database, client, deadpool};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::{Count, ms, new_health, wait_until};

#[tokio::test]
async fn transactions_and_statements_survive_a_restart() {
    let (db, health) = (Database::on_dedicated_server(CREATE_DEPOSITS), new_health());
    let (policy, url) = (Policy::new().ride_out(health), db.url_at("postgres", db.server.port()));
    let (sqlx, deadpool) = (PgPool::connect(&url).await.unwrap(), deadpool(&url, 10));
    let drivers = [Driver::of(sqlx.clone()), Driver::of(deadpool.clone())];
    let (sqlx, deadpool) = (RetryPool::new(sqlx).with_policy(policy), RetryPool::new(deadpool).with_policy(policy));
    db.server.stop(Shutdown::Fast);

    let calls = try_join_all((0..25).map(async |_| {
        let of_sqlx = async { anyhow::Ok(sqlx::query(DEPOSIT[0]).execute(&sqlx).await?) };
        let of_deadpool = async { anyhow::Ok(deadpool.execute(DEPOSIT[0], &[]).await?) };
        tokio::try_join!(drivers[0].run(policy, DEPOSIT), drivers[1].run(policy, DEPOSIT), of_sqlx, of_deadpool)
    }));
    let outage = async {
        wait_until("the health is down", async || health.is_down()).await;
        // Longer than the backoff of `max` retries.
        sleep(ms(1000)).await;
        db.server.resume();
    };
    tokio::join!(calls, outage).0.unwrap();
    assert_eq!((db.count("deposits"), health.is_down()), (100, false));
}

#[tokio::test]
async fn sqlx_does_not_hide_an_outage_behind_its_own_backoff() {
    static REFUSED: Mutex<Vec<bool>> = Mutex::new(Vec::new());
    let record = |failure: &Failure| REFUSED.lock().unwrap().push(failure.code() == Some("ConnectionRefused"));
    let (db, health) = (Database::new(CREATE_DEPOSITS), new_health());
    let policy = Policy::new().ride_out(health).on_retry(record);
    let driver = Driver::of(PgPool::connect_lazy(&db.url()).unwrap());
    db.proxy.refuse();
    let outage = async {
        wait_until("the health is down", async || health.is_down()).await;
        db.proxy.accept();
    };
    tokio::join!(driver.run(policy, DEPOSIT), outage).0.unwrap();
    assert_eq!(REFUSED.lock().unwrap()[..3], [true; 3]);
}

#[tokio::test]
async fn call_inside_a_transaction_neither_waits_nor_updates_health() {
    let (db, health, calls) = (Database::new(""), new_health(), Count::default());
    let policy = Policy::new().ride_out(health);
    policy.deadline(ms(1500)).retry(io, || async { Count::default().fail() }).await.unwrap_err();
    let body = async |_: &mut deadpool_postgres::Transaction<'_>| {
        policy.retry(io, || async { calls.fail_first(1) }).await.unwrap_err();
        policy.retry(io, || async { calls.fail_first(1) }).await?;
        anyhow::Ok(health.is_down())
    };
    assert!(policy.transaction(&deadpool(&db.url(), 1)).run(pg, body).await.unwrap());
    assert_eq!((calls.get(), health.is_down()), (2, false));
}

#[tokio::test]
async fn one_dead_client_is_no_outage() {
    #[retry_transient(classify = pg, policy = policy)]
    async fn ping(client: &tokio_postgres::Client, policy: Policy) -> Result<(), tokio_postgres::Error> {
        client.batch_execute("SELECT 1").await
    }
    let (db, health) = (Database::new(""), new_health());
    let client = client(&db.url()).await.unwrap();
    db.proxy.cut_all();
    for _ in 0..8 {
        ping(&client, Policy::new().ride_out(health)).await.unwrap_err();
        sleep(ms(100)).await;
    }
    assert!(!health.is_down());
}
