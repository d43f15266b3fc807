use std::io::Result;

use retry_runtime::{non_idempotent, retry_transient};

#[retry_transient(classify = io)]
#[non_idempotent] // error
pub async fn retried_first() -> Result<()> { Ok(()) }

#[non_idempotent]
#[retry_transient(classify = io)] // error
pub async fn non_idempotent_first() -> Result<()> { Ok(()) }

#[non_idempotent(transaction)] // error
pub async fn unknown_option() {}

#[non_idempotent] // error
pub trait NoMethodsNamed {
    fn put(&self);
}

#[non_idempotent(post)] // error
pub trait NoSuchMethod {
    fn put(&self);
}

fn main() {}
