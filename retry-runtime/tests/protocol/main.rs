//! The commit protocol against a fake connection: the SQL that it sends, and its cancel safety.
//!
//! `SNAPSHOTS=overwrite` rewrites the files in `transcripts/`.

mod fake;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use retry_runtime::driver::Dialect;
use retry_runtime::{CommitUnknown, Isolation, Ledger, Policy, after_commit, classifiers};

use self::fake::{FakeConnection, FakePool, Fault};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    NoTable,
    Serializable,
    ReadOnly,
    Ledger,
    NewKey,
    RepeatedKey,
}

const MODES: [Mode; 6] =
    [Mode::NoTable, Mode::Serializable, Mode::ReadOnly, Mode::Ledger, Mode::NewKey, Mode::RepeatedKey];

const FAULTS: [Option<(&str, Fault)>; 4] = [
    None,
    Some(("WRITE", Fault::BeforeExecution)),
    Some(("COMMIT", Fault::BeforeExecution)),
    Some(("COMMIT", Fault::AfterExecution)),
];

struct Scenario<const IS_PIPELINED: bool> {
    ledger: Ledger<FakePool<IS_PIPELINED>>,
    mode: Mode,
    hook_run_count: Arc<AtomicU32>,
}

impl<const IS_PIPELINED: bool> Scenario<IS_PIPELINED> {
    async fn new(dialect: Dialect, mode: Mode, fault: Option<(&'static str, Fault)>) -> Self {
        let ledger = Ledger::open(FakePool::new(dialect)).await.unwrap();
        let scenario = Self { ledger, mode, hook_run_count: Arc::default() };
        if mode == Mode::RepeatedKey {
            scenario.run_transaction(false).await.unwrap();
        }
        let mut server = scenario.ledger.inner().lock_server();
        (server.transcript, server.fault) = (Vec::new(), fault);
        drop(server);
        scenario
    }

    async fn run_transaction(&self, does_body_fail: bool) -> io::Result<u8> {
        let body = async |tx: &mut &mut FakeConnection<IS_PIPELINED>| {
            let hook_run_count = Arc::clone(&self.hook_run_count);
            after_commit(async move { _ = hook_run_count.fetch_add(1, SeqCst) });
            tx.run_text("WRITE", &[]).await?;
            if does_body_fail { Err(io::Error::other("the body failed")) } else { Ok(7) }
        };
        let (policy, pool, io) = (Policy::new(), self.ledger.inner(), classifiers::io);
        match self.mode {
            Mode::NoTable => policy.transaction(pool).run(io, body).await,
            Mode::Serializable => {
                let transaction = policy.timeout(Duration::from_secs(2)).transaction(pool);
                transaction.isolation(Isolation::Serializable).run(io, body).await
            }
            Mode::ReadOnly => policy.transaction(pool).read_only().run(io, body).await,
            Mode::Ledger => policy.transaction(&self.ledger).run(io, body).await,
            Mode::NewKey | Mode::RepeatedKey => policy.transaction(&self.ledger).key(1).request(2).run(io, body).await,
        }
    }
}

/// Long enough for background recovery, and shorter than the delay before the first prune.
async fn wait_for_background_tasks() {
    tokio::time::sleep(Duration::from_secs(2)).await;
}

/// Replaces random IDs, lock keys and markers.
fn redact_numbers(line: &str) -> String {
    let is_random = |word: &str| word.len() > 5 && word.chars().all(|digit| digit.is_ascii_hexdigit());
    let words = line.split_inclusive(|character: char| !character.is_alphanumeric()).map(|chunk| {
        let word = chunk.trim_end_matches(|character: char| !character.is_alphanumeric());
        if is_random(word) { chunk.replace(word, "<id>") } else { chunk.to_owned() }
    });
    words.collect()
}

async fn record_transcripts<const IS_PIPELINED: bool>(dialect: Dialect) -> String {
    let mut text = String::new();
    for mode in MODES {
        for (fault, does_body_fail) in FAULTS.map(|fault| (fault, false)).into_iter().chain([(None, true)]) {
            // Neither the body nor its COMMIT runs for a repeated key, and SQLite has no connection to break.
            let can_fail = mode != Mode::RepeatedKey && (fault.is_none() || dialect != Dialect::Sqlite);
            if !can_fail && (fault.is_some() || does_body_fail) {
                continue;
            }
            let scenario = Scenario::<IS_PIPELINED>::new(dialect, mode, fault).await;
            let result = scenario.run_transaction(does_body_fail).await;
            wait_for_background_tasks().await;
            let result = result.map_err(|error| CommitUnknown::find(&error).map_or("error", |_| "CommitUnknown"));
            text += &format!("# {mode:?}, fault: {fault:?}, result: {result:?}\n");
            let server = scenario.ledger.inner().lock_server();
            text.extend(server.transcript.iter().map(|line| redact_numbers(line) + "\n"));
            text += "\n";
        }
    }
    text
}

#[tokio::test(start_paused = true)]
async fn statements_match_the_transcripts() {
    use snapbox::{assert_data_eq, file};

    assert_data_eq!(record_transcripts::<false>(Dialect::Postgres).await, file!["transcripts/postgres.txt"].raw());
    let pipelined = record_transcripts::<true>(Dialect::Postgres).await;
    assert_data_eq!(pipelined, file!["transcripts/postgres_pipelined.txt"].raw());
    assert_data_eq!(record_transcripts::<false>(Dialect::MySql).await, file!["transcripts/mysql.txt"].raw());
    assert_data_eq!(record_transcripts::<false>(Dialect::Sqlite).await, file!["transcripts/sqlite.txt"].raw());
}

/// Drops the call after 1, 2, 3… polls, until it completes.
async fn drop_at_every_poll<const IS_PIPELINED: bool>(
    dialect: Dialect,
    mode: Mode,
    fault: Option<(&'static str, Fault)>,
) {
    for poll_limit in 1.. {
        let scenario = Scenario::<IS_PIPELINED>::new(dialect, mode, fault).await;
        let (mut call, mut poll_count) = (Box::pin(scenario.run_transaction(false)), 0);
        let result = poll_fn(|cx| {
            poll_count += 1;
            match call.as_mut().poll(cx) {
                Poll::Pending if poll_count < poll_limit => Poll::Pending,
                poll => Poll::Ready(poll),
            }
        })
        .await;
        drop(call);
        wait_for_background_tasks().await;

        let server = scenario.ledger.inner().lock_server();
        let context = format!("{dialect:?}, {mode:?}, {fault:?}, poll {poll_limit}: {:#?}", server.transcript);
        assert_eq!((server.leased_connection_count, server.dirty_release_count), (0, 0), "{context}");
        assert!(server.committed_write_count <= 1, "{context}");
        // Without a ledger, MySQL cannot report the status of a COMMIT whose connection broke.
        let is_status_known = fault.is_none() || dialect != Dialect::MySql || mode != Mode::NoTable;
        let expected_hook_run_count = if is_status_known { server.committed_write_count } else { 0 };
        assert_eq!(scenario.hook_run_count.load(SeqCst), expected_hook_run_count, "{context}");
        if let Poll::Ready(result) = result {
            assert_eq!(result.is_ok(), is_status_known, "{context}");
            assert!(poll_limit > 4 && server.fault.is_none(), "{context}");
            break;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_future_dropped_at_any_poll_leaks_nothing_and_runs_hooks_only_after_a_commit() {
    for mode in [Mode::NoTable, Mode::Ledger, Mode::NewKey] {
        for fault in [FAULTS[0], FAULTS[2], FAULTS[3]] {
            drop_at_every_poll::<false>(Dialect::Postgres, mode, fault).await;
            drop_at_every_poll::<true>(Dialect::Postgres, mode, fault).await;
            drop_at_every_poll::<false>(Dialect::MySql, mode, fault).await;
        }
        drop_at_every_poll::<false>(Dialect::Sqlite, mode, None).await;
    }
}
