//! Every statement of the outbox, on every pool.

use std::io;

use anyhow::Result;
use diesel_async::{AsyncConnection, AsyncPgConnection};
use futures_util::future::BoxFuture;
use retry_runtime::{Marked, MessageId, Outbox, Policy, TransactionSource, Verdict, retry_transient};
use sea_orm::TransactionTrait as _;
use sqlx::{MySql, Postgres, Sqlite};
use tempfile::TempDir;
use testbed::PgBouncer;

use super::{Fixture, Inbox, Note, Producer, RunningWorker, count_rows, enqueue_many};
use crate::conformance::servers::{Serializable, Server};
use crate::support::database::{Bb8, Database, bb8, deadpool};
use crate::support::drivers::{CREATE_DEPOSITS, any_database};
use crate::support::mariadb::Schema;
use crate::support::pools::{self, DieselBb8, DieselDeadpool};
use crate::support::{FAST_RETRY, ms, wait_until};

/// diesel's `tx` is a reference, so its pools are followed by `: *`.
macro_rules! impl_producer {
    ($($pool:ty $(: $dereference:tt)?),*) => {$(
        impl Producer for $pool {
            fn produce<'a>(outbox: &'a Fixture<Self>, texts: &'a [&str]) -> BoxFuture<'a, Result<Vec<MessageId>>> {
                #[retry_transient(classify = any_database, transaction(tx = source))]
                async fn enqueue_and_fail(source: impl TransactionSource<$pool>, outbox: &Outbox<$pool>, text: &str) -> Result<()> {
                    outbox.enqueue(&mut tx, &Note(text.to_owned())).await?;
                    anyhow::bail!("rolled back")
                }

                #[retry_transient(classify = any_database, transaction(tx = outbox.pool))]
                async fn enqueue_all(outbox: &Fixture<$pool>, texts: &[&str]) -> Result<Vec<MessageId>> {
                    let mut ids = Vec::new();
                    for &text in texts {
                        anyhow::ensure!(text != "fail", "rolled back");
                        if text.starts_with('!') {
                            assert_eq!(enqueue_and_fail(&mut $($dereference)? tx, outbox, text).await.unwrap_err().to_string(), "rolled back");
                        } else {
                            ids.push(outbox.enqueue(&mut tx, &Note(text.to_owned())).await?);
                        }
                    }
                    Ok(ids)
                }
                Box::pin(enqueue_all(outbox, texts))
            }
        }
    )*};
}

impl_producer!(
    sqlx::PgPool,
    sqlx::MySqlPool,
    sqlx::SqlitePool,
    sqlx_0_8::PgPool,
    sqlx_0_8::MySqlPool,
    sqlx_0_8::SqlitePool,
    sea_orm::DatabaseConnection,
    sea_orm_1::DatabaseConnection,
    deadpool_postgres::Pool,
    deadpool_postgres_0_14::Pool,
    Bb8,
    DieselDeadpool: *,
    DieselBb8: *
);

/// The pools have one connection, so a worker that kept it would block the producer.
async fn run_every_statement<P: Producer>(pool: P) {
    let (outbox, inbox) = (Fixture::open(pool).await, Inbox::default());
    let (large, hostile) = ("x".repeat(1_000_000), "'); DROP TABLE x; -- \\' \0 \n $1 ? é 😀");
    P::produce(&outbox, &["lost", "fail"]).await.unwrap_err();
    let ids = P::produce(&outbox, &["dead", "!lost", "dead too", hostile, &large]).await.unwrap();
    assert_eq!(count_rows(&outbox).await, (4, 0));

    let worker = inbox.create_worker_with(&outbox, move |text, _| async move {
        if text.starts_with("dead") { Err(io::Error::other(hostile)) } else { Ok(()) }
    });
    worker.policy(FAST_RETRY.max(1)).run_until_idle().await;
    assert!(inbox.list_texts() == [hostile, "dead", "dead", "dead too", "dead too", &large]);
    assert_eq!(count_rows(&outbox).await, (0, 2));
    let mut dead_letters = outbox.list_dead_letters(100).await.unwrap();
    assert_eq!(outbox.list_dead_letters(1).await.unwrap().len(), 1);
    dead_letters.retain(|dead_letter| dead_letter.id == ids[0]);
    let [dead_letter] = &dead_letters[..] else { panic!("{dead_letters:?}") };
    assert_eq!((&*dead_letter.name, &*dead_letter.payload, dead_letter.attempt_count), ("note", "\"dead\"", 2));
    assert_eq!(dead_letter.error, r"'); DROP TABLE x; -- \' \u{0} \n $1 ? \u{e9} \u{1f600}");
    assert!(dead_letter.created_at.elapsed().unwrap() < ms(120_000));

    assert!(outbox.retry_dead_letter(ids[0]).await.unwrap() && outbox.delete_dead_letter(ids[1]).await.unwrap());
    for id in [ids[0], ids[1], "0".repeat(32).parse().unwrap()] {
        assert!(!outbox.retry_dead_letter(id).await.unwrap() && !outbox.delete_dead_letter(id).await.unwrap());
    }

    // The first handler outlasts a renewal.
    let inbox = Inbox::default();
    let worker = inbox.create_worker_with(&outbox, |text, _| async move {
        tokio::time::sleep(ms(if text == "dead" { 600 } else { 0 })).await;
        Ok::<_, Marked>(())
    });
    let worker = RunningWorker::spawn(worker.concurrency(1).lease(super::SHORT_LEASE));
    enqueue_many(&outbox, 50).await;
    wait_until("the table is empty", async || count_rows(&outbox).await == (0, 0)).await;
    worker.stop().await;
    assert_eq!((inbox.count(), inbox.list_attempts()[0]), (51, (ids[0], 1)));
}

