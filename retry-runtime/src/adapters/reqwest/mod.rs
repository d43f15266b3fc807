pub(crate) mod errors;
mod synthetic_error;
