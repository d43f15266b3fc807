//! Servers and poolers that reject some internal statements. A call that the bare driver would commit must succeed.
//!
//! A rejection must abort the real server's transaction, so the proxy rewrites the statement to an invalid one.

use retry_runtime::Policy;
use testbed::replies::postgres_refusal;
use testbed::{Fault, contains};

use super::{CREATE_DEPOSITS, DEPOSIT, Driver, extract_sqlstate, find_commit_unknown};
use crate::support::database::Database;
use crate::support::ms;

#[tokio::test]
async fn standby_serves_a_transaction_that_only_reads() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    let standby = db.server.standby();
    db.proxy.redirect(standby.port());
    for driver in Driver::all(&db).await {
        driver.run(Policy::new(), &["TABLE deposits"]).await.unwrap();
    }
    assert_eq!(db.proxy.connections(), 3);
}

#[tokio::test]
async fn server_with_only_standard_sql_commits_once_and_its_refusals_are_remembered() {
    const UNSUPPORTED: [(&str, &str); 4] = [
        ("AND CHAIN", "AND OTHER"),
        ("SAVEPOINT retry_probe", "SELECT no_savepoint()"),
        ("pg_try_advisory", "no_try_advisory"),
        ("txid_current", "no_such_name"),
    ];
    let db = Database::new(&format!("{CREATE_DEPOSITS}; CREATE SEQUENCE runs"));
    db.proxy.rule(|message| {
        UNSUPPORTED.iter().find(|(text, _)| contains(message, text)).map(|&(text, other)| Fault::Replace(text, other))
    });
    for driver in Driver::all(&db).await {
        driver.run(Policy::new().max(0), &[DEPOSIT[0], "SELECT nextval('runs')"]).await.unwrap();
        // The second refusal confirms the first.
        driver.run(Policy::new().max(0), &[]).await.unwrap();
        let fault_count = db.proxy.faults();
        driver.run(Policy::new().max(0), DEPOSIT).await.unwrap();
        assert_eq!(db.proxy.faults() == fault_count, driver.is_pool());
        assert_eq!(extract_sqlstate(driver.run(Policy::new(), &[DEPOSIT[0], "?SELECT 1 / 0"]).await), "25P02");
    }
    assert_eq!((db.count("deposits"), db.sql("SELECT last_value FROM runs")), (6, "3".into()));
}

#[tokio::test]
async fn pooler_that_refuses_the_set_up_without_aborting_does_not_commit_without_a_ledger_row() {
    for index in 0..2 {
        let db = Database::new(CREATE_DEPOSITS);
        let ledger = Driver::pools(&db.url())[index].with_ledger().await.unwrap();
        let mut lost_reply = Some(Fault::CutAfter);
        db.proxy.rule(move |message| match contains(message, "SET TRANSACTION DEFERRABLE") {
            true if index == 0 => {
                Some(Fault::Answer(postgres_refusal("58000", "multi-statement SET is unsupported", b'I')))
            }
            true => Some(Fault::Replace("SET TRANSACTION DEFERRABLE", "SET TRANSACTION UNSUPPORTS")),
            false => lost_reply.take_if(|_| contains(message, "COMMIT")),
        });
        ledger.run(Policy::new(), DEPOSIT).await.unwrap();
        assert_eq!((db.count("deposits"), db.count("retry_ledger WHERE version IS NULL")), (1, 1));
        assert!(db.proxy.faults() >= 2);
    }
}

#[tokio::test]
async fn server_that_rejects_timeout_settings_commits_without_them() {
    let db = Database::new(CREATE_DEPOSITS);
    db.proxy.replace("SET LOCAL idle", "SET LOCAL nope");
    for driver in Driver::all(&db).await {
        driver.run(Policy::new().max(0).timeout(ms(20_000)), DEPOSIT).await.unwrap();
    }
    assert_eq!((db.count("deposits"), db.proxy.faults(), db.proxy.connections()), (3, 6, 3));
}

#[tokio::test]
async fn commit_status_is_never_queried_on_a_postgres_compatible_server() {
    let db = Database::new(CREATE_DEPOSITS);
    db.sql(&format!(
        "CREATE FUNCTION public.version() RETURNS text LANGUAGE sql AS $$ SELECT 'PostgreSQL 15.2-YB-2025.1' $$;
         ALTER DATABASE {} SET search_path = public, pg_catalog",
        db.name
    ));
    for driver in Driver::pools(&db.url()) {
        driver.run(Policy::new(), DEPOSIT).await.unwrap();
        db.proxy.once("COMMIT", Fault::CutAfter);
        assert_eq!(find_commit_unknown(&driver.run(Policy::new(), DEPOSIT).await).unwrap().xid(), None);
    }
    assert_eq!(db.count("deposits"), 4);
}

#[tokio::test]
async fn commit_status_is_queried_on_aurora_without_a_timeline() {
    let db = Database::new(CREATE_DEPOSITS);
    db.sql(&format!(
        "CREATE FUNCTION aurora_version() RETURNS text LANGUAGE sql AS $$ SELECT '15' $$;
         CREATE FUNCTION public.pg_walfile_name(pg_lsn) RETURNS text LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$;
         ALTER DATABASE {} SET search_path = public, pg_catalog",
        db.name
    ));
    for driver in Driver::pools(&db.url()) {
        db.proxy.once("COMMIT", Fault::CutAfter);
        driver.run(Policy::new(), DEPOSIT).await.unwrap();
    }
    assert_eq!((db.count("deposits"), db.proxy.faults()), (2, 2));
}
