use crate::core::event::Event;
use crate::core::failure::{Failure, Reason};
use crate::core::verdict::Verdict;

pub(super) fn observe(event: Event<'_>) {
    match event {
        Event::Failed(failure) => log_failure(failure, false),
        Event::Queued(failure) => log_failure(failure, true),
        Event::Down { health } => tracing::warn!(target: "retry_runtime", health, "the server is down"),
        Event::Up { health, after } => {
            tracing::info!(target: "retry_runtime", health, down_ms = after.as_millis() as u64, "the server is no longer down");
        }
        Event::Recovered(_) | Event::MessageDelivered { .. } => {}
        Event::CommitResolved { site, status } => {
            tracing::warn!(target: "retry_runtime", module = site.module, function = site.function, status, "resolved a lost COMMIT");
        }
        Event::KeyRepeated(site) => {
            tracing::info!(target: "retry_runtime", module = site.module, function = site.function, "an idempotency key was repeated");
        }
        Event::OrphanTerminated(site) => {
            tracing::warn!(target: "retry_runtime", module = site.module, function = site.function, "terminated an orphaned session");
        }
        Event::PruneFailed { table, code } => {
            tracing::warn!(target: "retry_runtime", table, code, "pruning the ledger failed")
        }
        Event::MessageEnqueued { name, id } => {
            tracing::debug!(target: "retry_runtime", name, message_id = %id, "enqueued a message");
        }
        Event::DeadLetter { name, id, reason } => {
            tracing::error!(target: "retry_runtime", name, message_id = %id, reason = reason.name(), "a message became a dead letter");
        }
        Event::OutboxMeasured { table, depth, oldest_age, dead_letter_count } => {
            let oldest_age_ms = oldest_age.as_millis() as u64;
            tracing::debug!(target: "retry_runtime", table, depth, oldest_age_ms, dead_letter_count, "measured the outbox");
        }
        Event::OutboxFailed { table, code } => {
            tracing::warn!(target: "retry_runtime", table, code, "a statement of the outbox's worker failed");
        }
        Event::HooksLost(site) => {
            tracing::error!(target: "retry_runtime", module = site.module, function = site.function, "the call was dropped during COMMIT, and its hooks will not run");
        }
        Event::TimeoutIgnored(site) => {
            tracing::warn!(target: "retry_runtime", module = site.module, function = site.function, "the timeout is ignored: implement `From<std::io::Error>` for the error type, or add `on_timeout` to the attribute");
        }
        Event::HookPanicked(site, hook) => {
            tracing::error!(target: "retry_runtime", module = site.module, function = site.function, hook, "a hook panicked");
        }
    }
}

fn log_failure(failure: &Failure<'_>, is_queued: bool) {
    macro_rules! event {
        ($level:ident, $message:literal) => {
            tracing::$level!(
                target: "retry_runtime",
                module = failure.module(),
                function = failure.function(),
                attempt = failure.attempt(),
                verdict = failure.verdict().name(),
                code = failure.code(),
                wait_ms = failure.wait().map(|wait| wait.as_millis() as u64),
                reason = failure.reason().map(Reason::name),
                write = failure.write(),
                $message
            )
        };
    }

    match failure.reason() {
        None if is_queued => event!(debug, "waiting for the server"),
        None => event!(warn, "retrying"),
        Some(Reason::Permanent) if failure.verdict().is(Verdict::UNKNOWN) => {
            event!(debug, "not retrying an error that no classifier recognised");
        }
        Some(Reason::Permanent) => {}
        Some(Reason::InTransaction) => event!(debug, "leaving the retry to the transaction"),
        Some(_) => event!(warn, "giving up"),
    }
}
