use retry_runtime::Verdict;
use testbed::{Fault, PgBouncer};

use super::postgres::{BOTH_DRIVERS, Failure, Session};
use crate::support::database::Database;

fn start_pooler(db: &Database, settings: &[&str]) -> (PgBouncer, String) {
    let pooler = PgBouncer::start(db.proxy.port(), &db.name, settings);
    let url = db.url_at("postgres", pooler.port());
    (pooler, url)
}

impl Failure {
    #[track_caller]
    fn assert_message(self, phrase: &str, expected: Verdict) {
        assert!(format!("{self:?}").contains(phrase), "{self:?}");
        self.assert_verdict("08P01", expected);
    }
}

#[tokio::test]
async fn full_pooler_is_unavailable() {
    let db = Database::new("");
    for sqlx in BOTH_DRIVERS {
        let (_pooler, url) =
            start_pooler(&db, &["default_pool_size = 1", "max_client_conn = 2", "query_wait_timeout = 1"]);
        let (mut holder, mut waiter) =
            (Session::open(sqlx, &url).await.unwrap(), Session::open(sqlx, &url).await.unwrap());
        Session::expect_connect_error(sqlx, &url)
            .await
            .assert_message("no more connections allowed", Verdict::UNAVAILABLE);
        holder.run("BEGIN").await.unwrap();
        waiter.fail("SELECT 1").await.assert_message("query_wait_timeout", Verdict::UNAVAILABLE);
    }
}

#[tokio::test]
async fn pooler_without_a_server_is_unavailable() {
    let db = Database::new("");
    for sqlx in BOTH_DRIVERS {
        let (_unused, unused) = start_pooler(&db, &["client_login_timeout = 0.3"]);
        let (_used, used) = start_pooler(&db, &["query_wait_timeout = 1"]);
        Session::open(sqlx, &used).await.unwrap();
        db.proxy.refuse();
        Session::expect_connect_error(sqlx, &unused).await.assert_message("client_login_timeout", Verdict::UNAVAILABLE);
        // After its first server login, PgBouncer accepts clients, and fails fast once a server login has failed.
        Session::open(sqlx, &used).await.unwrap().fail("SELECT 1").await;
        let mut session = Session::open(sqlx, &used).await.unwrap();
        session.fail("SELECT 1").await.assert_message("server login has been failing", Verdict::UNAVAILABLE);
        db.proxy.accept();
    }
}

#[tokio::test]
async fn query_that_the_pooler_lost_is_interrupted() {
    let db = Database::new("");
    let ((_default_pooler, url), (_timeout_pooler, short_timeout)) =
        (start_pooler(&db, &[]), start_pooler(&db, &["query_timeout = 1"]));
    for sqlx in BOTH_DRIVERS {
        db.proxy.once("faulted", Fault::CutAfter);
        Session::open(sqlx, &url)
            .await
            .unwrap()
            .fail("SELECT 'faulted'")
            .await
            .assert_message("server conn crashed?", Verdict::INTERRUPTED);
        Session::open(sqlx, &short_timeout)
            .await
            .unwrap()
            .fail("SELECT pg_sleep(60)")
            .await
            .assert_message("query timeout", Verdict::INTERRUPTED);
    }
}

#[tokio::test]
async fn client_idle_timeout_is_retryable() {
    let db = Database::new("");
    for (setting, sql, phrase, expected) in [
        ("client_idle_timeout = 1", "", "client_idle_timeout", Verdict::UNAVAILABLE),
        ("idle_transaction_timeout = 1", "BEGIN", "idle transaction timeout", Verdict::INTERRUPTED),
    ] {
        let (_pooler, url) = start_pooler(&db, &[setting]);
        let (client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await.unwrap();
        let (ended, _) = tokio::join!(connection, client.batch_execute(sql));
        Failure::Tokio(ended.unwrap_err()).assert_message(phrase, expected);
    }
}

#[tokio::test]
async fn pooler_authentication_errors_are_permanent() {
    let db = Database::new("");
    let (_pooler, url) = start_pooler(&db, &["auth_type = md5"]);
    for sqlx in BOTH_DRIVERS {
        Session::expect_connect_error(sqlx, &url.replace("postgres@", "postgres:wrong@"))
            .await
            .assert_message("authentication failed", Verdict::PERMANENT);
        let missing = url.replace("postgres@", "postgres:secret@") + "_missing";
        Session::expect_connect_error(sqlx, &missing).await.assert_message("no such database", Verdict::PERMANENT);
    }
}
