//! Socket errors and timeouts, which are common to every database.

use std::io::{self, ErrorKind};

use tokio::time::error::Elapsed;

use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain};

/// A DNS error has the kind `Uncategorized`, so it is matched by message.
const LOOKUP_FAILED: &str = "failed to lookup address information";

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    let (verdict, kind) = if chain::downcast::<Elapsed>(node).is_some() {
        (Verdict::INTERRUPTED, ErrorKind::TimedOut)
    } else {
        let error = chain::downcast::<io::Error>(node)?;
        let lookup_failed = || chain::format_prefix(error).starts_with(LOOKUP_FAILED).then_some(Verdict::UNAVAILABLE);
        (classify_kind(error).or_else(lookup_failed)?, error.kind())
    };
    Some(Diagnosis::new(verdict, format!("{kind:?}"), Condition::Other))
}

fn classify_kind(error: &io::Error) -> Option<Verdict> {
    use ErrorKind::*;

    /// `EHOSTDOWN` has no `ErrorKind`.
    const HOST_DOWN: i32 = cfg_select! {
        target_os = "linux" => 112,
        windows => 10064,
        _ => 64,
    };

    match error.kind() {
        ConnectionRefused | AddrNotAvailable => Some(Verdict::UNAVAILABLE),
        ConnectionReset | ConnectionAborted | BrokenPipe | UnexpectedEof | TimedOut | NotConnected
        | HostUnreachable | NetworkUnreachable | NetworkDown => Some(Verdict::INTERRUPTED),
        // On Unix, this is how a blocking socket reports its timeout.
        WouldBlock => Some(Verdict::INTERRUPTED),
        _ => (error.raw_os_error() == Some(HOST_DOWN)).then_some(Verdict::INTERRUPTED),
    }
}

/// Classifies `text` if the whole of it is an I/O error's message.
pub(crate) fn classify_message(text: &str) -> Option<Verdict> {
    if let Some((_, number)) = text.strip_suffix(')').and_then(|text| text.rsplit_once(" (os error ")) {
        let error = io::Error::from_raw_os_error(number.parse().ok()?);
        return classify_kind(&error).filter(|_| error.to_string() == text);
    }
    match text {
        "connection refused" | "address not available" => Some(Verdict::UNAVAILABLE),
        _ if text.starts_with(LOOKUP_FAILED) => Some(Verdict::UNAVAILABLE),
        "connection reset"
        | "connection aborted"
        | "broken pipe"
        | "unexpected end of file"
        | "timed out"
        | "not connected"
        | "host unreachable"
        | "network unreachable"
        | "network down"
        | "connection timed out"
        | "failed to fill whole buffer"
        | "early eof"
        | "deadline has elapsed"
        | "the attempt timed out" => Some(Verdict::INTERRUPTED),
        _ if text.starts_with("peer closed connection without sending TLS close_notify") => Some(Verdict::INTERRUPTED),
        _ if is_openssl_eof(text) => Some(Verdict::INTERRUPTED),
        // rustls reports it as an I/O error.
        _ if text.starts_with("invalid peer certificate") => Some(Verdict::PERMANENT),
        _ => None,
    }
}

pub(crate) fn is_openssl_eof(text: &str) -> bool {
    text.starts_with("error:") && text.contains(":unexpected eof while reading")
}

/// Whether `text` is the message for `ENOENT`, which a Unix socket returns while its server is down.
pub(crate) fn is_not_found(text: &str) -> bool {
    const ENOENT: i32 = 2;
    text == io::Error::from_raw_os_error(ENOENT).to_string()
}
