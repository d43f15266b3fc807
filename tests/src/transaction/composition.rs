//! A `transaction` function inside another: in a savepoint, or on its own connection.

use std::sync::{Arc, Mutex};

use anyhow::{Result, bail};
use diesel_async::SimpleAsyncConnection;
use futures_util::FutureExt;
use futures_util::future::join_all;
use retry_runtime::classifiers::{mysql, pg};
use retry_runtime::{Isolation, Ledger, Policy, TransactionSource, after_commit, retry_transient};
use sea_orm::ConnectionTrait as _;
use sea_orm_1::ConnectionTrait as _;
use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool, PgTransaction};
use sqlx_0_8::Executor as _;
use testbed::Fault;

use super::{CREATE_DEPOSITS, DEPOSIT, Driver};
use crate::conformance::cuts::SELECT_DEPOSIT_IDS;
use crate::conformance::ledger::is_commit;
use crate::conformance::servers::Server;
use crate::support::database::{Bb8, Database, bb8, deadpool, sqlx_pool};
use crate::support::drivers::{any_database, find_commit_unknown};
use crate::support::mariadb::Schema;
use crate::support::pools::{self, DieselDeadpool};
use crate::support::{Count, assert_send, ms, wait_until};

/// The IDs of the deposits whose hooks have run, and the number of times that a deposit's body has.
#[derive(Clone, Default)]
struct Journal {
    hook_ids: Arc<Mutex<Vec<u32>>>,
    run_count: Count,
}

/// Declares the functions of a small repository, for one driver.
macro_rules! repository {
    ($pool:ty, |$tx:ident, $sql:ident| $send:expr) => {
        /// Inserts `id`, and then runs `last_statement`.
        #[retry_transient(classify = any_database, base_ms = 1, transaction($tx = source))]
        async fn deposit(
            source: impl TransactionSource<$pool>,
            journal: &Journal,
            id: u32,
            last_statement: &str,
        ) -> Result<()> {
            journal.run_count.increment();
            let hook_ids = Arc::clone(&journal.hook_ids);
            after_commit(async move { hook_ids.lock().unwrap().push(id) });
            for $sql in [&*format!("INSERT INTO deposits VALUES ({id})"), last_statement] {
                $send.await?;
            }
            Ok(())
        }

        #[retry_transient(classify = any_database, transaction($tx = source))]
        async fn deposit_two_levels_down(
            source: impl TransactionSource<$pool>,
            journal: &Journal,
            should_fail: bool,
        ) -> Result<()> {
            deposit(reborrow!($tx), journal, 4 + u32::from(should_fail), "SELECT 1").await?;
            if should_fail { bail!("the middle level fails") } else { Ok(()) }
        }

        /// Deposits 1, 3 and 4, and fails to deposit 2 and 5.
        #[retry_transient(classify = any_database, base_ms = 1, transaction($tx = ledger))]
        async fn deposit_batch(ledger: &Ledger<$pool>, journal: &Journal, last_statement: &str) -> Result<()> {
            deposit(reborrow!($tx), journal, 1, "SELECT 1").await?;
            deposit(reborrow!($tx), journal, 2, "nonsense").await.unwrap_err();
            deposit(reborrow!($tx), journal, 3, last_statement).await?;
            deposit_two_levels_down(reborrow!($tx), journal, true).await.unwrap_err();
            deposit_two_levels_down(reborrow!($tx), journal, false).await
        }
    };
}

macro_rules! composes {
    ($($name:ident on $server:ty, $pool:ty = |$url:ident| $connect:expr, |$tx:ident, $sql:ident| $send:expr, [$($star:tt)?];)*) => {$(
        #[tokio::test]
        async fn $name() {
            macro_rules! reborrow {
                ($parent:ident) => { &mut $($star)? $parent };
            }
            repository!($pool, |$tx, $sql| $send);

            let (db, journal) = (<$server>::create_with(CREATE_DEPOSITS), Journal::default());
            let $url = &Server::url(&db);
            let ledger = Ledger::open($connect).await.unwrap();
            let take_state = || {
                let state = (db.sql(SELECT_DEPOSIT_IDS), std::mem::take(&mut *journal.hook_ids.lock().unwrap()));
                db.sql("DELETE FROM deposits");
                state
            };

            // Alone, it retries by itself.
            assert_send(deposit(ledger.inner(), &journal, 9, <$server>::CONFLICT)).await.unwrap();
            assert_eq!((take_state(), journal.run_count.get()), (("9".into(), vec![9]), 3));

            // Nested, it leaves the retry to the outermost call, whose COMMIT then loses its reply.
            let mut fault = Some(Fault::CutAfter);
            db.proxy().rule(move |message| fault.take_if(|_| is_commit(message)));
            assert_send(deposit_batch(&ledger, &journal, <$server>::CONFLICT)).await.unwrap();
            assert_eq!(take_state(), ("1\n3\n4".into(), vec![1, 3, 4]));
            assert_eq!((journal.run_count.get(), db.proxy().faults()), (3 + 3 + 3 + 5, 1));

            deposit_batch(&ledger, &journal, "nonsense").await.unwrap_err();
            assert_eq!(take_state(), (String::new(), vec![]));
        }
    )*};
}

