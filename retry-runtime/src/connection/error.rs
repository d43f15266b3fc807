//! Converts between a driver's errors and [`StatementError`].

use std::io;

use crate::core::DynError;
use crate::core::decision::Deadline;
use crate::core::diagnosis::Diagnosis;
use crate::dialects;
use crate::dialects::session::StatementError;
use crate::driver::{BoxFuture, Connection, FromIo, Pool};

pub(crate) type ConnectionError<P> = <<P as Pool>::Connection as Connection>::Error;

pub(crate) fn diagnose<C: Connection>(error: &DynError) -> Option<Diagnosis> {
    dialects::diagnose(error, C::diagnose)
}

/// Awaits a driver's future until `deadline`.
pub(crate) async fn run_statement<C: Connection, T>(
    deadline: Deadline,
    statement: BoxFuture<'_, Result<T, C::Error>>,
) -> Result<T, StatementError> {
    let result = deadline.run_until(statement).await.ok_or_else(StatementError::timed_out)?;
    result.map_err(StatementError::from_connection_error::<C>)
}

impl StatementError {
    pub(crate) fn from_pool_error<P: Pool>(error: P::Error) -> Self {
        Self { diagnosis: diagnose::<P::Connection>(&error), source: error.into(), is_timeout: false }
    }

    pub(crate) fn from_connection_error<C: Connection>(error: C::Error) -> Self {
        Self { diagnosis: diagnose::<C>(&error), source: error.into(), is_timeout: false }
    }

    /// Restores the driver's or the pool's own error. One that this crate created is wrapped in the driver's.
    pub(crate) fn into_error<P: Pool, E: FromDriverError<P>>(self) -> E {
        match self.source.downcast() {
            Ok(error) => E::from_pool_error(*error),
            Err(error) => E::from_connection_error(error.downcast().map_or_else(
                |own| FromIo::from_io(own.downcast().map_or_else(io::Error::other, |own| *own)),
                |error| *error,
            )),
        }
    }
}

/// An error type that can hold a failure of BEGIN, of COMMIT or of the pool `P`.
///
/// It is implemented for every type with `From` of both the driver's error and the pool's.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot hold the errors of this transaction",
    label = "BEGIN and COMMIT can fail too",
    note = "implement `From` of the driver's error, such as `sqlx::Error`, `DbErr` or `diesel::result::Error`, and of the pool's if it has its own, such as `PoolError`"
)]
pub trait FromDriverError<P: Pool> {
    #[doc(hidden)]
    fn from_pool_error(error: P::Error) -> Self;

    #[doc(hidden)]
    fn from_connection_error(error: ConnectionError<P>) -> Self;
}

#[diagnostic::do_not_recommend]
impl<P: Pool, E: From<P::Error> + From<ConnectionError<P>>> FromDriverError<P> for E {
    fn from_pool_error(error: P::Error) -> E {
        error.into()
    }

    fn from_connection_error(error: ConnectionError<P>) -> E {
        error.into()
    }
}
