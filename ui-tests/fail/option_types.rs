use std::io::Result;

use retry_runtime::{retry_transient};

const LIMIT: &str = "3";

#[retry_transient(classify = io, max = LIMIT)] // error
pub async fn mistyped_constant() -> Result<()> { Ok(()) }

#[retry_transient(classify = postgres)] // error
pub async fn no_such_classifier() -> Result<()> { Ok(()) }

fn is_transient(_: &std::io::Error) -> bool { true }

#[retry_transient(classify = is_transient)] // error
pub async fn predicate_as_classifier() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, policy = 3)] // error
pub async fn number_as_policy() -> Result<()> { Ok(()) }

fn log() {}

#[retry_transient(classify = io, on_retry = log)] // error
pub async fn hook_without_parameter() -> Result<()> { Ok(()) }

fn main() {}
