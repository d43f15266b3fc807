//! After-commit hooks, without a ledger.

use std::sync::{Arc, Mutex};

use retry_runtime::classifiers::{mysql, pg};
use retry_runtime::{Policy, after_commit, non_idempotent, retry_transient, testing};
use sqlx::{Executor, PgPool};
use testbed::Fault;
use tracing::Instrument;

use super::{CREATE_DEPOSITS, DEPOSIT};
use crate::conformance::suite::completes_within_polls;
use crate::support::database::{Database, client, sqlx_pool};
use crate::support::logs::Logs;
use crate::support::mariadb::Schema;
use crate::support::{Count, ms, wait_until};

type Mails = Arc<Mutex<Vec<u32>>>;

#[non_idempotent]
fn mail(mails: &Mails, number: u32) {
    mails.lock().unwrap().push(number);
}

fn mail_later(mails: &Mails, number: u32) {
    let mails = Arc::clone(mails);
    after_commit(async move {
        tokio::time::sleep(ms(u64::from(30 - number % 30))).await;
        mail(&mails, number);
    });
}

#[retry_transient(base_ms = 1, classify = pg, transaction(tx = pool))]
async fn order(pool: &PgPool, mails: &Mails, runs: &Count, failures: u32) -> sqlx::Result<()> {
    tx.execute(DEPOSIT[0]).await?;
    mail_later(mails, 10 * (runs.get() + 1));
    after_commit(async { std::panic::resume_unwind(Box::new(())) });
    mail_later(mails, 10 * (runs.get() + 1) + 1);
    Ok(runs.fail_first(failures)?)
}

#[tokio::test]
async fn only_the_committed_attempts_hooks_run_in_order_despite_a_panic() {
    let db = Database::new(CREATE_DEPOSITS);
    let pool = sqlx_pool(&db.url(), 1);
    let mailed = async |failures, fault: Option<Fault>| {
        let mails = Mails::default();
        fault.into_iter().for_each(|fault| db.proxy.once("COMMIT", fault));
        let _ = order(&pool, &mails, &Count::default(), failures).await;
        Arc::into_inner(mails).unwrap().into_inner().unwrap()
    };
    assert_eq!(mailed(1, None).await, [20, 21]);
    assert_eq!(mailed(9, None).await, [0; 0]);
    assert_eq!(mailed(0, Some(Fault::CutAfter)).await, [10, 11]);
    assert_eq!(mailed(0, Some(Fault::CutBefore)).await, [20, 21]);
    assert_eq!(testing::replayed(mailed(0, None)).await, [20, 21]);
    assert_eq!(testing::commit_unknown(mailed(0, None)).await, [0; 0]);
    assert_eq!(db.proxy.faults(), 2);
}

#[tokio::test]
async fn hook_runs_after_the_connection_is_released_and_stops_an_outer_retry() {
    let (db, hook_count) = (Database::new(""), Count::default());
    let pool = sqlx_pool(&db.url(), 1);
    let outer = Policy::new().retry(pg, || async {
        let reading = Policy::new().transaction(&pool).read_only().run(pg, async |_| {
            let (pool, hook_count) = (pool.clone(), hook_count.clone());
            after_commit(async move { _ = pool.acquire().await.map(|_| hook_count.increment()) });
            sqlx::Result::<()>::Ok(())
        });
        reading.await?;
        Count::default().fail().map_err(sqlx::Error::Io)
    });
    outer.await.unwrap_err();
    assert_eq!(hook_count.get(), 1);
}

