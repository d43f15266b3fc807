//! DNS and TLS handshake errors, which occur before any statement is sent.
//!
//! The application chooses its resolver and TLS library, so their errors can be matched only by message.

use super::io;
use super::phrases::matches_any;
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain};

const NETWORK_ERROR_MESSAGES: &[&str] = &[
    // OpenSSL and Schannel.
    "unexpected EOF*",
    "the SSL session has been shut down",
    // Secure Transport.
    "connection closed gracefully",
    "connection closed via error",
    // rustls.
    "tls handshake eof",
    // Hickory.
    "connection closed before a response was received",
    "DNS error: *",
    "io error: *",
    "no connections available",
    "No connections available",
    "no record found for *",
    "no records found for *",
    "proto error: *",
    "protocol error: *",
    "request timed out",
    "resource too busy",
];

/// A network failure is `UNAVAILABLE`. Any other, such as an invalid certificate, is `PERMANENT`.
pub(crate) fn classify_error(cause: &DynError) -> Verdict {
    let is_transient =
        |node| io::diagnose(node).is_some() || classify_message(&chain::format_prefix(node)).is_retryable();
    if chain::iter_sources(cause).any(is_transient) { Verdict::UNAVAILABLE } else { Verdict::PERMANENT }
}

pub(crate) fn classify_message(text: &str) -> Verdict {
    let is_transient =
        matches_any(NETWORK_ERROR_MESSAGES, text) || io::classify_message(text).is_some_and(Verdict::is_retryable);
    if is_transient { Verdict::UNAVAILABLE } else { Verdict::PERMANENT }
}
