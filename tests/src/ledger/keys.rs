//! Edge cases and invalid input for keys, requests and stored values.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use futures_util::future::try_join_all;
use retry_runtime::classifiers::{mysql, pg};
use retry_runtime::{CommitUnknown, Isolation, KeyReused, Ledger, LedgerOptions, Policy, retry_transient};
use sea_orm_1::{ConnectionTrait, DatabaseConnection, TransactionTrait};
use serde::{Deserialize, Serialize};
use sqlx::{Executor, PgPool, SqlitePool};
use testbed::MySql;
use tokio::sync::{Barrier, Notify};

use super::open_ledger;
use crate::support::database::Database;
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, KeyedCall};
use crate::support::mariadb::Schema;
use crate::support::pools::{self, diesel_deadpool};
use crate::support::{Count, assert_send, ms};

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct AppError(#[from] sqlx::Error);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Receipt {
    text: String,
}

struct Shop {
    ledger: Arc<Ledger<PgPool>>,
}

impl Shop {
    #[retry_transient(classify = pg, when = |_| true, transaction(tx = self.ledger, key = ("pay", user), request = cart))]
    async fn pay(&self, user: String, cart: HashMap<(u8, u8), HashSet<u8>>) -> Result<Receipt, AppError> {
        tx.execute(DEPOSIT[0]).await?;
        Ok(Receipt { text: user + &cart.len().to_string() })
    }
}

#[tokio::test]
async fn user_text_is_never_in_sql_and_requests_match_in_any_iteration_order() {
    const USER: &str = "secret'); DROP TABLE deposits; --\0";
    let db = Database::new(CREATE_DEPOSITS);
    let (shop, sent) = (Shop { ledger: open_ledger(&db, 1).await.into() }, Arc::new(Mutex::new(String::new())));
    let messages = Arc::clone(&sent);
    db.proxy.watch(move |message| messages.lock().unwrap().push_str(&String::from_utf8_lossy(message)));

    let cart = |items| (0..items).map(|item| ((item, 0), (0..item).collect())).collect();
    for _ in 0..3 {
        assert_eq!(assert_send(shop.pay(USER.into(), cart(20))).await.unwrap().text, format!("{USER}20"));
    }
    let error = shop.pay(USER.into(), cart(21)).await.unwrap_err();
    assert!(KeyReused::find(&error).is_some(), "{error:?}");
    assert_eq!(db.count("deposits"), 1);

    let sent = sent.lock().unwrap().clone();
    // The value is a bound parameter ("secret" in hexadecimal), so it is in no statement that a server could log.
    let statements: Vec<_> = sent.split('\0').filter(|text| text.contains("retry_ledger")).collect();
    assert!(sent.contains("736563726574") && !sent.contains("secret"));
    assert!(!statements.is_empty() && statements.iter().all(|statement| !statement.contains("736563726574")));
}

#[tokio::test]
async fn absent_key_is_no_key_and_an_ambiguous_one_is_refused_before_anything_is_sent() {
    #[derive(Serialize)]
    struct Charge;
    let db = Database::new(CREATE_DEPOSITS);
    let ledger = open_ledger(&db, 1).await;
    macro_rules! deposit {
        ($key:expr) => {
            Policy::new()
                .transaction(&ledger)
                .key($key)
                .request(())
                .run(pg, async |tx| tx.execute(DEPOSIT[0]).await.map(drop))
                .await
        };
    }
    for _ in 0..2 {
        deposit!(None::<&str>).unwrap();
    }
    db.proxy.refuse();
    for result in [deposit!(("pay", 7, None::<&str>)), deposit!(("pay", "")), deposit!((Charge, 7))] {
        let error = result.unwrap_err();
        assert!(error.to_string().contains("key") && CommitUnknown::find(&error).is_none(), "{error:?}");
    }
    assert_eq!(db.count("deposits"), 2);
}

#[tokio::test]
async fn equal_keys_in_two_tables_do_not_block_each_other() {
    let db = Database::new("");
    let open =
        async |name| LedgerOptions::new().table(name).open(pools::sqlx::<sqlx::Postgres>(&db.url(), 1)).await.unwrap();
    let (ledgers, barrier) = ([open("orders").await, open("refunds").await], Barrier::new(2));
    let calls = ledgers.iter().map(|ledger| {
        let transaction = Policy::new().deadline(ms(5000)).transaction(ledger).key("k").request(());
        transaction.run(pg, async |_| anyhow::Ok(barrier.wait().await.is_leader()))
    });
    assert_eq!(try_join_all(calls).await.unwrap().iter().filter(|is_leader| **is_leader).count(), 1);
}

#[tokio::test]
async fn value_that_cannot_be_stored_or_read_is_a_clear_error_and_changes_nothing() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Asymmetric {
        #[serde(skip_serializing)]
        _needed: u8,
    }
    let db = Database::new(CREATE_DEPOSITS);
    let ledger = open_ledger(&db, 1).await;
    macro_rules! store_value {
        ($value:expr) => {{
            let transaction = Policy::new().transaction(&ledger).key("k").request(());
            let result = transaction.run(pg, async |tx| tx.execute(DEPOSIT[0]).await.map(|_| $value)).await;
            result.map(drop).map_err(|error| error.to_string())
        }};
    }
    assert!(store_value!("x".repeat(1 << 20)).unwrap_err().contains("over 1 MiB"));
    assert!(store_value!(Asymmetric { _needed: 1 }).unwrap_err().contains("cannot be read back"));
    assert_eq!(db.count("deposits"), 0);

    store_value!("x".repeat(1_000_000)).unwrap();
    store_value!(String::new()).unwrap();
    assert!(store_value!(7_u8).unwrap_err().contains("does not fit"));
    assert_eq!(db.count("deposits"), 1);

    let reading = Policy::new().transaction(&ledger).read_only().key("r").request(());
    assert!(reading.run(pg, async |_| sqlx::Result::<()>::Ok(())).await.unwrap_err().to_string().contains("read_only"));
}

