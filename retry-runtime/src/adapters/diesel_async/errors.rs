//! Classifies diesel's errors. They have no source, and include the SQLSTATE only from diesel 2.4 on.

use std::{fmt, io};

use diesel::ConnectionError;
use diesel::result::{DatabaseErrorInformation, DatabaseErrorKind as Kind, Error};
use diesel_async::pooled_connection::{self, bb8::RunError};

use crate::adapters::{deadpool, tokio_postgres};
use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain, classify};
use crate::dialects::postgres::errors::{self as server, ErrorResponse};
use crate::driver::FromIo;

type Information = dyn DatabaseErrorInformation + Send + Sync;

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    if let Some(text) = classify::as_message(node) {
        // diesel adds no prefix, so behind a transparent wrapper only the server's message remains.
        return server::classify_server_message(text).map(Diagnosis::from);
    }
    if let Some(error) = chain::downcast(node) {
        return diagnose_query_error(error);
    }
    let verdict = match (chain::downcast(node), chain::downcast(node)) {
        (Some(ConnectionError::CouldntSetupConfiguration(error)), _) => return diagnose_query_error(error),
        // A `custom_setup`, as for TLS, puts the driver's message here.
        (Some(ConnectionError::BadConnection(text)), _) => tokio_postgres::errors::classify_message(text),
        (Some(_), _) => Some(Verdict::PERMANENT),
        (_, Some(RunError::TimedOut)) => Some(Verdict::UNAVAILABLE),
        _ => deadpool::errors::classify::<pooled_connection::deadpool::PoolError>(node),
    };
    verdict.map(Diagnosis::from)
}

fn diagnose_query_error(error: &Error) -> Option<Diagnosis> {
    match error {
        Error::DatabaseError(Kind::UnableToSendCommand, information) => match information.message() {
            // The task that drives the connection has ended.
            "channel closed" => Some(Verdict::INTERRUPTED.into()),
            text => tokio_postgres::errors::classify_message(text).map(Diagnosis::from),
        },
        Error::DatabaseError(kind, information) => diagnose_server_error(*kind, &**information),
        Error::RollbackErrorOnCommit { commit_error, .. } => diagnose_query_error(commit_error),
        Error::QueryBuilderError(cause) if cause.is::<IoErrorWrapper>() => None,
        // diesel returns this without sending COMMIT.
        Error::BrokenTransactionManager => {
            Some(Diagnosis { condition: Condition::Rejected, ..Verdict::PERMANENT.into() })
        }
        _ => Some(Verdict::PERMANENT.into()),
    }
}

/// An unrecognized message without a SQLSTATE stays unknown, because the transaction may have committed.
fn diagnose_server_error(kind: Kind, information: &Information) -> Option<Diagnosis> {
    let (message, sqlstate) = (information.message(), information.sqlstate().map(|code| code.to_string()));
    let Some(code) = sqlstate.as_deref().or_else(|| infer_sqlstate(kind)).or_else(|| server::infer_sqlstate(message))
    else {
        return server::classify_message(message).map(Diagnosis::from);
    };
    // diesel discards the routine and the severity. Assume that an unrecognized message is a server `ERROR`.
    let routine = match message {
        server::STALE_PLAN_MESSAGE => Some(server::STALE_PLAN_ROUTINE),
        _ => server::classify_message(message).is_none().then_some(""),
    };
    Some(ErrorResponse { code, message, routine, is_non_fatal: true }.diagnose().with_persistent_cache())
}

fn infer_sqlstate(kind: Kind) -> Option<&'static str> {
    Some(match kind {
        Kind::RestrictViolation => "23001",
        Kind::NotNullViolation => "23502",
        Kind::ForeignKeyViolation => "23503",
        Kind::UniqueViolation => "23505",
        Kind::CheckViolation => "23514",
        Kind::ExclusionViolation => "23P01",
        Kind::ReadOnlyTransaction => "25006",
        Kind::SerializationFailure => "40001",
        Kind::ClosedConnection => "08006",
        _ => return None,
    })
}

/// A fallback for diesel 2.3. From 2.4 on, diesel's own `sqlstate` method takes precedence.
#[allow(dead_code, reason = "only diesel 2.3 needs it")]
trait WithoutSqlState {
    fn sqlstate(&self) -> Option<&str> {
        None
    }
}

impl WithoutSqlState for &Information {}

impl FromIo for Error {
    fn from_io(error: io::Error) -> Self {
        Self::QueryBuilderError(Box::new(IoErrorWrapper(error)))
    }
}

/// diesel's `source` skips the boxed error and returns its source, so this wrapper keeps the I/O error in the chain.
#[derive(Debug)]
struct IoErrorWrapper(io::Error);

impl fmt::Display for IoErrorWrapper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for IoErrorWrapper {
    fn source(&self) -> Option<&DynError> {
        Some(&self.0)
    }
}
