//! Internal statements on connections that are unresponsive, and on connections that are only slow.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use retry_runtime::{Policy, RetryPool};
use sqlx::postgres::PgPoolOptions;
use testbed::{Fault, PgBouncer, Proxy, contains, free_port};
use tokio::time::timeout;

use crate::conformance::suite::{CREATE_HOT_ROW, INCREMENT};
use crate::support::database::{Database, bb8, client, deadpool, sqlx_pool};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::mariadb::Schema;
use crate::support::pools::diesel_deadpool;
use crate::support::{Count, unique_name, wait_until};

/// No retries, which would hide a wrongly abandoned statement.
const NO_RETRY: Policy = Policy::new().max(0);

const SLOW_COMMIT: &str = "CREATE TABLE deposits (id int);
    CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_sleep(11); RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON deposits INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION slow()";

/// Runs `test` concurrently for sqlx and deadpool, each with default options and its own database.
async fn run_on_each_pool(schema: &str, test: impl AsyncFn(&Database, &dyn Fn(&str, u32) -> Driver)) {
    let sqlx = |url: &str, size| Driver::of(PgPoolOptions::new().max_connections(size).connect_lazy(url).unwrap());
    let deadpool = |url: &str, size| Driver::of(deadpool(url, size));
    let (first, second) = (Database::new(schema), Database::new(schema));
    tokio::join!(test(&first, &sqlx), test(&second, &deadpool));
}

fn is_begin(message: &[u8]) -> bool {
    contains(message, "BEGIN") || contains(message, "START TRANSACTION")
}

fn is_transaction_id_query(message: &[u8]) -> bool {
    contains(message, "txid_current()")
}

fn count_status_queries(proxy: &Proxy) -> Count {
    let query_count = Count::default();
    let seen = query_count.clone();
    proxy.watch(move |message| _ = contains(message, "txid_status").then(|| seen.increment()));
    query_count
}

/// Makes the connections that `warm_up` uses unresponsive. They are identified by their proxy thread.
async fn stall_connections_used_by(proxy: &Proxy, warm_up: impl Future) {
    let connection_threads = Arc::new(Mutex::new(HashSet::new()));
    let seen = Arc::clone(&connection_threads);
    proxy.watch(move |_| _ = seen.lock().unwrap().insert(thread::current().id()));
    warm_up.await;
    proxy.rule(move |_| {
        connection_threads.lock().unwrap().contains(&thread::current().id()).then_some(Fault::StallBefore)
    });
}

#[tokio::test]
async fn pool_of_unresponsive_connections_recovers() {
    let (first, second) = (Database::new(CREATE_DEPOSITS), Database::new(CREATE_DEPOSITS));
    let sqlx = PgPoolOptions::new().max_connections(6).connect_lazy(&first.url()).unwrap();
    let deadpool = deadpool(&second.url(), 6);
    stall_connections_used_by(&first.proxy, async {
        drop(try_join_all((0..6).map(|_| sqlx.acquire())).await.unwrap());
        wait_until("all connections are idle", async || sqlx.num_idle() == 6).await;
    })
    .await;
    stall_connections_used_by(&second.proxy, try_join_all((0..6).map(|_| deadpool.get()))).await;

    // Unless all idle connections are discarded together, one call would exhaust its retries on them.
    let assert_recovers = async |db: &Database, driver: Driver| {
        driver.run(Policy::new(), DEPOSIT).await.unwrap();
        try_join_all((0..12).map(|_| driver.run(Policy::new(), DEPOSIT))).await.unwrap();
        assert_eq!((db.proxy.faults(), db.count("deposits")), (1, 13));
    };
    tokio::join!(assert_recovers(&first, Driver::of(sqlx)), assert_recovers(&second, Driver::of(deadpool)));
}

#[tokio::test]
async fn unresponsive_internal_statement_before_commit_is_retried_and_applied_once() {
    let cases = [
        (is_begin as fn(&[u8]) -> bool, Fault::StallBefore),
        (is_begin, Fault::StallAfter),
        (is_transaction_id_query, Fault::StallAfter),
    ];
    join_all(cases.map(async |(is_target, fault)| {
        let test = async |db: &Database, driver: Driver| {
            let mut once = Some(fault);
            db.proxy.rule(move |message| once.take_if(|_| is_target(message)));
            driver.run(Policy::new(), DEPOSIT).await.unwrap();
            assert_eq!((db.proxy.faults(), db.count("deposits")), (1, 1), "{fault:?}");
        };
        let db = Database::new(CREATE_DEPOSITS);
        let others = run_on_each_pool(CREATE_DEPOSITS, async |db, pool| test(db, pool(&db.url(), 1)).await);
        tokio::join!(others, test(&db, Driver::of(bb8(&db.url(), 1))));
    }))
    .await;
}

