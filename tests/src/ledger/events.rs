//! Each recovery emits an event and increments a counter.

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use retry_runtime::Policy;
use testbed::Fault;

use super::open_ledger;
use crate::support::database::Database;
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, KeyedCall};
use crate::support::logs::Logs;
use crate::support::{Count, wait_until};

#[tokio::test]
async fn resolved_commits_repeated_keys_orphans_and_failed_prunes_are_reported() {
    let (logs, recorder) = (Logs::capture(), DebuggingRecorder::new());
    let _installed = metrics::set_default_local_recorder(&recorder);
    let db = Database::new(CREATE_DEPOSITS);
    let ledger = Driver::of(open_ledger(&db, 1).await);

    for fault in [Fault::CutAfter, Fault::Orphan] {
        db.proxy.once("COMMIT", fault);
        ledger.run(Policy::new(), DEPOSIT).await.unwrap();
    }
    let call = KeyedCall { key: "hunter2", request: 0, statements: DEPOSIT, value: 1, hook_count: &Count::default() };
    for _ in 0..2 {
        ledger.run_keyed(call).await.unwrap();
    }
    db.sql("DROP TABLE retry_ledger");
    let mut lines = Vec::new();
    wait_until("pruning fails", async || {
        lines.extend(logs.take());
        lines.last().is_some_and(|line| line.contains("pruning"))
    })
    .await;

    lines.retain(|line| !line.contains("retrying"));
    let call_site = r#"module="tests::support::drivers" function="run""#;
    let expected_lines = [
        format!(r#"WARN retry_runtime: resolved a lost COMMIT {call_site} status="committed""#),
        format!("WARN retry_runtime: terminated an orphaned session {call_site}"),
        format!(r#"WARN retry_runtime: resolved a lost COMMIT {call_site} status="aborted""#),
        format!("INFO retry_runtime: an idempotency key was repeated {call_site}"),
        r#"WARN retry_runtime: pruning the ledger failed table="public.retry_ledger" code="42P01""#.to_owned(),
    ];
    assert_eq!(lines, expected_lines);

    let counters = recorder.snapshotter().snapshot().into_vec();
    for (name, series_count) in [
        ("retry_commits_resolved_total", 2),
        ("retry_orphans_terminated_total", 1),
        ("retry_repeated_keys_total", 1),
        ("retry_prune_failures_total", 1),
    ] {
        let series =
            counters.iter().filter(|(key, .., value)| key.key().name() == name && *value == DebugValue::Counter(1));
        assert_eq!(series.count(), series_count, "{name}");
    }
}
