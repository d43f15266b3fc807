//! A worker under connection and server faults.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::sync::Arc;

use sqlx::{Connection, Executor, MySql, Postgres};
use testbed::{Fault, Proxy, Replicated, Shutdown, contains};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use super::{Fixture, Inbox, Note, POLL, Producer, RunningWorker, SHORT_LEASE, count_rows, enqueue_many};
use crate::conformance::servers::Server;
use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::drivers::CREATE_DEPOSITS;
use crate::support::mariadb::Schema;
use crate::support::{FAST_RETRY, ms, pools, wait_until};

/// The ID in the DELETE that each poll starts with.
const EMPTY_DELETE: &str = "00000000000000000000000000000001";

/// Injects `fault` at the next statement that contains `text`.
fn inject_once(proxy: &Proxy, text: &'static str, fault: Fault) {
    let mut fault = Some(fault);
    proxy.rule(move |message| {
        fault.take_if(|_| contains(message, text) && (text == POLL || !contains(message, EMPTY_DELETE)))
    });
}

/// Each case has a database of its own, so that they can wait for their leases concurrently.
async fn survive_fault_in_each_statement<S: Server, P: Producer>(connect: impl Fn(&str) -> P) {
    let run_case = async |text: &'static str, fault: Fault| {
        let (db, inbox) = (S::create_with(CREATE_DEPOSITS), Inbox::default());
        let outbox = Fixture::open(connect(&db.url())).await;
        P::produce(&outbox, &["retried", "slow", &"x".repeat(20_000)]).await.unwrap();
        let worker = inbox.create_worker_with(&outbox, |text, delivery| async move {
            sleep(if text == "slow" { SHORT_LEASE / 3 } else { ms(0) }).await;
            (text != "retried" || delivery.attempt > 2).ok_or_else(|| io::Error::other("down"))
        });
        inject_once(db.proxy(), text, fault);
        let worker = RunningWorker::spawn(worker.policy(FAST_RETRY).lease(SHORT_LEASE));
        let is_empty = async || inbox.count() > 0 && count_rows(&outbox).await == (0, 0);
        wait_until(&format!("the table is empty after {fault:?} at {text}"), is_empty).await;
        worker.stop().await;
        let mut texts = inbox.list_texts();
        texts.dedup();
        assert_eq!((texts.len(), db.proxy().faults()), (3, 1), "{fault:?} at {text}");
    };
    // A text from the poll, the claim, the renewal, the payload's query, the failure and the delete.
    let statements = [POLL, "SKIP LOCKED", "SET leased_until", "payload) ", "last_error =", "DELETE"];
    for fault in [Fault::CutBefore, Fault::CutAfter, Fault::StallAfter] {
        futures_util::future::join_all(statements.map(|text| run_case(text, fault))).await;
    }
}

#[tokio::test]
async fn fault_in_any_statement_loses_no_message_on_postgres() {
    survive_fault_in_each_statement::<Database, _>(|url| sqlx_pool(url, 2)).await;
}

#[tokio::test]
async fn fault_in_any_statement_loses_no_message_on_diesel() {
    survive_fault_in_each_statement::<Database, _>(|url| pools::diesel_deadpool(url, 2)).await;
}

#[tokio::test]
async fn fault_in_any_statement_loses_no_message_on_mariadb() {
    survive_fault_in_each_statement::<Schema, _>(|url| pools::sqlx::<MySql>(url, 2)).await;
}

