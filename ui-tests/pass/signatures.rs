use std::io::Result;

use retry_runtime::retry_transient;

#[retry_transient(classify = io)]
pub async fn boxed() -> Result<()> { Ok(()) }

#[retry_transient(classify = io)]
pub async fn returns_nothing() -> Result<()> { Ok(()) }

#[retry_transient(classify = io)]
pub async fn returns_option() -> Result<Option<u8>> { Ok(None) }

#[retry_transient(classify = io)]
pub async fn rewritten() -> Result<()> { Ok(()) }

pub type Count = Result<u64>;

#[retry_transient(classify = io)]
pub async fn returns_alias() -> Count { Ok(0) }

pub trait Store {
    #[retry_transient(classify = io)]
    #[allow(async_fn_in_trait)]
    async fn no_body(&self) -> Result<()> { Ok(()) }
}

#[retry_transient(classify = io)]
pub async fn function() -> Result<()> { Ok(()) }

#[retry_transient(classify = (io, cancelled))]
pub async fn twice() -> Result<()> { Ok(()) }
