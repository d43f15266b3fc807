//! Converts a timeout or an injected failure to the caller's error type, using the adapters' list of error types.

use std::any::Any;
use std::error::Error;
use std::io;
use std::marker::PhantomData;
use std::ops::Deref;

use crate::adapters::ErrorTypes;
use crate::call::error_types::{AsDyn, Probe};
use crate::call::rules::{Boxing, ErrorType, Rules};
use crate::core::failure::CallSite;
use crate::core::{BoxError, create_timeout_error};
use crate::driver::FromIo;

/// What generic code can do with an error type that is in `ErrorTypes`, or is a boxed error or `anyhow::Error`.
pub(crate) struct KnownErrorType<E> {
    pub(crate) from_io: fn(io::Error) -> E,
    boxing: Option<Boxing<E>>,
}

impl<E: 'static> KnownErrorType<E> {
    pub(crate) fn find() -> Option<Self> {
        ErrorTypes::find()
            .or_else(|| Self::if_same_type(KnownErrorType::sendable(anyhow::Error::from)))
            .or_else(|| Self::if_same_type(KnownErrorType::sendable(BoxError::from)))
            .or_else(|| {
                Self::if_same_type(KnownErrorType::<Box<dyn Error + Send>> {
                    from_io: |error| Box::new(error),
                    boxing: None,
                })
            })
            .or_else(|| {
                Self::if_same_type(KnownErrorType::<Box<dyn Error>> { from_io: |error| Box::new(error), boxing: None })
            })
    }

    fn sendable(from_io: fn(io::Error) -> E) -> Self
    where
        E: Send + Sync,
    {
        Self { from_io, boxing: ErrorType::sendable(|_| None).boxing }
    }

    fn if_same_type<Known: 'static>(known: KnownErrorType<Known>) -> Option<Self> {
        (&mut Some(known) as &mut dyn Any).downcast_mut::<Option<Self>>()?.take()
    }
}

/// Returns the rules of an entry point that is generic over its error type.
pub(crate) fn create_generic_rules<'a, E: AsDyn<Via>, Via>(site: &'static CallSite) -> Rules<'a, E> {
    let (from_io, boxing) = KnownErrorType::find().map(|known| (known.from_io, known.boxing)).unzip();
    Rules::new(site, ErrorType { as_dyn: E::as_dyn, boxing: boxing.flatten() }).io_conversion(from_io)
}

trait ErrorTypeList {
    fn find<E: 'static>() -> Option<KnownErrorType<E>> {
        None
    }
}

impl ErrorTypeList for () {}

impl<First: FromIo + Send + Sync + 'static, Rest: ErrorTypeList> ErrorTypeList for (First, Rest) {
    fn find<E: 'static>() -> Option<KnownErrorType<E>> {
        KnownErrorType::if_same_type(KnownErrorType::sendable(First::from_io)).or_else(Rest::find)
    }
}

/// Selects the first type in `Types` that the function's error implements `From` for. For generated code: method
/// resolution iterates over the list through `Deref`.
pub struct Timeout<R, Types>(PhantomData<fn(R, Types)>);

#[doc(hidden)]
pub fn timeout_for<R>() -> Timeout<R, ErrorTypes> {
    Timeout(PhantomData)
}

#[doc(hidden)]
pub fn probe_conversions<E>(_: &Probe<E>) -> Timeout<Result<(), E>, ErrorTypes> {
    Timeout(PhantomData)
}

impl<R, First, Rest> Deref for Timeout<R, (First, Rest)> {
    type Target = Timeout<R, Rest>;

    fn deref(&self) -> &Self::Target {
        &Timeout(PhantomData)
    }
}

impl<T, E: From<First>, First: FromIo, Rest> Timeout<Result<T, E>, (First, Rest)> {
    /// Used for the `timeout_ms` option, which must be able to return an error.
    pub fn required(&self) -> Option<Result<T, E>> {
        Some(Err(First::from_io(create_timeout_error()).into()))
    }

    /// Used for the `policy` option, whose timeout is known only at run time.
    pub fn optional(&self) -> Option<Result<T, E>> {
        self.required()
    }

    pub fn io_conversion(&self) -> Option<fn(io::Error) -> E> {
        Some(|error| First::from_io(error).into())
    }
}

impl<R> Timeout<R, ()> {
    pub fn required(&self) -> Option<R>
    where
        R: TimesOut,
    {
        None
    }

    pub fn optional(&self) -> Option<R> {
        None
    }

    pub fn io_conversion<E>(&self) -> Option<fn(io::Error) -> E> {
        None
    }
}

/// Required only when no type in the list matches, to produce the compile error below.
#[diagnostic::on_unimplemented(
    message = "`timeout_ms` needs an error to return, and the error of `{Self}` cannot be made from a timeout",
    note = "implement `From<std::io::Error>` for the error type, or add `on_timeout = <error>`"
)]
pub trait TimesOut {}
#[diagnostic::do_not_recommend]
impl<T, E: From<io::Error>> TimesOut for Result<T, E> {}