#[tokio::test]
async fn unresponsive_begin_is_retried_on_mariadb() {
    let schema = Schema::new(CREATE_DEPOSITS);
    let mut once = Some(Fault::StallAfter);
    schema.proxy.rule(move |message| once.take_if(|_| is_begin(message)));
    Driver::of(schema.pool(1)).run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((schema.proxy.faults(), schema.sql("SELECT count(*) FROM deposits").as_str()), (1, "1"));
}

#[tokio::test]
async fn unresponsive_begin_is_retried_on_sea_orm() {
    let db = Database::new(CREATE_DEPOSITS);
    db.proxy.once("BEGIN", Fault::StallAfter);
    let driver = Driver::of(sea_orm::DatabaseConnection::from(sqlx_pool(&db.url(), 2)));
    driver.run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((db.proxy.faults(), db.count("deposits")), (1, 1));
}

#[tokio::test]
async fn bb8_recovers_from_an_unresponsive_connection_without_a_checkout_test() {
    let db = Database::new(CREATE_DEPOSITS);
    let manager = bb8_postgres::PostgresConnectionManager::new(db.url().parse().unwrap(), tokio_postgres::NoTls);
    let driver = Driver::of(bb8::Pool::builder().test_on_check_out(false).build_unchecked(manager));
    stall_connections_used_by(&db.proxy, driver.run(Policy::new(), DEPOSIT)).await;
    driver.run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((db.proxy.faults(), db.count("deposits")), (1, 2));
}

#[tokio::test]
async fn unresponsive_internal_statement_of_a_replayed_read_is_retried() {
    join_all(["BEGIN READ ONLY", "txid_current_if_assigned"].map(async |statement| {
        let db = Database::new("");
        // The connection is closed at the `Execute` message, so the client cannot know whether the read ran.
        let (mut cut, mut stall) = (Some(Fault::CutAfter), Some(Fault::StallBefore));
        db.proxy.rule(move |message| {
            cut.take_if(|_| contains(message, "E\0\0\0\x09"))
                .or_else(|| stall.take_if(|_| contains(message, statement)))
        });
        RetryPool::new(deadpool(&db.url(), 1)).query("SELECT 7", &[]).await.unwrap();
        assert_eq!(db.proxy.faults(), 2, "{statement}");
    }))
    .await;
}

#[tokio::test]
async fn unresponsive_login_releases_its_pool_slot() {
    run_on_each_pool(CREATE_DEPOSITS, async |db, pool| {
        let driver = pool(&db.url(), 1);
        db.proxy.at(0, Fault::StallBefore);
        try_join_all((0..3).map(|_| driver.run(Policy::new(), DEPOSIT))).await.unwrap();
        assert_eq!((db.proxy.faults(), db.count("deposits")), (1, 3));
    })
    .await;
}

#[tokio::test]
async fn fully_unresponsive_server_returns_an_error() {
    run_on_each_pool(CREATE_DEPOSITS, async |db, pool| {
        let mut has_begun = false;
        db.proxy.rule(move |message| {
            has_begun |= is_begin(message);
            has_begun.then_some(Fault::StallBefore)
        });
        pool(&db.url(), 1).run(NO_RETRY, DEPOSIT).await.unwrap_err();
        assert_eq!(db.proxy.faults(), 2);
    })
    .await;
}

#[tokio::test]
async fn slow_body_and_the_long_queue_behind_it_succeed() {
    run_on_each_pool(CREATE_DEPOSITS, async |db, pool| {
        let driver = pool(&db.url(), 1);
        let queue = try_join_all((0..20).map(|_| driver.run(NO_RETRY, DEPOSIT)));
        tokio::try_join!(biased; driver.run(NO_RETRY, &["SELECT pg_sleep(11)"]), queue).unwrap();
        // The second connection checks that the slow body's session still exists.
        assert_eq!((db.proxy.connections(), db.count("deposits")), (2, 20));
    })
    .await;
}

