use std::io::Result;

use retry_runtime::retry_transient;

#[retry_transient(classify = io)]
pub fn boxed() -> std::pin::Pin<Box<dyn Future<Output = Result<()>>>> { Box::pin(async { Ok(()) }) } // error

#[retry_transient(classify = io)]
pub async fn returns_nothing() {} // error

#[retry_transient(classify = io)]
pub async fn returns_option() -> Option<u8> { None } // error

#[retry_transient(classify = io)]
pub fn rewritten() -> impl Future<Output = Result<()>> { async { Ok(()) } } // error

pub type Count = u64;

#[retry_transient(classify = io)]
pub async fn returns_alias() -> Count { 0 } // error

pub trait Store {
    #[retry_transient(classify = io)]
    #[allow(async_fn_in_trait)]
    async fn no_body(&self) -> Result<()>; // error
}

#[retry_transient(classify = io)] // error
pub struct NoFunction;

#[retry_transient(classify = io)]
#[retry_transient(classify = cancelled)] // error
pub async fn twice() -> Result<()> { Ok(()) }

fn main() {}