/// Asserts that a repeated call returns the stored text, for texts of up to 960 kB.
macro_rules! assert_text_round_trips {
    ($pool:expr, $classify:ident) => {
        let ledger = Ledger::open($pool).await.unwrap();
        for text in [0, 20, 80_000].map(|times| "é 漢\0'😀".repeat(times)) {
            for value in [&text, "the body ran again"] {
                let call = Policy::new().transaction(&ledger).key(text.len()).request(());
                assert!(call.run($classify, async |_| anyhow::Ok(value.to_owned())).await.unwrap() == text);
            }
        }
    };
}

#[tokio::test]
async fn large_unicode_value_is_not_corrupted() {
    let (db, mariadb) = (Database::new(""), Schema::new(""));
    assert_text_round_trips!(diesel_deadpool(&db.url(), 1), pg);
    assert_text_round_trips!(mariadb.pool(1), mysql);
}

#[tokio::test]
async fn large_unicode_value_is_not_corrupted_on_oracle_mysql() {
    let schema = Schema::<MySql>::create("");
    assert_text_round_trips!(sea_orm::DatabaseConnection::from(schema.pool(1)), mysql);
}

#[tokio::test]
async fn duplicate_request_waits_without_a_connection_and_only_until_its_deadline() {
    let db = Database::new(CREATE_DEPOSITS);
    let (ledger, begun, finish) = (open_ledger(&db, 2).await, Notify::new(), Notify::new());
    let keyed = |policy: Policy| policy.max(0).transaction(&ledger).key("k").request(());
    let first = keyed(Policy::new()).run(pg, async |_| {
        begun.notify_one();
        finish.notified().await;
        sqlx::Result::<u8>::Ok(1)
    });
    let others = async {
        begun.notified().await;
        let duplicate = |policy| keyed(policy).run(pg, async |_| sqlx::Result::<u8>::Ok(2));
        let error = duplicate(Policy::new().deadline(ms(200))).await.unwrap_err();
        assert!(error.to_string().contains("concurrent request"), "{error}");
        let other_call = async {
            ledger.inner().execute(DEPOSIT[0]).await.unwrap();
            finish.notify_one();
        };
        tokio::join!(try_join_all((0..10).map(|_| duplicate(Policy::new()))), other_call).0.unwrap()
    };
    let (first, duplicates) = tokio::join!(first, others);
    assert_eq!((first.unwrap(), duplicates), (1, vec![1; 10]));
}

#[tokio::test]
async fn serializable_calls_with_different_keys_do_not_conflict() {
    let db = Database::new("");
    // The last of 200 calls waits for all others, so the pool needs the default timeout of 30 s.
    let ledger = Ledger::open(pools::sqlx::<sqlx::Postgres>(&db.url(), 8)).await.unwrap();
    let call = |key: u32| {
        let transaction = Policy::new().max(0).transaction(&ledger).isolation(Isolation::Serializable);
        transaction.key(key).request(()).run(pg, async move |_| sqlx::Result::<u32>::Ok(key))
    };
    assert!(try_join_all((0..200).map(call)).await.unwrap().into_iter().eq(0..200));
}

#[tokio::test]
async fn key_is_consumed_by_a_body_that_continues_after_a_failed_nested_begin() {
    let db = Database::new(CREATE_DEPOSITS);
    let ledger =
        Ledger::open(DatabaseConnection::from(pools::sqlx_0_8::<sqlx_0_8::Postgres>(&db.url(), 1))).await.unwrap();
    let call = || {
        Policy::new().transaction(&ledger).key("k").request(()).run(pg, async |tx| {
            tx.execute_unprepared("nonsense").await.unwrap_err();
            tx.begin().await.unwrap_err();
            tx.execute_unprepared(DEPOSIT[0]).await.map(drop)
        })
    };
    call().await.unwrap_err();
    let repeat = call().await.unwrap_err();
    assert!(repeat.to_string().contains("ended its own transaction"), "{repeat}");
    assert_eq!(db.count("deposits"), 1);
}

#[tokio::test]
async fn sqlite_keeps_keys_and_no_other_rows() {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/db?mode=rwc", directory.path().display());
    let pool = SqlitePool::connect(&url).await.unwrap();
    pool.execute(CREATE_DEPOSITS).await.unwrap();
    let older = sqlx_0_8::SqlitePool::connect(&url).await.unwrap();
    let hook_count = Count::default();
    let pools =
        [Driver::of(pool.clone()), Driver::of(older), Driver::of(sea_orm::DatabaseConnection::from(pool.clone()))];
    for (key, pool) in ["a", "b", "c"].into_iter().zip(pools) {
        let ledger = pool.with_ledger().await.unwrap();
        let call = |value| {
            ledger.run_keyed(KeyedCall { key, request: 0, statements: DEPOSIT, value, hook_count: &hook_count })
        };
        let mut values = try_join_all((0..20).map(call)).await.unwrap();
        values.dedup();
        assert_eq!(values.len(), 1);
        ledger.run(Policy::new(), DEPOSIT).await.unwrap();
    }
    let counts = sqlx::query_as("SELECT (SELECT count(*) FROM deposits), (SELECT count(*) FROM retry_ledger)");
    assert_eq!((counts.fetch_one(&pool).await.unwrap(), hook_count.get()), ((6, 1 + 3), 3));
}
