//! Retries, dead letters, leases and shutdown, on each database.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use retry_runtime::classifiers::pg;
use retry_runtime::outbox::Worker;
use retry_runtime::{Delivery, Marked, Message, Outbox, Verdict, classify};
use sqlx::{MySql, Postgres, Sqlite};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::{Fixture, Inbox, Note, OtherNote, Producer, RunningWorker, SHORT_LEASE, count_rows, enqueue_many};
use crate::support::database::Database;
use crate::support::drivers::CREATE_DEPOSITS;
use crate::support::mariadb::Schema;
use crate::support::{Count, FAST_RETRY, ms, pools, wait_until};

macro_rules! test_databases {
    ($($test:ident),*) => {$(
        mod $test {
            use super::*;

            #[tokio::test]
            async fn postgres() {
                let db = Database::new("");
                $test(Fixture::open(pools::sqlx::<Postgres>(&db.url(), 2)).await).await;
            }

            #[tokio::test]
            async fn mariadb() {
                let db = Schema::new(CREATE_DEPOSITS);
                $test(Fixture::open(db.pool(2)).await).await;
            }

            #[tokio::test]
            async fn oracle_mysql() {
                let db = Schema::<testbed::MySql>::create(CREATE_DEPOSITS);
                $test(Fixture::open(pools::sqlx::<MySql>(&db.url("root"), 2)).await).await;
            }

            #[tokio::test]
            async fn sqlite() {
                $test(open_in_memory().await).await;
            }
        }
    )*};
}

test_databases!(
    competing_workers_deliver_each_message_once,
    lease_is_renewed_while_the_handler_runs_and_expires_afterwards,
    shutdown_finishes_running_handlers_and_releases_other_messages,
    late_retry_becomes_a_dead_letter_without_running
);

async fn open_in_memory() -> Fixture<sqlx::SqlitePool> {
    Fixture::open(pools::sqlx::<Sqlite>("sqlite::memory:", 1)).await
}

async fn list_errors<P>(outbox: &Outbox<P>) -> Vec<(u32, String)> {
    let dead_letters = outbox.list_dead_letters(100).await.unwrap().into_iter();
    let mut errors: Vec<_> = dead_letters.map(|dead_letter| (dead_letter.attempt_count, dead_letter.error)).collect();
    errors.sort();
    errors
}

async fn competing_workers_deliver_each_message_once<P: Producer>(outbox: Fixture<P>) {
    let (inbox, texts) = (Inbox::default(), enqueue_many(&outbox, 1500).await);
    let other_count = Count::default();
    let other_worker = outbox.worker().handle({
        let other_count = other_count.clone();
        move |_: OtherNote, _| std::future::ready(other_count.fail())
    });
    other_worker.run_until_idle().await;
    assert_eq!((other_count.get(), count_rows(&outbox).await), (0, (1500, 0)));

    futures_util::future::join_all((0..3).map(|_| inbox.create_worker(&outbox).run_until_idle())).await;
    assert_eq!((inbox.list_texts(), count_rows(&outbox).await), (texts, (0, 0)));
}

async fn lease_is_renewed_while_the_handler_runs_and_expires_afterwards<P: Producer>(outbox: Fixture<P>) {
    let (inbox, id) = (Inbox::default(), P::produce(&outbox, &["slow"]).await.unwrap()[0]);
    let first = inbox.create_worker_with(&outbox, |_, _| pending::<Result<(), Infallible>>());
    let first = RunningWorker::spawn(first.lease(SHORT_LEASE));
    inbox.wait_for(1).await;
    let second = RunningWorker::spawn(inbox.create_worker(&outbox));
    sleep(SHORT_LEASE * 2).await;
    assert_eq!(inbox.count(), 1);

    first.abort().await;
    inbox.wait_for(2).await;
    second.stop().await;
    assert_eq!((inbox.list_attempts(), count_rows(&outbox).await), (vec![(id, 1), (id, 2)], (0, 0)));
}

async fn shutdown_finishes_running_handlers_and_releases_other_messages<P: Producer>(outbox: Fixture<P>) {
    // The fast messages make the worker prefetch, and the rest then wait for a permit.
    let (inbox, texts, permits) = (Inbox::default(), enqueue_many(&outbox, 600).await, Arc::new(Semaphore::new(200)));
    let worker = inbox.create_worker_with(&outbox, {
        let permits = Arc::clone(&permits);
        move |_, _| {
            let permits = Arc::clone(&permits);
            async move { permits.acquire().await.map(|permit| permit.forget()) }
        }
    });
    let worker = RunningWorker::spawn(worker);
    inbox.wait_for(208).await;
    let mut stopped = Box::pin(worker.stop());
    assert!(tokio::time::timeout(ms(300), &mut stopped).await.is_err());
    permits.add_permits(1000);
    stopped.await;
    assert_eq!((inbox.count(), count_rows(&outbox).await), (208, (392, 0)));

    // This would not wait for a lease to expire.
    inbox.create_worker(&outbox).run_until_idle().await;
    assert_eq!(inbox.list_texts(), texts);
    assert!(inbox.list_attempts().iter().all(|(_, attempt)| *attempt == 1));
}

