//! Classifies redis-rs's errors. Its `retry_method` is not used, since it is the same for a refused connection, a lost
//! reply and a wrong password.

use std::error::Error;
use std::io;
use std::sync::Arc;

use redis::{ErrorKind, ParsingError, RedisError, ServerError, ServerErrorKind};

use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain};
use crate::dialects::{self, connecting};
use crate::driver::FromIo;
use crate::driver::kinds::{Direct, IsConnection};

impl FromIo for RedisError {
    fn from_io(error: io::Error) -> Self {
        error.into()
    }
}

impl IsConnection<Direct> for redis::Connection {
    fn is_lost(error: &DynError) -> bool {
        chain::iter_sources(error).filter_map(chain::downcast).any(RedisError::is_connection_dropped)
    }
}

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    match chain::downcast::<RedisError>(node) {
        Some(error) => Some(error.source().and_then(diagnose_source).unwrap_or_else(|| diagnose_error(error))),
        // `#[error(transparent)]` hides the `RedisError`, but not its source.
        None => diagnose_source(node),
    }
}

fn diagnose_source(source: &DynError) -> Option<Diagnosis> {
    if source.is::<ParsingError>() {
        // An async connection that closes during a reply reports a parse error.
        let text = chain::format_prefix(source);
        let is_truncated = text.starts_with("Incompatible type - Parse error at ") && text.contains("end of input");
        return is_truncated.then(|| Verdict::INTERRUPTED.into());
    }
    // redis-rs returns the `Arc` as the source, which hides the type of the error in it from other classifiers.
    let Some(shared) = source.downcast_ref::<Arc<dyn Error + Send + Sync>>() else {
        return source.downcast_ref().map(diagnose_reply);
    };
    match shared.downcast_ref::<io::Error>().map(io::Error::kind) {
        // A blocking socket reports its timeout this way on Unix.
        Some(io::ErrorKind::WouldBlock) => Some(Diagnosis::timed_out(Condition::Other)),
        // A Unix socket is missing while its server is down.
        Some(io::ErrorKind::NotFound) => Some(Verdict::UNAVAILABLE.into()),
        Some(_) => dialects::io::diagnose(&**shared),
        None => shared.downcast_ref().map(diagnose_reply),
    }
}

/// Diagnoses an error that has no recognized source.
fn diagnose_error(error: &RedisError) -> Diagnosis {
    if let Some(replies) = error.clone().into_server_errors() {
        let diagnoses: Vec<_> = replies.iter().map(|(_, reply)| diagnose_reply(reply)).collect();
        // Redis discards a MULTI if it refuses to queue a command. Otherwise it runs every command that it accepts.
        let is_discarded = error.kind() == ErrorKind::Server(ServerErrorKind::ExecAbort);
        let other_commands = (!is_discarded).then_some(Verdict::INTERRUPTED);
        let verdict = Verdict::all(diagnoses.iter().map(Diagnosis::verdict).chain(other_commands));
        return diagnoses.into_iter().next().map_or(verdict.into(), |first| Diagnosis { verdict, ..first });
    }
    Diagnosis::from(match error.kind() {
        ErrorKind::MasterNameNotFoundBySentinel | ErrorKind::NoValidReplicasFoundBySentinel => Verdict::UNAVAILABLE,
        ErrorKind::Io if chain::format_prefix(error).starts_with("SSL Handshake error") => {
            connecting::classify_message(error.detail().unwrap_or_default())
        }
        // A cluster client reports these after its own retries, or after other nodes have run their part.
        ErrorKind::ClusterConnectionNotFound => Verdict::INTERRUPTED,
        ErrorKind::Io if error.is_connection_dropped() => Verdict::INTERRUPTED,
        // The command may have been applied, but its reply could not be read.
        ErrorKind::Io | ErrorKind::Parse | ErrorKind::UnexpectedReturnType => Verdict::UNKNOWN,
        _ => Verdict::PERMANENT,
    })
}

fn diagnose_reply(reply: &ServerError) -> Diagnosis {
    let details = reply.details().unwrap_or_default();
    // A script can reply with any text, whose first word must not reach the logs as a code.
    let code = Some(reply.code()).filter(|code| code.bytes().all(|byte| byte.is_ascii_uppercase())).unwrap_or("ERR");
    let verdict = match code {
        "BUSY" | "LOADING" | "MASTERDOWN" | "NOREPLICAS" | "READONLY" => Verdict::UNAVAILABLE,
        "ERR" if details.starts_with("max number of clients") => Verdict::UNAVAILABLE,
        // A cluster client splits some commands among nodes, and `WAIT` blocks after a write.
        "CLUSTERDOWN" | "TRYAGAIN" | "UNBLOCKED" => Verdict::INTERRUPTED,
        _ => Verdict::PERMANENT,
    };
    // A script that fails keeps the effects of its earlier commands.
    let earlier_commands = details.contains(" script: ").then_some(Verdict::INTERRUPTED);
    let condition = if code == "READONLY" { Condition::ReadOnly } else { Condition::Other };
    Diagnosis::new(Verdict::all(earlier_commands.into_iter().chain([verdict])), code, condition)
}
