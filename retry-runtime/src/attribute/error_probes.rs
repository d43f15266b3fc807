//! Detects which traits the function's error type implements, with a fallback for each.
//!
//! `require_dyn_error` requires an error that a classifier can inspect. `when` uses `allow_any_error` instead.

use std::error::Error;

use crate::call::error_types::{AsDyn, Probe};
use crate::call::rules::ErrorType;
use crate::transaction::error::{CommitUnknown, KeyReused};

macro_rules! define_probes {
    ($($tier:ident<$($via:ident)?> for $probe:ty where E: [$($bounds:tt)*] = $error_type:expr;)*) => {$(
        pub trait $tier<E, $($via)?> {
            fn require_dyn_error(&self) -> ErrorType<E>;

            fn allow_any_error(&self) -> ErrorType<E> {
                self.require_dyn_error()
            }
        }
        impl<E: $($bounds)*, $($via)?> $tier<E, $($via)?> for $probe {
            fn require_dyn_error(&self) -> ErrorType<E> {
                $error_type
            }
        }
    )*};
}

// `Error` has priority, so that a type that also implements `AsRef<dyn Error>` is not ambiguous.
define_probes! {
    Sendable<> for &&&&Probe<E> where E: [Error + Send + Sync + 'static] = ErrorType::sendable(|error| Some(error));
    Plain<> for &&&Probe<E> where E: [Error + 'static] = ErrorType::new(|error| Some(error));
    SendableWrapper<Via> for &&Probe<E> where E: [AsDyn<Via> + Send + Sync] = ErrorType::sendable(E::as_dyn);
    Wrapper<Via> for &Probe<E> where E: [AsDyn<Via>] = ErrorType::new(E::as_dyn);
}

pub trait Opaque<E> {
    fn require_dyn_error<Via>(&self) -> ErrorType<E>
    where
        E: AsDyn<Via>,
    {
        ErrorType::new(E::as_dyn)
    }

    fn allow_any_error(&self) -> ErrorType<E> {
        ErrorType::new(|_| None)
    }

    fn commit_unknown_conversion(&self) -> Option<fn(CommitUnknown) -> E> {
        None
    }

    fn key_reused_conversion(&self) -> Option<fn(KeyReused) -> E> {
        None
    }
}
impl<E> Opaque<E> for Probe<E> {}

pub trait FromCommitUnknown<E> {
    fn commit_unknown_conversion(&self) -> Option<fn(CommitUnknown) -> E>;
}
impl<E: From<CommitUnknown>> FromCommitUnknown<E> for &Probe<E> {
    fn commit_unknown_conversion(&self) -> Option<fn(CommitUnknown) -> E> {
        Some(E::from)
    }
}

pub trait FromKeyReused<E> {
    fn key_reused_conversion(&self) -> Option<fn(KeyReused) -> E>;
}
impl<E: From<KeyReused>> FromKeyReused<E> for &Probe<E> {
    fn key_reused_conversion(&self) -> Option<fn(KeyReused) -> E> {
        Some(E::from)
    }
}
