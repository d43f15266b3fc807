//! Conformance tests for a `Ledger` on every pool.

use futures_util::future::{join_all, try_join_all};
use retry_runtime::{CommitUnknown, KeyReused, Policy};
use testbed::{Fault, contains};

use super::cuts::{DISCONNECT_FAULTS, SELECT_DEPOSIT_IDS, inject_commit_fault};
pub use super::liveness::dead_sessions_end_without_a_timeout;
use super::servers::Server;
use super::suite::{CREATE_HOT_ROW, Connect, INCREMENT, completes_within_polls, count_deposits};
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, KeyedCall, find_commit_unknown};
use crate::support::{Count, FAST_RETRY, ms, wait_until};

pub(super) async fn set_up<S: Server>(tables: &str, size: u32, connect: impl Connect) -> (S, Driver) {
    let db = S::create_with(tables);
    let ledger = connect(&db.url(), size).await.with_ledger().await.unwrap();
    (db, ledger)
}

/// Matches a transaction's COMMIT. On MySQL, other internal statements contain `COMMIT AND NO CHAIN`.
pub fn is_commit(message: &[u8]) -> bool {
    ["COMMIT\0", "COMMIT AND CHAIN", "COMMIT; SET autocommit"].iter().any(|text| contains(message, text))
}

pub async fn ledger_resolves_a_fault_at_any_message<S: Server>(connect: impl Connect) {
    let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    let (mut calls, hook_count) = (0, Count::default());
    for (&fault, is_keyed) in DISCONNECT_FAULTS.iter().flat_map(|fault| [(fault, false), (fault, true)]) {
        for message in 0.. {
            calls += 1;
            let (insert, before) = (format!("INSERT INTO deposits VALUES ({calls})"), db.proxy().faults());
            let (statements, key) = (&[insert.as_str()], &calls.to_string());
            db.proxy().at(message, fault);
            let result = match is_keyed {
                true => {
                    ledger
                        .run_keyed(KeyedCall { key, request: 0, statements, value: calls, hook_count: &hook_count })
                        .await
                }
                false => ledger.run(FAST_RETRY, statements).await.map(|()| calls),
            };
            db.proxy().rule(|_| None);
            assert_eq!(result.unwrap_or_else(|error| panic!("{fault:?} at {message}: {error:?}")), calls);
            if db.proxy().faults() == before {
                assert!(message >= 3, "only {message} messages got a fault");
                break;
            }
        }
    }
    assert!(db.sql(SELECT_DEPOSIT_IDS).lines().map(|id| id.parse::<u32>().unwrap()).eq(1..=calls));
    assert_eq!(db.sql("SELECT count(request) FROM retry_ledger"), hook_count.get().to_string());
}

pub async fn ledger_resolves_a_second_fault_during_resolution<S: Server>(connect: impl Connect) {
    let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    let (mut calls, hook_count) = (0, Count::default());
    let pairs = [Fault::CutAfter, Fault::Orphan].map(|first| [(first, Fault::CutAfter), (first, Fault::Orphan)]);
    for (first, second) in pairs.concat() {
        for message in 1.. {
            calls += 1;
            let (insert, before) = (format!("INSERT INTO deposits VALUES ({calls})"), db.proxy().faults());
            let mut since_commit = None;
            db.proxy().rule(move |sent| {
                since_commit = since_commit.map(|count| count + 1).or(is_commit(sent).then_some(0));
                [(0, first), (message, second)].into_iter().find(|(at, _)| since_commit == Some(*at)).map(|at| at.1)
            });
            let call = KeyedCall {
                key: &calls.to_string(),
                request: 0,
                statements: &[&insert],
                value: calls,
                hook_count: &hook_count,
            };
            let result = ledger.run_keyed(call).await;
            db.proxy().rule(|_| None);
            assert_eq!(result.unwrap_or_else(|error| panic!("{first:?}, {second:?} at {message}: {error:?}")), calls);
            if db.proxy().faults() < before + 2 {
                assert!(message >= 4, "only {message} messages got a fault");
                break;
            }
        }
    }
    assert!(db.sql(SELECT_DEPOSIT_IDS).lines().map(|id| id.parse::<u32>().unwrap()).eq(1..=calls));
    assert_eq!(hook_count.get(), calls);
}

