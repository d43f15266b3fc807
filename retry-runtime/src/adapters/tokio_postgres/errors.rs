//! Classifies tokio-postgres's errors. Their kind is private, so they are matched by message.

use std::io;

use tokio_postgres::Error;
use tokio_postgres::error::{DbError, Severity};

use crate::core::diagnosis::Diagnosis;
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain, classify};
use crate::dialects::postgres::errors::{self as server, ErrorResponse};
use crate::dialects::{self, connecting};

const CONNECT: &str = "error connecting to server";
const HANDSHAKE: &str = "error performing TLS handshake";
const COMMUNICATE: &str = "error communicating with the server";

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    let Some(error) = chain::downcast::<DbError>(node) else { return classify(node).map(Diagnosis::from) };
    let is_non_fatal = error.parsed_severity() == Some(Severity::Error);
    let report =
        ErrorResponse { code: error.code().code(), message: error.message(), routine: error.routine(), is_non_fatal };
    Some(report.diagnose())
}

/// Classifies errors that did not come from the server.
fn classify(node: &DynError) -> Option<Verdict> {
    if let Some(text) = classify::as_message(node) {
        return classify_message(text);
    }
    // A node that has a source may be a driver error behind a transparent wrapper.
    let is_driver_error = chain::downcast::<Error>(node).is_some();
    if !is_driver_error && node.source().is_none() {
        return None;
    }
    match chain::format_prefix(node).as_str() {
        CONNECT if node.source()?.is::<io::Error>() => Some(Verdict::UNAVAILABLE),
        HANDSHAKE => node.source().map(connecting::classify_error),
        // The source determines the verdict.
        "db error" | COMMUNICATE => None,
        text if is_driver_error => Some(classify_message(text).unwrap_or(Verdict::PERMANENT)),
        text => classify_codec_message(text),
    }
}

/// Matches encoding and decoding errors, whose I/O source is not a network failure.
fn classify_codec_message(text: &str) -> Option<Verdict> {
    let prefixes = [
        "error serializing parameter",
        "error deserializing column",
        "error parsing response from server",
        "error encoding message to server",
    ];
    prefixes.iter().any(|prefix| text.starts_with(prefix)).then_some(Verdict::PERMANENT)
}

pub(crate) fn classify_message(text: &str) -> Option<Verdict> {
    match text.split_once(": ").unwrap_or((text, "")) {
        (CONNECT, _) => Some(Verdict::UNAVAILABLE),
        (HANDSHAKE, cause) if !cause.is_empty() => Some(connecting::classify_message(cause)),
        (COMMUNICATE | "connection closed" | "timeout waiting for server", "") => Some(Verdict::INTERRUPTED),
        (COMMUNICATE, cause) => dialects::io::classify_message(cause),
        ("db error", report) => classify_message(report),
        ("ERROR" | "FATAL", message) => server::classify_message(message),
        _ => classify_codec_message(text),
    }
}
