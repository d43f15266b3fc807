//! Classifies HTTP statuses, and the errors of reqwest and of the crates beneath it.

use std::error::Error;

use h2::Reason;
use hyper_util::client::legacy;
use reqwest::StatusCode;

use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain, classify};
use crate::dialects::{connecting, io};

/// The message of reqwest's and hyper's timeout errors, whose types are private.
const TIMED_OUT: &str = "operation timed out";

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    if let Some(text) = classify::as_message(node) {
        return diagnose_message(text);
    }
    if let Some(error) = downcast_reqwest(node) {
        return diagnose_reqwest(error);
    }
    let verdict = (node.downcast_ref().and_then(classify_connect_error))
        .or_else(|| classify_hyper_error(node.downcast_ref()?))
        .or_else(|| classify_h2_error(node.downcast_ref()?));
    verdict.map(Diagnosis::from)
}

pub(crate) fn classify_status(status: StatusCode) -> Verdict {
    match status.as_u16() {
        408 | 429 => Verdict::UNAVAILABLE,
        // A gateway may return any of these after it has forwarded the request.
        502..=504 => Verdict::INTERRUPTED,
        500.. => Verdict::UNKNOWN,
        _ => Verdict::PERMANENT,
    }
}

pub(crate) fn downcast_reqwest(node: &DynError) -> Option<&reqwest::Error> {
    #[cfg(feature = "reqwest-middleware")]
    if let Some(reqwest_middleware::Error::Reqwest(error)) = chain::downcast(node) {
        return Some(error);
    }
    chain::downcast(node)
}

fn diagnose_reqwest(error: &reqwest::Error) -> Option<Diagnosis> {
    match error.status() {
        Some(status) => Some(diagnose_status(status)),
        // Like any other source, a connect error is classified at its own node.
        None if error.is_timeout() && !error.is_connect() => Some(Diagnosis::timed_out(Condition::Other)),
        None => (error.is_builder() || error.is_redirect()).then(|| Verdict::PERMANENT.into()),
    }
}

fn diagnose_status(status: StatusCode) -> Diagnosis {
    let condition = if status == StatusCode::TOO_MANY_REQUESTS { Condition::Throttled } else { Condition::Other };
    Diagnosis::new(classify_status(status), status.as_str(), condition)
}

/// Matches the errors that have no typed source, for when a transparent wrapper hides the `reqwest::Error`.
fn diagnose_message(text: &str) -> Option<Diagnosis> {
    if text == TIMED_OUT {
        return Some(Diagnosis::timed_out(Condition::Other));
    }
    let prefixes = ["HTTP status client error (", "HTTP status server error ("];
    let status = prefixes.iter().find_map(|prefix| text.strip_prefix(prefix))?.get(..3)?;
    status.parse().ok().map(diagnose_status)
}

fn classify_connect_error(error: &legacy::Error) -> Option<Verdict> {
    let is_transient = |node| matches!(&*chain::format_prefix(node), TIMED_OUT | "error resolving DNS");
    error.is_connect().then(|| match chain::iter_sources(error).any(is_transient) {
        true => Verdict::UNAVAILABLE,
        false => connecting::classify_error(error),
    })
}

fn classify_hyper_error(error: &hyper::Error) -> Option<Verdict> {
    // On an open connection, even `ConnectionRefused` can follow a request that was delivered.
    let is_socket_error = error.source().and_then(io::diagnose).is_some();
    let is_lost = error.is_incomplete_message() || error.is_canceled() || error.is_closed() || is_socket_error;
    is_lost.then_some(Verdict::INTERRUPTED)
}

fn classify_h2_error(error: &h2::Error) -> Option<Verdict> {
    match error.reason().filter(|_| error.is_remote()) {
        // RFC 9113, section 8.7. h2 reports a GOAWAY only to the streams after the last one that the server processed.
        Some(Reason::REFUSED_STREAM) if error.is_reset() => Some(Verdict::UNAVAILABLE),
        Some(Reason::NO_ERROR) if error.is_go_away() => Some(Verdict::UNAVAILABLE),
        Some(Reason::NO_ERROR | Reason::INTERNAL_ERROR | Reason::CANCEL | Reason::ENHANCE_YOUR_CALM) => {
            Some(Verdict::INTERRUPTED)
        }
        _ => error.get_io().and_then(|error| io::diagnose(error)).map(|_| Verdict::INTERRUPTED),
    }
}
