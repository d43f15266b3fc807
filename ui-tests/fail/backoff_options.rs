use std::io::Result;

use retry_runtime::{Policy, retry_transient};

#[retry_transient(classify = io, factor = 0.5)] // error
pub async fn shrinking_factor() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, factor = "2")] // error
pub async fn quoted_factor() -> Result<()> { Ok(()) }

pub const FACTOR: u32 = 3;

#[retry_transient(classify = io, factor = FACTOR)] // error
pub async fn integer_constant() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, jitter = true)] // error
pub async fn unknown_jitter() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, policy = policy, jitter = none)] // error
pub async fn policy_and_jitter(policy: Policy) -> Result<Policy> { Ok(policy) }

fn main() {}
