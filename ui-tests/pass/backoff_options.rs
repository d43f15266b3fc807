use std::io::Result;

use retry_runtime::{Policy, retry_transient};

#[retry_transient(classify = io, factor = 1.5)]
pub async fn shrinking_factor() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, factor = 2)]
pub async fn quoted_factor() -> Result<()> { Ok(()) }

pub const FACTOR: f64 = 3.0;

#[retry_transient(classify = io, factor = FACTOR)]
pub async fn integer_constant() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, jitter = full)]
pub async fn unknown_jitter() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, policy = policy.jitter(retry_runtime::Jitter::None))]
pub async fn policy_and_jitter(policy: Policy) -> Result<Policy> { Ok(policy) }