macro_rules! test_pools {
    ($($name:ident on $server:ty: |$url:ident| $pool:expr;)*) => {$(
        #[tokio::test]
        async fn $name() {
            let db = <$server>::create_with(CREATE_DEPOSITS);
            let $url = &Server::url(&db);
            run_every_statement($pool).await;
        }
    )*};
}

test_pools! {
    sqlx_postgres on Database: |url| pools::sqlx::<Postgres>(url, 1);
    sqlx_serializable on Serializable: |url| pools::sqlx::<Postgres>(url, 1);
    sqlx_mariadb on Schema: |url| pools::sqlx::<MySql>(url, 1);
    sqlx_oracle_mysql on Schema<testbed::MySql>: |url| pools::sqlx::<MySql>(url, 1);
    sqlx_0_8_postgres on Database: |url| pools::sqlx_0_8::<sqlx_0_8::Postgres>(url, 1);
    sqlx_0_8_mariadb on Schema: |url| pools::sqlx_0_8::<sqlx_0_8::MySql>(url, 1);
    sea_orm_postgres on Database: |url| sea_orm::DatabaseConnection::from(pools::sqlx::<Postgres>(url, 1));
    sea_orm_mariadb on Schema: |url| sea_orm::DatabaseConnection::from(pools::sqlx::<MySql>(url, 1));
    sea_orm_oracle_mysql on Schema<testbed::MySql>: |url| sea_orm::DatabaseConnection::from(pools::sqlx::<MySql>(url, 1));
    sea_orm_1_postgres on Database: |url| sea_orm_1::DatabaseConnection::from(pools::sqlx_0_8::<sqlx_0_8::Postgres>(url, 1));
    sea_orm_1_mariadb on Schema: |url| sea_orm_1::DatabaseConnection::from(pools::sqlx_0_8::<sqlx_0_8::MySql>(url, 1));
    diesel_deadpool on Database: |url| pools::diesel_deadpool(url, 1);
    diesel_bb8 on Database: |url| pools::diesel_bb8(url, 1);
    deadpool_postgres on Database: |url| deadpool(url, 1);
    deadpool_postgres_0_14 on Database: |url| pools::deadpool_0_14(url, 1);
    bb8_postgres on Database: |url| bb8(url, 1);
}

#[tokio::test]
async fn sqlite() {
    let directory = TempDir::new().unwrap();
    let url = |name: &str| format!("sqlite://{}/{name}?mode=rwc", directory.path().display());
    tokio::join!(
        run_every_statement(pools::sqlx::<Sqlite>("sqlite::memory:", 1)),
        run_every_statement(pools::sqlx::<Sqlite>(&url("a"), 4)),
        run_every_statement(pools::sqlx_0_8::<sqlx_0_8::Sqlite>(&url("b"), 1)),
        run_every_statement(sea_orm::DatabaseConnection::from(pools::sqlx::<Sqlite>(&url("c"), 1))),
        run_every_statement(sea_orm_1::DatabaseConnection::from(pools::sqlx_0_8::<sqlx_0_8::Sqlite>(&url("d"), 4))),
    );
}

