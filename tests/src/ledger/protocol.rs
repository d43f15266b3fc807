//! The statements that a ledger sends, and which query results it trusts.

use futures_util::future::try_join_all;
use retry_runtime::classifiers::pg;
use retry_runtime::{Policy, after_commit};
use sqlx::Executor;
use testbed::{Fault, PgBouncer, Postgres, Proxy, Replicated, Shutdown, contains, free_port};

use super::open_ledger;
use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, KeyedCall};
use crate::support::pools::diesel_deadpool;
use crate::support::{Count, ms, unique_name, wait_until};

/// Opens a ledger on each driver that batches the ledger's statements with its own.
async fn open_ledgers(url: &str) -> Vec<Driver> {
    let mut ledgers = Vec::new();
    for pool in Driver::pools(url).into_iter().chain([Driver::of(diesel_deadpool(url, 1))]) {
        ledgers.push(pool.with_ledger().await.unwrap());
    }
    ledgers
}

#[tokio::test]
async fn success_leaves_no_warning_no_rollback_and_no_open_transaction() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    open_ledger(&db, 1).await.inner().close().await;
    let rollbacks = async || {
        wait_until("the sessions have flushed their statistics", async || {
            db.count_sessions("backend_type = 'client backend'") == 0
        })
        .await;
        db.sql("SELECT xact_rollback FROM pg_stat_database WHERE datname = current_database()")
    };
    let before = (rollbacks().await, db.server.log());
    for (ledger, key) in open_ledgers(&db.url()).await.into_iter().zip(["a", "b", "c"]) {
        ledger.run(Policy::new(), DEPOSIT).await.unwrap();
        ledger
            .run_keyed(KeyedCall { key, request: 0, statements: DEPOSIT, value: 0, hook_count: &Count::default() })
            .await
            .unwrap();
        wait_until("no transaction is open", async || db.count_sessions("state = 'idle in transaction'") == 0).await;
    }
    let after = rollbacks().await;
    let new_log = &db.server.log()[before.1.len()..];
    assert!(!new_log.contains("WARNING") && !new_log.contains("ERROR"), "{new_log}");
    assert_eq!((after, db.proxy.connections()), (before.0, 4));
}

#[tokio::test]
async fn swallowed_error_fails_and_a_failed_ledger_insert_reports_its_own_error() {
    let db = Database::new(CREATE_DEPOSITS);
    let ledgers = open_ledgers(&db.url()).await;
    for ledger in &ledgers {
        let error = ledger.run(Policy::new(), &[DEPOSIT[0], "?SELECT 1 / 0"]).await.unwrap_err();
        assert!(format!("{error:#}").contains("current transaction is aborted"), "{error:#}");
    }
    db.sql("DROP TABLE retry_ledger");
    for (ledger, body) in ledgers.iter().flat_map(|ledger| [(ledger, DEPOSIT), (ledger, &[])]) {
        let error = ledger.run(Policy::new(), body).await.unwrap_err();
        assert!(format!("{error:#}").contains("retry_ledger\" does not exist"), "{error:#}");
    }
    assert_eq!(db.count("deposits"), 0);
}

#[tokio::test]
async fn stale_server_does_not_lose_the_first_attempts_value_and_hooks() {
    assert_stale_server_is_tolerated(false).await;
}

#[tokio::test]
async fn first_attempts_value_and_hooks_survive_a_failed_reconnect() {
    assert_stale_server_is_tolerated(true).await;
}

async fn assert_stale_server_is_tolerated(is_next_login_cut: bool) {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    let ledger = open_ledger(&db, 1).await;
    let stale = db.server.standby();
    stale.promote();

    let (proxy, runs, hook_count) = (&db.proxy, Count::default(), Count::default());
    let call = Policy::new().transaction(&ledger).run(pg, async |tx| {
        let (run, hook_count) = (runs.increment(), hook_count.clone());
        after_commit(async move { (0..run).for_each(|_| _ = hook_count.increment()) });
        tx.execute(DEPOSIT[0]).await?;
        proxy.redirect(stale.port());
        let (mut cut, mut logins) = (Some(Fault::CutAfter), 0);
        proxy.rule(move |message| {
            let is_login = contains(message, "database\0");
            logins += u32::from(is_login);
            // The first login is for the commit status query.
            let is_cut = is_next_login_cut && is_login && logins == 2;
            cut.take_if(|_| contains(message, "COMMIT")).or(is_cut.then_some(Fault::CutBefore))
        });
        sqlx::Result::<u32>::Ok(run)
    });
    let connections = proxy.connections();
    let restore_primary = async {
        wait_until("a connection to the stale server is opened", async || proxy.connections() > connections).await;
        proxy.redirect(db.server.port());
    };
    assert_eq!((tokio::join!(call, restore_primary).0.unwrap(), runs.get(), hook_count.get()), (1, 1, 1));
    let cuts = usize::from(is_next_login_cut);
    assert_eq!((db.count("deposits"), proxy.connections(), proxy.faults()), (1, connections + 3 + cuts, 1 + cuts));
}