#[tokio::test]
async fn outage_longer_than_the_lease_repeats_no_running_handler() {
    let (db, inbox, gate) = (Database::on_dedicated_server(""), Inbox::default(), Arc::new(Semaphore::new(0)));
    let outbox = Fixture::open(deadpool(&db.url(), 2)).await;
    let worker = inbox.create_worker_with(&outbox, {
        let gate = Arc::clone(&gate);
        move |_, _| {
            let gate = Arc::clone(&gate);
            async move { gate.acquire().await.map(|permit| permit.forget()) }
        }
    });
    let worker = RunningWorker::spawn(worker.lease(SHORT_LEASE));
    enqueue_many(&outbox, 4).await;
    inbox.wait_for(4).await;
    // The claim is not durable until a later commit is.
    db.sql("CHECKPOINT");
    db.server.stop(Shutdown::Immediate);
    gate.add_permits(2);
    sleep(SHORT_LEASE + ms(500)).await;
    db.server.resume();

    Producer::produce(&outbox, &["after"]).await.unwrap();
    inbox.wait_for(5).await;
    gate.add_permits(10);
    wait_until("the table is empty", async || db.count("retry_outbox") == 1).await;
    worker.stop().await;
    assert_eq!(inbox.list_texts(), ["0000", "0001", "0002", "0003", "after"]);
}

#[tokio::test]
async fn shutdown_in_an_outage_ends_and_keeps_the_message() {
    let (db, inbox) = (Database::new(""), Inbox::default());
    let outbox = Fixture::open(deadpool(&db.url(), 1)).await;
    enqueue_many(&outbox, 1).await;
    db.proxy
        .rule(|message| (contains(message, "DELETE") && !contains(message, EMPTY_DELETE)).then_some(Fault::CutBefore));
    let worker = RunningWorker::spawn(inbox.create_worker(&outbox));
    wait_until("the delete has failed", async || db.proxy.faults() > 0).await;
    db.proxy.refuse();
    worker.stop().await;
    assert_eq!((inbox.count(), db.count("retry_outbox WHERE name = 'note'")), (1, 1));
}

#[tokio::test]
async fn idle_worker_leaves_a_demoted_primary() {
    let (mut cluster, inbox) = (Replicated::start(), Inbox::default());
    let proxy = Proxy::to(cluster.primary().port());
    let outbox = Fixture::open(deadpool(&testbed::Postgres::url_at(proxy.port()), 1)).await;
    let worker = RunningWorker::spawn(inbox.create_worker(&outbox));
    Producer::produce(&outbox, &["before"]).await.unwrap();
    wait_until("the table is empty", async || count_rows(&outbox).await == (0, 0)).await;

    cluster.switch_over(&proxy);
    // Another process's message does not wake the worker.
    let other = Fixture::open(deadpool(&cluster.primary().url(), 1)).await;
    Producer::produce(&other, &["after"]).await.unwrap();
    wait_until("the table is empty", async || count_rows(&other).await == (0, 0)).await;
    worker.stop().await;
    assert_eq!(inbox.list_texts(), ["after", "before"]);
}

/// A failover would undo a commit that only the primary has.
#[tokio::test]
async fn message_is_not_delivered_before_the_synchronous_standby_has_it() {
    let (cluster, inbox) = (Replicated::start(), Inbox::default());
    let outbox = Fixture::open(sqlx_pool(&cluster.primary().url(), 1)).await;
    cluster.standby().stop(Shutdown::Immediate);
    let mut tx = outbox.pool.begin().await.unwrap();
    tx.execute("SET LOCAL synchronous_commit = local").await.unwrap();
    outbox.enqueue(&mut tx, &Note("local".to_owned())).await.unwrap();
    tx.commit().await.unwrap();

    let worker = RunningWorker::spawn(inbox.create_worker(&outbox));
    let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE '%SKIP LOCKED%'";
    wait_until("the claim waits for the standby", async || cluster.primary().sql(waiting) == "1").await;
    assert_eq!(inbox.count(), 0);
    cluster.standby().resume();
    inbox.wait_for(1).await;
    worker.stop().await;
}

#[tokio::test]
async fn leases_are_renewed_while_handlers_occupy_the_pool() {
    let (db, inbox) = (Database::new(""), Inbox::default());
    let outbox = Fixture::open(deadpool(&db.url(), 1)).await;
    enqueue_many(&outbox, 1).await;
    let _occupied = outbox.pool.get().await.unwrap();
    let worker = inbox.create_worker_with(&outbox, |_, _| pending::<Result<(), Infallible>>());
    let worker = RunningWorker::spawn(worker.lease(SHORT_LEASE));
    let is_renewed = async || db.count("retry_outbox WHERE leased_until > started_at + interval '3 s'") == 1;
    wait_until("the lease has been renewed", is_renewed).await;
    worker.abort().await;
}

