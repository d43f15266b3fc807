//! error-stack's `Report`, which is not an `Error`.

use std::error::Error;

use error_stack::{FrameKind, Report};

use crate::adapters;
use crate::call::error_types::{AsDyn, Boxed};
use crate::core::{DynError, classify};

impl<C: ?Sized + 'static> AsDyn<Boxed> for Report<C> {
    fn as_dyn(&self) -> Option<&DynError> {
        Some(find_report_cause(self))
    }
}

/// Returns the context of `report` to classify: one with an explicit verdict, or else a driver's error, or else the
/// original error. Use it to implement `AsRef<dyn Error + Send + Sync>` for a type that wraps a report.
pub fn find_report_cause<C: ?Sized>(report: &Report<C>) -> &(dyn Error + Send + Sync + 'static) {
    let list_contexts = || {
        report.frames().filter_map(|frame| match frame.kind() {
            FrameKind::Context(context) => Some(context),
            FrameKind::Attachment(_) => None,
        })
    };
    // The contexts after the original error are text copies of its sources.
    (list_contexts().find(|context| classify::find_mark(*context).is_some()))
        .or_else(|| list_contexts().find(|context| adapters::diagnose(*context).is_some()))
        .or_else(|| list_contexts().filter(|context| context.source().is_some()).last())
        .or_else(|| list_contexts().last())
        .expect("a report has a context")
}
