//! Classifies PostgreSQL errors by SQLSTATE and by message.

use super::poolers;
use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::verdict::Verdict;
use crate::dialects::phrases::matches_any;

/// The fields of an `ErrorResponse` that are needed to classify it.
pub(crate) struct ErrorResponse<'a> {
    pub(crate) code: &'a str,
    pub(crate) message: &'a str,
    /// The C function that raised the error. PostgreSQL always sets it, and poolers do not.
    pub(crate) routine: Option<&'a str>,
    /// Whether the severity is `ERROR`, which leaves the session open.
    pub(crate) is_non_fatal: bool,
}

impl ErrorResponse<'_> {
    pub(crate) fn diagnose(&self) -> Diagnosis {
        match self.classify_pooler_error() {
            Some(verdict) => Diagnosis::new(verdict, self.code, Condition::Other),
            None => Diagnosis::new(self.verdict(), self.code, self.condition()),
        }
    }

    /// Classifies a pooler's error by message, since poolers use generic codes even for errors that they forward.
    fn classify_pooler_error(&self) -> Option<Verdict> {
        let is_from_pooler =
            self.routine.is_none() && matches!(self.code.get(..2)?, "08" | "28" | "53" | "57" | "58" | "XX");
        is_from_pooler.then(|| classify_message(self.message))?
    }

    fn verdict(&self) -> Verdict {
        match self.code {
            _ if matches!(self.condition(), Condition::Race | Condition::Lock | Condition::StalePlan) => {
                Verdict::CONFLICT
            }
            "53300" | "57P03" | "08001" | "08004" | "57P05" | "25P03" => Verdict::UNAVAILABLE,
            "55000" if self.matches_message(&[NOT_ACCEPTING_CONNECTIONS]) => Verdict::UNAVAILABLE,
            "08P01" => Verdict::PERMANENT,
            "57P01" | "57P02" | "40003" | "53000" | "53200" => Verdict::INTERRUPTED,
            code if code.starts_with("08") => Verdict::INTERRUPTED,
            _ => Verdict::PERMANENT,
        }
    }

    fn condition(&self) -> Condition {
        match self.code {
            "42704" if self.message.contains(BODY_ENDED_TRANSACTION) => Condition::NoTransaction,
            "42704" if self.message.contains(ROW_IS_TAKEN) => Condition::Lock,
            "42704" if self.message.contains(SERVER_CHANGED) => Condition::ServerChanged,
            "42704" if self.message.contains(FOREIGN_WRITE) => Condition::ForeignWrite,
            "25001" => Condition::SnapshotTaken,
            // Aurora DSQL has its own codes for a conflict on a row and on the schema.
            "40001" | "OC000" | "OC001" => Condition::Race,
            "40P01" | "55P03" => Condition::Lock,
            "0A000" if self.routine == Some(STALE_PLAN_ROUTINE) => Condition::StalePlan,
            "26000" | "42P05" if !self.is_user_raised() => Condition::StaleSession,
            "XX000" | "42704" | "58000" if self.matches_message(STALE_SESSION_MESSAGES) => Condition::StaleSession,
            "XX000" | "23505" | "42704" | "42P01" | "55000" if self.matches_message(CATALOG_CONFLICT_MESSAGES) => {
                Condition::Race
            }
            "25006" => Condition::ReadOnly,
            "25P01" => Condition::NoTransaction,
            "25P02" => Condition::Aborted,
            "0A000" | "42501" | "42883" => Condition::Unsupported,
            "25P04" | "53100" | "53400" | "55000" | "55006" | "57014" | "58030" => Condition::Temporary,
            code if code.starts_with("23") || code.starts_with("P0") => Condition::Rejected,
            code if code.starts_with("08") && self.is_non_fatal && self.routine.is_some() => {
                Condition::ForeignConnectionLost
            }
            _ => Condition::Other,
        }
    }

    fn matches_message(&self, patterns: &[&str]) -> bool {
        !self.is_user_raised() && matches_any(patterns, self.message)
    }

    /// Whether a user-defined function raised the error, and so chose its code and message.
    fn is_user_raised(&self) -> bool {
        self.routine.is_some_and(|routine| matches_any(&["exec_stmt_*", "PLy_*", "plperl_*", "pltcl_*"], routine))
    }
}

// SQL has no function that raises an error, so an internal statement fails by reading one of these undefined settings.
pub(super) const BODY_ENDED_TRANSACTION: &str = "retry.body_ended_transaction";
pub(super) const FOREIGN_WRITE: &str = "retry.foreign_write";
pub(super) const ROW_IS_TAKEN: &str = "retry.ledger_row_is_taken";
pub(super) const SERVER_CHANGED: &str = "retry.server_changed";