composes! {
    composes_on_sqlx on Database, PgPool = |url| sqlx_pool(url, 1), |tx, sql| tx.execute(AssertSqlSafe(sql)), [];
    composes_on_sqlx_0_8 on Database, sqlx_0_8::PgPool = |url| pools::sqlx_0_8(url, 1), |tx, sql| tx.execute(sql), [];
    composes_on_mariadb on Schema, sqlx::MySqlPool = |url| pools::sqlx(url, 1), |tx, sql| tx.execute(AssertSqlSafe(sql)), [];
    composes_on_oracle_mysql on Schema<testbed::MySql>, sqlx::MySqlPool = |url| pools::sqlx(url, 1),
        |tx, sql| tx.execute(AssertSqlSafe(sql)), [];
    composes_on_deadpool on Database, deadpool_postgres::Pool = |url| deadpool(url, 1), |tx, sql| tx.batch_execute(sql), [];
    composes_on_bb8 on Database, Bb8 = |url| bb8(url, 1), |tx, sql| tx.batch_execute(sql), [];
    composes_on_diesel on Database, DieselDeadpool = |url| pools::diesel_deadpool(url, 1), |tx, sql| tx.batch_execute(sql), [*];
    composes_on_sea_orm on Database, sea_orm::DatabaseConnection = |url| sea_orm::DatabaseConnection::from(sqlx_pool(url, 1)),
        |tx, sql| tx.execute_unprepared(sql), [];
    composes_on_sea_orm_1_and_mariadb on Schema, sea_orm_1::DatabaseConnection =
        |url| sea_orm_1::DatabaseConnection::from(pools::sqlx_0_8::<sqlx_0_8::MySql>(url, 1)),
        |tx, sql| tx.execute_unprepared(sql), [];
}

#[tokio::test]
async fn composes_on_sqlite() {
    macro_rules! reborrow {
        ($parent:ident) => {
            &mut $parent
        };
    }
    repository!(sqlx::SqlitePool, |tx, sql| tx.execute(AssertSqlSafe(sql)));

    let (pool, journal) = (pools::sqlx::<sqlx::Sqlite>("sqlite::memory:", 1), Journal::default());
    pool.execute(CREATE_DEPOSITS).await.unwrap();
    deposit_batch(&Ledger::open_lazy(pool.clone()), &journal, "SELECT 1").await.unwrap();
    let ids: Vec<u32> = sqlx::query_scalar(SELECT_DEPOSIT_IDS).fetch_all(&pool).await.unwrap();
    assert_eq!((&ids, &*journal.hook_ids.lock().unwrap()), (&vec![1, 3, 4], &ids));
}

#[tokio::test]
async fn parent_can_be_the_drivers_own_type_and_one_that_the_caller_began() {
    #[retry_transient(classify = pg, transaction(tx = parent))]
    async fn in_transaction(parent: &mut PgTransaction<'_>, sql: &'static str) -> sqlx::Result<()> {
        tx.execute(DEPOSIT[0]).await?;
        tx.execute(sql).await.map(drop)
    }
    #[retry_transient(classify = pg, transaction(tx = connection))]
    async fn on_connection(connection: &mut PgConnection) -> sqlx::Result<()> {
        tx.execute(DEPOSIT[0]).await.map(drop)
    }
    #[retry_transient(classify = pg, transaction(tx = parent))]
    async fn in_sea_orm(parent: &sea_orm::DatabaseTransaction) -> Result<(), sea_orm::DbErr> {
        tx.execute_unprepared(DEPOSIT[0]).await.map(drop)
    }

    let db = Database::create_with(CREATE_DEPOSITS);
    let pool = sqlx_pool(&db.url(), 1);
    for should_commit in [false, true] {
        let mut parent = pool.begin().await.unwrap();
        in_transaction(&mut parent, "SELECT 1").await.unwrap();
        in_transaction(&mut parent, Database::CONFLICT).await.unwrap_err();
        on_connection(&mut parent).await.unwrap();
        Policy::new().transaction(&mut parent).run(pg, async |tx| tx.execute(DEPOSIT[0]).await).await.unwrap();
        assert_eq!(db.count("deposits"), 0);
        if should_commit { parent.commit().await } else { parent.rollback().await }.unwrap();
    }
    assert_eq!((db.count("deposits"), db.sql("SELECT last_value FROM tries")), (3, "2".into()));

    let orm = sea_orm::DatabaseConnection::from(pool);
    Policy::new().transaction(&orm).run(pg, async |tx| in_sea_orm(tx).await).await.unwrap();
    assert_eq!(db.count("deposits"), 4);
}

