use futures_util::{StreamExt, TryStreamExt};
use retry_runtime::classifiers::pg;
use retry_runtime::{CommitUnknown, PgSession, Policy, RetryPool, Verdict, classify, retry_transient};
use sqlx::{Executor, PgPool, Row, SqlSafeStr, Statement};
use testbed::{Fault, PgBouncer, Postgres, contains};

use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::{Count, FAST_RETRY, assert_send, ms};

const SCHEMA: &str = "
    CREATE TABLE deposits (id int);
    CREATE SEQUENCE tries;
    CREATE FUNCTION seven() RETURNS int8 STABLE LANGUAGE sql AS 'SELECT 7::int8';
    CREATE FUNCTION insert_if_empty() RETURNS int8 LANGUAGE plpgsql AS $$ BEGIN
        IF EXISTS (TABLE deposits) THEN RETURN 0; END IF; INSERT INTO deposits VALUES (1); RETURN 1; END $$;
    CREATE FUNCTION insert_ignoring_errors() RETURNS int8 LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO deposits VALUES (1); RETURN 1; EXCEPTION WHEN OTHERS THEN RETURN 0; END $$;
    CREATE FUNCTION add() RETURNS int8 LANGUAGE sql AS 'INSERT INTO deposits VALUES (1) RETURNING 1::int8';
    CREATE VIEW adding AS SELECT add();
    CREATE VIEW notifying AS SELECT 1::int8 AS n FROM pg_notify('news', 'view');
    CREATE VIEW \"Outer View\" AS SELECT (SELECT n FROM notifying);
    CREATE VIEW sevens AS SELECT seven() + count(*) FROM deposits;
    CREATE FUNCTION notify_and_return(int8, int) RETURNS int8 LANGUAGE sql AS $$ SELECT $1 FROM pg_notify('news', 'operator') $$;
    CREATE OPERATOR <+> (leftarg = int8, rightarg = int, function = notify_and_return);
    CREATE FUNCTION third_time() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('tries') % 3 > 0 THEN RAISE SQLSTATE '40001'; END IF; RETURN 1; END $$;
    CREATE PROCEDURE midway() LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO deposits VALUES (1); COMMIT; RAISE SQLSTATE '40001'; END $$";

fn is_commit_unknown(error: &anyhow::Error) -> bool {
    CommitUnknown::find(error.as_ref()).is_some()
}

#[derive(Clone)]
enum Pool {
    Sqlx(RetryPool<PgPool>),
    /// sqlx, through `fetch` instead of `fetch_all`.
    Stream(RetryPool<PgPool>),
    Deadpool(RetryPool<deadpool_postgres::Pool>),
}

impl Pool {
    fn all(url: &str, policy: Policy) -> [Self; 3] {
        let sqlx = || RetryPool::new(sqlx_pool(url, 1)).with_policy(policy);
        [Self::Sqlx(sqlx()), Self::Stream(sqlx()), Self::Deadpool(RetryPool::new(deadpool(url, 1)).with_policy(policy))]
    }

    fn idempotent(&self) -> Self {
        match self {
            Self::Sqlx(pool) => Self::Sqlx(pool.idempotent()),
            Self::Stream(pool) => Self::Stream(pool.idempotent()),
            Self::Deadpool(pool) => Self::Deadpool(pool.idempotent()),
        }
    }

    async fn fetch_integers(&self, sql: &'static str) -> anyhow::Result<Vec<i64>> {
        let query = sqlx::query(sql).persistent(false);
        Ok(match self {
            Self::Sqlx(pool) => assert_send(query.fetch_all(pool)).await?.iter().map(|row| row.get(0)).collect(),
            Self::Stream(pool) => query.fetch(pool).map_ok(|row| row.get::<i64, _>(0)).try_collect().await?,
            Self::Deadpool(pool) => assert_send(pool.query(sql, &[])).await?.iter().map(|row| row.get(0)).collect(),
        })
    }
}

/// Injects `fault` at the `Execute` message of the next statement that contains `text`. Both drivers prepare the
/// statement in an earlier message.
fn inject_fault_at_execute(db: &Database, text: &'static str, fault: Fault) {
    let (mut prepared, mut fault) = (false, Some(fault));
    db.proxy.rule(move |message| {
        prepared |= contains(message, text);
        fault.take_if(|_| prepared && contains(message, "E\0\0\0\x09"))
    });
}

