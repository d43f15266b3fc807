//! The return types and error types that can be retried.

use std::error::Error;
use std::marker::PhantomData;

/// Implemented only for `Result`, so that any other return type gets the compile error below.
#[diagnostic::on_unimplemented(
    message = "a retried function must return a `Result`, and `{Self}` is not one",
    label = "return `Result<{Self}, E>`, so that there is an error to classify"
)]
#[doc(hidden)]
pub trait Fallible {
    type Error;

    fn is_ok(&self) -> bool;
    fn error(self) -> Option<Self::Error>;
    fn from_error(error: Self::Error) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T, E> Fallible for Result<T, E> {
    type Error = E;

    fn is_ok(&self) -> bool {
        Result::is_ok(self)
    }

    fn error(self) -> Option<E> {
        self.err()
    }

    fn from_error(error: E) -> Self {
        Err(error)
    }
}

/// Represents `T` in generated code, which detects `T`'s traits through method resolution.
#[doc(hidden)]
pub struct Probe<T: ?Sized>(PhantomData<fn(&T)>);

impl<T: ?Sized> Probe<T> {
    pub const TYPE: Self = Self(PhantomData);

    pub fn of(_: &T) -> Self {
        Self::TYPE
    }
}

/// An error type that a classifier can inspect: an `Error + 'static`, a `Box<dyn Error>`, or a type that implements
/// `AsRef<dyn Error + Send + Sync>`, such as `anyhow::Error` and `eyre::Report`.
///
/// Blanket impls cover these types. `Via` is inferred, and only keeps the impls from overlapping.
#[diagnostic::on_unimplemented(
    message = "a classifier cannot read an error of type `{Self}`",
    label = "this error type is not a `std::error::Error`",
    note = "implement `Error` for it, or `AsRef<dyn Error + Send + Sync>` if it wraps one",
    note = "or decide for yourself, with `when = |error| ...`"
)]
pub trait AsDyn<Via>: Sized + 'static {
    #[doc(hidden)]
    fn as_dyn(&self) -> Option<&(dyn Error + 'static)>;
}

pub enum Itself {}
pub enum Boxed {}
pub enum Wrapped {}

#[diagnostic::do_not_recommend]
impl<E: Error + 'static> AsDyn<Itself> for E {
    fn as_dyn(&self) -> Option<&(dyn Error + 'static)> {
        Some(self)
    }
}

#[diagnostic::do_not_recommend]
impl AsDyn<Boxed> for Box<dyn Error> {
    fn as_dyn(&self) -> Option<&(dyn Error + 'static)> {
        Some(&**self)
    }
}

#[diagnostic::do_not_recommend]
impl AsDyn<Boxed> for Box<dyn Error + Send> {
    fn as_dyn(&self) -> Option<&(dyn Error + 'static)> {
        Some(&**self)
    }
}

#[diagnostic::do_not_recommend]
impl<E: AsRef<dyn Error + Send + Sync> + 'static> AsDyn<Wrapped> for E {
    fn as_dyn(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.as_ref())
    }
}
