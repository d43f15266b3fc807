//! Transactions on a borrowed sqlx connection.

macro_rules! tests {
    ($version:ident, $sqlx:ident) => {
        mod $version {
            use retry_runtime::classifiers::{pg, sqlite};
            use retry_runtime::{Policy, retry_transient};
            use $sqlx::pool::PoolConnection;
            use $sqlx::{Connection, Executor, PgConnection, Postgres, SqliteConnection};

            use crate::support::database::Database;
            use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT};
            use crate::support::pools;

            #[retry_transient(classify = pg, transaction(tx = connection))]
            async fn deposit(connection: &mut PgConnection) -> $sqlx::Result<()> {
                tx.execute(DEPOSIT[0]).await.map(drop)
            }

            #[retry_transient(classify = sqlite, transaction(tx = connection))]
            async fn deposit_locally(connection: &mut SqliteConnection) -> $sqlx::Result<()> {
                tx.execute(DEPOSIT[0]).await.map(drop)
            }

            fn assert_refused(result: $sqlx::Result<()>) {
                let error = result.unwrap_err().to_string();
                assert!(error.contains("already in a transaction"), "{error}");
            }

            #[tokio::test]
            async fn callers_open_transaction_is_not_ended_on_postgres() {
                let db = Database::new(CREATE_DEPOSITS);
                let mut connection = PgConnection::connect(&db.url()).await.unwrap();
                let mut owners = connection.begin().await.unwrap();
                owners.execute(DEPOSIT[0]).await.unwrap();
                deposit(&mut owners).await.unwrap();
                assert_eq!(db.count("deposits"), 0);
                owners.commit().await.unwrap();

                connection.execute("BEGIN; INSERT INTO deposits VALUES (2); SAVEPOINT owners").await.unwrap();
                assert_refused(deposit(&mut connection).await);
                connection.execute("nonsense").await.unwrap_err();
                assert_refused(deposit(&mut connection).await);
                assert_eq!(db.count("deposits"), 2);
                connection.execute("ROLLBACK TO owners; COMMIT").await.unwrap();
                assert_eq!(db.count("deposits"), 3);
            }

            #[tokio::test]
            async fn callers_open_transaction_is_not_ended_on_sqlite() {
                let mut connection = SqliteConnection::connect("sqlite::memory:").await.unwrap();
                let mut owners = connection.begin().await.unwrap();
                owners.execute(CREATE_DEPOSITS).await.unwrap();
                deposit_locally(&mut owners).await.unwrap();
                assert_eq!(owners.execute("DELETE FROM deposits").await.unwrap().rows_affected(), 1);
                owners.commit().await.unwrap();

                connection.execute("BEGIN; INSERT INTO deposits VALUES (2)").await.unwrap();
                assert_refused(deposit_locally(&mut connection).await);
                connection.execute("COMMIT").await.unwrap();
                Policy::new()
                    .transaction(&mut connection)
                    .run(sqlite, async |tx| tx.execute(DEPOSIT[0]).await)
                    .await
                    .unwrap();
                assert_eq!(connection.fetch_all("SELECT * FROM deposits").await.unwrap().len(), 2);
            }

            #[tokio::test]
            async fn pooled_connection_can_be_borrowed() {
                #[retry_transient(classify = pg, transaction(tx = connection))]
                async fn deposit(connection: &mut PoolConnection<Postgres>) -> $sqlx::Result<()> {
                    tx.execute(DEPOSIT[0]).await.map(drop)
                }

                let db = Database::new(CREATE_DEPOSITS);
                let mut connection = pools::$sqlx::<Postgres>(&db.url(), 1).acquire().await.unwrap();
                deposit(&mut connection).await.unwrap();
                Policy::new()
                    .transaction(&mut connection)
                    .run(pg, async |tx| tx.execute(DEPOSIT[0]).await)
                    .await
                    .unwrap();
                assert_eq!(db.count("deposits"), 2);
            }
        }
    };
}

tests!(on_0_9, sqlx);
tests!(on_0_8, sqlx_0_8);
