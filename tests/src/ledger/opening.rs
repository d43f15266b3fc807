//! Creating the ledger table, and its stored format.

use diesel_async::pooled_connection::AsyncDieselConnectionManager;
use diesel_async::pooled_connection::deadpool::Hook;
use diesel_async::{AsyncPgConnection, SimpleAsyncConnection};
use futures_util::future::try_join_all;
use retry_runtime::driver::Dialect;
use retry_runtime::{Ledger, LedgerOptions, Policy};
use sqlx::postgres::PgPoolOptions;
use sqlx::{Executor, SqlitePool};
use testbed::Fault;

use super::open_ledger;
use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, KeyedCall};
use crate::support::mariadb::Schema;
use crate::support::pools::DieselDeadpool;
use crate::support::{Count, unique_name};

#[tokio::test]
async fn concurrent_opens_create_one_table() {
    let (db, schema) = (Database::new(""), Schema::new(""));
    try_join_all((0..12).map(|_| Ledger::open(deadpool(&db.url(), 1)))).await.unwrap();
    try_join_all((0..12).map(|_| Ledger::open(schema.pool(1)))).await.unwrap();
    assert_eq!(
        [db.sql("SELECT version FROM retry_ledger"), schema.sql("SELECT version FROM retry_ledger")],
        ["1", "1"]
    );
}

#[tokio::test]
async fn unprivileged_role_gets_the_required_ddl_and_grants_in_the_error() {
    let (db, role) = (Database::new(CREATE_DEPOSITS), unique_name("role"));
    db.sql(&format!(
        "CREATE ROLE {role} LOGIN; CREATE SCHEMA \"Billing\"; GRANT USAGE ON SCHEMA \"Billing\" TO {role}; GRANT ALL ON deposits TO {role}"
    ));
    let (pool, options) =
        (sqlx_pool(&db.url_at(&role, db.proxy.port()), 1), LedgerOptions::new().table("Billing.select"));
    let refusal = async || options.clone().open(pool.clone()).await.unwrap_err().to_string();

    let schema = options.schema(Dialect::Postgres).unwrap();
    assert!(refusal().await.ends_with(&schema));
    db.sql(&format!("{schema} GRANT SELECT, INSERT ON \"Billing\".select TO {role}"));
    assert!(refusal().await.contains("needs SELECT, INSERT, UPDATE and DELETE"));
    db.sql(&format!("GRANT UPDATE, DELETE ON \"Billing\".select TO {role}"));

    let ledger = Driver::of(options.open(pool).await.unwrap());
    db.proxy.once("COMMIT", Fault::Orphan);
    ledger.run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((db.count("deposits"), db.proxy.faults()), (1, 1));
}

#[tokio::test]
async fn status_query_uses_the_role_and_search_path_from_the_pool_hook() {
    let (db, role) = (Database::new(CREATE_DEPOSITS), unique_name("role"));
    db.sql(&format!(
        "CREATE ROLE {role}; CREATE ROLE {role}_login LOGIN NOINHERIT IN ROLE {role};
         CREATE SCHEMA hidden AUTHORIZATION {role}; GRANT ALL ON deposits TO {role}"
    ));
    let hook: &str = format!("SET ROLE {role}; SET search_path = hidden, public").leak();
    let url = db.url_at(&format!("{role}_login"), db.proxy.port());
    let sqlx = PgPoolOptions::new()
        .after_connect(move |connection, _| Box::pin(async move { connection.execute(hook).await.map(drop) }));
    let diesel = DieselDeadpool::builder(AsyncDieselConnectionManager::new(&url)).post_create(Hook::async_fn(
        move |connection: &mut AsyncPgConnection, _| {
            Box::pin(async move {
                connection.batch_execute(hook).await.unwrap();
                Ok(())
            })
        },
    ));
    for pool in [Driver::of(sqlx.connect_lazy(&url).unwrap()), Driver::of(diesel.build().unwrap())] {
        let ledger = pool.with_ledger().await.unwrap();
        for fault in [Fault::Orphan, Fault::CutAfter] {
            db.proxy.once("COMMIT", fault);
            ledger.run(Policy::new(), DEPOSIT).await.unwrap();
        }
    }
    assert_eq!((db.count("deposits"), db.proxy.faults()), (4, 4));
}

