//! A missing ledger row shows an abort only in the same table, on a server that would have the row.

use retry_runtime::Policy;
use testbed::{Fault, Postgres, Shutdown};

use crate::conformance::cuts::inject_commit_fault;
use crate::support::database::Database;
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, find_commit_unknown};
use crate::support::{unique_name, wait_until};

/// Loses the reply to a deposit's COMMIT, runs `hide_row`, and returns the reason of the resulting `CommitUnknown`.
async fn get_unknown_reason(db: &Database, ledger: &Driver, hide_row: impl AsyncFnOnce()) -> &'static str {
    let result = inject_commit_fault(&db.proxy, Fault::CutAfter, ledger.run(Policy::new(), DEPOSIT), async || {
        wait_until("the deposit is committed", async || db.count("deposits") == 1).await;
        hide_row().await;
    })
    .await;
    assert_eq!(db.count("deposits"), 1, "{result:?}");
    find_commit_unknown(&result).unwrap_or_else(|| panic!("{result:?}")).why()
}

fn switch_server(db: &Database, server: &Postgres) {
    db.proxy.redirect(server.port());
    db.proxy.cut_all();
}

async fn open_ledger(url: &str) -> Driver {
    let [pool, _] = Driver::pools(url);
    pool.with_ledger().await.unwrap()
}

#[tokio::test]
async fn unlogged_table_is_not_believed_after_a_crash() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    let ledger = open_ledger(&db.url()).await;
    db.sql("ALTER TABLE retry_ledger SET UNLOGGED");
    let reason = get_unknown_reason(&db, &ledger, async || db.server.restart(Shutdown::Immediate)).await;
    assert!(reason.contains("truncated"), "{reason}");
}

#[tokio::test]
async fn copy_of_the_table_is_not_believed() {
    let (db, replica) = (Database::new(CREATE_DEPOSITS), Database::on_dedicated_server(""));
    let ledger = open_ledger(&db.url()).await;
    // A logical replica whose publication omits the ledger has the deposit, and the version row of an earlier dump.
    replica.server.sql(&format!("CREATE DATABASE {}", db.name));
    open_ledger(&db.url_at("postgres", replica.server.port())).await;
    let epoch = db.sql("SELECT call_id FROM retry_ledger");
    replica
        .server
        .sql_in(&db.name, &format!("UPDATE retry_ledger SET call_id = '{epoch}'; {CREATE_DEPOSITS}; {}", DEPOSIT[0]));

    let reason = get_unknown_reason(&db, &ledger, async || switch_server(&db, &replica.server)).await;
    assert!(reason.contains("not replicated"), "{reason}");
    assert_eq!(replica.server.sql_in(&db.name, "SELECT count(*) FROM deposits"), "1");
}

#[tokio::test]
async fn row_that_a_policy_hides_is_not_taken_for_absent() {
    let (db, role) = (Database::new(CREATE_DEPOSITS), unique_name("role"));
    open_ledger(&db.url()).await;
    db.sql(&format!("CREATE ROLE {role} LOGIN; GRANT ALL ON deposits, retry_ledger TO {role}"));
    let ledger = open_ledger(&db.url_at(&role, db.proxy.port())).await;
    let policy = "ALTER TABLE retry_ledger ENABLE ROW LEVEL SECURITY; \
                  CREATE POLICY version_only ON retry_ledger USING (version IS NOT NULL) WITH CHECK (true)";
    let reason = get_unknown_reason(&db, &ledger, async || drop(db.sql(policy))).await;
    assert!(reason.contains("row-level security"), "{reason}");
}

#[tokio::test]
async fn row_is_not_taken_for_absent_after_the_server_clock_jumps() {
    let db = Database::new(CREATE_DEPOSITS);
    db.sql(&format!(
        "CREATE TABLE clock AS SELECT interval '0' AS skew;
         CREATE FUNCTION public.now() RETURNS timestamptz LANGUAGE sql AS 'SELECT pg_catalog.now() + skew FROM clock';
         ALTER DATABASE {} SET search_path = public, pg_catalog",
        db.name
    ));
    let ledger = open_ledger(&db.url()).await;
    let prune = "UPDATE clock SET skew = '1 hour'; DELETE FROM retry_ledger WHERE expires_at < now()";
    let reason = get_unknown_reason(&db, &ledger, async || drop(db.sql(prune))).await;
    assert!(reason.contains("clock"), "{reason}");
}

#[tokio::test]
async fn abort_is_not_believed_where_a_foreign_server_commits_first() {
    let db = Database::new(
        "CREATE TABLE deposits (id int); CREATE FOREIGN DATA WRAPPER wrapper; CREATE SERVER worker FOREIGN DATA WRAPPER wrapper;
         CREATE FOREIGN TABLE shard (id int) SERVER worker",
    );
    let [pool, _] = Driver::pools(&db.url());
    for driver in [pool.with_ledger().await.unwrap(), pool] {
        let result =
            inject_commit_fault(&db.proxy, Fault::CutBefore, driver.run(Policy::new(), DEPOSIT), async || ()).await;
        assert!(find_commit_unknown(&result).is_some_and(|error| error.why().contains("foreign")), "{result:?}");
    }
}

#[tokio::test]
async fn failed_rerun_after_a_stale_server_reported_absent_gives_commit_unknown() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    let ledger = open_ledger(&db.url()).await;
    let stale = db.server.standby();
    stale.promote();
    stale.sql_in(&db.name, "ALTER TABLE deposits ADD CHECK (false)");
    let reason = get_unknown_reason(&db, &ledger, async || switch_server(&db, &stale)).await;
    assert!(reason.contains("stale"), "{reason}");
}
