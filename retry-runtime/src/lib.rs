//! Retries database, HTTP, gRPC and Redis calls. It knows which errors are transient, and does not apply a write twice.
//!
//! Transient failures are retried, within your limits. A `transaction`, a `RetryPool` statement and
//! a [`#[non_idempotent]`](macro@non_idempotent) call are not applied twice. Any other body reruns
//! from the top, and a write that it reaches in its own crate does not compile.
//!
//! ```
//! # #[cfg(feature = "sqlx-postgres")] mod example {
//! use retry_runtime::retry_transient;
//!
//! #[retry_transient(max = 3, base_ms = 100, classify = pg)]
//! async fn name(pool: &sqlx::PgPool, id: i64) -> sqlx::Result<String> {
//!     sqlx::query_scalar("SELECT name FROM users WHERE id = $1").bind(id).fetch_one(pool).await
//! }
//! # }
//! ```
//!
//! | The function… | Use |
//! |---|---|
//! | reads | [`#[retry_transient]`](macro@retry_transient), [`Policy::retry`] or [`Policy::retry_blocking`] |
//! | writes to the database | the attribute's `transaction(…)`, or `Policy::transaction` |
//! | must learn every outcome, or takes an idempotency key | a transaction on a `Ledger` |
//! | writes something harmless to repeat | the attribute's `idempotent` |
//! | charges, mails, publishes | [`#[non_idempotent]`](macro@non_idempotent) |
//! | has work to do after a commit, even if the process dies | an `Outbox` |
//! | sends an HTTP request | `http::RequestBuilderExt::send_with_retry` |
//! | has queries that must stay as written | `RetryPool` |
//! | has to outlast a failover | a [`Health`] |
//! | needs a long-lived connection | [`Reconnecting`] |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `sqlx-postgres`, `sqlx-0_8-postgres` | `pg`, transactions on `PgPool` and `&mut PgConnection`, `RetryPool` as an executor |
//! | `sqlx-mysql`, `sqlx-0_8-mysql` | `mysql`, transactions on `MySqlPool` |
//! | `sqlx-sqlite`, `sqlx-0_8-sqlite` | `sqlite`, transactions on `SqlitePool` and `&mut SqliteConnection` |
//! | `sea-orm`, `sea-orm-1` | beside the sqlx feature of its database, transactions on `DatabaseConnection` |
//! | `diesel-async-postgres` | `pg`, transactions on its deadpool and bb8 pools and on `&mut AsyncPgConnection` |
//! | `tokio-postgres` | `pg`, transactions on `&mut Client`, `PgSession` |
//! | `deadpool-postgres`, `deadpool-postgres-0_14` | the same, and transactions and `RetryPool` on its `Pool` |
//! | `bb8-postgres` | the same as `tokio-postgres`, and transactions on its bb8 pool |
//! | `lapin` | `amqp`, [`Reconnecting`] for its `Connection` |
//! | `reqwest` | `http::RequestBuilderExt`, and the classifier `http` |
//! | `reqwest-middleware` | the same, and `http::RetryMiddleware` |
//! | `tonic` | `grpc` |
//! | `redis` | `redis` |
//! | `ledger` | `Ledger`, and a transaction's `key` |
//! | `outbox` | `Outbox`: messages that commit with a transaction, and a worker that delivers them |
//! | `tracing` (default) | an event for each retry and give-up |
//! | `metrics`, `metrics-0_24` | counters of retries, recoveries and give-ups |
//! | `testing` | `testing`: replayed attempts, no waits, and unknown commits |
//!
//! A name without a version means the newest: sqlx 0.9, SeaORM 2, deadpool-postgres 0.15, metrics 0.25.
//! No feature turns on a TLS back end. An async call needs a tokio runtime with its timer, and a blocking call
//! needs no runtime.

#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

// Each module uses only those of the groups below its own.

#[doc(hidden)]
#[path = "attribute/mod.rs"]
pub mod __private;
#[cfg(feature = "reqwest")]
pub mod http;
mod reconnecting;
mod retry;
#[cfg(feature = "testing")]
pub mod testing;

mod built_in;
mod error_conversion;

mod adapters;

#[cfg(feature = "outbox")]
pub mod outbox;

#[cfg(feature = "ledger")]
mod ledger;

#[cfg(feature = "ledger")]
mod table;

mod pool;
mod transaction;

mod connection;

mod call;
pub mod driver;

mod dialects;
mod observers {
    #[cfg(feature = "metrics")]
    #[path = "."]
    mod metrics_0_25 {
        use ::metrics::{counter, gauge};

        pub(super) mod metrics;
    }
    #[cfg(feature = "metrics-0_24")]
    #[path = "."]
    mod metrics_0_24 {
        use ::metrics_0_24::{counter, gauge};