const STALE_SESSION_MESSAGES: &[&str] =
    &["cache lookup failed for type *", "type with OID * does not exist", "prepared statement * does not exist"];

/// Messages for concurrent updates of the system catalog, which have no dedicated SQLSTATE.
const CATALOG_CONFLICT_MESSAGES: &[&str] = &[
    "tuple concurrently *",
    "cache lookup failed for *",
    "could not open relation with OID *",
    "duplicate key value violates unique constraint \"pg_*_index\"",
    "database * was concurrently dropped",
    "index * was concurrently created",
    "index * was concurrently dropped",
    "referenced * was concurrently dropped",
    "role * was concurrently dropped",
    "tablespace * was concurrently dropped",
];

const CONFLICT_MESSAGES: &[&str] = &[
    "cached plan must not change result type*",
    "canceling statement due to conflict with recovery*",
    "canceling statement due to lock timeout*",
    "could not obtain lock on*",
    "could not serialize access due to*",
    "deadlock detected*",
];

const NOT_ACCEPTING_CONNECTIONS: &str = "database * is not currently accepting connections";

const UNAVAILABLE_MESSAGES: &[&str] = &[
    NOT_ACCEPTING_CONNECTIONS,
    "remaining connection slots are reserved*",
    "sorry, too many clients already*",
    "terminating connection due to idle*",
    "the database system is*",
    "too many connections for*",
];

const INTERRUPTED_MESSAGES: &[&str] =
    &["terminating connection because of crash*", "terminating connection due to administrator command*"];

/// Classifies a message that a driver attributes to the server.
pub(crate) fn classify_message(text: &str) -> Option<Verdict> {
    // RDS Proxy adds a prefix to the server's message, and drivers append details or a line number.
    let text = text.trim_start_matches("Request returned an error: ").lines().next()?;
    let message = text.split(" at line ").next()?;
    if matches_any(STALE_SESSION_MESSAGES, message) {
        return None;
    }
    // Poolers never report a line number.
    let is_from_pooler = message == text;
    classify_server_message(message).or_else(|| is_from_pooler.then(|| poolers::classify_message(message))?)
}

/// Detects an aborted transaction from the server's message.
pub(crate) fn diagnose_message(text: &str) -> Option<Diagnosis> {
    let aborted = ErrorResponse { code: "25P02", message: text, routine: None, is_non_fatal: true };
    text.starts_with("current transaction is aborted").then(|| aborted.diagnose())
}

/// Infers the SQLSTATE from an English message, for a driver that keeps only the message. It covers the errors that
/// internal statements must distinguish, and those that have a `Condition`.
pub(crate) fn infer_sqlstate(message: &str) -> Option<&'static str> {
    const CODES: &[(&str, &[&str])] = &[
        ("0A000", &[STALE_PLAN_MESSAGE]),
        ("25001", &["SET TRANSACTION * must be called before any query"]),
        ("25P01", &["* can only be used in transaction blocks"]),
        ("25P02", &["current transaction is aborted*"]),
        ("26000", &["prepared statement * does not exist"]),
        ("3B001", &["savepoint * does not exist"]),
        ("40P01", &["deadlock detected"]),
        ("42501", &["permission denied*"]),
        ("42601", &["syntax error at*"]),
        ("42704", &["unrecognized configuration parameter *"]),
        ("42883", &["function * does not exist"]),
        ("42P05", &["prepared statement * already exists"]),
        ("55P03", &["canceling statement due to lock timeout", "could not obtain lock on*"]),
        ("57014", &["canceling statement due to statement timeout", "canceling statement due to user request"]),
        ("XX000", &["cache lookup failed for *"]),
    ];
    CODES.iter().find(|(_, patterns)| matches_any(patterns, message)).map(|&(code, _)| code)
}

pub(crate) const STALE_PLAN_MESSAGE: &str = "cached plan must not change result type";

/// The routine that raises [`STALE_PLAN_MESSAGE`].
pub(crate) const STALE_PLAN_ROUTINE: &str = "RevalidateCachedQuery";

/// Matches only the server's own English messages. Those of poolers are too generic for text of unknown origin.
pub(crate) fn classify_server_message(text: &str) -> Option<Verdict> {
    match text {
        _ if matches_any(CATALOG_CONFLICT_MESSAGES, text) || matches_any(CONFLICT_MESSAGES, text) => {
            Some(Verdict::CONFLICT)
        }
        _ if matches_any(UNAVAILABLE_MESSAGES, text) => Some(Verdict::UNAVAILABLE),
        _ => matches_any(INTERRUPTED_MESSAGES, text).then_some(Verdict::INTERRUPTED),
    }
}
