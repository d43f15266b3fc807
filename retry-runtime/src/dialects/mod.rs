//! All of the crate's SQL, and the meaning of each server's errors, written once for all of a database's drivers.

#![allow(dead_code, reason = "what is used depends on the enabled drivers")]

pub(crate) mod amqp;
pub(crate) mod connecting;
pub(crate) mod database;
pub(crate) mod dialect;
pub(crate) mod io;
pub(crate) mod ledger;
pub(crate) mod outbox;
mod phrases;
pub(crate) mod restrictions;
pub(crate) mod session;
pub(crate) mod sql;
pub(crate) mod table;

pub(crate) mod mysql {
    pub(crate) mod errors;
    mod ledger;
    mod outbox;
    mod sessions;
    mod table;
    pub(crate) mod transaction;
}

pub(crate) mod postgres {
    pub(crate) mod errors;
    mod ledger;
    mod outbox;
    mod poolers;
    pub(crate) mod replay;
    mod sessions;
    pub(crate) mod statement;
    mod table;
    pub(crate) mod transaction;
    pub(crate) mod transaction_id;
}

pub(crate) mod sqlite {
    pub(crate) mod errors;
    mod ledger;
    mod outbox;
    mod table;
    pub(crate) mod transaction;
}

use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::{DynError, chain};

/// Diagnoses the outermost error of the chain that `driver` or [`io`] recognises.
pub(crate) fn diagnose(error: &DynError, driver: impl Fn(&DynError) -> Option<Diagnosis>) -> Option<Diagnosis> {
    let mut diagnosis = chain::iter_sources(error).find_map(|node| driver(node).or_else(|| io::diagnose(node)))?;
    // A driver's own error has no code, but the I/O error beneath it does.
    diagnosis.code = diagnosis.code.or_else(|| chain::iter_sources(error).find_map(io::diagnose)?.code);
    if diagnosis.code.is_none() && chain::iter_sources(error).any(is_pool_timeout) {
        diagnosis.condition = Condition::PoolTimeout;
    }
    Some(diagnosis)
}

/// Matches the messages of sqlx, SeaORM, deadpool and bb8, which also pass through a transparent wrapper.
fn is_pool_timeout(node: &DynError) -> bool {
    const MESSAGES: &[&str] = &[
        "pool timed out while waiting for an open connection",
        "Connection pool timed out",
        "Timeout occurred while waiting for a slot to become available",
        "Timed out in bb8",
    ];
    phrases::matches_any(MESSAGES, &chain::format_prefix(node))
}

/// Recognises the errors that abort a transaction by their text, for a driver that has no adapter.
pub(crate) fn diagnose_text(error: &DynError) -> Option<Diagnosis> {
    chain::iter_sources(error).find_map(|node| {
        let text = chain::format_prefix(node);
        let message = ["error returned from database: ", "db error: ERROR: ", "ERROR: "]
            .iter()
            .find_map(|prefix| text.strip_prefix(prefix))?;
        postgres::errors::diagnose_message(message).or_else(|| mysql::errors::diagnose_message(message))
    })
}
