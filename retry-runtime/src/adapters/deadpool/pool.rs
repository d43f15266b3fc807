//! deadpool's pool of any connection.

use std::error::Error;
use std::io;

use super::deadpool::managed::{self, Manager, Object, PoolError, TimeoutType};
use crate::adapters::deadpool::errors::ClassifyPoolError;
use crate::core::verdict::Verdict;
use crate::driver::{Connection, FromIo, Pool, WeakPool};

impl<M: Manager<Type: Connection, Error: Error + Sync + 'static> + 'static> Pool for managed::Pool<M> {
    type Connection = M::Type;
    type Lease = Object<M>;
    type Error = PoolError<M::Error>;

    async fn lend(&self) -> Result<Object<M>, Self::Error> {
        self.get().await
    }

    fn connection(lease: &mut Object<M>) -> &mut M::Type {
        lease
    }

    fn discard(lease: Object<M>) {
        drop(Object::take(lease));
    }

    async fn discard_idle(&self) {
        self.retain(|_, _| false);
    }

    async fn dial(&self) -> Result<M::Type, Self::Error> {
        let mut connection = self.manager().create().await?;
        // Otherwise the manager would keep tracking it.
        self.manager().detach(&mut connection);
        Ok(connection)
    }

    fn free_places(&self) -> Option<usize> {
        // Callers that are still connecting count as waiting.
        let status = self.status();
        Some((status.max_size + status.available).saturating_sub(status.size + status.waiting))
    }

    fn downgrade(&self) -> Option<WeakPool> {
        Some(WeakPool::new(self.manager(), self.weak()))
    }

    fn wait_timed_out() -> Option<Self::Error> {
        Some(PoolError::Timeout(TimeoutType::Wait))
    }
}

impl<E: FromIo> FromIo for PoolError<E> {
    fn from_io(error: io::Error) -> Self {
        Self::Backend(E::from_io(error))
    }
}

impl<E: Error + 'static> ClassifyPoolError for PoolError<E> {
    fn verdict(&self) -> Option<Verdict> {
        match self {
            Self::Timeout(_) => Some(Verdict::UNAVAILABLE),
            Self::Closed | Self::NoRuntimeSpecified => Some(Verdict::PERMANENT),
            Self::Backend(_) | Self::PostCreateHook(_) => None,
        }
    }
}
