//! Classifies SeaORM's errors. The sqlx adapter classifies the sqlx errors that they wrap.

use std::io;

use super::sea_orm::{ConnAcquireErr, DbErr};
use super::version;
use crate::core::diagnosis::Diagnosis;
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain};
use crate::driver::FromIo;

impl FromIo for DbErr {
    fn from_io(error: io::Error) -> Self {
        version::wrap(FromIo::from_io(error))
    }
}

pub(crate) fn diagnose(node: &DynError) -> Option<Diagnosis> {
    // A transparent wrapper hides `DbErr`, but not its source `ConnAcquireErr`.
    let verdict = match (chain::downcast(node), chain::downcast(node)) {
        (Some(ConnAcquireErr::Timeout), _) => Verdict::UNAVAILABLE,
        (Some(ConnAcquireErr::ConnectionClosed), _) => Verdict::PERMANENT,
        (_, None | Some(DbErr::ConnectionAcquire(_) | DbErr::Conn(_) | DbErr::Exec(_) | DbErr::Query(_))) => {
            return None;
        }
        (_, Some(_)) => Verdict::PERMANENT,
    };
    Some(verdict.into())
}
