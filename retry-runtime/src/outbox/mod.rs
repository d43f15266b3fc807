//! A transactional outbox: messages that commit with a transaction, and a worker that delivers them at least once.
//!
//! ```
//! # #[cfg(feature = "sqlx-postgres")] mod example {
//! # async fn send_mail(_: i64, _: retry_runtime::MessageId) -> anyhow::Result<()> { Ok(()) }
//! use retry_runtime::{Delivery, Message, Outbox, retry_transient};
//! use sqlx::PgPool;
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Receipt {
//!     order_id: i64,
//! }
//!
//! impl Message for Receipt {
//!     const NAME: &'static str = "receipt";
//! }
//!
//! #[retry_transient(classify = pg, transaction(tx = pool))]
//! async fn order(pool: &PgPool, outbox: &Outbox<PgPool>) -> sqlx::Result<i64> {
//!     let order_id = sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id").fetch_one(&mut *tx).await?;
//!     outbox.enqueue(&mut tx, &Receipt { order_id }).await?;
//!     Ok(order_id)
//! }
//!
//! async fn deliver(outbox: &Outbox<PgPool>, shutdown: impl Future) {
//!     let handler = |receipt: Receipt, delivery: Delivery| send_mail(receipt.order_id, delivery.id);
//!     outbox.worker().handle(handler).run(shutdown).await;
//! }
//! # }
//! ```

mod connection;
mod delivery;
mod dispatcher;
mod handle;
mod handler;
mod inspection;
mod leases;
mod message;
mod options;
mod payload;
mod schedule;
mod store;
mod worker;

pub use self::handle::Outbox;
pub use self::inspection::{DeadLetter, Statistics};
pub use self::message::{Delivery, Message, MessageId};
pub use self::options::OutboxOptions;
pub use self::worker::Worker;
pub use crate::table::error::OutboxError;
