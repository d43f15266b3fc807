//! Ledger hazards specific to MySQL and MariaDB.

use futures_util::future::try_join_all;
use retry_runtime::classifiers::mysql;
use retry_runtime::{Ledger, Policy};
use sea_orm::DatabaseConnection;
use sqlx::mysql::MySqlPoolOptions;
use sqlx::{Connection, Executor, MySqlConnection, MySqlPool};
use testbed::{Fault, MariaDb, MySql, Proxy};
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;

use crate::conformance::suite::count_deposits;
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, KeyedCall};
use crate::support::mariadb::{Schema, SharedServer};
use crate::support::{Count, ms, pools, wait_until};

const LEDGER_COMMIT: &str = "retry_probe; COMMIT";

fn keyed_deposit<'a>(key: &'a str, hook_count: &'a Count) -> KeyedCall<'a> {
    KeyedCall { key, request: 0, statements: DEPOSIT, value: 1, hook_count }
}

/// Applies `setting` globally, so that dedicated connections have it too, and returns a pool through `port`.
fn create_pool_with(server: &MariaDb, setting: &str, port: u16) -> MySqlPool {
    server.sql(&format!("SET GLOBAL {setting}"));
    pools::sqlx(&format!("mysql://root@127.0.0.1:{port}/d"), 4)
}

#[tokio::test]
async fn in_doubt_commits_are_resolved_under_any_server_defaults() {
    let server = MariaDb::start();
    // The settings accumulate.
    for setting in [
        "tx_isolation = 'SERIALIZABLE'",
        "tx_isolation = 'READ-UNCOMMITTED'",
        "sql_mode = 'ANSI,NO_BACKSLASH_ESCAPES,TRADITIONAL,EMPTY_STRING_IS_NULL'",
        "sql_safe_updates = 1",
        "autocommit = 0",
        "completion_type = 'CHAIN'",
    ] {
        for is_orm in [false, true] {
            server.sql(&format!("DROP DATABASE IF EXISTS d; CREATE DATABASE d; USE d; {CREATE_DEPOSITS}"));
            let (proxy, hook_count) = (Proxy::to(server.port()), Count::default());
            let pool = create_pool_with(&server, setting, proxy.port());
            let pool = if is_orm { Driver::of(DatabaseConnection::from(pool)) } else { Driver::of(pool) };
            let ledger = pool.with_ledger().await.unwrap();
            for (key, fault) in [("a", Fault::CutAfter), ("b", Fault::Orphan)] {
                proxy.once(LEDGER_COMMIT, fault);
                ledger.run(Policy::new(), DEPOSIT).await.expect(setting);
                proxy.once(LEDGER_COMMIT, fault);
                try_join_all((0..3).map(|_| ledger.run_keyed(keyed_deposit(key, &hook_count)))).await.expect(setting);
            }
            let rows = server.sql("SELECT count(*) FROM d.deposits");
            assert_eq!((&*rows, hook_count.get(), proxy.faults()), ("4", 2, 4), "{setting}");
        }
    }
}

async fn assert_pruning_commits_without_autocommit<S: SharedServer>(db: Schema<S>) {
    let options = MySqlPoolOptions::new()
        .after_connect(|connection, _| Box::pin(async { connection.execute("SET autocommit = 0").await.map(drop) }));
    let _ledger = Ledger::open(options.connect_lazy(&db.url("root")).unwrap()).await.unwrap();
    db.sql("INSERT INTO retry_ledger (id, attempt, expires_at) VALUES ('old', 1, '2001-01-01')");
    wait_until("the expired row is pruned", async || db.sql("SELECT count(*) FROM retry_ledger") == "1").await;
}

#[tokio::test]
async fn pruning_commits_without_autocommit_on_mariadb() {
    assert_pruning_commits_without_autocommit(Schema::new("")).await;
}

#[tokio::test]
async fn pruning_commits_without_autocommit_on_oracle_mysql() {
    assert_pruning_commits_without_autocommit(Schema::<MySql>::create("")).await;
}

#[tokio::test]
async fn row_missing_from_every_semi_synchronous_replica_is_not_trusted() {
    const WAITING: &str = "SELECT count(*) FROM information_schema.processlist WHERE state LIKE '%semi-sync%'";
    let server = MariaDb::start_with(&["--log-bin=log", "--server-id=1", "--rpl-semi-sync-master-timeout=600000"]);
    server.sql(&format!("CREATE DATABASE d; USE d; {CREATE_DEPOSITS}"));
    for (key, setting) in [("a", "autocommit = 1"), ("b", "autocommit = 0")] {
        let (proxy, hook_count, reply_count) = (Proxy::to(server.port()), Count::default(), Count::default());
        let ledger = Driver::of(create_pool_with(&server, setting, proxy.port())).with_ledger().await.unwrap();
        let waiting = async |count: u32| {
            wait_until("the sessions wait for a replica", async || {
                server.sql(WAITING).parse::<u32>().unwrap() >= count
            })
            .await;
        };
        let call = async || ledger.run_keyed(keyed_deposit(key, &hook_count)).await.map(|_| reply_count.increment());
        // With `AFTER_COMMIT`, the row is visible while its COMMIT waits for a replica.
        server
            .sql("SET GLOBAL rpl_semi_sync_master_enabled = 1, GLOBAL rpl_semi_sync_master_wait_point = AFTER_COMMIT");
        proxy.once(LEDGER_COMMIT, Fault::CutAfter);
        let repeat = async {
            waiting(1).await;
            call().await
        };
        let operator = async {
            // Three sessions wait: the COMMIT, the status query and the duplicate request. None may be treated as
            // unresponsive and resent.
            waiting(3).await;
            tokio::time::sleep(ms(4000)).await;
            assert_eq!((reply_count.get(), &*server.sql(WAITING)), (0, "3"), "{setting}");
            server.sql("SET GLOBAL rpl_semi_sync_master_enabled = 0");
            anyhow::Ok(())
        };
        tokio::try_join!(call(), repeat, operator).unwrap();
        assert_eq!((hook_count.get(), proxy.faults()), (1, 1));
    }
    assert_eq!(server.sql("SELECT count(*) FROM d.deposits"), "2");
}