async fn late_retry_becomes_a_dead_letter_without_running<P: Producer>(outbox: Fixture<P>) {
    let (inbox, policy) = (Inbox::default(), Worker::DEFAULT_POLICY.base(ms(2000)).deadline(ms(3000)));
    P::produce(&outbox, &["retried"]).await.unwrap();
    let worker = inbox.create_worker_with(&outbox, |_, _| async { Err(io::Error::other("down")) });
    worker.policy(policy).run_until_idle().await;
    assert_eq!((inbox.count(), count_rows(&outbox).await), (1, (1, 0)));

    // A first attempt is never late.
    P::produce(&outbox, &["new"]).await.unwrap();
    sleep(ms(3100)).await;
    assert!(outbox.get_statistics().await.unwrap().oldest_age >= ms(3000));
    inbox.create_worker(&outbox).policy(policy).run_until_idle().await;
    assert_eq!(inbox.list_texts(), ["new", "retried"]);
    assert_eq!(list_errors(&outbox).await, [(1, "down".to_owned())]);
}

#[tokio::test]
async fn verdict_decides_between_a_retry_and_a_dead_letter() {
    let (outbox, inbox) = (open_in_memory().await, Inbox::default());
    let texts = ["unknown", "permanent", "user", "panic", "panic before the future", "timeout", "recovers"];
    Producer::produce(&outbox, &texts).await.unwrap();
    let worker = inbox.create_worker_with(&outbox, |text, delivery| {
        assert!(text != "panic before the future", "early");
        async move {
            match &*text {
                "permanent" => Err(io::Error::other(Marked::new(Verdict::PERMANENT, "no such address"))),
                "user" => Err(io::Error::other(Marked::new(Verdict::USER, "declined"))),
                "panic" => panic!("attempt {}", delivery.attempt),
                "timeout" => pending().await,
                "recovers" if delivery.attempt == 3 => Ok(()),
                _ => Err(io::Error::other("odd")),
            }
        }
    });
    worker.policy(FAST_RETRY.max(2).timeout(ms(50))).run_until_idle().await;
    let errors = list_errors(&outbox).await;
    let expected_errors = [
        (1, "declined"),
        (1, "no such address"),
        (3, "odd"),
        (3, "the attempt timed out"),
        (3, "the handler panicked: attempt 3"),
        (3, "the handler panicked: early"),
    ];
    assert_eq!(errors.iter().map(|(count, error)| (*count, &**error)).collect::<Vec<_>>(), expected_errors);
    assert_eq!((inbox.count(), count_rows(&outbox).await), (17, (0, 6)));
}

#[tokio::test]
async fn classifier_sees_the_error_inside_anyhow() {
    let db = Database::new("");
    let outbox = Fixture::open(pools::sqlx::<Postgres>(&db.url(), 2)).await;
    Producer::produce(&outbox, &["a"]).await.unwrap();
    let pool = outbox.pool.clone();
    let worker = outbox.worker().classify(pg).handle(move |_: Note, _| {
        let pool = pool.clone();
        async move { sqlx::query("SELECT 1 / 0").execute(&pool).await.map(drop).map_err(anyhow::Error::from) }
    });
    worker.run_until_idle().await;
    assert_eq!(count_rows(&outbox).await, (0, 1));
}

#[tokio::test]
async fn retry_after_is_honoured_above_the_cap() {
    let (outbox, inbox) = (open_in_memory().await, Inbox::default());
    Producer::produce(&outbox, &["a"]).await.unwrap();
    let worker = inbox.create_worker_with(&outbox, |_, delivery| async move {
        (delivery.attempt > 1).ok_or_else(|| Marked::new(Verdict::UNAVAILABLE.after(ms(400)), "throttled"))
    });
    let start_time = Instant::now();
    worker.policy(FAST_RETRY.cap(ms(1))).run_until_idle().await;
    assert!(start_time.elapsed() >= ms(400));
    assert_eq!((inbox.count(), count_rows(&outbox).await), (2, (0, 0)));
}

