//! Recognizes parameters by type and not by name, since any crate may define a `Client` or a `Receiver`.
//!
//! Calling `kind` on a [`Probe`] returns a zero-sized marker, which adds nothing to the future.

use std::marker::PhantomData;
use std::{fmt, io};

use tokio::sync::{broadcast, mpsc, oneshot, watch};

use crate::call::error_types::Probe;
use crate::call::rules::ConnectionLossPredicate;
use crate::core::DynError;
use crate::driver::kinds::{IsConnection, IsTransaction};

pub struct Ordinary;
pub struct OneConnection<T, Via>(PhantomData<fn(T, Via)>);
pub struct OpenTransaction<T>(PhantomData<T>);
pub struct Accumulating<T>(PhantomData<T>);

/// `kind_if_idempotent` is like `kind`, but accepts an accumulating type, and `kind_if_source` accepts a transaction.
macro_rules! define_kinds {
    ($($tier:ident for $probe:ty where T: $bound:ident => $kind:ty = $value:expr, $($method:ident),*;)*) => {$(
        pub trait $tier<T, Via> {$(
            fn $method(&self) -> $kind {
                $value
            }
        )*}
        impl<T: $bound<Via>, Via> $tier<T, Via> for $probe {}
    )*};
}

define_kinds! {
    KindTransaction for &&&Probe<T> where T: IsTransaction =>
        OpenTransaction<T> = OpenTransaction(PhantomData), kind, kind_if_idempotent;
    KindConnection for &&Probe<T> where T: IsConnection =>
        OneConnection<T, Via> = OneConnection(PhantomData), kind, kind_if_idempotent, kind_if_source;
    KindAccumulating for &Probe<T> where T: Accumulates => Accumulating<T> = Accumulating(PhantomData), kind;
    KindOther for Probe<T> where T: Anything => Ordinary = Ordinary, kind, kind_if_idempotent, kind_if_source;
}

// `check_parameter` adds a connection parameter to the list `before`, and fails to compile for a kind that is unsafe to retry.

impl Ordinary {
    pub fn check_parameter<Before>(self, before: Before) -> Before {
        before
    }
}

impl<T, Via> OneConnection<T, Via> {
    pub fn check_parameter<Before>(self, _: Before) -> And<Before, T, Via> {
        And(PhantomData)
    }
}

impl<T> OpenTransaction<T> {
    pub fn check_parameter<Before>(self, before: Before) -> Before
    where
        T: RetryableAlone,
    {
        before
    }
}

impl<T> Accumulating<T> {
    pub fn check_parameter<Before>(self, before: Before) -> Before
    where
        T: ResetBetweenAttempts,
    {
        before
    }
}

#[diagnostic::on_unimplemented(
    message = "a retried function cannot take `{Self}`",
    label = "a failure ends the whole transaction, so this part cannot be retried alone",
    note = "retry where the transaction begins, with `transaction(tx = <pool>)`; then remove this attribute, or run this function in a savepoint with `transaction(tx = <this parameter>)`"
)]
pub trait RetryableAlone {}

#[diagnostic::on_unimplemented(
    message = "a retried function cannot take `{Self}`",
    label = "this would keep a failed attempt's items, or lose them",
    note = "return the items, or take them by value; if a second run is harmless, add `idempotent`"
)]
pub trait ResetBetweenAttempts {}

/// The connections among a function's parameters.
pub trait Connections: Copy {
    fn is_any_lost(error: &DynError) -> bool;

    fn connection_loss_predicate(self) -> ConnectionLossPredicate {
        Self::is_any_lost
    }
}

#[derive(Clone, Copy)]
pub struct NoConnection;

impl Connections for NoConnection {
    fn is_any_lost(_: &DynError) -> bool {
        false
    }
}

pub struct And<Before, T, Via>(PhantomData<fn(Before, T, Via)>);

impl<Before, T, Via> Clone for And<Before, T, Via> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<Before, T, Via> Copy for And<Before, T, Via> {}

impl<Before: Connections, T: IsConnection<Via>, Via> Connections for And<Before, T, Via> {
    fn is_any_lost(error: &DynError) -> bool {
        Before::is_any_lost(error) || T::is_lost(error)
    }
}

pub trait Anything<Via> {}
impl<T> Anything<()> for T {}

/// A type that collects or consumes items, so that a failed attempt's changes to it would persist.
pub trait Accumulates<Via> {}

/// Distinguishes impls that would otherwise overlap.
pub struct Impl<const N: u8>;

impl<T: IntoIterator + Extend<T::Item>> Accumulates<Impl<0>> for &mut T {}
impl<T: Iterator + ?Sized> Accumulates<Impl<1>> for &mut T {}
impl<T: futures_core::Stream + ?Sized> Accumulates<Impl<2>> for &mut T {}
impl<T: fmt::Write + ?Sized> Accumulates<Impl<3>> for &mut T {}
impl<T: io::Read + ?Sized> Accumulates<Impl<4>> for &mut T {}
impl<T: io::Write + ?Sized> Accumulates<Impl<5>> for &mut T {}
impl<T: tokio::io::AsyncRead + ?Sized> Accumulates<Impl<6>> for &mut T {}
impl<T: tokio::io::AsyncWrite + ?Sized> Accumulates<Impl<7>> for &mut T {}
impl<T> Accumulates<Impl<8>> for &mut mpsc::Receiver<T> {}
impl<T> Accumulates<Impl<8>> for &mut mpsc::UnboundedReceiver<T> {}
impl<T> Accumulates<Impl<8>> for &mut broadcast::Receiver<T> {}
impl<T> Accumulates<Impl<8>> for &mut oneshot::Receiver<T> {}
impl<T> Accumulates<Impl<8>> for &mut watch::Receiver<T> {}
impl<T> Accumulates<Impl<8>> for &mut std::sync::mpsc::Receiver<T> {}
