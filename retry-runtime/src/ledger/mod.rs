//! A table that records which transactions committed.

pub(crate) mod canonical;
pub(crate) mod encoding;
pub(crate) mod handle;
pub(crate) mod keys;
mod maintenance;
mod open;
mod provider;