#[tokio::test]
async fn blocked_commit_is_not_abandoned() {
    let server = MariaDb::start();
    server.sql(&format!("CREATE DATABASE d; USE d; {CREATE_DEPOSITS}"));
    let (proxy, url) = (Proxy::to(server.port()), |port| format!("mysql://root@127.0.0.1:{port}/d"));
    let ledger = Ledger::open(pools::sqlx::<sqlx::MySql>(&url(proxy.port()), 1)).await.unwrap();
    let (backup, has_written) =
        (Mutex::new(MySqlConnection::connect(&url(server.port())).await.unwrap()), Notify::new());
    let call = Policy::new().max(0).transaction(&ledger).run(mysql, async |tx| {
        tx.execute(DEPOSIT[0]).await?;
        backup.lock().await.execute("FLUSH TABLES WITH READ LOCK").await.map(|_| has_written.notify_one())
    });
    let operator = async {
        has_written.notified().await;
        let before = proxy.connections();
        wait_until("the watchdog has checked the session three times", async || proxy.connections() >= before + 3)
            .await;
        backup.lock().await.execute("UNLOCK TABLES").await
    };
    tokio::try_join!(call, operator).unwrap();
    assert_eq!(server.sql("SELECT count(*) FROM d.deposits"), "1");
}

#[tokio::test]
async fn session_id_reused_after_a_crash_is_not_killed() {
    let db = Schema::new(CREATE_DEPOSITS);
    let ledger = Driver::of(db.pool(1)).with_ledger().await.unwrap();
    // Simulates a ledger row from before a restart, whose session ID now belongs to an unrelated session.
    let mut unrelated_session = MySqlConnection::connect(&db.url("root")).await.unwrap();
    let id: u64 = sqlx::query_scalar("SELECT connection_id()").fetch_one(&mut unrelated_session).await.unwrap();
    let backdate = format!("UPDATE retry_ledger SET session = {id}, expires_at = '2001-01-01' WHERE version IS NULL");

    db.proxy.once("SELECT 7", Fault::Orphan);
    ledger.run(Policy::new().max(0), &[&backdate, "SELECT 7"]).await.unwrap_err();
    unrelated_session.ping().await.unwrap();
    assert_eq!(db.proxy.faults(), 1);
}

/// Runs `others` while a call holds the key `k`.
async fn run_while_key_is_held(ledger: &Ledger<MySqlPool>, others: impl Future) {
    let (has_begun, may_end) = (Notify::new(), Notify::new());
    let slow = Policy::new().transaction(ledger).key(("test", "k")).request(0).run(mysql, async |_| {
        has_begun.notify_one();
        may_end.notified().await;
        anyhow::Ok(1_u32)
    });
    let others = async {
        has_begun.notified().await;
        others.await;
        may_end.notify_one();
    };
    tokio::join!(slow, others).0.unwrap();
}

#[tokio::test]
async fn cancelled_duplicate_requests_do_not_exhaust_the_pool_on_oracle_mysql() {
    let (db, hook_count) = (Schema::<MySql>::create(CREATE_DEPOSITS), Count::default());
    let pool = MySqlPoolOptions::new().max_connections(3).acquire_timeout(ms(15_000));
    let ledger = Ledger::open(pool.connect_lazy(&db.url("root")).unwrap()).await.unwrap();
    let driver = Driver::of(ledger.clone());
    run_while_key_is_held(&ledger, async {
        let cancel_call = async |_| {
            timeout(ms(500), driver.run_keyed(keyed_deposit("k", &hook_count)))
                .await
                .err()
                .ok_or("the call finished before the timeout")
        };
        try_join_all((0..2).map(cancel_call)).await.unwrap();
        driver.run(Policy::new().max(0), DEPOSIT).await.unwrap();
    })
    .await;
    assert_eq!((count_deposits(&db), hook_count.get()), (1, 0));
}

#[tokio::test]
async fn duplicate_request_that_takes_over_blocks_no_other_key_on_mariadb() {
    let (db, hook_count) = (Schema::new(CREATE_DEPOSITS), Count::default());
    let ledger = Ledger::open(db.pool(4)).await.unwrap();
    let (driver, has_begun) = (Driver::of(ledger.clone()), Notify::new());
    let failing = Policy::new().transaction(&ledger).key(("test", "k")).request(0).run(mysql, async |tx| {
        has_begun.notify_one();
        tx.execute("DO sleep(0.5); nonsense").await.map(|_| 0_u32)
    });
    let duplicate = async {
        has_begun.notified().await;
        run_while_key_is_held(&ledger, async {
            for key in ["a", "b", "c", "d"] {
                driver.run_keyed(keyed_deposit(key, &hook_count)).await.unwrap();
            }
        })
        .await;
    };
    tokio::join!(failing, duplicate).0.unwrap_err();
    assert_eq!(count_deposits(&db), 4);
}
