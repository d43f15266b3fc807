use std::io::Result;

use retry_runtime::retry_transient;

#[retry_transient(classify = io, max_retries = 3)] // error
async fn misspelled() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, verbose = true)] // error
async fn unknown() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, max = 3, max = 4)] // error
async fn repeated() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, max = "3")] // error
async fn quoted_number() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, base_ms = -1)] // error
async fn negative() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, max)] // error
async fn no_value() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, idempotent = true)] // error
async fn flag_with_value() -> Result<()> { Ok(()) }

#[retry_transient(max = 3)] // error
async fn no_classifier() -> Result<()> { Ok(()) }

#[retry_transient(classify = "pg")] // error
async fn quoted_classifier() -> Result<()> { Ok(()) }

#[retry_transient(classify = [pg, cancelled])] // error
async fn list_of_classifiers() -> Result<()> { Ok(()) }

#[retry_transient(classify = amqp)] // error
async fn feature_disabled() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, base_ms = 6000)] // error
async fn base_above_cap() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, policy = retry_runtime::Policy::new(), max = 5)] // error
async fn policy_and_number() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, max = retries)] // error
async fn number_from_argument(retries: u32) -> Result<u32> { Ok(retries) }

#[retry_transient(classify = io, crate = "retry_runtime")] // error
async fn quoted_crate() -> Result<()> { Ok(()) }

#[retry_transient(classify = io, on_timeout = ())] // error
async fn no_timeout() -> Result<()> { Ok(()) }

// The macro still emits each function, so these calls cause no further errors.
fn main() {
    let _ = (misspelled(), unknown(), repeated(), quoted_number(), negative(), no_value(), flag_with_value());
    let _ = (no_classifier(), quoted_classifier(), list_of_classifiers(), feature_disabled(), base_above_cap());
    let _ = (policy_and_number(), number_from_argument(1), quoted_crate(), no_timeout());
}
