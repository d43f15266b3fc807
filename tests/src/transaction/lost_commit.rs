//! Cases in which a commit status query could return a misleading result.

use std::time::Duration;

use retry_runtime::classifiers::pg;
use retry_runtime::{CommitUnknown, PgSession, Policy, classify, retry_transient};
use sqlx::Executor;
use testbed::replies::postgres_error;
use testbed::{Fault, Postgres, Proxy, Shutdown, contains};
use tokio::time::timeout;

use super::{
    CREATE_DEPOSITS, DEPOSIT, Driver, deposit_with_commit_fault, extract_sqlstate, find_commit_unknown,
    wait_for_status_queries,
};
use crate::support::database::{Database, client, sqlx_pool};
use crate::support::{Count, FAST_RETRY, ms, unique_name, wait_until};

const WAIT_FOR_ADVISORY_LOCK: &str = "PERFORM pg_advisory_xact_lock(1)";

/// Returns the schema of `deposits`, with a trigger that runs `action` during COMMIT.
fn schema_with_commit_trigger(action: &str) -> String {
    format!(
        "{CREATE_DEPOSITS}; CREATE FUNCTION late() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {action}; RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER late AFTER INSERT ON deposits INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION late()"
    )
}

#[tokio::test]
async fn transaction_id_reused_after_a_crash_is_not_mistaken_for_the_commit() {
    let db =
        Database::on(Postgres::start_from_template(&["wal_writer_delay = 10s", "autovacuum = off"]), CREATE_DEPOSITS);
    for driver in Driver::pools(&db.url()) {
        db.sql("CHECKPOINT");
        let mut reused = String::new();
        let result = deposit_with_commit_fault(&db, &driver, Fault::Orphan, async || {
            let transaction_id = db.sql("SELECT backend_xid FROM pg_stat_activity WHERE state = 'idle in transaction'");
            db.server.restart(Shutdown::Immediate);
            reused = db.sql("SELECT pg_current_xact_id()");
            assert_eq!(reused, transaction_id, "the id was not reused");
        })
        .await;
        assert_eq!(find_commit_unknown(&result).unwrap().xid().unwrap().to_string(), reused);
        assert_eq!(
            (db.sql(&format!("SELECT pg_xact_status('{reused}')")), db.count("deposits")),
            ("committed".into(), 0)
        );
    }
}

#[tokio::test]
async fn statistics_reset_during_a_slow_commit_does_not_rerun_it() {
    let db = Database::on_dedicated_server(&schema_with_commit_trigger(WAIT_FOR_ADVISORY_LOCK));
    let gate = client(&db.url_at("postgres", db.server.port())).await.unwrap();
    for (done, driver) in Driver::pools(&db.url()).iter().enumerate() {
        gate.batch_execute("BEGIN; SELECT pg_advisory_xact_lock(1)").await.unwrap();
        let result = deposit_with_commit_fault(&db, driver, Fault::CutDuring, async || {
            db.sql("SELECT pg_stat_reset_shared('bgwriter')");
            wait_for_status_queries(&db.proxy, 2).await;
            gate.batch_execute("ROLLBACK").await.unwrap();
        })
        .await;
        assert!(find_commit_unknown(&result).is_some(), "{result:?}");
        assert_eq!(db.count("deposits"), done + 1);
    }
}

#[tokio::test]
async fn commit_that_outlasts_the_timeout_is_waited_for_and_not_rerun() {
    let db = Database::new(&schema_with_commit_trigger(WAIT_FOR_ADVISORY_LOCK));
    let gate = client(&db.url_at("postgres", db.server.port())).await.unwrap();
    for (done, driver) in Driver::pools(&db.url()).iter().enumerate() {
        gate.batch_execute("BEGIN; SELECT pg_advisory_xact_lock(1)").await.unwrap();
        let open = async {
            wait_for_status_queries(&db.proxy, 2).await;
            gate.batch_execute("ROLLBACK").await.unwrap();
        };
        tokio::join!(driver.run(FAST_RETRY.timeout(ms(1000)), DEPOSIT), open).0.unwrap();
        assert_eq!(db.count("deposits"), done + 1);
    }
}

