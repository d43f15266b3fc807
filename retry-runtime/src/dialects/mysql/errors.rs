//! Classifies errors from MySQL and compatible servers by number, because the SQLSTATE is sometimes missing.

use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::verdict::Verdict;

const CONFLICT: (Verdict, Condition) = (Verdict::CONFLICT, Condition::LockWithImplicitRollback);
const READ_ONLY: (Verdict, Condition) = (Verdict::UNAVAILABLE, Condition::ReadOnly);
const REFUSED: (Verdict, Condition) = (Verdict::UNAVAILABLE, Condition::Refused);
const UNAVAILABLE: (Verdict, Condition) = (Verdict::UNAVAILABLE, Condition::Other);
const INTERRUPTED: (Verdict, Condition) = (Verdict::INTERRUPTED, Condition::Other);

pub(crate) fn diagnose(number: u16, text: &str) -> Diagnosis {
    let (verdict, condition) = classify_ambiguous_number(number, text).unwrap_or_else(|| classify_number(number));
    Diagnosis::new(verdict, number.to_string(), condition)
}

pub(crate) fn is_lock_timeout(diagnosis: &Diagnosis) -> bool {
    diagnosis.code.as_deref() == Some("1205")
}

fn classify_number(number: u16) -> (Verdict, Condition) {
    match number {
        // Lock conflicts, and a row or a table that changed after the snapshot was taken.
        1205 | 1213 | 1613 | 1614 | 1689 | 3058 | 3177 | 3572 | 1020 | 1412 => CONFLICT,
        // Group Replication's certification, and TiDB's checks before it commits.
        3101 | 8002 | 8005 | 8022 | 8028 | 9007 => CONFLICT,
        1615 => (Verdict::CONFLICT, Condition::StalePlan),
        1062 => (Verdict::PERMANENT, Condition::Rejected),
        1836 | 1874 => READ_ONLY,
        // No undo slot is free, or a member of a group cannot begin a transaction yet.
        1637 | 3796..=3798 => REFUSED,
        // At login, or from a proxy that has no server.
        1040 | 1042 | 1043 | 1135 | 1203 | 2002..=2005 | 3032 | 9501 => UNAVAILABLE,
        // Shutdowns, killed sessions and broken connections.
        1053 | 1077..=1080 | 1152 | 1158..=1161 | 1184 | 1317 | 1927 | 2006 | 2013 | 2055 | 3169 => INTERRUPTED,
        // A cluster error, which may occur after other nodes have applied the statement.
        1180 | 1297 | 3100 | 8027 | 9001..=9005 | 9008 | 9010..=9013 => INTERRUPTED,
        // The session is configured as read-only, so a retry would fail too.
        1792 => (Verdict::PERMANENT, Condition::ReadOnly),
        // A full disk or memory, an hourly quota, and time limits.
        1021 | 1041 | 1114 | 1226 | 1969 | 3024 => (Verdict::PERMANENT, Condition::Temporary),
        _ => (Verdict::PERMANENT, Condition::Other),
    }
}

/// Classifies the numbers that have several meanings. From 4000 up, MySQL and MariaDB assign them differently.
fn classify_ambiguous_number(number: u16, text: &str) -> Option<(Verdict, Condition)> {
    // Text after a quote may be user data.
    let unquoted = text.split(['\'', '"', '`']).next()?;
    let contains = |phrase: &str| unquoted.contains(phrase);
    Some(match number {
        1041 if contains("Transaction throttled") => UNAVAILABLE,
        1047 if contains("WSREP has not yet prepared node") => REFUSED,
        1105 if CLUSTER_ERROR_MESSAGES.iter().copied().any(contains) => INTERRUPTED,
        // Vitess quotes the tablet's name before this phrase.
        1105 if text.ends_with(" is either down or nonexistent") => INTERRUPTED,
        // Aurora's zero-downtime restarts and patches, and its scaling.
        1105 if contains("The last transaction was aborted due to") => CONFLICT,
        // 149 is the storage engines' number for a deadlock.
        1180 if contains("Got error 149 ") => CONFLICT,
        1226 if text.contains("'max_user_connections'") => UNAVAILABLE,
        1243 if contains("Unknown prepared statement handler") => (Verdict::PERMANENT, Condition::StaleSession),
        1048 if text.contains("'attempt'") => (Verdict::PERMANENT, Condition::ServerChanged),
        1290 if contains("read-only") => READ_ONLY,
        1305 if contains("SAVEPOINT retry_probe") => (Verdict::PERMANENT, Condition::NoTransaction),
        4031 if contains("because of inactivity") => REFUSED,
        4060 if contains("transaction was rolled back") => CONFLICT,
        4094 if contains("All queries have been blocked") => REFUSED,
        _ => return None,
    })
}

/// Messages that Vitess and TiDB report as "unknown error". Another shard may have executed the statement.
const CLUSTER_ERROR_MESSAGES: &[&str] = &[
    "code = Unavailable",
    "execution result undetermined",
    "inconsistent state detected, primary is serving",
    "keyspace is being resharded",
    "no available connection",
    "no connection for tablet",
    "no healthy tablet available",
    "no valid tablet",
    "operation not allowed in state",
    "primary is not serving",
    "VT09032",
    "VT14001",
    "VT14002",
    "VT14003",
    "VT15001",
    "wrong tablet type",
];

pub(crate) fn classify_message(text: &str) -> Option<Verdict> {
    diagnose_message(text).map(|diagnosis| diagnosis.verdict)
}

/// Diagnoses a message such as `1213 (40001): Deadlock found…` or `1040: Too many connections`.
pub(crate) fn diagnose_message(text: &str) -> Option<Diagnosis> {
    let (head, message) = text.split_once(": ")?;
    Some(diagnose(head.split(" (").next()?.parse().ok()?, message))
}
