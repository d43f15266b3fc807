//! Creating the outbox's table, and its stored format.

use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use retry_runtime::driver::Dialect;
use retry_runtime::{Ledger, Outbox, OutboxOptions};
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Executor, Sqlite};

use super::{Fixture, Inbox, Producer, count_rows, enqueue_many};
use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::drivers::CREATE_DEPOSITS;
use crate::support::mariadb::Schema;
use crate::support::{FAST_RETRY, pools, unique_name};

#[tokio::test]
async fn concurrent_opens_create_one_table() {
    let (db, schema) = (Database::new(""), Schema::new(CREATE_DEPOSITS));
    try_join_all((0..12).map(|_| Outbox::open(deadpool(&db.url(), 1)))).await.unwrap();
    try_join_all((0..12).map(|_| Outbox::open(schema.pool(1)))).await.unwrap();
    let query = "SELECT version FROM retry_outbox";
    assert_eq!([db.sql(query), schema.sql(query)], ["1", "1"]);
}

#[tokio::test]
async fn unprivileged_role_gets_the_required_ddl_and_grants_in_the_error() {
    let (db, role, inbox) = (Database::new(""), unique_name("role"), Inbox::default());
    db.sql(&format!(
        "CREATE ROLE {role}; CREATE ROLE {role}_login LOGIN NOINHERIT IN ROLE {role};
         CREATE SCHEMA \"Billing\"; GRANT USAGE ON SCHEMA \"Billing\" TO {role}"
    ));
    // The worker's own connections skip this hook.
    let hook: &str = format!("SET ROLE {role}; SET search_path = \"Billing\"").leak();
    let pool = PgPoolOptions::new()
        .after_connect(move |connection, _| Box::pin(async move { connection.execute(hook).await.map(drop) }));
    let pool = pool.connect_lazy(&db.url_at(&format!("{role}_login"), db.proxy.port())).unwrap();
    let options = OutboxOptions::new().table("select");
    let refusal = async || options.clone().open(pool.clone()).await.unwrap_err().to_string();

    let schema = options.schema(Dialect::Postgres).unwrap();
    assert!(refusal().await.ends_with(&schema));
    db.sql(&format!("SET search_path = \"Billing\"; {schema}"));
    for (privilege, operation) in [("SELECT", "insert"), ("INSERT", "claim"), ("UPDATE", "delete")] {
        db.sql(&format!("GRANT {privilege} ON \"Billing\".select TO {role}"));
        assert!(
            refusal()
                .await
                .contains(&format!("cannot {operation} rows; its role needs SELECT, INSERT, UPDATE and DELETE"))
        );
    }
    db.sql(&format!("GRANT DELETE ON \"Billing\".select TO {role}"));

    let outbox = Fixture { outbox: options.open(pool.clone()).await.unwrap(), pool };
    enqueue_many(&outbox, 2).await;
    let worker = inbox.create_worker_with(&outbox, |text, _| async move { (text == "0000").ok_or(std::fmt::Error) });
    worker.policy(FAST_RETRY.max(0)).run_until_idle().await;
    assert_eq!((inbox.count(), count_rows(&outbox).await), (2, (0, 1)));
}

#[tokio::test]
async fn other_tables_and_versions_are_refused_unchanged() {
    let db = Database::new("CREATE TABLE outbox (id bigint)");
    let pool = sqlx_pool(&db.url(), 1);
    let refusal = async |name: &str| OutboxOptions::new().table(name).open(pool.clone()).await.unwrap_err().to_string();
    let ledger = Ledger::open(pool.clone()).await.unwrap();
    Outbox::open(ledger).await.unwrap();
    db.sql("UPDATE retry_outbox SET version = 2");
    assert!(refusal("retry_outbox").await.ends_with("has version 2, and this release supports only version 1"));
    assert!(refusal("outbox").await.contains("has other columns"));
    assert!(refusal("retry_ledger").await.starts_with("the outbox could not be opened"));
    assert!(refusal("a; DROP TABLE outbox").await.starts_with("the outbox's table is `name` or `schema.name`"));
    assert_eq!(["outbox", "retry_ledger", "retry_outbox"].map(|table| db.count(table)), [0, 1, 1]);
}

/// Each fixture has a new message, an expired lease, a retry that is due in 2200, and a dead letter.
async fn check_version_1<P: Producer>(pool: P, fixture: &str, dialect: Dialect) {
    assert!(fixture.starts_with(&OutboxOptions::new().schema(dialect).unwrap()));
    let (outbox, inbox) = (Fixture::open(pool).await, Inbox::default());
    let id = |digit: u32| format!("019440a0c40000000000000000000{digit:03}").parse().unwrap();
    assert_eq!(count_rows(&outbox).await, (3, 1));
    let [dead_letter] = &outbox.list_dead_letters(10).await.unwrap()[..] else { panic!("not one dead letter") };
    assert_eq!((dead_letter.id, &*dead_letter.error, dead_letter.attempt_count), (id(4), "declined", 3));
    assert_eq!(dead_letter.created_at, SystemTime::UNIX_EPOCH + Duration::from_secs(1_735_689_600));
    assert!(outbox.retry_dead_letter(id(4)).await.unwrap());

    inbox.create_worker(&outbox).policy(FAST_RETRY).concurrency(1).run_until_idle().await;
    assert_eq!(inbox.list_attempts(), [(id(1), 1), (id(2), 3), (id(4), 1)]);
    assert_eq!(inbox.list_texts(), ["dead", "leased", "new"]);
    let trace_context = inbox.0.lock().unwrap()[0].1.trace_context.clone();
    assert_eq!((trace_context, count_rows(&outbox).await), (Some("00-ab-cd-01".to_owned()), (1, 0)));
}

const MYSQL_FIXTURE: &str = include_str!("fixtures/version_1_mysql.sql");

#[tokio::test]
async fn version_1_opens_whole() {
    let fixture = include_str!("fixtures/version_1_postgres.sql");
    let db = Database::new(fixture);
    check_version_1(sqlx_pool(&db.url(), 1), fixture, Dialect::Postgres).await;

    let schema = Schema::new(MYSQL_FIXTURE);
    check_version_1(schema.pool(1), MYSQL_FIXTURE, Dialect::MySql).await;

    let (fixture, pool) = (include_str!("fixtures/version_1_sqlite.sql"), pools::sqlx::<Sqlite>("sqlite::memory:", 1));
    pool.execute(AssertSqlSafe(fixture)).await.unwrap();
    check_version_1(pool, fixture, Dialect::Sqlite).await;
}

#[tokio::test]
async fn version_1_opens_whole_on_oracle_mysql() {
    let schema = Schema::<testbed::MySql>::create(MYSQL_FIXTURE);
    check_version_1(schema.pool(1), MYSQL_FIXTURE, Dialect::MySql).await;
}