#[tokio::test]
async fn commit_waiting_for_a_standby_is_not_terminated() {
    let db = Database::on_dedicated_server(CREATE_DEPOSITS);
    db.sql("ALTER SYSTEM SET synchronous_standby_names = 'absent'");
    db.server.restart(Shutdown::Fast);
    db.proxy.once("COMMIT", Fault::CutDuring);
    let result = Driver::pools(&db.url())[0].run(FAST_RETRY.deadline(ms(2000)), DEPOSIT).await;
    assert_eq!(find_commit_unknown(&result).unwrap().why(), "the transaction is still in progress");
    assert_eq!(
        db.sql("SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"),
        find_commit_unknown(&result).unwrap().backend_pid().unwrap().to_string()
    );
}

#[tokio::test]
async fn role_that_cannot_query_commit_status_commits_or_gets_commit_unknown() {
    let db = Database::new(CREATE_DEPOSITS);
    db.sql("CREATE ROLE locked LOGIN; GRANT ALL ON deposits TO locked; REVOKE EXECUTE ON FUNCTION pg_control_system FROM public");
    for driver in Driver::pools(&db.url_at("locked", db.proxy.port())) {
        driver.run(FAST_RETRY, DEPOSIT).await.unwrap();
        db.proxy.once("COMMIT", Fault::CutAfter);
        assert_eq!(find_commit_unknown(&driver.run(FAST_RETRY, DEPOSIT).await).unwrap().xid(), None);
    }
    assert_eq!(db.count("deposits"), 4);
}

#[tokio::test]
async fn deferred_constraint_or_trigger_gives_its_own_error_once() {
    for (schema, expected) in [
        ("CREATE TABLE deposits (id int UNIQUE INITIALLY DEFERRED)".to_owned(), "23505"),
        (schema_with_commit_trigger("RAISE 'no'"), "P0001"),
        (schema_with_commit_trigger("PERFORM 1 / 0"), "22012"),
    ] {
        let db = Database::new(&format!("CREATE SEQUENCE runs; {schema}"));
        for driver in Driver::all(&db).await {
            assert_eq!(
                extract_sqlstate(driver.run(FAST_RETRY, &["SELECT nextval('runs')", DEPOSIT[0], DEPOSIT[0]]).await),
                expected
            );
        }
        assert_eq!((db.count("deposits"), db.sql("SELECT last_value FROM runs")), (0, "3".into()));
    }
}

#[tokio::test]
async fn conflict_at_commit_is_rerun() {
    let db = Database::new(&format!(
        "CREATE SEQUENCE n; {}",
        schema_with_commit_trigger("IF nextval('n') % 3 > 0 THEN RAISE SQLSTATE '40001'; END IF")
    ));
    for driver in Driver::all(&db).await {
        driver.run(FAST_RETRY, DEPOSIT).await.unwrap();
    }
    assert_eq!((db.count("deposits"), db.sql("SELECT last_value FROM n")), (3, "9".into()));
}

#[tokio::test]
async fn body_that_only_notifies_is_delivered_once() {
    let db = Database::new("");
    let direct = db.url_at("postgres", db.server.port());
    let listener = PgSession::new(tokio_postgres::connect(&direct, tokio_postgres::NoTls).await.unwrap());
    listener.batch_execute("LISTEN news").await.unwrap();
    for driver in Driver::pools(&db.url()) {
        for fault in [Fault::CutBefore, Fault::CutAfter] {
            db.proxy.once("COMMIT", fault);
            driver.run(FAST_RETRY, &["NOTIFY news, 'once'"]).await.unwrap();
            db.sql("NOTIFY news, 'end'");
            for payload in ["once", "end"] {
                assert_eq!(listener.notification().await.unwrap().payload(), payload);
            }
        }
    }
    assert_eq!(db.proxy.faults(), 4);
}