/// Runs `check` with a fault at each message in turn.
async fn inject_fault_at_each_message(db: &Database, mut check: impl AsyncFnMut(&Pool)) {
    for (driver, fault) in (0..3).flat_map(|driver| [(driver, Fault::CutBefore), (driver, Fault::CutAfter)]) {
        for message in 0.. {
            let (pool, before) = (&Pool::all(&db.url(), FAST_RETRY)[driver], db.proxy.faults());
            db.proxy.at(message, fault);
            check(pool).await;
            let was_cut = db.proxy.faults() > before;
            db.proxy.cut_all();
            if !was_cut {
                assert!(message >= 3, "only {message} messages got a fault");
                break;
            }
        }
    }
}

#[tokio::test]
async fn every_plain_read_recovers() {
    let db = Database::new(SCHEMA);
    for sql in ["/* why */ select count(*) + seven() from deposits;", "WITH a AS (TABLE sevens) TABLE a"] {
        inject_fault_at_each_message(&db, async |pool| assert_eq!(pool.fetch_integers(sql).await.unwrap(), [7])).await;
    }
}

#[tokio::test]
async fn hidden_writes_are_never_duplicated() {
    let db = Database::new(SCHEMA);
    let direct = crate::support::database::client(&db.url_at("postgres", db.server.port())).await.unwrap();
    for sql in [
        "INSERT INTO deposits VALUES (1) RETURNING 1::int8",
        "WITH a AS (INSERT INTO deposits VALUES (1) RETURNING 1::int8) TABLE a",
        "SELECT public . \"add\" /* ( */ ()",
        "TABLE adding",
    ] {
        inject_fault_at_each_message(&db, async |pool| {
            let result = pool.fetch_integers(sql).await;
            let rows = direct.execute("DELETE FROM deposits", &[]).await.unwrap();
            match result {
                Ok(_) => assert_eq!(rows, 1, "{sql}"),
                Err(error) => assert!(
                    rows <= 1 && classify(error.as_ref(), pg).may_have_applied(),
                    "{sql}: {rows} rows, {error:?}"
                ),
            }
        })
        .await;
    }
}

#[tokio::test]
async fn unsafe_replay_gives_commit_unknown() {
    let db = Database::new(SCHEMA);
    let listener = PgSession::new(
        tokio_postgres::connect(&db.url_at("postgres", db.server.port()), tokio_postgres::NoTls).await.unwrap(),
    );
    listener.batch_execute("LISTEN news").await.unwrap();
    for pool in Pool::all(&db.url(), FAST_RETRY) {
        for (sql, rows) in [
            ("SELECT insert_if_empty()", 1),
            ("SELECT insert_ignoring_errors()", 1),
            ("SELECT pg_try_advisory_lock(1)::int::int8", 0),
            ("SELECT 1::int8 FROM pg_notify('news', 'once')", 0),
            ("SELECT n FROM public.\"Outer View\"", 0),
            ("SELECT 1::int8 <+> 2", 0),
            ("SELECT id::int8 FROM deposits FOR UPDATE", 0),
        ] {
            db.sql("TRUNCATE deposits");
            inject_fault_at_execute(&db, sql, Fault::CutAfter);
            let error = pool.fetch_integers(sql).await.expect_err(sql);
            assert_eq!((is_commit_unknown(&error), db.count("deposits")), (true, rows), "{sql}");
        }
        db.sql("NOTIFY news, 'end'");
        for payload in ["once", "view", "operator", "end"] {
            assert_eq!(listener.notification().await.unwrap().payload(), payload);
        }
    }
}

#[tokio::test]
async fn replay_that_assigns_a_transaction_id_is_discarded() {
    let db = Database::new("");
    for pool in Pool::all(&db.url(), FAST_RETRY) {
        inject_fault_at_execute(&db, "txid_current", Fault::CutAfter);
        assert!(is_commit_unknown(&pool.fetch_integers("SELECT txid_current()").await.unwrap_err()));
    }
}

