//! SQLite's result codes. An extended code keeps its primary one in the low byte.

use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::verdict::Verdict;

const BUSY: i32 = 5;
const LOCKED: i32 = 6;
const PROTOCOL: i32 = 15;
const SCHEMA: i32 = 17;
const CONSTRAINT: i32 = 19;
const BUSY_SNAPSHOT: i32 = BUSY | 2 << 8;

pub(crate) fn diagnose(code: i32, text: &str) -> Diagnosis {
    let (verdict, condition) = match code & 0xff {
        _ if code == BUSY_SNAPSHOT => (Verdict::CONFLICT, Condition::Race),
        BUSY | LOCKED | PROTOCOL => (Verdict::CONFLICT, Condition::Lock),
        SCHEMA => (Verdict::CONFLICT, Condition::Race),
        CONSTRAINT => (Verdict::PERMANENT, Condition::Rejected),
        _ if text == "cannot start a transaction within a transaction" => {
            (Verdict::PERMANENT, Condition::LeakedTransaction)
        }
        _ if text == "no such savepoint: retry_probe" => (Verdict::PERMANENT, Condition::NoTransaction),
        _ => (Verdict::PERMANENT, Condition::Other),
    };
    Diagnosis::new(verdict, code.to_string(), condition)
}

/// Classifies a message such as `(code: 5) database is locked`.
pub(crate) fn classify_message(text: &str) -> Option<Verdict> {
    let (code, message) = text.strip_prefix("(code: ")?.split_once(") ")?;
    Some(diagnose(code.parse().ok()?, message).verdict)
}
