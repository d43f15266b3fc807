use std::io::Result;

use retry_runtime::retry_transient;

#[retry_transient(classify = io, max = 3)]
async fn misspelled() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, idempotent)]
async fn unknown() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, max = 3)]
async fn repeated() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, max = 3)]
async fn quoted_number() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, base_ms = 1)]
async fn negative() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, max = 1)]
async fn no_value() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, idempotent)]
async fn flag_with_value() -> Result<()> { Ok(()) }

#[retry_transient(max = 3, classify = io)]
async fn no_classifier() -> Result<()> { Ok(()) }

#[retry_transient(classify = pg)]
async fn quoted_classifier() -> Result<()> { Ok(()) }

#[retry_transient(classify = (pg, cancelled))]
async fn list_of_classifiers() -> Result<()> { Ok(()) }

#[retry_transient(classify = mysql)]
async fn feature_disabled() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, base_ms = 6000, cap_ms = 6000)]
async fn base_above_cap() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, policy = retry_runtime::Policy::new().max(5))]
async fn policy_and_number() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, policy = retry_runtime::Policy::new().max(retries))]
async fn number_from_argument(retries: u32) -> Result<u32> { Ok(retries) }

#[retry_transient(classify = io, crate = retry_runtime)]
async fn quoted_crate() -> Result<()> { Ok(()) }

pub fn main() {
    let _ = (misspelled(), unknown(), repeated(), quoted_number(), negative(), no_value(), flag_with_value());
    let _ = (no_classifier(), quoted_classifier(), list_of_classifiers(), feature_disabled(), base_above_cap());
    let _ = (policy_and_number(), number_from_argument(1), quoted_crate());
}
