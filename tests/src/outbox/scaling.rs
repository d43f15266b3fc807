//! How much work a worker causes, counted in statements and rows.

use sqlx::Executor;
use testbed::{Fault, contains};
use tokio::time::{Instant, sleep};

use super::{Fixture, Inbox, POLL, Producer, RunningWorker};
use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::{Count, ms, wait_until};

#[tokio::test]
async fn idle_worker_sends_at_most_one_query_a_second() {
    let db = Database::new("");
    let outbox = Fixture::open(deadpool(&db.url(), 1)).await;
    let (query_count, start_time) = (Count::default(), Instant::now());
    let counter = query_count.clone();
    db.proxy.watch(move |message| _ = contains(message, "retry_outbox").then(|| counter.increment()));
    let worker = RunningWorker::spawn(Inbox::default().create_worker(&outbox));
    sleep(ms(4000)).await;
    worker.stop().await;
    // It starts with one poll and one query of the statistics.
    assert!((3..=start_time.elapsed().as_secs() as u32 + 2).contains(&query_count.get()), "{query_count:?}");
}

#[tokio::test]
async fn commit_wakes_the_worker_without_a_poll() {
    let (db, inbox) = (Database::new(""), Inbox::default());
    let outbox = Fixture::open(deadpool(&db.url(), 1)).await;
    // Every poll reports that the table is empty.
    db.proxy.rule(|message| contains(message, POLL).then_some(Fault::Replace(POLL, "LIMIT 0), -1)")));
    let worker = RunningWorker::spawn(inbox.create_worker(&outbox));
    wait_until("the worker has polled", async || db.proxy.faults() > 0).await;
    for count in 1..=20 {
        Producer::produce(&outbox, &["a"]).await.unwrap();
        inbox.wait_for(count).await;
    }
    worker.stop().await;
}

/// The table's statistics say that it is empty, and no deleted row can be removed from its index.
#[tokio::test]
async fn draining_under_an_old_snapshot_reads_each_row_a_bounded_number_of_times() {
    let (db, inbox) = (Database::new(""), Inbox::default());
    let outbox = Fixture::open(deadpool(&db.url(), 1)).await;
    let insert = |name: &str, due: &str| {
        db.sql(&format!(
            "INSERT INTO retry_outbox (id, name, payload, trace_context, created_at, due_at) SELECT gen_random_uuid(), \
             '{name}', '\"a\"', '', now(), now() + interval '{due}' + n * interval '1 us' FROM generate_series(1, 20000) AS n"
        ))
    };
    db.sql("ANALYZE retry_outbox");
    for (name, due) in [("unhandled", "-2 h"), ("note", "-1 h"), ("note", "1 h")] {
        insert(name, due);
    }
    let pool = sqlx_pool(&db.url(), 1);
    let mut snapshot = pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await.unwrap();
    snapshot.execute("SELECT 1").await.unwrap();

    let (poll_count, counter) = {
        let count = Count::default();
        (count.clone(), count)
    };
    db.proxy.watch(move |message| _ = contains(message, POLL).then(|| counter.increment()));
    inbox.create_worker(&outbox).run_until_idle().await;
    assert_eq!(inbox.count(), 20_000);
    drop(outbox);
    wait_until("the worker's sessions have reported", async || db.count_sessions("true") == 1).await;
    let read_count = "SELECT sum(idx_tup_read) + (SELECT seq_tup_read FROM pg_stat_user_tables WHERE relname = 'retry_outbox') \
                      FROM pg_stat_user_indexes WHERE relname = 'retry_outbox'";
    let read_count: u32 = db.sql(read_count).parse().unwrap();
    // A claim reads two indexes and a delete one. Only a poll starts at the oldest entry.
    assert!((40_000..20_000 * (4 + poll_count.get())).contains(&read_count), "{read_count} rows, {poll_count:?} polls");
}
