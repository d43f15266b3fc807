//! Each driver's error type: how it is classified, and how it wraps the runtime's errors.

use std::error::Error;
use std::future::pending;

use diesel_async::{AsyncConnection, AsyncPgConnection, SimpleAsyncConnection};
use retry_runtime::classifiers::pg;
use retry_runtime::{CommitUnknown, Verdict, classify, retry_transient};
use sea_orm::ConnectionTrait;
use testbed::Fault;

use crate::support::database::Database;
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::support::mariadb::Schema;
use crate::support::{Count, FAST_RETRY, pools};

fn drivers(url: &str) -> [Driver; 6] {
    [
        Driver::of(pools::sqlx_0_8::<sqlx_0_8::Postgres>(url, 1)),
        Driver::of(sea_orm::DatabaseConnection::from(pools::sqlx::<sqlx::Postgres>(url, 1))),
        Driver::of(sea_orm_1::DatabaseConnection::from(pools::sqlx_0_8::<sqlx_0_8::Postgres>(url, 1))),
        Driver::of(pools::diesel_deadpool(url, 1)),
        Driver::of(pools::diesel_bb8(url, 1)),
        Driver::of(pools::deadpool_0_14(url, 1)),
    ]
}

#[tokio::test]
async fn sqlstate_decides_regardless_of_message_language() {
    let db = Database::new("");
    let cases = [
        ("40001", Verdict::CONFLICT),
        ("40P01", Verdict::CONFLICT),
        ("53300", Verdict::UNAVAILABLE),
        ("57P01", Verdict::INTERRUPTED),
        ("23505", Verdict::PERMANENT),
    ];
    for driver in drivers(&db.url()) {
        for (code, verdict) in cases {
            let raise = format!("DO $$ BEGIN RAISE 'Verklemmung entdeckt' USING errcode = '{code}'; END $$");
            let error = driver.run(FAST_RETRY.max(0), &[&raise]).await.unwrap_err();
            assert_eq!(classify(error.as_ref(), pg), verdict, "{code}: {error:?}");
        }
    }
}

#[tokio::test]
async fn exhausted_pool_is_unavailable() {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct Transparent(sea_orm::DbErr);

    let db = Database::new("");
    let options = sqlx::postgres::PgPoolOptions::new().max_connections(1).acquire_timeout(crate::support::ms(500));
    let pool = options.connect_lazy(&db.url()).unwrap();
    let _taken = pool.acquire().await;
    let orm = sea_orm::DatabaseConnection::from(pool);
    let error = || async { orm.execute_unprepared("SELECT 1").await.unwrap_err() };
    assert_eq!(classify(&error().await, pg), Verdict::UNAVAILABLE);
    assert_eq!(classify(&Transparent(error().await), pg), Verdict::UNAVAILABLE);
    assert_eq!(
        classify(&sea_orm::TransactionError::<sea_orm::DbErr>::Connection(error().await), pg),
        Verdict::UNAVAILABLE
    );

    let no_socket = "host=/nonexistent user=postgres";
    assert_eq!(classify(&pools::diesel_deadpool(no_socket, 1).get().await.err().unwrap(), pg), Verdict::UNAVAILABLE);
}

#[tokio::test(start_paused = true)]
async fn timeout_becomes_the_drivers_error() {
    macro_rules! times_out {
        ($($error:ty),*) => {$({
            #[retry_transient(classify = pg, max = 1, timeout_ms = 10)]
            async fn hang(calls: &Count) -> Result<(), $error> {
                calls.increment();
                pending().await
            }
            let calls = Count::default();
            assert_eq!((classify(&hang(&calls).await.unwrap_err(), pg), calls.get()), (Verdict::INTERRUPTED, 2));
        })*};
    }
    times_out!(
        sqlx_0_8::Error,
        sea_orm::DbErr,
        sea_orm_1::DbErr,
        diesel::result::Error,
        deadpool_postgres_0_14::PoolError
    );
}

fn assert_unknown(error: &(dyn Error + 'static)) {
    assert!(CommitUnknown::find(error).is_some(), "{error:?}");
    assert_eq!(classify(error, (pg, retry_runtime::classifiers::mysql)), Verdict::UNKNOWN);
}

#[tokio::test]
async fn commit_unknown_is_found_in_a_diesel_error() {
    #[retry_transient(classify = pg, transaction(tx = connection))]
    async fn deposit(connection: &mut AsyncPgConnection) -> diesel::QueryResult<()> {
        tx.batch_execute(DEPOSIT[0]).await
    }

    let db = Database::new(CREATE_DEPOSITS);
    let mut connection = AsyncPgConnection::establish(&db.url()).await.unwrap();
    db.proxy.once("COMMIT", Fault::CutAfter);
    assert_unknown(&deposit(&mut connection).await.unwrap_err());
}

#[tokio::test]
async fn commit_unknown_is_found_in_a_sea_orm_error() {
    #[retry_transient(classify = mysql, transaction(tx = db))]
    async fn deposit(db: &std::sync::Arc<sea_orm::DatabaseConnection>) -> Result<(), sea_orm::DbErr> {
        tx.execute_unprepared(DEPOSIT[0]).await.map(drop)
    }

    let db = Schema::new(CREATE_DEPOSITS);
    db.proxy.once("COMMIT", Fault::CutAfter);
    assert_unknown(&deposit(&sea_orm::DatabaseConnection::from(db.pool(1)).into()).await.unwrap_err());
}

#[tokio::test]
async fn dead_connection_is_not_tried_again() {
    macro_rules! tried_once {
        ($($connection:ty),*) => {$({
            #[retry_transient(classify = pg, base_ms = 1)]
            async fn read(connection: &mut $connection, calls: &Count) -> std::io::Result<()> {
                let _ = &connection;
                calls.fail()
            }
            async |connection: &mut $connection| {
                let calls = Count::default();
                read(connection, &calls).await.unwrap_err();
                assert_eq!(calls.get(), 1);
            }
        })*};
    }

    let db = Database::new("");
    let url = db.url();
    tried_once!(AsyncPgConnection)(&mut pools::diesel_bb8(&url, 1).get().await.unwrap()).await;
    tried_once!(sqlx_0_8::PgConnection)(&mut pools::sqlx_0_8::<sqlx_0_8::Postgres>(&url, 1).acquire().await.unwrap())
        .await;
    tried_once!(deadpool_postgres_0_14::Client)(&mut pools::deadpool_0_14(&url, 1).get().await.unwrap()).await;
}