#[tokio::test]
async fn undecodable_payload_is_retried_and_kept_for_a_newer_release() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct OldNote(u32);

    impl Message for OldNote {
        const NAME: &'static str = Note::NAME;
    }

    let (outbox, inbox) = (open_in_memory().await, Inbox::default());
    let id = Producer::produce(&outbox, &["text"]).await.unwrap()[0];
    let old_worker = outbox.worker().handle(|_: OldNote, _| async { anyhow::Ok(()) });
    old_worker.policy(FAST_RETRY).run_until_idle().await;
    let [(4, error)] = &list_errors(&outbox).await[..] else { panic!("not one dead letter after 4 attempts") };
    assert!(error.starts_with("the payload does not decode: invalid type"), "{error}");

    assert!(outbox.retry_dead_letter(id).await.unwrap());
    inbox.create_worker(&outbox).run_until_idle().await;
    assert_eq!((inbox.list_texts(), inbox.list_attempts()), (vec!["text".to_owned()], vec![(id, 1)]));
}

#[tokio::test]
async fn oversized_payload_fails_its_transaction_permanently() {
    let outbox = open_in_memory().await;
    let error = Producer::produce(&outbox, &["small", &"secret".repeat(200_000)]).await.unwrap_err();
    let text = format!("{error:?}");
    assert!(text.contains("over 1 MiB") && !text.contains("secret"), "{text}");
    assert_eq!((classify(error.as_ref(), pg), count_rows(&outbox).await), (Verdict::PERMANENT, (0, 0)));
}

#[tokio::test]
async fn slow_handlers_leave_the_backlog_to_other_workers() {
    let (outbox, slow_inbox, fast_inbox) = (open_in_memory().await, Inbox::default(), Inbox::default());
    enqueue_many(&outbox, 100).await;
    let slow = slow_inbox.create_worker_with(&outbox, |_, _| pending::<Result<(), Infallible>>());
    let slow = RunningWorker::spawn(slow.concurrency(3));
    slow_inbox.wait_for(3).await;
    fast_inbox.create_worker(&outbox).run_until_idle().await;
    assert_eq!((slow_inbox.count(), fast_inbox.count()), (3, 97));
    slow.abort().await;
}

#[tokio::test]
async fn prefetched_messages_are_released_when_handlers_stall() {
    let (outbox, slow_inbox, fast_inbox) = (open_in_memory().await, Inbox::default(), Inbox::default());
    enqueue_many(&outbox, 600).await;
    let slow = slow_inbox.create_worker_with(&outbox, |text, _| async move {
        if &*text < "0200" { Ok::<_, Infallible>(()) } else { pending().await }
    });
    let slow = RunningWorker::spawn(slow.lease(SHORT_LEASE));
    wait_until("every slot is stalled", async || {
        slow_inbox.list_texts().iter().filter(|text| &***text >= "0200").count() == 8
    })
    .await;
    let fast = RunningWorker::spawn(fast_inbox.create_worker(&outbox));
    fast_inbox.wait_for(600 - slow_inbox.count()).await;
    assert!(fast_inbox.list_attempts().iter().all(|(_, attempt)| *attempt == 1));
    slow.abort().await;
    fast.stop().await;
}

#[tokio::test]
async fn backlog_of_one_name_does_not_starve_another() {
    let (outbox, inbox, backlog_count) = (open_in_memory().await, Inbox::default(), Count::default());
    enqueue_many(&outbox, 3000).await;
    let mut tx = outbox.pool.begin().await.unwrap();
    outbox.enqueue(&mut tx, &OtherNote(1)).await.unwrap();
    tx.commit().await.unwrap();
    let (observed, counter) = (inbox.clone(), backlog_count.clone());
    let worker = inbox.create_worker(&outbox).handle(move |_: OtherNote, _: Delivery| {
        (observed.count()..3000).for_each(|_| _ = counter.increment());
        async { anyhow::Ok(()) }
    });
    worker.run_until_idle().await;
    assert!(backlog_count.get() > 2000, "{backlog_count:?}");
}

async fn update_rows(outbox: &Fixture<sqlx::SqlitePool>, assignments: &str) {
    let update = format!("UPDATE retry_outbox SET {assignments}");
    sqlx::query(sqlx::AssertSqlSafe(update)).execute(&outbox.pool).await.unwrap();
}

#[tokio::test]
async fn suspects_run_one_at_a_time_and_do_not_hold_up_new_messages() {
    let (outbox, inbox) = (open_in_memory().await, Inbox::default());
    Producer::produce(&outbox, &["suspect"; 50]).await.unwrap();
    update_rows(&outbox, "crash_count = 2").await;
    enqueue_many(&outbox, 100).await;
    let worker = inbox.create_worker_with(&outbox, |text, _| async move {
        if text == "suspect" { pending().await } else { Ok::<_, Infallible>(()) }
    });
    let worker = RunningWorker::spawn(worker);
    wait_until("the new messages are deleted", async || count_rows(&outbox).await == (50, 0)).await;
    wait_until("a suspect has started", async || inbox.count() == 101).await;
    worker.abort().await;
}