#[tokio::test]
async fn outage_after_a_lost_reply_does_not_hide_that_it_may_have_applied() {
    let db = Database::new(SCHEMA);
    let pool = &Pool::all(&db.url(), FAST_RETRY)[2];
    pool.fetch_integers("SELECT seven()").await.unwrap();
    db.server.sql(&format!("ALTER DATABASE {} ALLOW_CONNECTIONS false", db.name));
    inject_fault_at_execute(&db, "add()", Fault::CutAfter);
    assert!(is_commit_unknown(&pool.fetch_integers("SELECT add()").await.unwrap_err()));
}

#[tokio::test]
async fn conflict_is_resent_unless_the_text_can_commit_midway() {
    let db = Database::new(SCHEMA);
    for pool in Pool::all(&db.url(), FAST_RETRY) {
        pool.fetch_integers("INSERT INTO deposits VALUES (third_time())").await.unwrap();
        assert_eq!(classify(pool.fetch_integers("CALL midway()").await.unwrap_err().as_ref(), pg), Verdict::CONFLICT);
    }
    let pool = RetryPool::new(sqlx_pool(&db.url(), 1));
    pool.execute("BEGIN; INSERT INTO deposits VALUES (1); COMMIT; SELECT third_time()").await.unwrap_err();
    pool.execute("SELECT add(); COMMIT; SELECT third_time()").await.unwrap_err();
    assert_eq!(db.count("deposits"), 3 * 2 + 2);
}

#[tokio::test]
async fn write_is_resent_after_a_refusal_or_demotion_or_if_declared_idempotent() {
    const INSERT: &str = "INSERT INTO deposits VALUES (1)";
    let (db, demoted) = (Database::new(SCHEMA), Postgres::start());
    demoted.sql(&format!("CREATE DATABASE {}", db.name));
    demoted.sql_in(&db.name, &format!("{SCHEMA}; ALTER DATABASE {} SET default_transaction_read_only = on", db.name));
    for pool in Pool::all(&db.url(), Policy::new()) {
        db.proxy.redirect(demoted.port());
        pool.fetch_integers("SELECT seven()").await.unwrap();
        db.proxy.redirect(db.server.port());
        pool.fetch_integers(INSERT).await.unwrap();

        db.proxy.refuse();
        let reopen = async {
            tokio::time::sleep(ms(50)).await;
            db.proxy.accept();
        };
        tokio::join!(pool.fetch_integers(INSERT), reopen).0.unwrap();

        inject_fault_at_execute(&db, INSERT, Fault::CutAfter);
        pool.idempotent().fetch_integers(INSERT).await.unwrap();
    }
    assert_eq!(db.count("deposits"), 3 * (1 + 1 + 2));
}

#[tokio::test]
async fn stream_never_yields_a_row_twice_and_fetch_all_is_retried() {
    const MANY: &str = "SELECT generate_series(1, 5000)::int8";
    let db = Database::new("");
    let [whole, Pool::Stream(streaming), deadpool] = Pool::all(&db.url(), FAST_RETRY) else { unreachable!() };
    for pool in [whole, deadpool] {
        inject_fault_at_execute(&db, MANY, Fault::CutAnswerAt(20_000));
        assert!(pool.fetch_integers(MANY).await.unwrap().into_iter().eq(1..=5000));
    }
    inject_fault_at_execute(&db, MANY, Fault::CutAnswerAt(20_000));
    let mut items: Vec<_> = sqlx::query_scalar::<_, i64>(MANY).fetch(&streaming).collect().await;
    assert!(items.pop().unwrap().is_err() && items.len() > 100);
    assert!(items.into_iter().zip(1..).all(|(item, expected)| item.unwrap() == expected));
    assert_eq!(db.proxy.faults(), 3);
}

#[tokio::test]
async fn stream_dropped_early_keeps_its_connection_unless_it_was_replaying() {
    let db = Database::new("");
    let pool = RetryPool::new(sqlx_pool(&db.url(), 1)).with_policy(FAST_RETRY);
    let first = async || {
        sqlx::query_scalar::<_, i32>("SELECT generate_series(1, 99)").fetch(&pool).next().await.unwrap().unwrap()
    };
    let read_only =
        async || sqlx::query_scalar::<_, String>("SHOW transaction_read_only").fetch_one(pool.inner()).await.unwrap();
    assert_eq!((first().await, read_only().await, db.proxy.connections()), (1, "off".into(), 1));
    inject_fault_at_execute(&db, "", Fault::CutAfter);
    assert_eq!((first().await, read_only().await, db.proxy.connections()), (1, "off".into(), 3));
}

