//! Classifies the sqlx errors that are common to all databases.

#![allow(dead_code, reason = "the SeaORM feature can be enabled without a database feature")]

use std::io::ErrorKind;

use super::sqlx::Error;
use super::sqlx::error::DatabaseError;
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain, classify};
use crate::dialects::{connecting, io};
use crate::driver::FromIo;

/// The server closed the connection (0x00) or sent an error (`E`). Any other byte means a different protocol.
const SSL_REFUSED: [&str; 2] =
    ["unexpected response from SSLRequest: 0x00", "unexpected response from SSLRequest: 0x45"];
/// The result of parsing `HTTP/` as a PostgreSQL message header.
const HTTP_REPLY: &str = "expected to read 1414811696 bytes";

impl FromIo for Error {
    fn from_io(error: std::io::Error) -> Self {
        Self::Io(error)
    }
}

/// Downcasts `node` to the server's error, which appears in a chain only as a `Box<dyn DatabaseError>`.
pub(super) fn downcast_server_error<E: DatabaseError>(node: &DynError) -> Option<&E> {
    node.downcast_ref::<Box<dyn DatabaseError>>()?.try_downcast_ref()
}

/// Classifies errors that did not come from the server. Server errors in text form go to `server_message`.
pub(super) fn classify(node: &DynError, server_message: fn(&str) -> Option<Verdict>) -> Option<Verdict> {
    if let Some(text) = classify::as_message(node) {
        return classify_message(text, server_message);
    }
    match chain::downcast::<Error>(node) {
        // A server that is down has no Unix socket.
        Some(Error::Io(cause)) if cause.kind() == ErrorKind::NotFound => Some(Verdict::UNAVAILABLE),
        Some(Error::Io(cause)) if chain::format_prefix(cause).starts_with(HTTP_REPLY) => Some(Verdict::PERMANENT),
        // The source determines the verdict.
        Some(Error::Database(_) | Error::Io(_)) => None,
        Some(Error::Tls(cause)) => Some(connecting::classify_error(&**cause)),
        Some(Error::PoolTimedOut) => Some(Verdict::UNAVAILABLE),
        Some(Error::Protocol(text)) if is_ssl_refusal(text) => Some(Verdict::UNAVAILABLE),
        Some(Error::Encode(_) | Error::Decode(_) | Error::ColumnDecode { .. } | Error::Configuration(_)) => {
            Some(Verdict::PERMANENT)
        }
        // For example, a failed migration wraps the error to classify.
        Some(error) if std::error::Error::source(error).is_some() => None,
        Some(_) => Some(Verdict::PERMANENT),
        // Behind a transparent wrapper, only the message shows which operation caused a nested I/O error.
        None => node.source().and_then(|_| classify_prefix(&chain::format_prefix(node))),
    }
}

fn is_ssl_refusal(text: &str) -> bool {
    SSL_REFUSED.iter().any(|refusal| text.starts_with(refusal))
}

/// Classifies the messages whose prefix overrides the verdict of their source.
fn classify_prefix(text: &str) -> Option<Verdict> {
    let is_codec_error =
        text.starts_with("error occurred while decoding") || text.starts_with("error occurred while encoding");
    match text.split_once(": ").unwrap_or((text, "")) {
        ("error occurred while attempting to establish a TLS connection", cause) => {
            Some(connecting::classify_message(cause))
        }
        ("error communicating with database", cause) if io::is_not_found(cause) => Some(Verdict::UNAVAILABLE),
        ("error communicating with database", cause) if cause.starts_with(HTTP_REPLY) => Some(Verdict::PERMANENT),
        _ => is_codec_error.then_some(Verdict::PERMANENT),
    }
}

fn classify_message(text: &str, server_message: fn(&str) -> Option<Verdict>) -> Option<Verdict> {
    classify_prefix(text).or_else(|| match text.split_once(": ").unwrap_or((text, "")) {
        ("error returned from database", message) => server_message(message),
        ("error communicating with database", cause) if cause.ends_with(" bytes at EOF") => Some(Verdict::INTERRUPTED),
        ("error communicating with database", cause) => io::classify_message(cause),
        ("encountered unexpected or invalid data", cause) if is_ssl_refusal(cause) => Some(Verdict::UNAVAILABLE),
        ("pool timed out while waiting for an open connection", "") => Some(Verdict::UNAVAILABLE),
        ("attempted to acquire a connection on a closed pool", "")
        | ("no rows returned by a query that expected to return at least one row", "") => Some(Verdict::PERMANENT),
        _ => None,
    })
}
