use std::error::Error;
use std::fmt;
use std::sync::Arc;

/// Why a [`Reconnecting`](crate::Reconnecting) cannot return a connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ReconnectError {
    /// Connecting failed with a permanent error, such as a wrong password. Contains that error.
    Rejected(Arc<dyn Error + Send + Sync>),
    /// The retry limit was reached. Contains the last error.
    Exhausted(Arc<dyn Error + Send + Sync>),
    /// `close` was called, or the function that opens connections panicked.
    Closed,
}

impl fmt::Display for ReconnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Rejected(_) => "the connection was rejected",
            Self::Exhausted(_) => "connection attempts exhausted",
            Self::Closed => "the connection was closed and will not be reopened",
        })
    }
}

impl Error for ReconnectError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Rejected(cause) | Self::Exhausted(cause) => Some(&**cause),
            Self::Closed => None,
        }
    }
}
