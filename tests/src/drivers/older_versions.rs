//! Features other than transactions on the older supported version of each dependency.

use futures_util::TryStreamExt;
use metrics_0_24::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use retry_runtime::classifiers::{io, pg};
use retry_runtime::{Policy, RetryPool};
use sqlx_0_8::{Executor, Postgres, Statement};
use testbed::Fault;

use crate::support::database::Database;
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT};
use crate::support::{Count, FAST_RETRY, pools};

#[tokio::test]
async fn retry_pool_replays_a_read_and_not_a_write() {
    const READ: &str = "SELECT $1::int + 1";
    let db = Database::new(CREATE_DEPOSITS);
    let sqlx = RetryPool::new(pools::sqlx_0_8::<Postgres>(&db.url(), 1));
    let deadpool = RetryPool::new(pools::deadpool_0_14(&db.url(), 1));

    db.proxy.once(READ, Fault::CutAfter);
    let rows: Vec<i32> = sqlx_0_8::query_scalar::<_, i32>(READ).bind(1).fetch(&sqlx).try_collect().await.unwrap();
    let statement = sqlx.prepare(READ).await.unwrap();
    assert_eq!((rows, statement.query_scalar::<i32>().bind(2).fetch_one(&sqlx).await.unwrap()), (vec![2], 3));
    db.proxy.once(READ, Fault::CutAfter);
    assert_eq!(deadpool.query_one(READ, &[&1]).await.unwrap().get::<_, i32>(0), 2);

    db.proxy.once("INSERT", Fault::CutAfter);
    sqlx.execute(DEPOSIT[0]).await.unwrap_err();
    assert_eq!((db.count("deposits"), db.proxy.faults()), (1, 3));
}

#[tokio::test]
async fn sqlx_0_8_recovers_from_a_stale_plan() {
    let db = Database::new(CREATE_DEPOSITS);
    let pool = pools::sqlx_0_8::<Postgres>(&db.url(), 1);
    let (read, retrying) = (|| sqlx_0_8::query("SELECT * FROM deposits"), RetryPool::new(pool.clone()));
    read().execute(&pool).await.unwrap();
    db.sql("ALTER TABLE deposits ADD a int");
    FAST_RETRY.transaction(&pool).run(pg, async |tx| read().execute(&mut **tx).await).await.unwrap();
    db.sql("ALTER TABLE deposits ADD b int");
    read().execute(&retrying).await.unwrap();
    assert_eq!(db.proxy.connections(), 3);
}

#[tokio::test(start_paused = true)]
async fn metrics_0_24_gets_the_counters() {
    #[derive(Default)]
    struct Names(std::sync::Mutex<Vec<String>>);

    impl Recorder for Names {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

        fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
            self.0.lock().unwrap().push(key.name().to_owned());
            Counter::noop()
        }

        fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::noop()
        }

        fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::noop()
        }
    }

    let (names, calls) = (Names::default(), Count::default());
    let _installed = metrics_0_24::set_default_local_recorder(&names);
    Policy::new().retry(io, async || calls.fail_first(1)).await.unwrap();
    assert_eq!(*names.0.lock().unwrap(), ["retry_retries_total", "retry_recoveries_total"]);
}
