use std::io::Result;

use retry_runtime::{Failure, retry_transient};

const LIMIT: u32 = 3;

#[retry_transient(classify = io, max = LIMIT)]
pub async fn mistyped_constant() -> Result<()> { Ok(()) }

#[retry_transient(classify = pg)]
pub async fn no_such_classifier() -> Result<()> { Ok(()) }

fn is_transient(_: &std::io::Error) -> bool { true }

#[retry_transient(when = is_transient)]
pub async fn predicate_as_classifier() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, policy = retry_runtime::Policy::new())]
pub async fn number_as_policy() -> Result<()> { Ok(()) }

fn log(_: &Failure) {}

#[retry_transient(classify = io, on_retry = log)]
pub async fn hook_without_parameter() -> Result<()> { Ok(()) }
