//! Marker traits by which the attribute recognizes driver types among a function's parameters.
//!
//! `Via` is inferred, and only keeps the impls from overlapping.

use std::sync::Arc;

use crate::core::DynError;

/// A transaction, of which no part can be retried alone.
pub trait IsTransaction<Via> {}

/// A single connection, which cannot be reopened once it is lost.
pub trait IsConnection<Via> {
    /// Whether a transient error other than a conflict means that the connection is lost.
    fn is_lost(_: &DynError) -> bool {
        true
    }
}

/// The `Via` of a direct impl.
pub enum Direct {}

/// The `Via` of an impl for a pointer or a container.
pub struct Indirect<Via>(Via);

macro_rules! impl_for_pointers {
    ($($pointer:ty),*) => {$(
        impl<T: IsTransaction<Via>, Via> IsTransaction<Indirect<Via>> for $pointer {}
        impl<T: IsConnection<Via>, Via> IsConnection<Indirect<Via>> for $pointer {
            fn is_lost(error: &DynError) -> bool {
                T::is_lost(error)
            }
        }
    )*};
}
impl_for_pointers!(&T, &mut T, Box<T>, Arc<T>);
impl<T: IsTransaction<Via>, Via> IsTransaction<Indirect<Via>> for Option<T> {}
impl<T: IsTransaction<Via>, Via> IsTransaction<Indirect<Via>> for tokio::sync::Mutex<T> {}
