//! Classifies deadpool's errors.

use std::error::Error;

use crate::adapters::tokio_postgres::errors as backend;
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain, classify};

/// The `PoolError` of any version.
pub(crate) trait ClassifyPoolError: Error + 'static {
    /// Returns `None` if the error's source determines the verdict.
    fn verdict(&self) -> Option<Verdict>;
}

pub(crate) fn classify<E: ClassifyPoolError>(node: &DynError) -> Option<Verdict> {
    match classify::as_message(node) {
        Some(text) => classify_message(text),
        None => chain::downcast::<E>(node)?.verdict(),
    }
}

fn classify_message(text: &str) -> Option<Verdict> {
    match text {
        "Timeout occurred while waiting for a slot to become available"
        | "Timeout occurred while creating a new object"
        | "Timeout occurred while recycling an object" => Some(Verdict::UNAVAILABLE),
        "Pool has been closed" => Some(Verdict::PERMANENT),
        _ => backend::classify_message(text.strip_prefix("Error occurred while creating a new object: ")?),
    }
}
