use retry_runtime::{Policy, retry_transient};
use sqlx::{Connection, Executor, PgConnection};
use testbed::Fault;
use tokio_postgres::{Client, GenericClient};

use crate::support::database::{Database, client, deadpool};
use crate::support::{Count, assert_send, ms};

const CONFLICT: &str = "DO $$ BEGIN RAISE SQLSTATE '40001'; END $$";

fn next_statement(calls: &Count) -> &'static str {
    if calls.increment() < 3 { CONFLICT } else { "SELECT 1" }
}

#[retry_transient(base_ms = 1, classify = pg, idempotent)]
async fn on_sqlx(connection: &mut PgConnection, calls: Count) -> sqlx::Result<()> {
    connection.execute(next_statement(&calls)).await.map(drop)
}

#[retry_transient(base_ms = 1, classify = pg, idempotent)]
async fn on_client(client: &Client, calls: &Count) -> anyhow::Result<()> {
    Ok(client.batch_execute(next_statement(calls)).await?)
}

#[retry_transient(base_ms = 1, classify = pg, idempotent)]
async fn on_generic(client: &impl GenericClient, calls: &Count) -> Result<(), tokio_postgres::Error> {
    client.batch_execute(next_statement(calls)).await
}

#[retry_transient(base_ms = 1, classify = pg, idempotent)]
async fn on_object(calls: &Count, client: &deadpool_postgres::Client) -> Result<(), Box<dyn std::error::Error>> {
    Ok(client.batch_execute(next_statement(calls)).await?)
}

#[tokio::test]
async fn conflicts_are_retried_and_a_dead_connection_is_not() {
    let db = Database::new("");
    let mut connection = PgConnection::connect(&db.url()).await.unwrap();
    let (client, object) = (client(&db.url()).await.unwrap(), deadpool(&db.url(), 1).get().await.unwrap());

    for (succeeds, attempts) in [(true, 3), (false, 1)] {
        let calls: [Count; 4] = Default::default();
        let results = [
            assert_send(on_sqlx(&mut connection, calls[0].clone())).await.is_ok(),
            assert_send(on_client(&client, &calls[1])).await.is_ok(),
            on_generic(&client, &calls[2]).await.is_ok(),
            assert_send(on_object(&calls[3], &object)).await.is_ok(),
        ];
        assert_eq!((results, calls.map(|calls| calls.get())), ([succeeds; 4], [attempts; 4]));
        db.proxy.rule(|_| Some(Fault::CutBefore));
    }
    assert_eq!(db.proxy.faults(), 3);
}

#[tokio::test]
async fn first_error_is_returned_inside_a_callers_transaction() {
    let db = Database::new("");
    let mut connection = PgConnection::connect(&db.url()).await.unwrap();
    let (mut tx, calls) = (connection.begin().await.unwrap(), Count::default());
    let error = on_sqlx(&mut tx, calls.clone()).await.unwrap_err();
    assert_eq!((error.as_database_error().unwrap().code().unwrap().as_ref(), calls.get()), ("40001", 2));
}

#[tokio::test(start_paused = true)]
async fn unrelated_types_with_driver_type_names_are_retried() {
    struct Client(Count);
    struct Transaction;
    struct Receiver;

    #[retry_transient(classify = io)]
    async fn get(client: &Client, _: &Transaction, _: &mut Receiver) -> std::io::Result<()> {
        client.0.fail_twice()
    }
    get(&Client(Count::default()), &Transaction, &mut Receiver).await.unwrap();
}

#[tokio::test]
async fn first_error_is_returned_when_a_wrapper_hides_the_transaction() {
    struct Hidden<'c>(tokio_postgres::Transaction<'c>);

    #[retry_transient(classify = pg, idempotent)]
    async fn by_type(hidden: &Hidden<'_>, calls: &Count) -> anyhow::Result<()> {
        Ok(hidden.0.batch_execute(next_statement(calls)).await?)
    }
    /// For an unsupported driver version, only the error's message is available.
    #[retry_transient(classify = pg, idempotent)]
    async fn by_text(hidden: &Hidden<'_>) -> anyhow::Result<()> {
        let deadlock = "DO $$ BEGIN RAISE SQLSTATE '40P01' USING message = 'deadlock detected'; END $$";
        let error = hidden.0.batch_execute(deadlock).await.unwrap_err();
        anyhow::bail!("error returned from database: {}", error.as_db_error().unwrap().message())
    }
    let db = Database::new("");
    let mut client = client(&db.url()).await.unwrap();
    let error = by_type(&Hidden(client.transaction().await.unwrap()), &Count::default()).await.unwrap_err();
    assert_eq!(error.downcast::<tokio_postgres::Error>().unwrap().code().unwrap().code(), "40001");
    let error = by_text(&Hidden(client.transaction().await.unwrap())).await.unwrap_err();
    assert_eq!(error.to_string(), "error returned from database: deadlock detected");
}

#[tokio::test]
async fn unrepresentable_timeout_does_not_retry_on_a_borrowed_connection() {
    #[retry_transient(classify = pg, policy = Policy::new().timeout(ms(1)))]
    async fn slow(client: &Client, calls: &Count) -> std::fmt::Result {
        calls.increment();
        client.batch_execute("SELECT pg_sleep(0.05)").await.map_err(|_| std::fmt::Error)
    }
    let (db, calls) = (Database::new(""), Count::default());
    slow(&client(&db.url()).await.unwrap(), &calls).await.unwrap();
    assert_eq!(calls.get(), 1);
}
