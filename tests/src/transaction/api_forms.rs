//! The syntactic forms of a transaction, and its interaction with other retried functions.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use retry_runtime::classifiers::pg;
use retry_runtime::{Isolation, Queue, RetryPool, non_idempotent, retry_transient, testing};
use sqlx::{Executor, PgConnection, PgPool, Postgres, Transaction};
use testbed::Fault;

use super::{CREATE_DEPOSITS, DEPOSIT, Driver, extract_sqlstate, find_commit_unknown};
use crate::support::database::{Database, client, deadpool, sqlx_pool};
use crate::support::{Count, FAST_RETRY, assert_send};

#[non_idempotent(transactional)]
async fn credit(tx: &mut Transaction<'_, Postgres>, id: i32) -> sqlx::Result<()> {
    sqlx::query("INSERT INTO deposits VALUES ($1)").bind(id).execute(&mut **tx).await.map(drop)
}

async fn total(executor: impl sqlx::PgExecutor<'_>) -> sqlx::Result<i64> {
    sqlx::query_scalar("SELECT count(*) FROM deposits").fetch_one(executor).await
}

struct Bank {
    pool: Arc<RetryPool<PgPool>>,
    accounts: Queue,
    calls: Count,
    last: String,
}

impl Bank {
    fn new(db: &Database) -> Self {
        Self {
            pool: Arc::new(RetryPool::new(sqlx_pool(&db.url(), 2))),
            accounts: Queue::new(),
            calls: Count::default(),
            last: String::new(),
        }
    }

    #[retry_transient(base_ms = 1, classify = pg, transaction(tx = self.pool, isolation = serializable, queue = self.accounts))]
    async fn deposit(&self, id: i32) -> sqlx::Result<i64> {
        credit(&mut tx, id).await?;
        self.calls.fail_twice()?;
        total(&mut *tx).await
    }

    #[retry_transient(base_ms = 1, classify = pg, transaction(db = &self.pool))]
    async fn deposit_all(&mut self, mut ids: Vec<i32>, note: String) -> anyhow::Result<i64> {
        while let Some(id) = ids.pop() {
            credit(&mut db, id).await?;
        }
        self.last = note;
        self.calls.fail_first(5)?;
        Ok(total(&mut *db).await?)
    }
}

#[async_trait]
trait Deposits {
    async fn boxed(&self, id: i32, note: String) -> anyhow::Result<String>;
}

#[async_trait]
impl Deposits for Bank {
    #[tracing::instrument(skip(self))]
    #[retry_transient(base_ms = 1, classify = pg, transaction(tx = self.pool.inner()))]
    async fn boxed(&self, id: i32, note: String) -> anyhow::Result<String> {
        credit(&mut tx, id).await?;
        self.calls.fail_first(8)?;
        Ok(note)
    }
}

#[tokio::test]
async fn methods_with_helpers_and_owned_arguments_commit_once() {
    let db = Database::new(CREATE_DEPOSITS);
    let mut bank = Bank::new(&db);
    assert_eq!(assert_send(bank.deposit(1)).await.unwrap(), 1);
    assert_eq!(assert_send(bank.deposit_all(vec![2, 3], "n".into())).await.unwrap(), 3);
    assert_eq!(bank.boxed(4, "n".into()).await.unwrap(), bank.last);
    assert_eq!((db.count("deposits"), bank.calls.get()), (4, 9));
}

#[tokio::test]
async fn builder_api_commits_once() {
    let db = Database::new(CREATE_DEPOSITS);
    let (sqlx, deadpool, mut client) =
        (sqlx_pool(&db.url(), 1), deadpool(&db.url(), 1), client(&db.url()).await.unwrap());
    let spawned = tokio::spawn(async move {
        let (calls, queue, id) = (Count::default(), Queue::new(), 7);
        db.proxy.once("COMMIT", Fault::CutAfter);
        let on_sqlx =
            FAST_RETRY.transaction(&sqlx).isolation(Isolation::Serializable).queue(&queue).run(pg, async |tx| {
                credit(tx, id).await?;
                calls.fail_twice()?;
                total(&mut **tx).await
            });
        assert_eq!(on_sqlx.await.unwrap(), 1);
        FAST_RETRY
            .transaction(&deadpool)
            .run(pg, async |tx| anyhow::Ok(tx.execute("INSERT INTO deposits VALUES ($1)", &[&id]).await?))
            .await
            .unwrap();
        FAST_RETRY
            .transaction(&mut client)
            .run(pg, async |tx| anyhow::Ok(tx.batch_execute(DEPOSIT[0]).await?))
            .await
            .unwrap();
        (db.count("deposits"), db.proxy.faults())
    });
    assert_eq!(spawned.await.unwrap(), (3, 1));
}

#[tokio::test]
async fn isolation_and_read_only_reach_the_server() {
    const SHOW: &str =
        "SELECT current_setting('transaction_isolation') || ' ' || current_setting('transaction_read_only')";

    #[retry_transient(classify = pg, transaction(tx = pool, isolation = repeatable_read, read_only))]
    async fn on_sqlx(pool: PgPool, sql: &'static str, calls: &Count) -> anyhow::Result<String> {
        calls.increment();
        Ok(sqlx::query_scalar(sql).fetch_one(&mut *tx).await?)
    }
    #[retry_transient(classify = pg, transaction(tx = pool, isolation = serializable, read_only))]
    async fn on_deadpool(pool: &deadpool_postgres::Pool) -> anyhow::Result<String> {
        Ok(tx.query_one(SHOW, &[]).await?.get(0))
    }
    let db = Database::new(CREATE_DEPOSITS);
    let (pool, calls) = (sqlx_pool(&db.url(), 1), Count::default());
    assert_eq!(on_deadpool(&deadpool(&db.url(), 1)).await.unwrap(), "serializable on");
    db.proxy.once("COMMIT", Fault::CutAfter);
    assert_eq!(on_sqlx(pool.clone(), SHOW, &calls).await.unwrap(), "repeatable read on");
    assert_eq!(extract_sqlstate(on_sqlx(pool, DEPOSIT[0], &calls).await.map(drop)), "25006");
    assert_eq!(calls.get(), 2 + 1);
}

