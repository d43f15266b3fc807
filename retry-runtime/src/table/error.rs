//! The error type of each kind of table.

use std::error::Error;
use std::fmt;

use crate::core::BoxError;
use crate::dialects::session::StatementError;

pub(crate) trait TableError: Error + Sized + Send + Sync + 'static {
    /// The table's owner, as messages name it.
    const OWNER: &str;

    fn new(message: String, source: Option<BoxError>) -> Self;

    /// Keeps an error of this type, and otherwise reports that the owner could not perform `operation`.
    fn from_statement_error(error: StatementError, operation: &str) -> Self {
        match error.source.downcast() {
            Ok(error) => *error,
            Err(source) => Self::new(format!("the {} could not {operation}", Self::OWNER), Some(source)),
        }
    }
}

macro_rules! define_error {
    ($(#[$doc:meta])* $name:ident, $owner:literal) => {
        $(#[$doc])*
        ///
        /// Its source is the driver's error, if there is one, so a classifier can tell whether to retry.
        #[derive(Debug)]
        pub struct $name {
            message: String,
            source: Option<BoxError>,
        }

        impl TableError for $name {
            const OWNER: &str = $owner;

            fn new(message: String, source: Option<BoxError>) -> Self {
                Self { message, source }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.message)
            }
        }

        impl Error for $name {
            fn source(&self) -> Option<&(dyn Error + 'static)> {
                self.source.as_deref().map(|source| source as _)
            }
        }
    };
}

define_error! {
    /// Why a [`Ledger`](crate::Ledger) could not be opened.
    LedgerError, "ledger"
}

#[cfg(feature = "outbox")]
define_error! {
    /// Why an operation on an [`Outbox`](crate::Outbox) failed.
    OutboxError, "outbox"
}
