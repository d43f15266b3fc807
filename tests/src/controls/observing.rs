use std::io;
use std::sync::Mutex;

use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use retry_runtime::{Failure, Marked, Reason, Verdict, retry_transient};
use testbed::Fault;
use tracing::Instrument;

use crate::support::database::{Database, client, sqlx_pool};
use crate::support::logs::Logs;
use crate::support::{Count, connection_reset};

#[retry_transient(max = 1, base_ms = 1000, cap_ms = 1000, classify = io)]
async fn read(calls: &Count, errors: &[fn() -> anyhow::Error]) -> anyhow::Result<()> {
    errors.get(calls.increment() as usize - 1).map_or(Ok(()), |error| Err(error()))
}

const TRANSIENT: fn() -> anyhow::Error = || connection_reset().into();

#[tokio::test(start_paused = true)]
async fn events_have_stable_fields_and_are_in_the_callers_span() {
    let logs = Logs::capture();
    let events = async |errors: &[fn() -> anyhow::Error]| {
        let _ = read(&Count::default(), errors).instrument(tracing::info_span!("request")).await;
        let lines = logs.take().join("\n").replace(r#"module="tests::controls::observing" function="read" "#, "");
        lines.replace(char::is_numeric, "#").replace("####", "###")
    };
    assert_eq!(events(&[]).await, "");
    assert_eq!(events(&[|| Marked::new(Verdict::PERMANENT, "no").into()]).await, "");
    assert_eq!(
        events(&[TRANSIENT, TRANSIENT]).await,
        "WARN request: retry_runtime: retrying attempt=# verdict=\"interrupted\" code=\"ConnectionReset\" wait_ms=###\n\
         WARN request: retry_runtime: giving up attempt=# verdict=\"interrupted\" code=\"ConnectionReset\" reason=\"attempts\""
    );
    assert_eq!(
        events(&[|| anyhow::anyhow!("hunter2")]).await,
        r#"DEBUG request: retry_runtime: not retrying an error that no classifier recognised attempt=# verdict="unknown" reason="permanent""#
    );
}

#[tokio::test]
async fn events_carry_the_code_and_nothing_that_the_server_quoted() {
    #[retry_transient(base_ms = 1, classify = pg, on_retry = |failure| shown.lock().unwrap().push_str(&format!("{failure:?}")))]
    async fn leaky(pool: &sqlx::PgPool, shown: &Mutex<String>) -> sqlx::Result<()> {
        sqlx::query("SELECT leak($1)").bind("hunter2").execute(pool).await.map(drop)
    }
    let db = Database::new(
        "CREATE FUNCTION leak(s text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN RAISE SQLSTATE '40001' USING MESSAGE = s; END $$",
    );
    let (logs, shown) = (Logs::capture(), Mutex::default());
    let error = leaky(&sqlx_pool(&db.url_at("postgres:hunter2", db.proxy.port()), 1), &shown).await.unwrap_err();
    assert!(error.to_string().contains("hunter2"));
    let text = logs.take().join("\n") + &shown.lock().unwrap();
    assert!(text.matches("\"40001\"").count() == 4 + 3 && !text.contains("hunter2"), "{text}");
}

#[tokio::test(start_paused = true)]
async fn hooks_see_the_failure_and_a_panic_in_one_is_logged_by_name() {
    #[retry_transient(classify = io, on_retry = record, on_give_up = |failure| { record(failure); std::panic::resume_unwind(Box::new(())) })]
    async fn hooked(calls: &Count, record: impl Fn(&Failure)) -> io::Result<()> {
        calls.fail_first(1).and(Err(io::ErrorKind::NotFound.into()))
    }
    let (logs, seen) = (Logs::capture(), Mutex::new(Vec::new()));
    let record = |failure: &Failure| {
        let kind = failure.error().unwrap().downcast_ref::<io::Error>().unwrap().kind();
        seen.lock().unwrap().push((
            failure.function(),
            failure.verdict(),
            kind,
            failure.wait().is_some(),
            failure.reason(),
        ));
    };
    hooked(&Count::default(), record).await.unwrap_err();
    let expected = [
        ("hooked", Verdict::INTERRUPTED, io::ErrorKind::ConnectionReset, true, None),
        ("hooked", Verdict::UNKNOWN, io::ErrorKind::NotFound, false, Some(Reason::Permanent)),
    ];
    assert_eq!(*seen.lock().unwrap(), expected);
    assert!(logs.take().pop().unwrap().ends_with(r#"function="hooked" hook="on_give_up""#));
}

#[tokio::test]
async fn dead_connection_has_its_own_give_up_reason() {
    #[retry_transient(classify = pg, on_give_up = |failure| *reason.lock().unwrap() = failure.reason())]
    async fn ping(
        client: &tokio_postgres::Client,
        reason: &Mutex<Option<Reason>>,
    ) -> Result<(), tokio_postgres::Error> {
        client.batch_execute("SELECT 1").await
    }
    let (db, reason) = (Database::new(""), Mutex::default());
    db.proxy.once("SELECT 1", Fault::CutBefore);
    ping(&client(&db.url()).await.unwrap(), &reason).await.unwrap_err();
    assert_eq!(*reason.lock().unwrap(), Some(Reason::DeadConnection));
}

#[tokio::test(start_paused = true)]
async fn metrics_count_retries_recoveries_and_give_ups() {
    let recorder = DebuggingRecorder::new();
    let _installed = metrics::set_default_local_recorder(&recorder);
    for errors in [&[][..], &[TRANSIENT], &[TRANSIENT, TRANSIENT]] {
        let _ = read(&Count::default(), errors).await;
    }
    let counters: Vec<_> = (recorder.snapshotter().snapshot().into_vec().into_iter())
        .map(|(key, _, _, value)| {
            let labels: Vec<_> =
                key.key().labels().skip(1).map(|label| format!("{}={}", label.key(), label.value())).collect();
            (format!("{} {}", key.key().name(), labels.join(" ")), value)
        })
        .collect();
    let expected = [
        ("retry_retries_total function=read verdict=interrupted".to_owned(), DebugValue::Counter(2)),
        ("retry_recoveries_total function=read".to_owned(), DebugValue::Counter(1)),
        ("retry_give_ups_total function=read verdict=interrupted reason=attempts".to_owned(), DebugValue::Counter(1)),
    ];
    assert_eq!(counters, expected);
}

#[tokio::test(start_paused = true)]
async fn recorder_that_panics_at_a_recovery_does_not_cost_the_caller_its_result() {
    struct PanickingRecorder(Count);
    struct PanicsAgain;

    impl Drop for PanicsAgain {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }

    impl Recorder for PanickingRecorder {
        fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
            if key.name() == "retry_recoveries_total" {
                self.0.increment();
                std::panic::resume_unwind(Box::new(PanicsAgain));
            }
            Counter::noop()
        }
        fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::noop()
        }
        fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::noop()
        }
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    }

    let recorder = PanickingRecorder(Count::default());
    let _installed = metrics::set_default_local_recorder(&recorder);
    read(&Count::default(), &[TRANSIENT]).await.unwrap();
    assert_eq!(recorder.0.get(), 1);
}
