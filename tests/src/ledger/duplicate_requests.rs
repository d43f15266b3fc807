//! Concurrent duplicate requests from two processes. The second is this test binary, running
//! [`duplicate_request_subprocess`].

use std::process::{Child, Command, Stdio};
use std::sync::mpsc;

use futures_util::future::try_join_all;
use retry_runtime::classifiers::{mysql, pg};
use retry_runtime::{Isolation, Ledger, Policy};
use sqlx::{AssertSqlSafe, Executor};
use testbed::{Fault, MySql, Proxy, contains};

use crate::conformance::ledger::is_commit;
use crate::conformance::servers::Server;
use crate::support::database::{Database, sqlx_pool};
use crate::support::drivers::CREATE_DEPOSITS;
use crate::support::mariadb::Schema;
use crate::support::{ms, pools};

const LEVELS: [Isolation; 3] = [Isolation::ReadCommitted, Isolation::RepeatableRead, Isolation::Serializable];

fn is_keyed_begin(message: &[u8]) -> bool {
    contains(message, "retry_ledger") && (contains(message, "DEFERRABLE") || contains(message, "SAVEPOINT"))
}

/// Makes `calls` concurrent calls with `key`. The body inserts and returns its process ID, and all calls must return
/// the same ID.
async fn run_concurrent_calls(url: &str, level: usize, key: &str, calls: usize) -> u32 {
    let insert = format!("INSERT INTO deposits VALUES ({})", std::process::id());
    macro_rules! on {
        ($pool:expr, $classify:ident) => {{
            let ledger = Ledger::open($pool).await.unwrap();
            try_join_all((0..calls).map(|_| {
                let transaction = Policy::new().transaction(&ledger).isolation(LEVELS[level]).key(key).request(());
                transaction
                    .run($classify, async |tx| tx.execute(AssertSqlSafe(&*insert)).await.map(|_| std::process::id()))
            }))
            .await
            .unwrap()
        }};
    }
    let mut values = match url.starts_with("mysql") {
        true => on!(pools::sqlx::<sqlx::MySql>(url, 8), mysql),
        false => on!(sqlx_pool(url, 8), pg),
    };
    values.dedup();
    assert_eq!(values.len(), 1);
    values[0]
}

#[tokio::test]
#[ignore = "the other tests in this module run it as a subprocess"]
async fn duplicate_request_subprocess() {
    let job = std::env::var("DUPLICATE_REQUEST_JOB").unwrap();
    let [url, level, key, calls] = job.split(' ').collect::<Vec<_>>()[..] else { panic!("{job}") };
    println!("\nvalue {}", run_concurrent_calls(url, level.parse().unwrap(), key, calls.parse().unwrap()).await);
}

fn spawn_subprocess(url: &str, level: usize, key: &str, calls: usize) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--ignored", "--nocapture", "duplicate_request_subprocess"])
        .env("DUPLICATE_REQUEST_JOB", format!("{url} {level} {key} {calls}"));
    command.stdout(Stdio::piped()).spawn().unwrap()
}

async fn assert_concurrent_calls_commit_once<S: Server>() {
    let db = S::create_with(CREATE_DEPOSITS);
    for level in 0..LEVELS.len() {
        // Waits until the subprocess has begun to insert its ledger rows before starting this process's calls.
        let (insert_sender, insert_receiver) = mpsc::channel();
        db.proxy().watch(move |message| _ = is_keyed_begin(message).then(|| insert_sender.send(())));
        let other = spawn_subprocess(&db.url(), level, &level.to_string(), 50);
        insert_receiver.recv_timeout(ms(60_000)).unwrap();
        let value = run_concurrent_calls(&db.url(), level, &level.to_string(), 50).await;
        let output = tokio::task::spawn_blocking(|| other.wait_with_output()).await.unwrap().unwrap();
        assert!(String::from_utf8(output.stdout).unwrap().contains(&format!("value {value}\n")));
        assert_eq!(db.sql("SELECT id FROM deposits"), value.to_string());
        db.sql("DELETE FROM deposits");
    }
}

async fn assert_body_commits_once_if_killed_at_any_message<S: Server>() {
    let db = S::create_with(CREATE_DEPOSITS);
    let (direct, mut subprocess_committed) = (db.url(), Vec::new());
    // The subprocess has its own proxy, which can stall it after any message without affecting other callers.
    let front = Proxy::to(db.proxy().port());
    let url = direct.replace(&format!(":{}/", db.proxy().port()), &format!(":{}/", front.port()));
    for message_index in 0.. {
        let (level, key) = (message_index % LEVELS.len(), format!("killed{message_index}"));
        let ((stopped, has_stopped), mut messages_since_insert) = (mpsc::channel(), None);
        let mut stopped = Some(stopped);
        // A ping on another connection can shift the message index, so COMMIT always triggers the stall. All later
        // messages are dropped.
        front.rule(move |message| {
            if stopped.is_none() {
                return Some(Fault::StallBefore);
            }
            messages_since_insert =
                messages_since_insert.map(|count| count + 1).or(is_keyed_begin(message).then_some(0));
            let is_commit = is_commit(message);
            stopped.take_if(|_| is_commit || messages_since_insert == Some(message_index))?.send(is_commit).ok()?;
            Some(Fault::StallAfter)
        });
        let mut first = spawn_subprocess(&url, level, &key, 1);
        let has_sent_commit = has_stopped.recv_timeout(ms(60_000)).unwrap();
        let kill = async {
            tokio::task::yield_now().await;
            first.kill().and_then(|()| first.wait()).unwrap();
            front.cut_all();
        };
        let (value, ()) = tokio::join!(run_concurrent_calls(&direct, level, &key, 99), kill);
        assert_eq!(db.sql("SELECT id FROM deposits"), value.to_string());
        db.sql("DELETE FROM deposits");
        subprocess_committed.push(value == first.id());
        if has_sent_commit {
            break;
        }
    }
    assert!(
        subprocess_committed.pop() == Some(true)
            && subprocess_committed.len() >= 3
            && !subprocess_committed.contains(&true),
        "{subprocess_committed:?}"
    );
}

#[tokio::test]
async fn on_postgres_one_key_from_two_processes_commits_once() {
    assert_concurrent_calls_commit_once::<Database>().await;
    assert_body_commits_once_if_killed_at_any_message::<Database>().await;
}

#[tokio::test]
async fn on_mariadb_one_key_from_two_processes_commits_once() {
    assert_concurrent_calls_commit_once::<Schema>().await;
    assert_body_commits_once_if_killed_at_any_message::<Schema>().await;
}

#[tokio::test]
async fn on_oracle_mysql_one_key_from_two_processes_commits_once() {
    assert_concurrent_calls_commit_once::<Schema<MySql>>().await;
    assert_body_commits_once_if_killed_at_any_message::<Schema<MySql>>().await;
}