#[tokio::test]
async fn unresponsive_commit_is_resolved_while_another_call_waits_for_its_lock() {
    let tests = [Fault::StallBefore, Fault::StallAfter].map(|fault| {
        run_on_each_pool(CREATE_HOT_ROW, async move |db, pool| {
            db.proxy.once("COMMIT", fault);
            let driver = pool(&db.url(), 2);
            try_join_all((0..2).map(|_| driver.run(Policy::new(), INCREMENT))).await.unwrap();
            assert_eq!((db.proxy.faults(), db.sql("SELECT n FROM hot")), (1, "2".into()), "{fault:?}");
        })
    });
    join_all(tests).await;
}

#[tokio::test]
async fn unresponsive_wait_for_the_synchronous_standby_is_repeated() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    let _standby = db.server.standby();
    db.server.set("synchronous_standby_names", "*");
    let (mut cut, mut stall) = (Some(Fault::CutAfter), Some(Fault::StallAfter));
    db.proxy.rule(move |message| {
        cut.take_if(|_| contains(message, "COMMIT")).or_else(|| stall.take_if(|_| contains(message, "lo_create")))
    });
    Driver::of(deadpool(&db.url(), 1)).run(NO_RETRY, DEPOSIT).await.unwrap();
    assert_eq!((db.proxy.faults(), db.count("deposits")), (2, 1));
}

#[tokio::test]
async fn slow_commit_succeeds_even_if_no_second_connection_can_be_made() {
    let tests = [true, false].map(|can_connect| {
        run_on_each_pool(SLOW_COMMIT, async move |db, pool| {
            let driver = pool(&db.url(), 1);
            driver.run(NO_RETRY, &[]).await.unwrap();
            if !can_connect {
                db.proxy.redirect(free_port());
            }
            let query_count = count_status_queries(&db.proxy);
            driver.run(NO_RETRY, DEPOSIT).await.unwrap();
            assert_eq!((query_count.get(), db.count("deposits")), (0, 1));
            assert!(db.proxy.connections() > 1, "the watchdog opened no connection");
        })
    });
    join_all(tests).await;
}

#[tokio::test]
async fn slow_commit_hidden_by_a_role_is_not_treated_as_unresponsive() {
    let (db, role) = (Database::new(SLOW_COMMIT), unique_name("role"));
    db.sql(&format!("CREATE ROLE {role}; GRANT ALL ON deposits TO {role}"));
    let url = format!("{}?options=-c%20role%3D{role}", db.url());
    let query_count = count_status_queries(&db.proxy);
    let drivers = [Driver::of(deadpool(&url, 1)), Driver::of(diesel_deadpool(&url, 1))];
    try_join_all(drivers.iter().map(|driver| driver.run(NO_RETRY, DEPOSIT))).await.unwrap();
    assert_eq!((query_count.get(), db.count("deposits")), (0, 2));
}

#[tokio::test]
async fn internal_statement_on_a_busy_session_is_not_abandoned() {
    let db = Database::new("");
    let pool = deadpool(&db.url(), 1);
    let abandon_a_query = async |tx: &mut deadpool_postgres::Transaction<'_>| {
        timeout(Duration::ZERO, tx.batch_execute("SELECT pg_sleep(6)")).await.unwrap_err();
        anyhow::Ok(())
    };
    NO_RETRY.transaction(&pool).run(retry_runtime::classifiers::pg, abandon_a_query).await.unwrap();
    assert!(db.proxy.connections() > 1, "the watchdog opened no connection");
}

#[tokio::test]
async fn long_queue_at_pgbouncer_succeeds() {
    run_on_each_pool(CREATE_DEPOSITS, async |db, pool| {
        let pooler = PgBouncer::start(db.server.port(), &db.name, &["default_pool_size = 1"]);
        let url = db.url_at("postgres", pooler.port());
        let (lock_holder, driver) = (client(&url).await.unwrap(), pool(&url, 5));
        lock_holder.batch_execute("BEGIN").await.unwrap();
        let holding = async { anyhow::Ok(lock_holder.batch_execute("SELECT pg_sleep(11); COMMIT").await?) };
        let deposit = &["INSERT INTO deposits VALUES (1)", "SELECT pg_sleep(0.2)"];
        tokio::try_join!(holding, try_join_all((0..10).map(|_| driver.run(NO_RETRY, deposit)))).unwrap();
        assert_eq!(db.count("deposits"), 10);
    })
    .await;
}