#[tokio::test]
async fn renewal_that_waited_for_a_lock_repeats_no_running_handler() {
    let (db, inbox) = (Database::new(""), Inbox::default());
    let outbox = Fixture::open(sqlx_pool(&db.url(), 1)).await;
    enqueue_many(&outbox, 3).await;
    let worker = inbox.create_worker_with(&outbox, |_, _| pending::<Result<(), Infallible>>());
    let worker = RunningWorker::spawn(worker.lease(SHORT_LEASE));
    inbox.wait_for(3).await;
    let mut tx = outbox.pool.begin().await.unwrap();
    tx.execute("SELECT FROM retry_outbox WHERE name = 'note' LIMIT 1 FOR UPDATE").await.unwrap();
    wait_until("the renewal waits", async || db.count_sessions("wait_event_type = 'Lock'") == 1).await;
    sleep(SHORT_LEASE + ms(200)).await;
    tx.rollback().await.unwrap();
    Producer::produce(&outbox, &["after"]).await.unwrap();
    inbox.wait_for(4).await;
    assert_eq!(inbox.list_texts(), ["0000", "0001", "0002", "after"]);
    worker.abort().await;
}

#[tokio::test]
async fn failure_under_a_lost_lease_changes_nothing() {
    let (db, inbox, gate) = (Database::new(""), Inbox::default(), Arc::new(Semaphore::new(0)));
    let outbox = Fixture::open(deadpool(&db.url(), 1)).await;
    enqueue_many(&outbox, 1).await;
    let worker = inbox.create_worker_with(&outbox, {
        let gate = Arc::clone(&gate);
        move |_, _| {
            let gate = Arc::clone(&gate);
            async move { gate.acquire().await.map(drop) }
        }
    });
    let worker = RunningWorker::spawn(worker.policy(FAST_RETRY.max(0)));
    inbox.wait_for(1).await;
    db.sql("UPDATE retry_outbox SET lease_id = 7 WHERE name = 'note'");
    gate.close();
    worker.stop().await;
    assert_eq!(db.count("retry_outbox WHERE lease_id = 7 AND due_at IS NOT NULL AND failure_count = 0"), 1);
}

async fn pass_an_open_producer<DB: sqlx::Database>(pool: sqlx::Pool<DB>)
where
    sqlx::Pool<DB>: Producer<Pool: retry_runtime::driver::Pool<Connection = DB::Connection>>,
    DB::Connection: retry_runtime::driver::Connection,
    for<'c> &'c mut DB::Connection: retry_runtime::bounds::TransactionHandle<DB::Connection>,
{
    let (outbox, inbox) = (Fixture::open(pool).await, Inbox::default());
    let worker = RunningWorker::spawn(inbox.create_worker(&outbox));
    let mut connection = outbox.pool.acquire().await.unwrap();
    let mut tx = connection.begin().await.unwrap();
    outbox.enqueue(&mut *tx, &Note("late".to_owned())).await.unwrap();
    enqueue_many(&outbox, 20).await;
    wait_until("the committed messages are deleted", async || count_rows(&outbox).await == (0, 0)).await;
    assert_eq!(inbox.count(), 20);
    // Its `due_at` is behind every cursor by now.
    tx.commit().await.unwrap();
    inbox.wait_for(21).await;
    worker.stop().await;
}

#[tokio::test]
async fn uncommitted_message_blocks_nothing_and_is_delivered_after_its_commit() {
    let (db, schema) = (Database::new(""), Schema::new(CREATE_DEPOSITS));
    tokio::join!(pass_an_open_producer(pools::sqlx::<Postgres>(&db.url(), 2)), pass_an_open_producer(schema.pool(2)));
}

#[tokio::test]
async fn uncommitted_message_blocks_nothing_on_oracle_mysql() {
    let schema = Schema::<testbed::MySql>::create(CREATE_DEPOSITS);
    pass_an_open_producer(schema.pool(2)).await;
}
