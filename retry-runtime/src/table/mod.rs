//! Names and opens a table that this crate stores its data in.

pub(crate) mod error;
pub(crate) mod name;
pub(crate) mod open;