#[tokio::test]
async fn savepoint_that_cannot_keep_its_promises_fails_and_writes_nothing() {
    let db = Database::new(CREATE_DEPOSITS);
    let pool = sqlx_pool(&db.url(), 1);
    let deposit_at = async |parent: &mut PgTransaction<'_>, level| {
        Policy::new().transaction(parent).isolation(level).run(pg, async |tx| tx.execute(DEPOSIT[0]).await).await
    };
    let outer = Policy::new().transaction(&pool).isolation(Isolation::RepeatableRead);
    let error = outer.run(pg, async |tx| {
        deposit_at(tx, Isolation::RepeatableRead).await?;
        anyhow::Ok(deposit_at(tx, Isolation::Serializable).await.unwrap_err())
    });
    assert!(error.await.unwrap().to_string().contains("cannot raise the isolation level"));

    let mut parent = pool.begin().await.unwrap();
    let with_hook = Policy::new().transaction(&mut parent).run(pg, async |tx| {
        after_commit(async { panic!("the hook ran") });
        tx.execute(DEPOSIT[0]).await
    });
    assert!(with_hook.await.unwrap_err().to_string().contains("begin the outermost one with"));
    parent.commit().await.unwrap();
    assert_eq!(db.count("deposits"), 1);
}

#[tokio::test]
async fn savepoint_that_times_out_is_rolled_back() {
    let db = Database::new(CREATE_DEPOSITS);
    let pool = sqlx_pool(&db.url(), 1);
    let outer = Policy::new().transaction(&pool).run(pg, async |parent| {
        let inner = Policy::new().timeout(ms(500)).transaction(&mut *parent).run(pg, async |tx| {
            tx.execute("INSERT INTO deposits VALUES (2)").await?;
            std::future::pending::<sqlx::Result<()>>().await
        });
        assert!(inner.await.unwrap_err().to_string().contains("timed out"));
        parent.execute(DEPOSIT[0]).await
    });
    outer.await.unwrap();
    assert_eq!(db.sql(SELECT_DEPOSIT_IDS), "1");
}

#[tokio::test]
async fn separate_transaction_that_writes_fails_before_begin_and_a_harmless_one_runs() {
    let db = Database::new(CREATE_DEPOSITS);
    let (pool, [other, _]) = (sqlx_pool(&db.url(), 2), Driver::pools(&db.url()));
    let outer = Policy::new().transaction(&pool).run(pg, async |_| {
        let error = other.run(Policy::new(), DEPOSIT).await.unwrap_err();
        assert!(error.to_string().contains("pass it the open transaction"), "{error}");
        assert_eq!(db.proxy.connections(), 1);

        Policy::new().transaction(&pool).read_only().run(pg, async |tx| tx.execute("SELECT 1").await).await?;
        Policy::new().transaction(&pool).idempotent().run(pg, async |tx| tx.execute("SELECT 1").await).await
    });
    outer.await.unwrap();
    assert_eq!(db.count("deposits"), 0);
}

#[tokio::test]
async fn nested_reads_that_exhaust_the_pool_fail_instead_of_hanging() {
    let db = Database::new("");
    let (pool, barrier) = (deadpool(&db.url(), 2), tokio::sync::Barrier::new(2));
    let calls = (0..2).map(|_| {
        Policy::new().max(0).transaction(&pool).run(pg, async |_| {
            barrier.wait().await;
            Policy::new().transaction(&pool).read_only().run(pg, async |_| anyhow::Ok(())).await
        })
    });
    let results = tokio::time::timeout(ms(40_000), join_all(calls)).await.expect("the calls waited for each other");
    assert!(results.iter().any(|result| format!("{result:?}").contains("timed out")), "{results:?}");
}