#[tokio::test]
async fn row_missing_from_the_synchronous_standby_is_not_trusted() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    let ledger = Driver::of(deadpool(&db.url(), 2)).with_ledger().await.unwrap();
    let standby = db.server.standby();
    standby.set("primary_conninfo", "");
    standby.restart(Shutdown::Fast);
    db.server.set("synchronous_standby_names", "*");
    // Only the body's transaction enables `synchronous_commit`.
    db.server.set("synchronous_commit", "local");
    let body = ["SET LOCAL synchronous_commit = on", DEPOSIT[0]];

    let operator = async {
        let waiting = "wait_event = 'SyncRep'";
        wait_until("COMMIT waits", async || db.count_sessions(waiting) == 1).await;
        db.sql(&format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {waiting}"));
        wait_until("the status query waits for the standby", async || {
            db.count_sessions(&format!("{waiting} AND query = 'END TRANSACTION'")) == 1
        })
        .await;
        // Longer than the timeout of an internal statement. An abandoned status query would show as a second session.
        tokio::time::sleep(ms(6000)).await;
        assert_eq!((db.count("deposits"), db.count_sessions("state = 'active' AND query = 'END TRANSACTION'")), (1, 1));
        db.server.stop(Shutdown::Immediate);
        standby.promote();
        db.proxy.redirect(standby.port());
    };
    tokio::join!(ledger.run(Policy::new(), &body), operator).0.unwrap();
    assert_eq!(standby.sql_in(&db.name, "SELECT count(*) FROM deposits"), "1");
}

#[tokio::test]
async fn commit_on_a_lost_primary_is_resolved_on_its_successor() {
    let mut servers = Replicated::start();
    servers.primary().sql(CREATE_DEPOSITS);
    let proxy = Proxy::to(servers.primary().port());
    let ledger = Driver::of(sqlx_pool(&Postgres::url_at(proxy.port()), 1)).with_ledger().await.unwrap();
    let rows = |server: &Postgres| server.sql("SELECT count(*) FROM deposits");

    proxy.once("COMMIT", Fault::StallAfter);
    let operator = async {
        wait_until("the standby has the row", async || rows(servers.standby()) == "1").await;
        let connections = proxy.connections();
        proxy.redirect(free_port());
        wait_until("two connection attempts have failed", async || proxy.connections() >= connections + 2).await;
        servers.switch_over(&proxy);
    };
    tokio::join!(ledger.run(Policy::new(), DEPOSIT), operator).0.unwrap();
    assert_eq!((rows(servers.primary()), proxy.faults()), ("1".into(), 1));
}

#[tokio::test]
async fn pool_at_the_role_connection_limit_frees_a_connection_for_the_status_query() {
    let (db, role) = (Database::new(CREATE_DEPOSITS), unique_name("role"));
    db.sql(&format!("CREATE ROLE {role} LOGIN CONNECTION LIMIT 3; GRANT ALL ON deposits TO {role}"));
    db.sql(&format!("GRANT ALL ON SCHEMA public TO {role}"));
    let pool = deadpool(&db.url_at(&role, db.proxy.port()), 3);
    let ledger = Driver::of(pool.clone()).with_ledger().await.unwrap();
    drop(try_join_all((0..3).map(|_| pool.get())).await.unwrap());
    db.proxy.once("COMMIT", Fault::Orphan);
    ledger.run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((db.count("deposits"), db.proxy.faults()), (1, 1));
}

#[tokio::test]
async fn disconnect_on_either_side_of_pgbouncer_is_resolved() {
    let db = Database::new(CREATE_DEPOSITS);
    let pooler = PgBouncer::start(db.proxy.port(), &db.name, &["server_login_retry = 0"]);
    let (front, hook_count) = (Proxy::to(pooler.port()), Count::default());
    let url = db.url_at("postgres", front.port());
    for pool in [Driver::of(sqlx_pool(&url, 2)), Driver::of(deadpool(&url, 2))] {
        let ledger = pool.with_ledger().await.unwrap();
        for (proxy, fault) in
            [&front, &db.proxy].into_iter().flat_map(|proxy| [(proxy, Fault::CutAfter), (proxy, Fault::Orphan)])
        {
            let (key, before, mut fault) = (&hook_count.get().to_string(), proxy.faults(), Some(fault));
            proxy.rule(move |message| fault.take_if(|_| contains(message, "COMMIT")));
            for value in [1, 2] {
                assert_eq!(
                    ledger
                        .run_keyed(KeyedCall { key, request: 0, statements: DEPOSIT, value, hook_count: &hook_count })
                        .await
                        .unwrap(),
                    1
                );
            }
            assert_eq!(proxy.faults(), before + 1);
        }
    }
    assert_eq!((db.count("deposits"), hook_count.get()), (8, 8));
}
