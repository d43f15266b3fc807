//! diesel-async's transaction depth must stay correct whatever the body does.

use std::assert_matches;

use anyhow::Result;
use diesel::result::Error;
use diesel::{ExpressionMethods, QueryDsl, QueryResult};
use diesel_async::{AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection};
use retry_runtime::classifiers::pg;
use retry_runtime::{Ledger, retry_transient};
use tokio::sync::Notify;

use crate::support::database::Database;
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::pools::{self, DieselDeadpool};
use crate::support::{FAST_RETRY, assert_send};

diesel::table!(deposits (id) { id -> Integer });

async fn insert(connection: &mut AsyncPgConnection, id: i32) -> QueryResult<usize> {
    diesel::insert_into(deposits::table).values(deposits::id.eq(id)).execute(connection).await
}

#[tokio::test]
async fn nested_transaction_is_a_savepoint() {
    #[retry_transient(classify = pg, transaction(tx = pool))]
    async fn nest(pool: &DieselDeadpool) -> Result<i64> {
        tx.transaction(async |inner| insert(inner, 1).await).await?;
        let undone = tx.transaction(async |inner| insert(inner, 2).await.and(Err::<(), _>(Error::RollbackTransaction)));
        undone.await.unwrap_err();
        insert(tx, 3).await?;
        Ok(deposits::table.count().get_result(tx).await?)
    }

    let db = Database::new(CREATE_DEPOSITS);
    assert_eq!(assert_send(nest(&pools::diesel_deadpool(&db.url(), 1))).await.unwrap(), 2);
    assert_eq!(db.sql("SELECT id FROM deposits"), "1\n3");
}

#[tokio::test]
async fn half_of_a_nested_transaction_is_never_committed() {
    async fn abandon(tx: &mut AsyncPgConnection) -> QueryResult<()> {
        let half_way = Notify::new();
        let nested = tx.transaction(async |inner| {
            insert(inner, 1).await?;
            half_way.notify_one();
            std::future::pending().await
        });
        tokio::select! {
            result = nested => result,
            () = half_way.notified() => Ok(()),
        }
    }

    let db = Database::new(CREATE_DEPOSITS);
    let mut connection = AsyncPgConnection::establish(&db.url()).await.unwrap();
    let result = FAST_RETRY.transaction(&mut connection).run(pg, async |tx| abandon(tx).await).await;
    assert_matches!(result, Err(Error::BrokenTransactionManager));
    connection.transaction(async |tx| insert(tx, 2).await).await.unwrap();

    let on_ledger = Ledger::open(pools::diesel_deadpool(&db.url(), 1)).await.unwrap();
    let result = FAST_RETRY.transaction(&on_ledger).run(pg, async |tx| anyhow::Ok(abandon(tx).await?)).await;
    assert_matches!(result.unwrap_err().downcast(), Ok(Error::BrokenTransactionManager));
    assert_eq!(db.sql("SELECT id FROM deposits"), "2");
}

#[tokio::test]
async fn callers_open_transaction_is_not_ended() {
    #[retry_transient(classify = pg, transaction(tx = connection))]
    async fn deposit(connection: &mut AsyncPgConnection) -> QueryResult<usize> {
        insert(tx, 2).await
    }

    let db = Database::new(CREATE_DEPOSITS);
    let mut connection = AsyncPgConnection::establish(&db.url()).await.unwrap();
    let owners = connection.transaction(async |tx| {
        insert(tx, 1).await?;
        deposit(tx).await?;
        assert_eq!(db.count("deposits"), 0);
        insert(tx, 3).await
    });
    owners.await.unwrap();
    assert_eq!(db.sql("SELECT id FROM deposits"), "1\n2\n3");
}

#[tokio::test]
async fn internal_prepared_statements_do_not_accumulate() {
    let db = Database::new(CREATE_DEPOSITS);
    let pool = pools::diesel_deadpool(&db.url(), 1);
    for _ in 0..3 {
        Driver::of(pool.clone()).run(FAST_RETRY, DEPOSIT).await.unwrap();
    }
    let copy = "CREATE TABLE kept AS SELECT statement FROM pg_prepared_statements";
    pool.get().await.unwrap().batch_execute(copy).await.unwrap();
    assert_eq!((db.count("kept WHERE statement LIKE '%txid%'"), db.proxy.connections()), (1, 1));
}

#[tokio::test]
async fn connection_with_a_stale_plan_is_replaced() {
    #[retry_transient(classify = pg, base_ms = 1, transaction(tx = pool))]
    async fn read(pool: &DieselDeadpool) -> Result<Vec<i32>> {
        Ok(deposits::table.select(deposits::id).load(tx).await?)
    }

    let db = Database::new(CREATE_DEPOSITS);
    let pool = pools::diesel_deadpool(&db.url(), 1);
    read(&pool).await.unwrap();
    db.sql("ALTER TABLE deposits ALTER id TYPE bigint");
    read(&pool).await.unwrap();
    assert_eq!(db.proxy.connections(), 2);
}
