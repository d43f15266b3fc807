mod amqp;
mod chains;
mod connecting;
mod grpc;
mod io;
mod maintenance;
mod mysql;
mod mysql_family;
mod pgbouncer;
mod poolers;
mod postgres;
mod redis;

use std::error::Error;
use std::sync::Arc;

use retry_runtime::{Verdict, classify};

use crate::support::wait_until;

type Classifier = fn(&(dyn Error + 'static)) -> Option<Verdict>;

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Transparent<E>(E);

#[derive(Debug, thiserror::Error)]
#[error("loading")]
struct Outer<E>(#[source] E);

/// Asserts that `error` has the verdict `expected`, both unwrapped and in each common wrapper.
#[track_caller]
fn assert_verdict(error: impl Error + Send + Sync + 'static, classifier: Classifier, expected: Verdict) {
    assert_eq!(classify(&error, classifier), expected, "{error:?}");
    let error = Arc::new(Box::new(error));
    let wrapped: [(&str, Box<dyn Error + Send + Sync>); 3] = [
        ("transparent", Box::new(Transparent(error.clone()))),
        ("anyhow in a box", anyhow::Error::new(error.clone()).into()),
        ("with context", anyhow::Error::new(Outer(error.clone())).context("serving").into()),
    ];
    for (how, wrapped) in wrapped {
        let verdict = classify(&*wrapped, classifier);
        // A wrapper that hides the type may turn `PERMANENT` into `UNKNOWN`. Neither is retried.
        assert!(
            verdict == expected || (expected, verdict) == (Verdict::PERMANENT, Verdict::UNKNOWN),
            "{how}: {verdict} for {error:?}"
        );
    }
}

/// Like [`assert_verdict`], and also asserts that converting `error` to a string does not change whether it is
/// retried.
#[track_caller]
fn assert_verdict_even_as_text(error: impl Error + Send + Sync + 'static, classifier: Classifier, expected: Verdict) {
    let own = error.to_string();
    // tokio-postgres omits the source from `Display`, so append it as applications do.
    let text = match error.source().map(ToString::to_string) {
        Some(source) if !own.contains(&source) => format!("{own}: {source}"),
        _ => own,
    };
    let verdict = classify(anyhow::anyhow!("{text}").as_ref(), classifier);
    assert!(
        if expected.is_retryable() { verdict == expected } else { !verdict.is_retryable() },
        "{verdict} for {text:?}"
    );
    assert_verdict(error, classifier, expected);
}

/// Repeats `acquire` until it succeeds. On a slow machine, a pool's short timeout can expire at first.
async fn acquire_with_retry<T, E>(mut acquire: impl AsyncFnMut() -> Result<T, E>) -> T {
    let mut held = None;
    wait_until("the pool connects", async || {
        held = acquire().await.ok();
        held.is_some()
    })
    .await;
    held.unwrap()
}
