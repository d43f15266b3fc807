//! `Policy::transaction`, the form without the attribute.

use super::context::TransactionOptions;
use super::error::ErrorConversions;
use super::executor::TransactionExecutor;
use super::key::Key;
use super::queue::Queue;
use crate::call::error_types::AsDyn;
use crate::call::retry_loop;
use crate::call::rules::ErrorType;
use crate::connection::error::FromDriverError;
use crate::connection::pool_handle::Source;
use crate::connection::session::Transaction;
use crate::connection::source::ConnectionSource;
use crate::core::classify::Classifier;
use crate::core::failure::CallSite;
use crate::core::policy::Policy;
use crate::dialects::sql::Isolation;
use crate::driver::{FromIo, Pool};
use crate::error_conversion::create_generic_rules;

static SITE: CallSite = CallSite::internal("Policy::transaction");

/// A transaction that is ready to [`run`](Self::run). [`Policy::transaction`] creates one.
#[derive(Debug)]
#[must_use = "a transaction does nothing until it is run"]
pub struct TransactionBuilder<'q, S, K = NoKey> {
    source: S,
    policy: Policy,
    options: TransactionOptions<'q>,
    key: K,
}

/// The [`KeyState`] of a builder without an idempotency key.
#[derive(Debug)]
pub struct NoKey;

/// The key states in which a builder can run a body that returns `T`: `NoKey`, or `Keyed` if `T` can be stored.
#[diagnostic::on_unimplemented(
    message = "this transaction's key is not ready for a value of type `{T}`",
    note = "`key` and `request` come together: add `.request(...)`, with `()` to compare nothing",
    note = "the value is stored, so it needs `Serialize` and `Deserialize`"
)]
pub trait KeyState<T> {
    #[doc(hidden)]
    fn into_key(self) -> Option<Key<T>>;
}

impl<T> KeyState<T> for NoKey {
    fn into_key(self) -> Option<Key<T>> {
        None
    }
}

impl Policy {
    /// Prepares a transaction that is retried and commits once, as `transaction(…)` in the attribute
    /// is, without the checks that the attribute makes at compile time.
    ///
    /// ```no_run
    /// # #[cfg(feature = "sqlx-postgres")]
    /// # async fn deposit(pool: sqlx::PgPool) -> sqlx::Result<()> {
    /// use retry_runtime::{Isolation, Policy, classifiers::pg};
    ///
    /// Policy::new()
    ///     .transaction(&pool)
    ///     .isolation(Isolation::Serializable)
    ///     .run(pg, async |tx| {
    ///         sqlx::query("UPDATE accounts SET cents = cents + 100").execute(&mut **tx).await?;
    ///         Ok(())
    ///     })
    ///     .await
    /// # }
    /// ```
    pub fn transaction<'q, S: Source>(self, source: S) -> TransactionBuilder<'q, S> {
        TransactionBuilder { source, policy: self, options: TransactionOptions::default(), key: NoKey }
    }
}

impl<'q, S, K> TransactionBuilder<'q, S, K> {
    #[allow(dead_code, reason = "only the feature `ledger` has keys")]
    pub(crate) fn map_key<Next>(self, map: impl FnOnce(K) -> Next) -> TransactionBuilder<'q, S, Next> {
        TransactionBuilder { source: self.source, policy: self.policy, options: self.options, key: map(self.key) }
    }

    /// Sets the isolation level.
    pub fn isolation(mut self, isolation: Isolation) -> Self {
        self.options.isolation = Some(isolation);
        self
    }

    /// Makes the server refuse writes. A lost COMMIT is then simply retried.
    pub fn read_only(mut self) -> Self {
        self.options.read_only = true;
        self
    }

    /// Declares that a second commit is harmless, so a retried function around this one may repeat it.
    pub fn idempotent(mut self) -> Self {
        self.options.idempotent = true;
        self
    }

    /// Waits in `queue` before each attempt.
    pub fn queue(mut self, queue: &'q Queue) -> Self {
        self.options.queue = Some(queue);
        self
    }

    /// Runs `body` on the driver's own transaction. `Ok` commits and `Err` rolls back.
    ///
    /// The error type needs `From` of the driver's error, and of the pool's if it has its own.
    ///
    /// # Errors
    ///
    /// Returns the last attempt's error, which is the body's, the driver's or the pool's. Nothing has committed,
    /// unless the error contains a [`CommitUnknown`](crate::CommitUnknown).
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped before COMMIT is sent, the transaction rolls back. After that it may commit, and
    /// on a pool a task learns the outcome and runs the [`after_commit`](crate::after_commit) hooks.
    pub fn run<'a, T, E, Via, P: Pool>(
        self,
        classifier: impl Classifier,
        body: impl AsyncFnOnce(&mut Transaction<'_, P>) -> Result<T, E> + Clone,
    ) -> impl Future<Output = Result<T, E>>
    where
        S: Source<Connections = ConnectionSource<'a, P>>,
        K: KeyState<T>,
        E: AsDyn<Via> + FromDriverError<P>,
    {
        run_transaction(
            self.source.into_connection_source(),
            self.policy,
            self.options,
            self.key.into_key(),
            classifier,
            body,
        )
    }
}

async fn run_transaction<P: Pool, T, E: AsDyn<Via> + FromDriverError<P>, Via>(
    source: ConnectionSource<'_, P>,
    policy: Policy,
    options: TransactionOptions<'_>,
    key: Option<Key<T>>,
    classifier: impl Classifier,
    body: impl AsyncFnOnce(&mut Transaction<'_, P>) -> Result<T, E> + Clone,
) -> Result<T, E> {
    let mut executor = TransactionExecutor::new(source, policy, &SITE, options, key);
    let result = retry_loop!(
        &policy,
        call = executor.call(),
        {
            let body = body.clone();
            let error_type = |_| ErrorConversions::new(ErrorType::new(E::as_dyn), None, None);
            executor
                .attempt(
                    call,
                    async |mut tx| {
                        let result = body(&mut tx.0).await;
                        (tx, result)
                    },
                    error_type,
                )
                .await
        },
        |_| {
            let from_io = |error| E::from_connection_error(FromIo::from_io(error));
            create_generic_rules(&SITE).io_conversion(Some(from_io)).classify(&classifier)
        },
    );
    executor.finish(result)
}