#[tokio::test]
async fn invalid_name_unrelated_table_and_newer_version_are_rejected() {
    let db = Database::new("CREATE TABLE orders AS SELECT 1 AS id");
    let refusal = async |name: &str| {
        LedgerOptions::new().table(name).open(sqlx_pool(&db.url(), 1)).await.unwrap_err().to_string()
    };
    for name in ["", "a.b.c", "a.", "x\"; DROP TABLE orders; --", "ü", &"a".repeat(56)] {
        assert!(refusal(name).await.contains("letters, digits and underscores"), "{name}");
    }
    assert!(refusal("orders").await.contains("has other columns"));
    open_ledger(&db, 1).await;
    db.sql("UPDATE retry_ledger SET version = 2");
    assert!(refusal("retry_ledger").await.contains("has version 2"));
    assert_eq!(db.sql("TABLE orders"), "1");
}

#[tokio::test]
async fn table_of_version_1_opens_and_gives_its_stored_value() {
    let db = Database::new(include_str!("fixtures/version_1_postgres.sql"));
    let schema = Schema::new(include_str!("fixtures/version_1_mysql.sql"));
    let file = SqlitePool::connect("sqlite::memory:").await.unwrap();
    file.execute(include_str!("fixtures/version_1_sqlite.sql")).await.unwrap();
    let call =
        KeyedCall { key: "fixture", request: 7, statements: &["nonsense"], value: 0, hook_count: &Count::default() };
    for pool in [Driver::of(sqlx_pool(&db.url(), 1)), Driver::of(schema.pool(1)), Driver::of(file)] {
        assert_eq!(pool.with_ledger().await.unwrap().run_keyed(call).await.unwrap(), 1000);
    }
}

#[tokio::test]
async fn table_without_its_version_row_opens_and_resolves_commits() {
    let db = Database::new(&format!("{CREATE_DEPOSITS}; {}", LedgerOptions::new().schema(Dialect::Postgres).unwrap()));
    assert_eq!(db.count("retry_ledger"), 0);
    let ledger = Driver::of(open_ledger(&db, 1).await);
    db.proxy.once("COMMIT", Fault::CutBefore);
    ledger.run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((db.count("deposits"), db.count("retry_ledger WHERE version = 1"), db.proxy.faults()), (1, 1, 1));
}

#[tokio::test]
async fn table_is_not_created_where_a_publication_would_include_it() {
    let db = Database::new("CREATE PUBLICATION everything FOR ALL TABLES");
    let error = anyhow::Error::from(Ledger::open(sqlx_pool(&db.url(), 1)).await.unwrap_err());
    assert!(format!("{error:#}").contains("a publication would include the table"), "{error:#}");
    assert_eq!(db.count("pg_tables WHERE tablename = 'retry_ledger'"), 0);

    db.sql(&LedgerOptions::new().schema(Dialect::Postgres).unwrap());
    open_ledger(&db, 1).await;
}

#[tokio::test]
async fn new_table_does_not_inherit_public_default_privileges() {
    let db = Database::new(
        "CREATE ROLE anon; CREATE ROLE authenticated; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC, anon, authenticated",
    );
    open_ledger(&db, 1).await;
    let privileged_roles = "unnest(ARRAY['anon', 'authenticated']) AS name WHERE has_table_privilege(name, 'retry_ledger', 'SELECT, DELETE')";
    assert_eq!(db.count(privileged_roles), 0);
}

#[test]
fn lazy_ledger_needs_no_runtime_until_its_first_transaction() {
    let db = Database::new(CREATE_DEPOSITS);
    let ledger = Driver::of(Ledger::open_lazy(deadpool(&db.url(), 4)));
    assert_eq!(db.proxy.connections(), 0);

    db.proxy.once("CREATE TABLE", Fault::CutAfter);
    let calls = async { try_join_all((0..8).map(|_| ledger.run(Policy::new(), DEPOSIT))).await };
    tokio::runtime::Runtime::new().unwrap().block_on(calls).unwrap();
    assert_eq!((db.count("deposits"), db.count("retry_ledger"), db.proxy.faults()), (8, 9, 1));
}

#[tokio::test]
async fn lazy_ledger_that_cannot_be_opened_fails_before_the_body_runs() {
    let db = Database::new(&format!("{CREATE_DEPOSITS}; CREATE TABLE retry_ledger (id int)"));
    let ledger = Driver::of(Ledger::open_lazy(sqlx_pool(&db.url(), 1)));
    let error = ledger.run(Policy::new(), DEPOSIT).await.unwrap_err();
    assert!(format!("{error:#}").contains("has other columns") && db.count("deposits") == 0, "{error:#}");

    db.sql("DROP TABLE retry_ledger");
    ledger.run(Policy::new(), DEPOSIT).await.unwrap();
}