#[tokio::test]
async fn nested_call_that_is_dropped_at_any_poll_never_makes_the_parent_lose_a_write() {
    let db = Database::new(CREATE_DEPOSITS);
    let (pool, mut results) = (sqlx_pool(&db.url(), 1), Vec::new());
    db.proxy.delay_replies(ms(5));
    let run_nested = async |parent: &mut PgTransaction<'_>, sql: &'static str| {
        Policy::new().transaction(parent).run(pg, async |tx| anyhow::Ok(_ = tx.execute(sql).await?)).await
    };
    for poll_count in 1..6 {
        let call = Policy::new().transaction(&pool).run(pg, async |tx| {
            // A failed savepoint stays defined, and has the same name as the later ones.
            run_nested(tx, "nonsense").await.unwrap_err();
            tx.execute(DEPOSIT[0]).await?;
            let mut nested = Box::pin(run_nested(tx, "SELECT 1"));
            for _ in 0..poll_count {
                if (&mut nested).now_or_never().is_some() {
                    break;
                }
                tokio::time::sleep(ms(30)).await;
            }
            anyhow::Ok(())
        });
        let result = call.await;
        assert_eq!(db.count("deposits"), usize::from(result.is_ok()), "{poll_count}: {result:?}");
        results.push(result.is_ok());
        db.sql("DELETE FROM deposits");
    }
    assert!(results.contains(&true) && results.contains(&false), "{results:?}");
}

#[tokio::test]
async fn parent_that_continues_after_a_nested_deadlock_commits_each_row_once() {
    for (table, expected_ids) in [("deposits", "1\n2\n3"), ("audit", "1")] {
        let db = Schema::new(&format!(
            "{CREATE_DEPOSITS}; CREATE TABLE audit (id int) ENGINE = MyISAM; CREATE TABLE log LIKE audit;
             CREATE TABLE hot (id int PRIMARY KEY, n int); INSERT INTO hot SELECT seq, 0 FROM seq_0_to_50"
        ));
        let (ledger, other) = (Ledger::open(db.pool(1)).await.unwrap(), db.pool(2));
        // InnoDB aborts the transaction that has written less, unless only that one has written to MyISAM.
        let mut competitor = other.begin().await.unwrap();
        competitor.execute("INSERT INTO log VALUES (1); UPDATE hot SET n = 1 WHERE id > 0").await.unwrap();
        let call = Policy::new().transaction(&ledger).run(mysql, async |parent| {
            let mut results = Vec::new();
            for id in 1..=3 {
                let sql = format!("INSERT INTO {table} VALUES ({id}); UPDATE hot SET n = 2 WHERE id < 2");
                let nested = Policy::new()
                    .transaction(&mut *parent)
                    .run(mysql, async |tx| tx.execute(AssertSqlSafe(&*sql)).await);
                results.push(nested.await);
            }
            anyhow::Ok(_ = results.into_iter().collect::<Result<Vec<_>, _>>()?)
        });
        let deadlock = async {
            let lock_query = "SELECT * FROM hot WHERE id = 0 FOR UPDATE NOWAIT";
            wait_until("the body holds row 0", async || other.execute(lock_query).await.is_err()).await;
            competitor.execute("UPDATE hot SET n = 1 WHERE id = 0; COMMIT").await.unwrap();
        };
        let (result, ()) = tokio::join!(call, deadlock);
        assert_eq!(db.sql(&format!("SELECT id FROM {table} ORDER BY id")), expected_ids, "{result:?}");
        assert!(if table == "audit" { find_commit_unknown(&result).is_some() } else { result.is_ok() }, "{result:?}");
    }
}

#[tokio::test]
async fn concurrent_nested_call_is_refused() {
    let db = Database::new(CREATE_DEPOSITS);
    let orm = sea_orm::DatabaseConnection::from(sqlx_pool(&db.url(), 1));
    let call = Policy::new().transaction(&orm).run(pg, async |parent| {
        let deposit = || {
            Policy::new().transaction(&*parent).run(pg, async |tx| {
                tokio::time::sleep(ms(10)).await;
                tx.execute_unprepared(DEPOSIT[0]).await
            })
        };
        let (first, second) = tokio::join!(biased; deposit(), deposit());
        first.map(|_| second.unwrap_err().to_string())
    });
    assert!(call.await.unwrap().contains("cannot run concurrently") && db.count("deposits") == 1);
}

#[tokio::test]
async fn diesel_parent_cannot_commit_after_a_nested_call_timed_out() {
    use diesel_async::AsyncConnection;

    let db = Database::new(CREATE_DEPOSITS);
    let mut connection = diesel_async::AsyncPgConnection::establish(&db.url()).await.unwrap();
    let parent = connection.transaction(async |parent| {
        parent.batch_execute(DEPOSIT[0]).await?;
        let nested = Policy::new()
            .timeout(ms(300))
            .transaction(parent)
            .run(pg, async |_| std::future::pending::<Result<()>>().await);
        anyhow::Ok(nested.await.unwrap_err())
    });
    assert!(parent.await.is_err() && db.count("deposits") == 0);
}
