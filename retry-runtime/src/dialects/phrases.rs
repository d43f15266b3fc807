//! Message patterns, for errors that have no distinct code.

/// Whether all of `text` matches one of `patterns`. A pattern may contain one `*` wildcard.
pub(super) fn matches_any(patterns: &[&str], text: &str) -> bool {
    patterns.iter().any(|&pattern| match pattern.split_once('*') {
        Some((start, end)) => text.strip_circumfix(start, end).is_some(),
        None => text == pattern,
    })
}