#[tokio::test]
async fn transaction_behind_a_helper_stops_the_retry_around_it() {
    async fn helper(bank: &Bank) -> sqlx::Result<i64> {
        bank.deposit(1).await
    }
    #[retry_transient(base_ms = 1, classify = pg)]
    async fn checkout(bank: &Bank) -> sqlx::Result<()> {
        helper(bank).await?;
        Ok(Count::default().fail()?)
    }
    #[retry_transient(base_ms = 1, classify = pg, transaction(tx = bank.pool, queue = bank.accounts))]
    async fn nested(bank: &Bank) -> sqlx::Result<()> {
        credit(&mut tx, 9).await?;
        helper(bank).await?;
        Ok(Count::default().fail()?)
    }
    let db = Database::new(CREATE_DEPOSITS);
    let bank = Bank::new(&db);
    checkout(&bank).await.unwrap_err();
    assert!(nested(&bank).await.unwrap_err().to_string().contains("inside another's body"));
    assert_eq!(db.sql("TABLE deposits"), "1");
}

#[tokio::test]
async fn hidden_side_effect_in_the_body_is_not_rerun() {
    #[non_idempotent]
    fn mail(mails: &Count) {
        mails.increment();
    }
    let (db, mails) = (Database::new(CREATE_DEPOSITS), Count::default());
    db.proxy.once("COMMIT", Fault::CutBefore);
    let pool = sqlx_pool(&db.url(), 1);
    let result = FAST_RETRY.transaction(&pool).run(pg, async |tx| credit(tx, 1).await.map(|()| mail(&mails))).await;
    assert!(result.is_err());
    assert_eq!((mails.get(), db.count("deposits")), (1, 0));
}

#[tokio::test]
async fn side_effect_while_creating_the_body_future_is_not_rerun() {
    #[non_idempotent]
    fn mail(mails: &Count) {
        mails.increment();
    }
    let (db, mails) = (Database::new(""), Count::default());
    let body = |_: &mut Transaction<'_, Postgres>| {
        mail(&mails);
        async { Count::default().fail().map_err(sqlx::Error::Io) }
    };
    FAST_RETRY.transaction(&sqlx_pool(&db.url(), 1)).run(pg, body).await.unwrap_err();
    assert_eq!(mails.get(), 1);
}

#[tokio::test]
async fn retried_functions_in_the_body_make_one_attempt_each() {
    #[retry_transient(classify = pg)]
    async fn read(_: &mut PgConnection, calls: &Count) -> io::Result<()> {
        calls.fail()
    }
    #[retry_transient(classify = io)]
    async fn fetch(calls: &Count) -> io::Result<()> {
        calls.fail()
    }
    #[retry_transient(base_ms = 1, classify = pg, transaction(tx = pool))]
    async fn outer(pool: &PgPool, calls: &Count) -> sqlx::Result<()> {
        Ok(read(&mut tx, calls).await.or(fetch(calls).await)?)
    }
    let (db, calls) = (Database::new(""), Count::default());
    outer(&sqlx_pool(&db.url(), 1), &calls).await.unwrap_err();
    assert_eq!(calls.get(), 2 * 4);
}

#[tokio::test]
async fn replayed_exposes_hidden_inserts_and_passes_upserts_and_transactions() {
    #[retry_transient(classify = pg, read_only)]
    async fn through_a_helper(pool: &PgPool, sql: &'static str) -> sqlx::Result<()> {
        pool.execute(sql).await.map(drop)
    }
    let db = Database::new(&format!(
        "{CREATE_DEPOSITS}; CREATE TABLE users (id int PRIMARY KEY); CREATE TABLE audited AS SELECT 1 AS id;
         CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO deposits VALUES (2); RETURN NULL; END';
         CREATE TRIGGER audit AFTER UPDATE ON audited EXECUTE FUNCTION audit()"
    ));
    let bank = Bank::new(&db);
    for sql in [DEPOSIT[0], "UPDATE audited SET id = 1", "INSERT INTO users VALUES (1) ON CONFLICT DO NOTHING"] {
        testing::replayed(through_a_helper(bank.pool.inner(), sql)).await.unwrap();
    }
    testing::replayed(bank.deposit(3)).await.unwrap();
    assert_eq!(bank.calls.get(), 2 + 2);
    testing::replayed(bank.pool.execute("INSERT INTO deposits VALUES (4)")).await.unwrap();
    testing::replayed(bank.pool.idempotent().execute("INSERT INTO deposits VALUES (5)")).await.unwrap();
    assert_eq!(
        (db.sql("SELECT string_agg(id::text, '' ORDER BY id) FROM deposits"), db.count("users")),
        ("11223455".into(), 1)
    );
}

#[tokio::test]
async fn testing_helpers_force_an_unknown_commit_status() {
    let db = Database::new(CREATE_DEPOSITS);
    for driver in Driver::all(&db).await {
        assert!(find_commit_unknown(&testing::commit_unknown(driver.run(FAST_RETRY, DEPOSIT)).await).is_some());
        assert!(
            find_commit_unknown(&testing::commit_unknown_and_lost(driver.run(FAST_RETRY, DEPOSIT)).await).is_some()
        );
        driver.run(FAST_RETRY, DEPOSIT).await.unwrap();
    }
    assert_eq!(db.count("deposits"), 3 * 2);
}
