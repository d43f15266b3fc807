//! The items that generated code refers to. None of them is public API.

mod error_probes;
pub mod guard;
mod parameters;
mod pools;

use std::error::Error;
use std::marker::PhantomData;
pub use std::option::Option::{None, Some};
use std::time::Duration;

pub use self::parameters::NoConnection;
pub use self::pools::{create_ledger_source, create_pool_source};
use crate::adapters;
pub use crate::call::error_types::Probe;
use crate::call::rules::{ErrorType, Rules};
pub use crate::call::{Call, retry_loop};
pub use crate::connection::session::BodyTransaction;
use crate::core::classify::Classifier;
pub use crate::core::failure::CallSite;
use crate::core::policy::Policy;
pub use crate::core::scope::{record_transactional_write, record_write};
use crate::core::verdict::Verdict;
pub use crate::error_conversion::{probe_conversions, timeout_for};
pub use crate::transaction::context::TransactionOptions;
pub use crate::transaction::error::ErrorConversions;
pub use crate::transaction::executor::TransactionExecutor;

/// The traits whose methods generated code calls, imported anonymously to avoid clashes with the body's names.
///
/// They use autoref specialization: several traits define the same method, and a call on `&&&&Probe<T>` selects the
/// impl with the most references whose bounds hold.
pub mod probes {
    pub use super::error_probes::{
        FromCommitUnknown as _, FromKeyReused as _, Opaque as _, Plain as _, Sendable as _, SendableWrapper as _,
        Wrapper as _,
    };
    pub use super::parameters::{
        Connections as _, KindAccumulating as _, KindConnection as _, KindOther as _, KindTransaction as _,
    };
    pub use crate::connection::pool_handle::{Source as _, TransactionSource as _};
}

pub fn rules<'a, E>(site: &'static CallSite, error_type: ErrorType<E>) -> Rules<'a, E> {
    Rules::new(site, error_type).diagnose(adapters::diagnose)
}

/// Clones the attempt's closure, and so the values that the body moves. Borrowed values are not cloned.
// rustc quotes the line with the bound in its error, so the comment on that line is shown to the user.
#[rustfmt::skip]
pub fn clone_attempt<F>(attempt: &F) -> F
where
    F: Clone, // a retry needs its own copy of what the body moves or mutates: derive Clone, or only borrow it
{
    attempt.clone()
}

/// Captures the type behind a `&mut` argument, which the macro cannot name if it is an `impl Trait`.
pub struct TypeOf<T: ?Sized>(PhantomData<fn(&mut T)>);

impl<T: ?Sized> TypeOf<T> {
    pub fn new(_: &T) -> Self {
        Self(PhantomData)
    }

    pub fn reborrow<'a>(&self, reference: &'a mut T) -> &'a mut T {
        reference
    }
}

pub const fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Copies a policy. Deref coercion lets the argument be any pointer to one.
#[inline]
pub const fn policy(policy: &Policy) -> Policy {
    *policy
}

/// Constrains `closure` to a classifier's signature, so that its parameter needs no type annotation.
pub fn classifier<F: Fn(&(dyn Error + 'static)) -> Option<Verdict>>(closure: F) -> F {
    closure
}

/// Lets a tuple hold a classifier that is a field or a static, which cannot be moved.
pub struct ByRef<'a>(pub &'a dyn Classifier);

impl Classifier for ByRef<'_> {
    fn classify(&self, node: &(dyn Error + 'static)) -> Option<Verdict> {
        self.0.classify(node)
    }
}
