//! The connection that a call holds, from acquiring it to releasing it. Transactions and `RetryPool` share this.

mod acquire;
pub(crate) mod error;
pub(crate) mod pool_handle;
pub(crate) mod restrictions;
mod retire;
pub(crate) mod session;
pub(crate) mod source;
pub(crate) mod state;
pub(crate) mod transaction_handle;
pub(crate) mod watchdog;
