//! The round trips that a caller waits for, beside the driver's plain transaction.

use diesel_async::SimpleAsyncConnection;
use retry_runtime::Policy;
use sqlx::Executor;

use super::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::drivers::KeyedCall;
use crate::support::pools::diesel_deadpool;
use crate::support::{Count, ms, unique_name};

/// Returns the minimum of several runs, since the first prepares statements and any may overlap a pruning task.
async fn count_round_trips<T>(db: &Database, call: impl AsyncFn() -> anyhow::Result<T>) -> usize {
    let mut counts = Vec::new();
    for _ in 0..4 {
        // Lets the pool finish releasing the previous call's connection.
        tokio::time::sleep(ms(150)).await;
        let start_count = db.proxy.round_trips();
        call().await.unwrap();
        counts.push(db.proxy.round_trips() - start_count);
    }
    counts.into_iter().min().unwrap()
}

/// Returns the counts of a plain transaction, and of ours with no table, a ledger, a new key and a repeated key.
async fn count_each_kind(db: &Database, pool: Driver, plain: impl AsyncFn() -> anyhow::Result<()>) -> [usize; 5] {
    let (ledger, hook_count) = (pool.with_ledger().await.unwrap(), &Count::default());
    let run_keyed = async |key: &str| {
        ledger.run_keyed(KeyedCall { key, request: 0, statements: DEPOSIT, value: 0, hook_count }).await
    };
    run_keyed("repeated").await.unwrap();
    db.proxy.delay_replies(ms(20));
    [
        count_round_trips(db, plain).await,
        count_round_trips(db, async || pool.run(Policy::new(), DEPOSIT).await).await,
        count_round_trips(db, async || ledger.run(Policy::new(), DEPOSIT).await).await,
        count_round_trips(db, async || run_keyed(&unique_name("key")).await).await,
        count_round_trips(db, async || run_keyed("repeated").await).await,
    ]
}

#[tokio::test]
async fn on_sqlx() {
    let db = Database::new(CREATE_DEPOSITS);
    let pool = sqlx_pool(&db.url(), 1);
    let counts = count_each_kind(&db, Driver::of(pool.clone()), async || {
        let mut tx = pool.begin().await?;
        tx.execute(DEPOSIT[0]).await?;
        Ok(tx.commit().await?)
    });
    assert_eq!(counts.await, [4, 5, 4, 5, 5]);
}

#[tokio::test]
async fn on_deadpool() {
    let db = Database::new(CREATE_DEPOSITS);
    let pool = deadpool(&db.url(), 1);
    let counts = count_each_kind(&db, Driver::of(pool.clone()), async || {
        let mut client = pool.get().await?;
        let tx = client.transaction().await?;
        tx.batch_execute(DEPOSIT[0]).await?;
        Ok(tx.commit().await?)
    });
    assert_eq!(counts.await, [3, 3, 3, 4, 4]);
}

#[tokio::test]
async fn on_diesel() {
    let db = Database::new(CREATE_DEPOSITS);
    let pool = diesel_deadpool(&db.url(), 1);
    let counts = count_each_kind(&db, Driver::of(pool.clone()), async || {
        let mut connection = pool.get().await?;
        for statement in ["BEGIN", DEPOSIT[0], "COMMIT"] {
            connection.batch_execute(statement).await?;
        }
        Ok(())
    });
    assert_eq!(counts.await, [4, 5, 4, 5, 6]);
}