/// With round robin, consecutive transactions of one client get different backends.
#[tokio::test]
async fn pgbouncer() {
    let db = Database::new("");
    let settings = ["server_round_robin = 1", "min_pool_size = 4"];
    let pgbouncer = PgBouncer::start(db.server.port(), &db.name, &settings);
    let url = db.url_at("postgres", pgbouncer.port());
    run_every_statement(deadpool(&url, 1)).await;
    run_every_statement(pools::sqlx::<Postgres>(&format!("{url}?statement-cache-capacity=0"), 1)).await;
}

#[tokio::test]
async fn mariadb_with_unusual_session_defaults() {
    let server = testbed::MariaDb::start_with(&[
        "--autocommit=0",
        "--completion-type=CHAIN",
        "--transaction-isolation=SERIALIZABLE",
        "--sql-safe-updates",
        "--sql-mode=ANSI,NO_BACKSLASH_ESCAPES,STRICT_ALL_TABLES,ONLY_FULL_GROUP_BY",
    ]);
    server.sql("CREATE DATABASE shop");
    let url = format!("mysql://root@127.0.0.1:{}/shop?charset=latin1&timezone=%2B09:00", server.port());
    run_every_statement(pools::sqlx::<MySql>(&url, 1)).await;
}

#[tokio::test]
async fn enqueue_takes_a_transaction_that_the_driver_began() {
    let db = Database::new("");
    let (url, note) = (&db.url(), |text: &str| Note(text.to_owned()));

    let sqlx = Fixture::open(pools::sqlx::<Postgres>(url, 1)).await;
    for text in ["sqlx", "rolled back"] {
        let mut tx = sqlx.pool.begin().await.unwrap();
        sqlx.enqueue(&mut tx, &note(text)).await.unwrap();
        sqlx.enqueue(&mut *tx, &note(text)).await.unwrap();
        if text == "sqlx" { tx.commit().await.unwrap() } else { tx.rollback().await.unwrap() }
    }
    let closure = Policy::new().transaction(&sqlx.pool);
    closure.run(any_database, async |tx| sqlx.enqueue(tx, &note("closure")).await).await.unwrap();

    let outbox = Fixture::open(deadpool(url, 1)).await;
    let mut client = outbox.pool.get().await.unwrap();
    let tx = client.transaction().await.unwrap();
    outbox.enqueue(&tx, &note("deadpool")).await.unwrap();
    tx.commit().await.unwrap();

    let outbox = Fixture::open(bb8(url, 1)).await;
    let mut client = outbox.pool.get().await.unwrap();
    let tx = client.transaction().await.unwrap();
    outbox.enqueue(&tx, &note("bb8")).await.unwrap();
    tx.commit().await.unwrap();

    let outbox = Fixture::open(sea_orm::DatabaseConnection::from(pools::sqlx::<Postgres>(url, 1))).await;
    let tx = outbox.pool.begin().await.unwrap();
    outbox.enqueue(&tx, &note("sea_orm")).await.unwrap();
    tx.commit().await.unwrap();

    let diesel = Fixture::open(pools::diesel_deadpool(url, 1)).await;
    let mut connection = AsyncPgConnection::establish(url).await.unwrap();
    connection.transaction(async |tx| diesel.enqueue(tx, &note("diesel")).await).await.unwrap();

    let errors: [anyhow::Error; 2] = [
        diesel.enqueue(&mut connection, &note("autocommit")).await.unwrap_err().into(),
        sqlx.enqueue(&mut *sqlx.pool.acquire().await.unwrap(), &note("autocommit")).await.unwrap_err().into(),
    ];
    for error in errors {
        assert!(format!("{error:#}").contains("`enqueue` needs a transaction"), "{error:#}");
        assert_eq!(retry_runtime::classify(error.as_ref(), any_database), Verdict::PERMANENT);
    }
    let inbox = Inbox::default();
    inbox.create_worker(&sqlx).run_until_idle().await;
    assert_eq!(inbox.list_texts(), ["bb8", "closure", "deadpool", "diesel", "sea_orm", "sqlx", "sqlx"]);
}

#[tokio::test]
async fn closure_that_enqueued_in_its_own_transaction_is_not_retried() {
    let outbox = Fixture::open(pools::sqlx::<Sqlite>("sqlite::memory:", 1)).await;
    let attempt = || async {
        let mut tx = outbox.pool.begin().await?;
        outbox.enqueue(&mut tx, &Note("once".to_owned())).await?;
        tx.commit().await?;
        Err::<(), _>(sqlx::Error::Io(crate::support::connection_reset()))
    };
    FAST_RETRY.retry(any_database, attempt).await.unwrap_err();
    assert_eq!(count_rows(&outbox).await, (1, 0));
}
