//! The outbox's events, metrics and spans, and what stays out of logs.

use std::io;
use std::sync::{Arc, Mutex};

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use retry_runtime::{Marked, OutboxOptions, Verdict};
use tracing::span::{Attributes, Id};
use tracing::{Instrument, Span, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

use super::{Fixture, Inbox, Producer, RunningWorker, count_rows, enqueue_many};
use crate::support::database::{Database, deadpool, sqlx_pool};
use crate::support::logs::Logs;
use crate::support::{FAST_RETRY, pools, wait_until};

#[tokio::test]
async fn retries_dead_letters_and_depth_are_reported_without_payloads() {
    let (logs, recorder) = (Logs::capture(), DebuggingRecorder::new());
    let _installed = metrics::set_default_local_recorder(&recorder);
    let db = Database::new("");
    let outbox = Fixture::open(deadpool(&db.url(), 1)).await;
    let [id, good_id] = Producer::produce(&outbox, &["hunter2", "good"]).await.unwrap()[..] else { unreachable!() };
    let worker = Inbox::default()
        .create_worker_with(&outbox, |text, _| async move { (text == "good").ok_or(io::Error::other(text)) });
    worker.policy(FAST_RETRY.max(1)).run_until_idle().await;
    let dead_letters = format!("{:?}", outbox.list_dead_letters(1).await.unwrap());
    assert!(dead_letters.contains(&id.to_string()) && !dead_letters.contains("hunter2"));

    let span = |attempt| format!(r#"outbox_delivery{{name="note" message_id={id} attempt={attempt}}}: retry_runtime:"#);
    let site = r#"module="retry_runtime::outbox" function="note""#;
    let lines: Vec<_> = logs.take().iter().map(|line| line.split(" wait_ms").next().unwrap().to_owned()).collect();
    let expected_lines = [
        format!(r#"DEBUG retry_runtime: enqueued a message name="note" message_id={id}"#),
        format!(r#"DEBUG retry_runtime: enqueued a message name="note" message_id={good_id}"#),
        format!(r#"WARN {} retrying {site} attempt=1 verdict="unknown""#, span(1)),
        format!(r#"WARN {} giving up {site} attempt=2 verdict="unknown" reason="attempts""#, span(2)),
        format!(r#"ERROR {} a message became a dead letter name="note" message_id={id} reason="attempts""#, span(2)),
    ];
    assert_eq!(lines, expected_lines);

    enqueue_many(&outbox, 3).await;
    db.sql("UPDATE retry_outbox SET created_at = now() - interval '1 h' WHERE payload = '\"0001\"'");
    let (worker, mut lines) = (RunningWorker::spawn(outbox.worker()), Vec::new());
    let mut wait_for_line = async |text: &str| {
        wait_until(text, async || {
            lines.extend(logs.take());
            lines.iter().any(|line| line.contains(text))
        })
        .await;
    };
    wait_for_line(r#"measured the outbox table="public.retry_outbox" depth=3 oldest_age_ms=36"#).await;
    db.sql("DROP TABLE retry_outbox");
    wait_for_line(
        r#"WARN retry_runtime: a statement of the outbox's worker failed table="public.retry_outbox" code="42P01""#,
    )
    .await;
    worker.stop().await;

    let series = recorder.snapshotter().snapshot().into_vec();
    let get_value = |name: &str| match series.iter().find(|(key, ..)| key.key().name() == name).expect(name).3 {
        DebugValue::Counter(count) => count,
        DebugValue::Gauge(value) => value.0 as u64,
        DebugValue::Histogram(_) => unreachable!(),
    };
    let names = [
        "retries_total",
        "outbox_deliveries_total",
        "outbox_dead_letters_total",
        "outbox_dead_letters",
        "outbox_depth",
    ];
    assert_eq!(names.map(|name| get_value(&format!("retry_{name}"))), [1, 1, 1, 1, 3]);
    assert!(
        (3600..3700).contains(&get_value("retry_outbox_oldest_age_seconds"))
            && get_value("retry_outbox_failures_total") > 0
    );
}

#[tokio::test]
async fn server_log_of_failed_statements_has_no_payload_or_error_text() {
    let db = Database::on_dedicated_server("");
    let outbox = Fixture::open(sqlx_pool(&db.url(), 1)).await;
    Producer::produce(&outbox, &["hunter2"]).await.unwrap();
    db.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused %', TG_OP; END $$;
         CREATE TRIGGER refuse BEFORE INSERT OR UPDATE OF last_error ON retry_outbox EXECUTE FUNCTION refuse()",
    );
    Producer::produce(&outbox, &["hunter2"]).await.unwrap_err();
    let worker =
        Inbox::default().create_worker_with(&outbox, |text, _| async { Err(Marked::new(Verdict::USER, text)) });
    let worker = RunningWorker::spawn(worker);
    wait_until("the failure is refused", async || db.server.log().contains("refused UPDATE")).await;
    db.sql("DROP TRIGGER refuse ON retry_outbox");
    worker.stop().await;
    let log = db.server.log();
    assert!(log.contains("refused INSERT") && log.contains("last_error =") && !log.contains("hunter2"), "{log}");
    assert_eq!(count_rows(&outbox).await, (0, 1));
}

/// Records the names of each pair of linked spans, and of each delivery's span and its parent.
#[derive(Clone, Default)]
struct Links(Arc<Mutex<Vec<[&'static str; 2]>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Links {
    fn on_new_span(&self, _: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let span = context.span(id).unwrap();
        self.0.lock().unwrap().extend(
            span.parent().filter(|_| span.name() == "outbox_delivery").map(|parent| [span.name(), parent.name()]),
        );
    }

    fn on_follows_from(&self, span: &Id, cause: &Id, context: Context<'_, S>) {
        self.0.lock().unwrap().push([span, cause].map(|id| context.span(id).unwrap().name()));
    }
}

#[tokio::test]
async fn handler_span_links_to_the_request() {
    let (_logs, links, inbox) = (Logs::capture(), Links::default(), Inbox::default());
    let _installed = tracing::subscriber::set_default(tracing_subscriber::registry().with(links.clone()));
    let options = OutboxOptions::new().trace_context(|| Some(Span::current().metadata()?.name().to_owned()));
    let pool = pools::sqlx::<sqlx::Sqlite>("sqlite::memory:", 1);
    let outbox = Fixture { outbox: options.open(pool.clone()).await.unwrap(), pool };
    let worker = inbox.create_worker_with(&outbox, |_, _| async {
        (Span::current().metadata().unwrap().name() == "outbox_delivery")
            .ok_or(Marked::new(Verdict::PERMANENT, "no span"))
    });
    let worker = RunningWorker::spawn(worker);
    tokio::task::yield_now().await;
    for (count, span) in (1..).zip([tracing::info_span!("request"), tracing::info_span!("two\nlines"), Span::none()]) {
        Producer::produce(&outbox, &["a"]).instrument(span).await.unwrap();
        inbox.wait_for(count).await;
    }
    worker.stop().await;
    assert_eq!(
        *links.0.lock().unwrap(),
        [
            ["outbox_message", "request"],
            ["outbox_delivery", "outbox_message"],
            ["outbox_message", "two\nlines"],
            ["outbox_delivery", "outbox_message"]
        ]
    );
    let contexts: Vec<_> = inbox.0.lock().unwrap().iter().map(|(_, delivery)| delivery.trace_context.clone()).collect();
    assert_eq!((contexts, count_rows(&outbox).await), (vec![Some("request".to_owned()), None, None], (0, 0)));
}