/// Returns the DDL of a foreign table that reaches `remote`'s deposits through `port`.
fn build_foreign_deposits(remote: &Database, port: u16) -> String {
    format!(
        "CREATE EXTENSION postgres_fdw;
         CREATE SERVER remote FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{port}', dbname '{}');
         CREATE USER MAPPING FOR postgres SERVER remote OPTIONS (user 'postgres');
         CREATE FOREIGN TABLE deposits (id int) SERVER remote",
        remote.name
    )
}

#[tokio::test]
async fn foreign_servers_lost_commit_is_unknown() {
    let remote = Database::new(CREATE_DEPOSITS);
    let db = Database::new(&build_foreign_deposits(&remote, remote.proxy.port()));
    for driver in Driver::all(&db).await {
        remote.proxy.once("COMMIT", Fault::CutAfter);
        let result = driver.run(FAST_RETRY, DEPOSIT).await;
        assert_eq!(
            find_commit_unknown(&result).map(CommitUnknown::why),
            Some("a foreign server may have committed"),
            "{result:?}"
        );
    }
    assert_eq!(remote.count("deposits"), 3);
}

#[tokio::test]
async fn serialization_failure_after_a_foreign_server_committed_is_not_rerun() {
    let (db, remote) = (
        Database::new("CREATE TABLE doctors AS SELECT generate_series(1, 2) AS id, true AS is_on_call"),
        Database::new(CREATE_DEPOSITS),
    );
    db.sql(&build_foreign_deposits(&remote, remote.server.port()));
    let pool = sqlx_pool(&db.url(), 1);
    for (statement, is_unknown) in [("SELECT 1", false), (DEPOSIT[0], true)] {
        let run_count = Count::default();
        let call = Policy::new().transaction(&pool).isolation(retry_runtime::Isolation::Serializable).run(pg, async |tx| {
            tx.execute("SELECT * FROM doctors; UPDATE doctors SET is_on_call = false WHERE id = 1").await?;
            tx.execute(statement).await?;
            // A write skew, which fails this transaction's COMMIT.
            if run_count.increment() <= 2 {
                db.sql("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT * FROM doctors; UPDATE doctors SET is_on_call = false WHERE id = 2; COMMIT");
            }
            anyhow::Ok(())
        });
        let result = call.await;
        assert_eq!(
            (find_commit_unknown(&result).is_some(), remote.count("deposits")),
            (is_unknown, is_unknown.into()),
            "{result:?}"
        );
    }
}

#[tokio::test]
async fn slow_commit_is_awaited_even_if_its_session_is_invisible() {
    let db = Database::new(&schema_with_commit_trigger("PERFORM pg_sleep(1)"));
    db.sql(&format!(
        "ALTER TABLE deposits ADD UNIQUE (id); ALTER DATABASE {0} SET track_activities = off;
         ALTER DATABASE {0} SET default_transaction_isolation = 'repeatable read'",
        db.name
    ));
    let ledger = Driver::pools(&db.url())[0].with_ledger().await.unwrap();
    db.proxy.once("COMMIT", Fault::CutDuring);
    ledger.run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((db.count("deposits"), db.proxy.faults()), (1, 1));
}

#[tokio::test]
async fn commit_status_from_another_cluster_is_never_trusted() {
    let (db, other) = (Database::new(CREATE_DEPOSITS), Postgres::start());
    other.sql(&format!("CREATE DATABASE {}", db.name));
    let driver = &Driver::pools(&db.url())[1];
    driver.run(FAST_RETRY, &[]).await.unwrap();
    db.proxy.redirect(other.port());
    db.proxy.once("COMMIT", Fault::CutAfter);
    let result = driver.run(FAST_RETRY.deadline(ms(300)), DEPOSIT).await;
    assert_eq!(
        find_commit_unknown(&result).unwrap().system_identifier().unwrap().to_string(),
        db.sql("SELECT (pg_control_system()).system_identifier")
    );
    assert_eq!(db.count("deposits"), 1);
}

