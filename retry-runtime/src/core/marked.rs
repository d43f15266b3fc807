use std::error::Error;
use std::fmt;

use super::BoxError;
use super::verdict::Verdict;

/// An error with an explicit verdict, which overrides every classifier and `when`.
///
/// ```
/// use retry_runtime::{Marked, Verdict, classifiers::io, classify};
///
/// let error = Marked::new(Verdict::USER, "no such account");
/// assert!(classify(&error, io).is_user());
/// assert_eq!(error.to_string(), "no such account");
/// ```
#[derive(Debug)]
pub struct Marked(Mark);

impl Marked {
    /// Attaches `verdict` to `error`, which stays in the source chain.
    pub fn new(verdict: Verdict, error: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self(Mark::new(verdict, error.into()))
    }

    /// Returns the attached verdict.
    pub fn verdict(&self) -> Verdict {
        self.0.verdict
    }

    /// Returns the wrapped error.
    pub fn into_inner(self) -> Box<dyn Error + Send + Sync> {
        self.0.error
    }
}

impl fmt::Display for Marked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.error.fmt(f)
    }
}

impl Error for Marked {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

/// Stores the verdict as a source, because `#[error(transparent)]` hides an error and exposes only its sources.
#[derive(Debug)]
pub(crate) struct Mark {
    pub(super) verdict: Verdict,
    error: BoxError,
}

impl Mark {
    pub(crate) fn new(verdict: Verdict, error: BoxError) -> Self {
        Self { verdict, error }
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "marked as {}", self.verdict)
    }
}

impl Error for Mark {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.error)
    }
}