#[tokio::test]
async fn last_attempt_of_a_suspect_runs_alone() {
    let (outbox, inbox, finished) = (open_in_memory().await, Inbox::default(), Count::default());
    Producer::produce(&outbox, &["before", "suspect", "after"]).await.unwrap();
    update_rows(&outbox, "crash_count = 4 WHERE payload LIKE '%suspect%'").await;
    let (started, counter) = (inbox.clone(), finished.clone());
    let worker = inbox.create_worker_with(&outbox, move |text, _| {
        let (started, finished) = (started.clone(), counter.clone());
        async move {
            sleep(ms(if text == "suspect" { 100 } else { 300 })).await;
            let running_count = started.count() as u32 - finished.get();
            finished.increment();
            (text != "suspect" || running_count == 1).ok_or(Marked::new(Verdict::PERMANENT, "not alone"))
        }
    });
    worker.run_until_idle().await;
    assert_eq!((finished.get(), count_rows(&outbox).await), (3, (0, 0)));
}

#[tokio::test]
async fn expired_lease_outlives_a_short_deadline_but_not_a_long_downtime() {
    let (outbox, inbox) = (open_in_memory().await, Inbox::default());
    Producer::produce(&outbox, &["minute", "day"]).await.unwrap();
    let started_at = "due_at - iif(payload LIKE '%day%', 86400, 60) * 1000000";
    update_rows(&outbox, &format!("lease_id = 7, leased_until = 0, started_at = {started_at}")).await;
    inbox.create_worker(&outbox).policy(FAST_RETRY.deadline(ms(1000))).run_until_idle().await;
    assert_eq!(inbox.list_texts(), ["minute"]);
    assert!(list_errors(&outbox).await[0].1.ends_with("the handler may not have run"));
}

#[tokio::test]
async fn raw_json_is_delivered_byte_for_byte() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Webhook(Box<serde_json::value::RawValue>);

    impl Message for Webhook {
        const NAME: &'static str = "webhook";
    }

    const BODY: &str = "{\n  \"name\": \"Zoë Zo\\u00eb\"\n}";
    let outbox = open_in_memory().await;
    let mut tx = outbox.pool.begin().await.unwrap();
    outbox.enqueue(&mut tx, &Webhook(serde_json::from_str(BODY).unwrap())).await.unwrap();
    tx.commit().await.unwrap();
    let handler =
        |Webhook(body), _| async move { (body.get() == BODY).ok_or(Marked::new(Verdict::PERMANENT, "changed")) };
    outbox.worker().handle(handler).run_until_idle().await;
    assert_eq!(count_rows(&outbox).await, (0, 0));
}

#[tokio::test]
async fn completed_shutdown_starts_no_handler() {
    let (outbox, inbox) = (open_in_memory().await, Inbox::default());
    enqueue_many(&outbox, 1).await;
    inbox.create_worker(&outbox).run(async {}).await;
    assert_eq!((inbox.count(), count_rows(&outbox).await), (0, (1, 0)));
}

#[tokio::test]
#[should_panic = "already has a handler for the message name `note`"]
async fn second_handler_for_a_name_panics() {
    let outbox = open_in_memory().await;
    let _ = Inbox::default().create_worker(&outbox).handle(|_: Note, _| async { anyhow::Ok(()) });
}

#[tokio::test]
async fn default_policy_retries_for_hours_and_ends_before_a_ledger_prunes_the_key() {
    let (outbox, inbox) = (open_in_memory().await, Inbox::default());
    enqueue_many(&outbox, 1).await;
    // Each round moves the row's times back by its delay, as if that had passed.
    let mut elapsed = Duration::ZERO;
    loop {
        inbox.create_worker_with(&outbox, |_, _| async { Err(io::Error::other("down")) }).run_until_idle().await;
        let delay = "SELECT due_at - unixepoch('subsec') * 1e6 FROM retry_outbox WHERE due_at IS NOT NULL";
        let Some(micros) = sqlx::query_scalar::<_, f64>(delay).fetch_optional(&outbox.pool).await.unwrap() else {
            break;
        };
        let shift = sqlx::query("UPDATE retry_outbox SET due_at = due_at - ?1, started_at = started_at - ?1");
        shift.bind(micros as i64).execute(&outbox.pool).await.unwrap();
        elapsed += Duration::from_micros(micros as u64);
    }
    assert!(inbox.count() == 31 && (7..12).contains(&(elapsed.as_secs() / 3600)), "{} in {elapsed:?}", inbox.count());
}
