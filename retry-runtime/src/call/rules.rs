//! The classifier, predicates and hooks that an entry point supplies for its errors.

use std::any::Any;
use std::io;

use crate::core::DynError;
use crate::core::classify::Classifier;
use crate::core::diagnosis::Diagnosis;
use crate::core::failure::{CallSite, Failure};

/// Converts the function's error to a `dyn Error`, if its type allows that.
pub(crate) type AsDynFn<E> = fn(&E) -> Option<&DynError>;

/// Returns whether an error means that a connection among the function's arguments is lost.
pub(crate) type ConnectionLossPredicate = fn(&DynError) -> bool;

/// The operations that the function's error type supports.
pub struct ErrorType<E> {
    pub(crate) as_dyn: AsDynFn<E>,
    /// `None` if storing the error across a delay would make the future non-`Send`.
    pub(crate) boxing: Option<Boxing<E>>,
}

pub(crate) struct Boxing<E> {
    pub(crate) wrap: fn(E) -> Box<dyn Any + Send + Sync>,
    pub(crate) unwrap: fn(Box<dyn Any + Send + Sync>) -> Option<E>,
}

impl<E> ErrorType<E> {
    pub(crate) fn new(as_dyn: AsDynFn<E>) -> Self {
        Self { as_dyn, boxing: None }
    }

    /// Not inlined, or a blocking function would load these pointers before its first attempt.
    #[inline(never)]
    pub(crate) fn sendable(as_dyn: AsDynFn<E>) -> Self
    where
        E: Send + Sync + 'static,
    {
        let boxing = Boxing { wrap: |error| Box::new(error), unwrap: |boxed| Some(*boxed.downcast().ok()?) };
        Self { as_dyn, boxing: Some(boxing) }
    }
}

/// Constructed for each failure, so that the future does not store it.
#[doc(hidden)]
pub struct Rules<'a, E> {
    pub(super) error_type: ErrorType<E>,
    pub(super) when: Option<&'a dyn Fn(&E) -> bool>,
    /// Creates the error of a failure that a test injects.
    pub(super) from_io: Option<fn(io::Error) -> E>,
    pub(super) untyped: UntypedRules<'a>,
}

/// The rules that do not depend on the error type, so that the code for them is compiled once.
pub(super) struct UntypedRules<'a> {
    pub(super) site: &'static CallSite,
    pub(super) classifier: Option<&'a dyn Classifier>,
    pub(super) diagnose: fn(&DynError) -> Option<Diagnosis>,
    pub(super) hooks: Hooks<'a>,
    pub(super) is_lost: ConnectionLossPredicate,
    pub(super) borrows_mutably: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Hooks<'a> {
    pub(super) on_retry: Option<&'a dyn Fn(&Failure<'_>)>,
    pub(super) on_give_up: Option<&'a dyn Fn(&Failure<'_>)>,
}

impl<'a, E> Rules<'a, E> {
    pub fn new(site: &'static CallSite, error_type: ErrorType<E>) -> Self {
        let untyped = UntypedRules {
            site,
            classifier: None,
            diagnose: |_| None,
            hooks: Hooks::default(),
            is_lost: |_| false,
            borrows_mutably: false,
        };
        Self { error_type, when: None, from_io: None, untyped }
    }

    /// Sets the diagnosis function, for an entry point that does not know its driver.
    pub(crate) fn diagnose(mut self, diagnose: fn(&DynError) -> Option<Diagnosis>) -> Self {
        self.untyped.diagnose = diagnose;
        self
    }

    pub fn io_conversion(mut self, from_io: Option<fn(io::Error) -> E>) -> Self {
        self.from_io = from_io;
        self
    }

    pub fn classify(mut self, classifier: &'a dyn Classifier) -> Self {
        self.untyped.classifier = Some(classifier);
        self
    }

    pub fn when(mut self, when: &'a dyn Fn(&E) -> bool) -> Self {
        self.when = Some(when);
        self
    }

    pub fn on_retry(mut self, hook: &'a dyn Fn(&Failure<'_>)) -> Self {
        self.untyped.hooks.on_retry = Some(hook);
        self
    }

    pub fn on_give_up(mut self, hook: &'a dyn Fn(&Failure<'_>)) -> Self {
        self.untyped.hooks.on_give_up = Some(hook);
        self
    }

    /// Declares that the function has a `&mut` argument, which could contain a transaction.
    pub fn borrows_mutably(mut self) -> Self {
        self.untyped.borrows_mutably = true;
        self
    }

    /// Sets the predicate that detects the loss of a connection that was passed to the function.
    pub fn connections(mut self, is_lost: ConnectionLossPredicate) -> Self {
        self.untyped.is_lost = is_lost;
        self
    }
}
