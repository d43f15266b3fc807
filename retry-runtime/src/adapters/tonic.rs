//! Classifies tonic's errors.
//!
//! Only the client's transport can prove that a request was not processed. A server may return `UNAVAILABLE` after it
//! has applied the request, for example by forwarding the status of a call of its own.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tonic::{Code, ConnectError, Status, TimeoutExpired};

use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain, classify};
use crate::dialects::{self, connecting};
use crate::driver::FromIo;

/// The message of `TimeoutExpired`. A tonic server sends it with the code `Cancelled`.
const TIMEOUT_MESSAGE: &str = "Timeout expired";

impl FromIo for Status {
    fn from_io(error: io::Error) -> Self {
        // `From<io::Error>` selects the code, but discards the source.
        let mut status = Self::from(io::Error::new(error.kind(), error.to_string()));
        status.set_source(Arc::new(error));
        status
    }
}

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    if let Some(text) = classify::as_message(node) {
        return classify_message(text).map(Diagnosis::from);
    }
    match chain::downcast::<Status>(node) {
        // A status with a source was created in this process, and the source is more precise than the code.
        Some(status) if node.source().is_some() => chain::iter_sources(node)
            .find_map(diagnose_transport)
            .or_else(|| (status.code() != Code::Unknown).then(|| diagnose_status(status))),
        Some(status) => Some(diagnose_status(status)),
        None => diagnose_transport(node),
    }
}

fn diagnose_status(status: &Status) -> Diagnosis {
    let pushback = status.metadata().get("grpc-retry-pushback-ms");
    let mut diagnosis = match status.code() {
        Code::DeadlineExceeded => Diagnosis::timed_out(Condition::Other),
        Code::Cancelled if status.message() == TIMEOUT_MESSAGE => Diagnosis::timed_out(Condition::Other),
        // Without a pushback, it may be a message that is too large, or a quota that lasts for a day.
        Code::ResourceExhausted if pushback.is_some() => {
            Diagnosis::new(Verdict::UNAVAILABLE, "ResourceExhausted", Condition::Throttled)
        }
        code => Diagnosis::new(classify_code(code), format!("{code:?}"), Condition::Other),
    };
    if let Some(pushback) = pushback.filter(|_| diagnosis.verdict.is_retryable()) {
        diagnosis.verdict = match pushback.to_str().ok().and_then(|millis| millis.parse().ok()) {
            Some(millis) => diagnosis.verdict.after(Duration::from_millis(millis)),
            // gRPC defines a negative or malformed value as a request not to retry.
            None => Verdict::all([diagnosis.verdict, Verdict::PERMANENT]),
        };
    }
    diagnosis
}

fn classify_code(code: Code) -> Verdict {
    match code {
        Code::Aborted => Verdict::CONFLICT,
        Code::Unavailable | Code::DeadlineExceeded => Verdict::INTERRUPTED,
        Code::Cancelled | Code::DataLoss | Code::Internal | Code::ResourceExhausted | Code::Unknown => Verdict::UNKNOWN,
        _ => Verdict::PERMANENT,
    }
}

fn diagnose_transport(node: &DynError) -> Option<Diagnosis> {
    if node.is::<TimeoutExpired>() {
        return Some(Diagnosis::timed_out(Condition::Other));
    }
    let verdict = if node.is::<ConnectError>() {
        let is_socket_missing = dialects::io::is_not_found(&chain::format_prefix(node));
        if is_socket_missing { Verdict::UNAVAILABLE } else { connecting::classify_error(node) }
    } else if let Some(error) = node.downcast_ref::<h2::Error>() {
        classify_http2(error)
    } else {
        // An HTTP/2 error beneath it is classified instead. Otherwise the connection failed or was closed.
        node.downcast_ref::<hyper::Error>()?;
        node.source().is_none_or(|source| !source.is::<h2::Error>()).then_some(Verdict::INTERRUPTED)?
    };
    Some(verdict.into())
}

fn classify_http2(error: &h2::Error) -> Verdict {
    match error.reason() {
        Some(h2::Reason::REFUSED_STREAM) if error.is_remote() => Verdict::UNAVAILABLE,
        // h2 reports a graceful GOAWAY only to the streams after the last one that the server processes.
        Some(h2::Reason::NO_ERROR) if error.is_remote() && error.is_go_away() => Verdict::UNAVAILABLE,
        _ if error.is_remote() || error.is_io() => Verdict::INTERRUPTED,
        // The peer violated the protocol, as one that does not speak HTTP/2 does.
        _ => Verdict::UNKNOWN,
    }
}

/// Recognizes a status that `#[error(transparent)]` hides, or that was converted to text.
fn classify_message(text: &str) -> Option<Verdict> {
    let rest = text.strip_prefix("code: '")?;
    let (code, rest) = (0..=16)
        .map(Code::from_i32)
        .find_map(|code| Some((code, rest.strip_prefix(code.description())?.strip_prefix('\'')?)))?;
    let is_timeout = code == Code::Cancelled && rest.strip_circumfix(", message: \"", '"') == Some(TIMEOUT_MESSAGE);
    Some(if is_timeout { Verdict::INTERRUPTED } else { classify_code(code) })
}
