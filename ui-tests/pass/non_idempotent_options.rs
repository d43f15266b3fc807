use std::io::Result;

use retry_runtime::{non_idempotent, retry_transient};

#[retry_transient(classify = io)]
pub async fn retried_first() -> Result<()> { Ok(()) }

#[non_idempotent]
pub async fn non_idempotent_first() -> Result<()> { Ok(()) }

#[non_idempotent(transactional)]
pub async fn unknown_option() {}

#[non_idempotent(put)]
pub trait NoMethodsNamed {
    fn put(&self);
}

#[non_idempotent(put)]
pub trait NoSuchMethod {
    fn put(&self);
}
