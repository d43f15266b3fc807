//! Transactions that retry and commit once. Each module imports only those of the groups below its own.

pub(crate) mod builder;

pub(crate) mod executor;

mod completion;

mod duplicate;

mod attempt;

mod savepoint;

mod begin;
mod commit;

mod rollback;

mod outcome;

pub(crate) mod context;

mod recovery;

mod resolver;

pub(crate) mod key;
mod state;
mod status;

pub(crate) mod error;
pub(crate) mod hooks;
pub(crate) mod queue;
