pub(super) mod connection;
pub(super) mod errors;
pub(crate) mod session;
mod synthetic_error;