#[tokio::test]
async fn retried_function_around_the_pool_repeats_reads_and_no_write() {
    #[retry_transient(base_ms = 1, classify = pg, read_only)]
    async fn then_fails(pool: &Pool, sql: &'static str, calls: &Count) -> anyhow::Result<()> {
        calls.increment();
        pool.fetch_integers(sql).await?;
        Ok(Count::default().fail()?)
    }
    let db = Database::new(SCHEMA);
    for pool in Pool::all(&db.url(), FAST_RETRY) {
        for (pool, sql, cut, attempts) in [
            (&pool, "SELECT count(*) FROM deposits", false, 4),
            (&pool.idempotent(), "DELETE FROM deposits", false, 4),
            (&pool, "INSERT INTO deposits VALUES (1)", false, 1),
            (&pool, "INSERT INTO deposits VALUES (1)", true, 1),
            (&pool, "SELECT add()", false, 1),
            (&pool, "TABLE adding", true, 1),
        ] {
            let calls = Count::default();
            if cut {
                inject_fault_at_execute(&db, "", Fault::CutAfter);
            }
            then_fails(pool, sql, &calls).await.unwrap_err();
            assert_eq!(calls.get(), attempts, "{sql}");
        }
        assert_eq!(db.count("deposits"), 4);
    }
}

#[tokio::test]
async fn timeout_replays_a_read_and_never_a_write() {
    let db = Database::new(SCHEMA);
    for pool in Pool::all(&db.url(), FAST_RETRY.timeout(ms(700))) {
        inject_fault_at_execute(&db, "seven", Fault::StallAfter);
        assert_eq!(pool.fetch_integers("SELECT seven()").await.unwrap(), [7]);
        inject_fault_at_execute(&db, "INSERT", Fault::StallAfter);
        let error = pool.fetch_integers("INSERT INTO deposits VALUES (1)").await.unwrap_err();
        assert!(is_commit_unknown(&error), "{error:?}");
    }
    assert_eq!((db.count("deposits"), db.proxy.faults()), (3, 6));
}

#[tokio::test]
async fn replay_works_through_pgbouncer() {
    let db = Database::new(SCHEMA);
    let pooler = PgBouncer::start(db.proxy.port(), &db.name, &["default_pool_size = 1"]);
    for pool in Pool::all(&db.url_at("postgres", pooler.port()), FAST_RETRY) {
        inject_fault_at_execute(&db, "seven", Fault::CutAfter);
        assert_eq!(pool.fetch_integers("SELECT seven()").await.unwrap(), [7]);
    }
    assert_eq!(db.proxy.faults(), 3);
}

#[tokio::test]
async fn each_method_matches_the_drivers_behaviour() {
    const ECHO: &str = "SELECT $1::text WHERE $1 <> ''";
    let db = Database::new(SCHEMA);
    let pool = RetryPool::new(sqlx_pool(&db.url(), 1)).with_policy(FAST_RETRY);
    db.proxy.once(ECHO, Fault::CutAfter);
    let prepared = pool.prepare(ECHO.into_sql_str()).await.unwrap();
    inject_fault_at_execute(&db, "", Fault::CutAfter);
    assert_eq!(prepared.query_scalar::<String>().bind("a'b").fetch_one(&pool).await.unwrap(), "a'b");
    assert!(matches!(sqlx::query(ECHO).bind("").fetch_one(&pool).await, Err(sqlx::Error::RowNotFound)));
    assert_eq!(pool.execute("INSERT INTO deposits VALUES (1), (2)").await.unwrap().rows_affected(), 2);
    assert_eq!(pool.describe(ECHO.into_sql_str()).await.unwrap().columns().len(), 1);

    let pool = RetryPool::new(deadpool(&db.url(), 1)).with_policy(FAST_RETRY);
    inject_fault_at_execute(&db, "", Fault::CutAfter);
    assert_eq!(pool.query_one(ECHO, &[&"a'b"]).await.unwrap().get::<_, &str>(0), "a'b");
    assert!(pool.query_opt(ECHO, &[&""]).await.unwrap().is_none());
    assert!(pool.query_one(ECHO, &[&""]).await.is_err());
    assert_eq!((pool.execute("DELETE FROM deposits", &[]).await.unwrap(), db.proxy.faults()), (2, 3));
}