pub async fn ledger_resolves_an_unresponsive_commit_without_a_timeout<S: Server>(connect: impl Connect) {
    let calls = [Fault::StallBefore, Fault::StallAfter].map(async |fault| {
        // SeaORM loses the pool slot of an unresponsive connection, so the pool needs spare slots.
        let (db, ledger) = set_up::<S>(CREATE_HOT_ROW, 3, &connect).await;
        let mut once = Some(fault);
        db.proxy().rule(move |message| once.take_if(|_| is_commit(message)));
        // The second call waits for the first call's lock. Its activity must not be attributed to the first call.
        let calls = try_join_all((0..2).map(|_| ledger.run(Policy::new().max(1), INCREMENT)));
        tokio::time::timeout(ms(45_000), calls)
            .await
            .expect("the unresponsive COMMIT was not detected within 45 s")
            .unwrap();
        assert_eq!((db.sql("SELECT n FROM hot"), db.proxy().faults()), ("2".into(), 1), "{fault:?}");
    });
    join_all(calls).await;
}

pub async fn ledger_repeats_an_unresponsive_status_query<S: Server>(connect: impl Connect) {
    let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    let (mut cut, mut stall) = (Some(Fault::CutAfter), Some(Fault::StallAfter));
    db.proxy().rule(move |message| {
        let reads_the_row = contains(message, "'absent'");
        cut.take_if(|_| is_commit(message)).or_else(|| stall.take_if(|_| reads_the_row))
    });
    ledger.run(Policy::new(), DEPOSIT).await.unwrap();
    assert_eq!((count_deposits(&db), db.proxy().faults()), (1, 2));
}

pub async fn key_runs_the_body_once_and_rejects_a_different_request<S: Server>(connect: impl Connect) {
    let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 4, connect).await;
    let hook_count = Count::default();
    let call = KeyedCall { key: "it's ours", request: 1, statements: DEPOSIT, value: 0, hook_count: &hook_count };
    ledger.run_keyed(KeyedCall { statements: &[DEPOSIT[0], "nonsense"], ..call }).await.unwrap_err();

    let values = join_all((1..=12).map(|value| ledger.run_keyed(KeyedCall { value, ..call }))).await;
    let mut values: Vec<_> = values.into_iter().map(Result::unwrap).collect();
    values.dedup();
    assert_eq!((values.len(), count_deposits(&db), hook_count.get()), (1, 1, 1));

    let error = ledger.run_keyed(KeyedCall { request: 2, ..call }).await.unwrap_err();
    assert!(KeyReused::find(error.as_ref()).is_some(), "{error:?}");
    assert_eq!(ledger.run_keyed(KeyedCall { key: "another", value: 99, ..call }).await.unwrap(), 99);
    assert_eq!(count_deposits(&db), 2);
}

pub async fn fault_in_a_duplicate_request_does_not_block_its_key<S: Server>(connect: impl Connect) {
    let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    let hook_count = Count::default();
    let call = KeyedCall { key: "k", request: 0, statements: DEPOSIT, value: 1, hook_count: &hook_count };
    ledger.run_keyed(call).await.unwrap();
    for &fault in DISCONNECT_FAULTS {
        for message in 0.. {
            let before = db.proxy().faults();
            db.proxy().at(message, fault);
            let repeat = ledger.run_keyed(KeyedCall { value: 2, ..call }).await;
            db.proxy().rule(|_| None);
            assert_eq!(repeat.unwrap_or_else(|error| panic!("{fault:?} at {message}: {error:?}")), 1);
            if db.proxy().faults() == before {
                assert!(message >= 3, "only {message} messages got a fault");
                break;
            }
        }
    }
    assert_eq!((count_deposits(&db), hook_count.get()), (1, 1));

    // The orphaned transactions must not block adjacent keys in the index.
    for key in 0..8 {
        ledger.run_keyed(KeyedCall { key: &key.to_string(), ..call }).await.unwrap();
    }
    assert_eq!(count_deposits(&db), 9);
}

