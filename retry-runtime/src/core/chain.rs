//! Traverses an error's source chain in bounded time.

use std::fmt::{self, Write};
use std::{io, iter};

use super::DynError;
use super::marked::Mark;
pub(crate) use crate::error_sources::downcast;
use crate::error_sources::find_undeclared_source;

/// The length at which a chain is truncated, since it may be cyclic.
pub(super) const MAX_NODES: usize = 1000;

/// Returns `error` and its sources, outermost first.
pub(crate) fn iter_sources(error: &DynError) -> impl Iterator<Item = &DynError> {
    iter::successors(Some(error), |node| find_source(*node)).take(MAX_NODES)
}

fn find_source(node: &DynError) -> Option<&DynError> {
    // `io::Error::source` skips the error that it wraps.
    match downcast::<io::Error>(node).and_then(io::Error::get_ref) {
        Some(wrapped) => Some(wrapped),
        None => node.source().or_else(|| find_undeclared_source(node)),
    }
}

/// Returns up to 256 bytes of `node`'s message, which is longer than any pattern that is matched against it.
pub(crate) fn format_prefix(node: &DynError) -> String {
    const MAX_LENGTH: usize = 256;
    struct PrefixWriter(String);

    impl Write for PrefixWriter {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let end = text.floor_char_boundary(MAX_LENGTH - self.0.len());
            self.0.push_str(&text[..end]);
            (end == text.len()).ok_or(fmt::Error)
        }
    }

    let mut writer = PrefixWriter(String::new());
    // An error here only means that the message was truncated.
    let _ = write!(writer, "{node}");
    writer.0
}

/// Joins the messages in `error`'s chain, without those that an outer error already ends with.
pub(crate) fn format_messages(error: &DynError) -> String {
    let mut messages: Vec<_> = iter_sources(error).filter(|node| !node.is::<Mark>()).map(ToString::to_string).collect();
    messages.dedup_by(|source, outer| outer.ends_with(source.as_str()));
    messages.join(": ")
}
