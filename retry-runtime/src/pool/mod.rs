#![allow(dead_code, reason = "only some drivers have a `RetryPool`")]

mod fallback;
pub(crate) mod resender;

use std::sync::Arc;

use self::fallback::Fallback;
use crate::connection::pool_handle::PoolHandle;
use crate::core::policy::Policy;
use crate::driver::Pool;

/// A pool whose statements are retried, each only where that is safe.
///
/// `&RetryPool<PgPool>` is a `sqlx::Executor`, and over deadpool there are `query`, `query_one`,
/// `query_opt` and `execute`. A statement that was refused or rolled back is resent. After a lost
/// reply, a query is replayed only if it calls no volatile function, and then inside
/// `BEGIN READ ONLY`; anything else fails with [`CommitUnknown`](crate::CommitUnknown).
///
/// ```no_run
/// # #[cfg(feature = "sqlx-postgres")]
/// # async fn example(pool: sqlx::PgPool) -> sqlx::Result<()> {
/// use retry_runtime::RetryPool;
///
/// let pool = RetryPool::new(pool);
/// let users: i64 = sqlx::query_scalar("SELECT count(*) FROM users").fetch_one(&pool).await?;
/// sqlx::query("DELETE FROM sessions WHERE expired").execute(&pool.idempotent()).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct RetryPool<P> {
    pool: P,
    policy: Policy,
    idempotent: bool,
    fallback: Option<Arc<Fallback<P>>>,
}

impl<P> RetryPool<P> {
    /// Wraps `pool`, with 3 retries from 100 ms.
    pub const fn new(pool: P) -> Self {
        Self { pool, policy: Policy::new(), idempotent: false, fallback: None }
    }

    /// Sets the policy for statements. A transaction on this pool has its own.
    #[must_use]
    pub fn with_policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Sends a statement to `fallback` if this pool fails it and resending is safe, or if this pool's server is a standby
    /// that refuses it as a write.
    ///
    /// This pool gets one attempt, and `fallback` then retries under its own policy. After this pool's server has been
    /// unreachable or unresponsive, statements skip it until a background probe succeeds. Transactions use only this pool.
    ///
    /// ```
    /// # #[cfg(feature = "sqlx-postgres")]
    /// # fn example(replica: sqlx::PgPool, primary: sqlx::PgPool) {
    /// use retry_runtime::RetryPool;
    ///
    /// let reads = RetryPool::new(replica).with_fallback(RetryPool::new(primary));
    /// # }
    /// ```
    #[must_use]
    pub fn with_fallback(self, fallback: Self) -> Self {
        Self { fallback: Some(Arc::new(Fallback::new(fallback))), ..self }
    }

    /// Returns a handle whose statements you declare safe to repeat. They are resent unchanged after
    /// any transient failure, and do not stop a retried function around them.
    #[must_use]
    pub fn idempotent(&self) -> Self
    where
        P: Clone,
    {
        Self { idempotent: true, ..self.clone() }
    }

    /// The pool itself, which retries nothing.
    pub const fn inner(&self) -> &P {
        &self.pool
    }
}

impl<P: Pool> PoolHandle for RetryPool<P> {
    type Pool = P;

    fn as_pool(&self) -> &P {
        &self.pool
    }
}
