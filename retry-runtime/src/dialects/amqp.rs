//! AMQP 0-9-1 reply codes, as RabbitMQ uses them.

use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::verdict::Verdict;

/// The reasons for which RabbitMQ reports an existing queue as "not found".
const QUEUE_DOWN_REASONS: &[&str] = &[
    "is down or inaccessible",
    "is stopped by supervisor",
    "has crashed and failed",
    "may be stopping or being demoted",
];

pub(crate) fn diagnose(code: u16, text: &str) -> Diagnosis {
    // The message quotes user-chosen names, so match only the text after the last quote.
    let contains = |phrase| text.rsplit('\'').next().is_some_and(|end| end.contains(phrase));
    let (verdict, condition) = match code {
        // These codes close only the channel.
        403 if contains("in exclusive use") => (Verdict::UNAVAILABLE, Condition::Refused),
        404 if QUEUE_DOWN_REASONS.iter().copied().any(contains) => (Verdict::UNAVAILABLE, Condition::Refused),
        404 if contains("due to timeout") => (Verdict::INTERRUPTED, Condition::Other),
        405 => (Verdict::UNAVAILABLE, Condition::Refused),
        406 if contains(") is reached") => (Verdict::PERMANENT, Condition::Temporary),
        // These close the connection.
        506 => (Verdict::PERMANENT, Condition::Temporary),
        530 if contains("connection limit") || contains("reached the maximum") => {
            (Verdict::UNAVAILABLE, Condition::Other)
        }
        320 | 541 => (Verdict::INTERRUPTED, Condition::Other),
        _ => (Verdict::PERMANENT, Condition::Other),
    };
    Diagnosis::new(verdict, code.to_string(), condition)
}

/// Classifies a message such as `RESOURCE-LOCKED: cannot obtain…`.
pub(crate) fn classify_message(reply: &str) -> Option<Verdict> {
    let (name, text) = reply.split_once(": ")?;
    let code = match name {
        "CONNECTION-FORCED" => 320,
        "ACCESS-REFUSED" => 403,
        "NOT-FOUND" => 404,
        "RESOURCE-LOCKED" => 405,
        "NOT-ALLOWED" => 530,
        "INTERNAL-ERROR" => 541,
        _ => return Some(Verdict::PERMANENT),
    };
    Some(diagnose(code, text).verdict)
}
