//! The built-in classifiers, exported as `classifiers`.

#![allow(dead_code, unreachable_pub, reason = "each classifier is exported only if one of its drivers is enabled")]

use std::error::Error;

use tokio::task::JoinError;

use crate::adapters::{self, DiagnoseFn};
use crate::core::verdict::Verdict;
use crate::core::{chain, classify};
use crate::dialects;

/// Classifies socket errors, DNS errors and tokio's `Elapsed`.
///
/// A refused connection is `UNAVAILABLE`, and a broken or timed-out one is `INTERRUPTED`. Others return `None`.
pub fn io(node: &(dyn Error + 'static)) -> Option<Verdict> {
    match classify::as_message(node) {
        Some(text) => dialects::io::classify_message(text),
        None => dialects::io::diagnose(node).map(|diagnosis| diagnosis.verdict),
    }
}

/// Classifies tokio's `JoinError`: a cancelled task is `INTERRUPTED`, and a panicked task is `PERMANENT`.
pub fn cancelled(node: &(dyn Error + 'static)) -> Option<Verdict> {
    if let Some(text) = classify::as_message(node) {
        let id = text.strip_circumfix("task ", " was cancelled")?;
        return id.parse::<u64>().is_ok().then_some(Verdict::INTERRUPTED);
    }
    let error = chain::downcast::<JoinError>(node)?;
    Some(if error.is_cancelled() { Verdict::INTERRUPTED } else { Verdict::PERMANENT })
}

/// Classifies errors from PostgreSQL and its poolers, for every enabled driver. Falls back to [`io()`].
pub fn pg(node: &(dyn Error + 'static)) -> Option<Verdict> {
    classify_with_drivers(adapters::POSTGRES, node).or_else(|| classify_bb8_message(node))
}

/// Classifies errors from MySQL, MariaDB and their clusters, for every enabled driver. Falls back to [`io()`].
pub fn mysql(node: &(dyn Error + 'static)) -> Option<Verdict> {
    classify_with_drivers(adapters::MYSQL, node)
}

/// Classifies SQLite errors: a busy or locked database is a `CONFLICT`. Falls back to [`io()`].
pub fn sqlite(node: &(dyn Error + 'static)) -> Option<Verdict> {
    classify_with_drivers(adapters::SQLITE, node)
}

/// Classifies RabbitMQ errors from lapin. Falls back to [`io()`].
pub fn amqp(node: &(dyn Error + 'static)) -> Option<Verdict> {
    classify_with_drivers(adapters::AMQP, node)
}

/// Classifies reqwest's errors, including those of `error_for_status`. Falls back to [`io()`].
pub fn http(node: &(dyn Error + 'static)) -> Option<Verdict> {
    classify_with_drivers(adapters::HTTP, node)
}

/// Classifies tonic's `Status` and transport errors, and reads `grpc-retry-pushback-ms`. Falls back to [`io()`].
///
/// An RPC that may have been applied is retried too, so use it only for RPCs that are safe to repeat.
pub fn grpc(node: &(dyn Error + 'static)) -> Option<Verdict> {
    classify_with_drivers(adapters::GRPC, node)
}

/// Classifies redis-rs's errors. Falls back to [`io()`].
///
/// A command that may have been applied is retried too, so use it only for commands that are safe to repeat.
pub fn redis(node: &(dyn Error + 'static)) -> Option<Verdict> {
    classify_with_drivers(adapters::REDIS, node)
}

fn classify_with_drivers(drivers: &[DiagnoseFn], node: &(dyn Error + 'static)) -> Option<Verdict> {
    drivers.iter().find_map(|diagnose| diagnose(node)).map(|diagnosis| diagnosis.verdict).or_else(|| io(node))
}

/// bb8's error type is generic over the driver's, so only its message can be matched.
fn classify_bb8_message(node: &(dyn Error + 'static)) -> Option<Verdict> {
    (classify::as_message(node)? == "Timed out in bb8").then_some(Verdict::UNAVAILABLE)
}