        #[allow(clippy::duplicate_mod, reason = "two versions share it")]
        pub(super) mod metrics;
    }
    #[cfg(feature = "tracing")]
    mod tracing;

    pub(crate) const ALL: &[fn(crate::core::event::Event<'_>)] = &[
        #[cfg(feature = "metrics")]
        metrics_0_25::metrics::observe,
        #[cfg(feature = "metrics-0_24")]
        metrics_0_24::metrics::observe,
        #[cfg(feature = "tracing")]
        tracing::observe,
    ];
}

mod core;

mod error_sources;

/// The built-in classifiers. In the attribute they need no import.
///
/// Each finds its errors anywhere in a chain, also in a `Box` or an `Arc` and behind a transparent
/// wrapper. None ever says [`USER`](Verdict::USER).
pub mod classifiers {
    #[cfg(feature = "lapin")]
    pub use crate::built_in::amqp;
    #[cfg(feature = "tonic")]
    pub use crate::built_in::grpc;
    #[cfg(feature = "reqwest")]
    pub use crate::built_in::http;
    #[cfg(any(feature = "sqlx-mysql", feature = "sqlx-0_8-mysql"))]
    pub use crate::built_in::mysql;
    #[cfg(any(feature = "sqlx-postgres", feature = "sqlx-0_8-postgres", feature = "tokio-postgres"))]
    pub use crate::built_in::pg;
    #[cfg(feature = "redis")]
    pub use crate::built_in::redis;
    #[cfg(any(feature = "sqlx-sqlite", feature = "sqlx-0_8-sqlite"))]
    pub use crate::built_in::sqlite;
    pub use crate::built_in::{cancelled, io};
}

/// The types and traits in the bounds of [`TransactionBuilder`], for code that is generic over pools or errors.
///
/// ```
/// use retry_runtime::bounds::{FromDriverError, PoolHandle, Transaction};
/// use retry_runtime::{Policy, classifiers::io};
///
/// async fn run_in_transaction<H: PoolHandle, T, E: FromDriverError<H::Pool> + std::error::Error + 'static>(
///     pool: &H,
///     body: impl AsyncFnOnce(&mut Transaction<'_, H::Pool>) -> Result<T, E> + Clone,
/// ) -> Result<T, E> {
///     Policy::new().transaction(pool).run(io, body).await
/// }
/// ```
pub mod bounds {
    pub use crate::connection::error::FromDriverError;
    pub use crate::connection::pool_handle::{LedgerHandle, NoPool, PoolHandle};
    pub use crate::connection::session::Transaction;
    pub use crate::connection::source::ConnectionSource;
    pub use crate::connection::transaction_handle::TransactionHandle;
    #[cfg(feature = "ledger")]
    pub use crate::ledger::keys::{Keyed, NeedsRequest};
    pub use crate::transaction::builder::{KeyState, NoKey};
}

pub use retry_macros::{non_idempotent, retry_transient};

#[cfg(feature = "error-stack")]
pub use crate::adapters::error_stack::find_report_cause;
#[cfg(feature = "tokio-postgres")]
pub use crate::adapters::tokio_postgres::session::PgSession;
pub use crate::call::error_types::AsDyn;
pub use crate::connection::pool_handle::{Source, TransactionSource};
pub use crate::core::backoff::Jitter;
pub use crate::core::budget::Budget;
pub use crate::core::classify::{Classifier, classify};
pub use crate::core::failure::{Failure, Reason};
pub use crate::core::health::Health;
pub use crate::core::marked::Marked;
pub use crate::core::policy::Policy;
pub use crate::core::shutdown::{Shutdown, Unfinished};
pub use crate::core::verdict::{Verdict, VerdictKind};
pub use crate::dialects::sql::Isolation;
pub use crate::driver::long_lived::Connection;
#[cfg(feature = "ledger")]
pub use crate::ledger::handle::{Ledger, LedgerOptions};
#[cfg(feature = "ledger")]
#[doc(hidden)]
pub use crate::ledger::keys::key as __key;
#[cfg(feature = "outbox")]
#[doc(no_inline)]
pub use crate::outbox::{Delivery, Message, MessageId, Outbox, OutboxError, OutboxOptions};
pub use crate::pool::RetryPool;
pub use crate::reconnecting::Reconnecting;
pub use crate::reconnecting::error::ReconnectError;
pub use crate::reconnecting::redial::Redial;
#[cfg(feature = "ledger")]
pub use crate::table::error::LedgerError;
pub use crate::transaction::builder::TransactionBuilder;
pub use crate::transaction::error::CommitUnknown;
#[cfg(feature = "ledger")]
pub use crate::transaction::error::KeyReused;
pub use crate::transaction::hooks::after_commit;
pub use crate::transaction::queue::Queue;
