//! Classifies lapin's errors. Its `can_be_recovered` is not used, since it is true even for a wrong password.

use std::io;

use lapin::protocol::AMQPError;
use lapin::{Error, ErrorKind};

use crate::core::diagnosis::Diagnosis;
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain, classify};
use crate::dialects::{self, amqp, connecting};
use crate::driver::FromIo;

/// Messages for a command that was never sent, because its connection closed first.
const NEVER_SENT: [&str; 2] = ["internal RPC loop has stopped", "connection attempt canceled"];

impl FromIo for Error {
    fn from_io(error: io::Error) -> Self {
        error.into()
    }
}

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    let Some(error) = chain::downcast::<AMQPError>(node) else { return classify(node).map(Diagnosis::from) };
    Some(amqp::diagnose(error.get_id(), error.get_message().as_str()))
}

/// Classifies errors that did not come from the broker.
fn classify(node: &DynError) -> Option<Verdict> {
    if let Some(text) = classify::as_message(node) {
        return classify_message(text);
    }
    match chain::downcast::<Error>(node)?.kind() {
        ErrorKind::InvalidChannelState(..) | ErrorKind::InvalidConnectionState(_) => Some(Verdict::UNAVAILABLE),
        ErrorKind::MissingHeartbeatError => Some(Verdict::INTERRUPTED),
        ErrorKind::IOError(cause) if cause.kind() == io::ErrorKind::Other => Some(
            classify_other_message(&chain::format_prefix(cause))
                .unwrap_or_else(|| connecting::classify_error(&**cause)),
        ),
        // `amqps` without a TLS back end.
        ErrorKind::IOError(cause) if cause.kind() == io::ErrorKind::Unsupported => Some(Verdict::PERMANENT),
        // The source determines the verdict.
        ErrorKind::IOError(_) | ErrorKind::ProtocolError(_) => None,
        _ => Some(Verdict::PERMANENT),
    }
}

fn classify_message(text: &str) -> Option<Verdict> {
    match text.split_once(": ").unwrap_or((text, "")) {
        ("invalid channel state" | "invalid connection state", _) => Some(Verdict::UNAVAILABLE),
        ("no heartbeat received from server for too long", "") => Some(Verdict::INTERRUPTED),
        ("IO error", cause) => dialects::io::classify_message(cause).or_else(|| classify_other_message(cause)),
        ("protocol error", reply) => amqp::classify_message(reply.split_once(" error: ")?.1),
        _ => None,
    }
}

/// Classifies `ErrorKind::Other`, which covers invalid URIs, DNS and TLS errors, and commands that were not sent.
fn classify_other_message(text: &str) -> Option<Verdict> {
    // OpenSSL also reports this after the handshake, when a command may have been sent.
    if dialects::io::is_openssl_eof(text) {
        return Some(Verdict::INTERRUPTED);
    }
    (NEVER_SENT.contains(&text) || connecting::classify_message(text).is_retryable()).then_some(Verdict::UNAVAILABLE)
}
