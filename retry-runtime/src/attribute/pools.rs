//! Finds the pool behind any number of references, `Arc`s and extractors.

use std::ops::Deref;

use crate::connection::pool_handle::{LedgerHandle, PoolHandle};
use crate::connection::source::ConnectionSource;
use crate::driver::Pool;
use crate::driver::kinds::{Direct, Indirect};

pub fn create_pool_source<T: DerefToPool<Via> + ?Sized, Via>(source: &T) -> ConnectionSource<'static, T::Pool> {
    source.create_source()
}

pub fn create_ledger_source<T: DerefToPool<Via, PoolHandle: LedgerHandle> + ?Sized, Via>(
    source: &T,
) -> ConnectionSource<'static, T::Pool> {
    source.create_source()
}

#[diagnostic::on_unimplemented(
    message = "a transaction cannot begin on `{Self}`",
    label = "this does not implement `retry_runtime::driver::Pool`",
    note = "enable retry-runtime's feature for your driver, such as `sqlx-postgres`, `sqlx-0_8-postgres`, `deadpool-postgres` or `sea-orm`",
    note = "if it is enabled, your driver's version is likely not that feature's: look for two of it in `cargo tree --duplicates`",
    note = "for a pool of your own, implement the trait; for one connection or an open transaction, pass a `&mut` to it"
)]
pub trait DerefToPool<Via> {
    type PoolHandle;
    type Pool: Pool;

    fn create_source(&self) -> ConnectionSource<'static, Self::Pool>;
}

#[diagnostic::do_not_recommend]
impl<L: PoolHandle> DerefToPool<Direct> for L {
    type PoolHandle = L;
    type Pool = L::Pool;

    fn create_source(&self) -> ConnectionSource<'static, L::Pool> {
        self.create_connection_source()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Deref<Target: DerefToPool<Via>>, Via> DerefToPool<Indirect<Via>> for T {
    type PoolHandle = <T::Target as DerefToPool<Via>>::PoolHandle;
    type Pool = <T::Target as DerefToPool<Via>>::Pool;

    fn create_source(&self) -> ConnectionSource<'static, Self::Pool> {
        T::Target::create_source(self)
    }
}