pub async fn after_commit_hooks_run_once_after_cancellation_at_any_poll<S: Server>(connect: impl Connect) {
    let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    let hook_count = Count::default();
    // Delayed replies make the future return `Pending` at every round trip.
    db.proxy().watch(|_| std::thread::sleep(ms(3)));
    for polls in 1.. {
        let call =
            KeyedCall { key: &polls.to_string(), request: 0, statements: DEPOSIT, value: 0, hook_count: &hook_count };
        let has_finished = completes_within_polls(polls, ledger.run_keyed(call)).await;
        // Exactly one of the dropped call and this repeat commits.
        ledger.run_keyed(call).await.unwrap();
        wait_until("the after-commit hook has run", async || hook_count.get() >= polls).await;
        assert_eq!((hook_count.get(), count_deposits(&db)), (polls, polls as usize));
        if has_finished {
            assert!(polls > 3, "only {polls} polls were tested");
            break;
        }
    }
}

pub async fn missing_row_is_not_believed_in_a_replaced_table<S: Server>(connect: impl Connect) {
    for (statement, is_reopened) in [("TRUNCATE retry_ledger", false), ("DROP TABLE retry_ledger", true)] {
        let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 1, &connect).await;
        let result = inject_commit_fault(db.proxy(), Fault::CutAfter, ledger.run(Policy::new(), DEPOSIT), async || {
            wait_until("the deposit is committed", async || count_deposits(&db) == 1).await;
            db.sql(statement);
            if is_reopened {
                connect(&db.direct_url(), 1).await.with_ledger().await;
            }
        })
        .await;
        assert!(find_commit_unknown(&result).is_some_and(|error| error.why().contains("truncated")), "{result:?}");
        assert_eq!(count_deposits(&db), 1);
    }
}

pub async fn key_that_was_never_seen_free_gives_commit_unknown<S: Server>(connect: impl Connect) {
    let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    let call = KeyedCall { key: "k", request: 0, statements: DEPOSIT, value: 1, hook_count: &Count::default() };
    ledger.run_keyed(call).await.unwrap();
    db.proxy().rule(|message| contains(message, "retry_ledger").then_some(Fault::CutBefore));
    let error = ledger.run_keyed(call).await.unwrap_err();
    assert!(CommitUnknown::find(error.as_ref()).is_some_and(|error| error.why().contains("this key")), "{error:?}");
    assert!(db.proxy().faults() >= 4, "the call was not retried");

    db.proxy().rule(|_| None);
    let error = ledger.run_keyed(KeyedCall { key: "free", statements: &["nonsense"], ..call }).await.unwrap_err();
    assert!(CommitUnknown::find(error.as_ref()).is_none(), "{error:?}");
}

pub async fn refused_ledger_row_gives_its_own_error_at_once<S: Server>(connect: impl Connect) {
    let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    db.sql("ALTER TABLE retry_ledger ADD CONSTRAINT no_attempts CHECK (attempt = 0)");
    let call = KeyedCall { key: "k", request: 0, statements: DEPOSIT, value: 1, hook_count: &Count::default() };
    let calls = async { [ledger.run(Policy::new(), DEPOSIT).await, ledger.run_keyed(call).await.map(drop)] };
    for result in tokio::time::timeout(ms(20_000), calls).await.expect("a call waited for a duplicate request") {
        assert!(find_commit_unknown(&result).is_none() && format!("{result:?}").contains("no_attempts"), "{result:?}");
    }
    assert_eq!(count_deposits(&db), 0);
}

pub async fn key_is_not_reused_after_a_body_ended_its_transaction<S: Server>(connect: impl Connect) {
    let (db, ledger) = set_up::<S>(CREATE_DEPOSITS, 1, connect).await;
    let hook_count = Count::default();
    for (key, ending, expected_count) in
        [("a", ["COMMIT", "SELECT 1"], 1), ("b", ["ROLLBACK", "SELECT 1"], 0), ("c", ["COMMIT", "nonsense"], 1)]
    {
        let call =
            KeyedCall { key, request: 0, statements: &[DEPOSIT, &ending].concat(), value: 1, hook_count: &hook_count };
        for _ in 0..2 {
            let result = ledger.run_keyed(call).await.map(drop);
            assert!(find_commit_unknown(&result).is_some(), "{key}: {result:?}");
        }
        assert_eq!((count_deposits(&db), hook_count.get()), (expected_count, 0), "{key}");
        db.sql("DELETE FROM deposits");
    }
}