#[tokio::test]
async fn commit_unknown_is_found_through_any_wrapper_and_never_retried() {
    #[derive(Debug, thiserror::Error)]
    enum AppError {
        #[error(transparent)]
        Postgres(#[from] tokio_postgres::Error),
        #[error(transparent)]
        Unknown(#[from] CommitUnknown),
    }
    #[retry_transient(classify = pg, when = |_| true, idempotent, transaction(tx = client))]
    async fn on_client(client: &mut tokio_postgres::Client) -> Result<(), AppError> {
        Ok(tx.batch_execute(DEPOSIT[0]).await?)
    }
    #[retry_transient(classify = pg, when = |_| true, deadline_ms = 500, transaction(tx = pool))]
    async fn on_sqlx(pool: &sqlx::PgPool, proxy: &Proxy) -> sqlx::Result<()> {
        proxy.rule(|message| (contains(message, "COMMIT") || contains(message, "_status(")).then_some(Fault::CutAfter));
        sqlx::query(DEPOSIT[0]).execute(&mut *tx).await.map(drop)
    }

    let db = Database::new(CREATE_DEPOSITS);
    let mut client = client(&db.url()).await.unwrap();
    let from_sqlx =
        timeout(Duration::from_secs(20), on_sqlx(&sqlx_pool(&db.url(), 1), &db.proxy)).await.unwrap().unwrap_err();
    let errors: [anyhow::Error; 2] = [from_sqlx.into(), on_client(&mut client).await.unwrap_err().into()];
    assert_eq!(db.count("deposits"), 2);
    for error in errors {
        assert!(CommitUnknown::find(error.as_ref()).unwrap().xid().is_some());
        assert!(classify(error.as_ref(), pg).may_have_applied());
        assert!(!classify(anyhow::anyhow!("{error:#}").as_ref(), pg).is_retryable());
        let mut only_once = Some(error);
        Policy::new().retry(pg, || std::future::ready(only_once.take().map_or(Ok(()), Err))).await.unwrap_err();
    }
}

#[tokio::test]
async fn connection_error_is_not_mistaken_for_a_commit_status() {
    let db = Database::new(CREATE_DEPOSITS);
    let refusal = Fault::AnswerAndCut(postgres_error("FATAL", "22023", "invalid value for parameter"));
    for driver in Driver::pools(&db.url()) {
        let result = deposit_with_commit_fault(&db, &driver, Fault::CutAfter, async || {
            let refused = Count::default();
            let counter = refused.clone();
            db.proxy.rule(move |message| contains(message, "user\0").then(|| counter.increment()).and(Some(refusal)));
            wait_until("a login is refused", async || refused.get() > 0).await;
        });
        result.await.unwrap();
    }
    assert_eq!(db.count("deposits"), 2);
}

#[tokio::test]
async fn orphaned_transaction_is_terminated_under_set_role() {
    let (db, role) = (Database::new(CREATE_DEPOSITS), unique_name("role"));
    db.sql(&format!(
        "CREATE ROLE {role}; CREATE ROLE {role}_login LOGIN IN ROLE {role}; ALTER ROLE {role}_login SET role = {role};
         GRANT ALL ON deposits TO {role}"
    ));
    for driver in Driver::pools(&db.url_at(&format!("{role}_login"), db.proxy.port())) {
        db.proxy.once("COMMIT", Fault::Orphan);
        driver.run(Policy::new(), DEPOSIT).await.unwrap();
    }
    assert_eq!((db.count("deposits"), db.proxy.faults()), (2, 2));
}

#[tokio::test]
async fn only_the_status_query_reads_statistics_and_it_runs_in_a_transaction() {
    let db = Database::new(CREATE_DEPOSITS);
    for driver in Driver::pools(&db.url()) {
        let (sender, messages) = std::sync::mpsc::channel();
        db.proxy.rule(move |message| {
            sender.send(String::from_utf8_lossy(message).into_owned()).unwrap();
            contains(message, "COMMIT").then_some(Fault::CutAfter)
        });
        driver.run(Policy::new(), DEPOSIT).await.unwrap();
        db.proxy.rule(|_| None);
        let messages: Vec<_> = messages.iter().collect();
        let first = messages.iter().position(|message| message.contains("pg_stat_get")).unwrap();
        assert!(messages[first].contains("_status(") && messages[first - 2].contains("BEGIN"), "{messages:?}");
    }
}