#[tokio::test]
async fn hook_runs_if_and_only_if_committed_after_cancellation_at_any_poll() {
    let (db, schema) = (Database::new(CREATE_DEPOSITS), Schema::new(CREATE_DEPOSITS));
    let (on_pg, on_mysql) = (sqlx_pool(&db.url(), 1), schema.pool(1));
    for (is_pg, proxy) in [(true, &db.proxy), (false, &schema.proxy)] {
        let hook_count = Count::default();
        let register_hook = || {
            let hook_count = hook_count.clone();
            after_commit(async move { _ = hook_count.increment() });
        };
        proxy.watch(|_| std::thread::sleep(ms(5)));
        let (mut polls, mut finished_count) = (0, 0);
        loop {
            polls += 1;
            let call = Box::pin(async {
                match is_pg {
                    true => {
                        Policy::new()
                            .transaction(&on_pg)
                            .run(pg, async |tx| tx.execute(DEPOSIT[0]).await.map(|_| register_hook()))
                            .await?
                    }
                    false => {
                        Policy::new()
                            .transaction(&on_mysql)
                            .run(mysql, async |tx| tx.execute(DEPOSIT[0]).await.map(|_| register_hook()))
                            .await?
                    }
                }
                Ok(())
            });
            let has_finished = completes_within_polls(polls, call).await;
            // The pool's only slot is released only after the commit status is known.
            const COUNT: &str = "SELECT count(*) FROM deposits";
            let rows: i64 = match is_pg {
                true => sqlx::query_scalar(COUNT).fetch_one(&on_pg).await.unwrap(),
                false => sqlx::query_scalar(COUNT).fetch_one(&on_mysql).await.unwrap(),
            };
            assert_eq!(i64::from(hook_count.get()), rows);
            if has_finished {
                finished_count += 1;
                if rows > finished_count {
                    break;
                }
                // The number of polls varies between calls, so a pass can skip the poll that follows COMMIT.
                assert!(finished_count < 10, "no call was dropped after its COMMIT");
                polls = 0;
            }
        }
    }
}

#[tokio::test]
async fn after_commit_outside_a_transaction_panics_and_names_the_fix() {
    let db = Database::new("");
    let (pool, ran) = (sqlx_pool(&db.url(), 1), Count::default());
    let spawning = Policy::new().transaction(&pool).run(pg, async |_| {
        let ran = ran.clone();
        sqlx::Result::<_>::Ok(tokio::spawn(async { after_commit(async move { _ = ran.increment() }) }).await)
    });
    let panic = spawning.await.unwrap().unwrap_err().into_panic();
    assert!(panic.downcast_ref::<&str>().unwrap().contains("not from a spawned task"));
    wait_until("the connection is released", async || pool.num_idle() == 1).await;
    assert_eq!(ran.get(), 0);
}

#[tokio::test]
async fn hook_can_use_the_pool_and_register_a_hook_and_keeps_its_span() {
    #[retry_transient(classify = pg, transaction(tx = pool))]
    async fn order(pool: &PgPool, mails: &Mails) -> sqlx::Result<()> {
        let pool = pool.clone();
        let first_mails = Arc::clone(mails);
        after_commit(async move {
            assert_eq!(tracing::Span::current().metadata().unwrap().name(), "request");
            mail_later(&first_mails, 1);
            pool.execute(DEPOSIT[0]).await.unwrap();
        });
        mail_later(mails, 2);
        Ok(())
    }
    let (db, mails, _logs) = (Database::new(CREATE_DEPOSITS), Mails::default(), Logs::capture());
    order(&sqlx_pool(&db.url(), 1), &mails).instrument(tracing::info_span!("request")).await.unwrap();
    assert_eq!((&*mails.lock().unwrap(), db.count("deposits")), (&vec![1, 2], 1));
}

#[tokio::test]
async fn hooks_that_are_lost_with_a_borrowed_connection_are_reported() {
    let (db, logs) = (Database::new(""), Logs::capture());
    let mut client = client(&db.url()).await.unwrap();
    db.proxy.once("COMMIT", Fault::StallAfter);
    tokio::select! {
        result = Policy::new().transaction(&mut client).run(pg, async |_| { after_commit(async {}); anyhow::Ok(()) }) => panic!("{result:?}"),
        () = wait_until("COMMIT is sent", async || db.proxy.faults() == 1) => {}
    }
    assert!(logs.take().join("\n").contains("its hooks will not run"));
}
