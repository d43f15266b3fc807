mod connection;
pub(super) mod errors;
mod transaction;
