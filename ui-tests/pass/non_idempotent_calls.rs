use std::io::Result;

use retry_runtime::{retry_transient};

// The same names as in the failing case, without `#[non_idempotent]`.
use self::charge as pay;
async fn charge() -> Result<()> { Ok(()) }
fn print_label() {}

#[retry_transient(classify = io)]
pub async fn direct() -> Result<()> {
    charge().await
}

#[retry_transient(classify = io, idempotent)]
pub async fn renamed() -> Result<()> {
    pay().await
}

#[retry_transient(classify = io)]
pub async fn in_closure(labels: Vec<u8>) -> Result<()> {
    Ok(labels.into_iter().for_each(|_| print_label()))
}

#[retry_transient(classify = io)]
pub async fn in_select() -> Result<()> {
    tokio::select! { result = charge() => result }
}

#[retry_transient(classify = io)]
pub async fn in_join() -> Result<()> {
    tokio::join!(async {}, charge()).1
}

#[retry_transient(classify = io)]
pub async fn spawned() -> Result<()> {
    tokio::spawn(async { charge().await }).await?
}

#[retry_transient(classify = io)]
pub async fn as_value() -> Result<()> {
    let print: fn() = print_label;
    Ok(print())
}

pub struct Gateway;

impl Gateway {
    async fn refund<T>(&self, _order: T) -> Result<()> { Ok(()) }

    #[retry_transient(classify = io)]
    pub async fn method(&self) -> Result<()> {
        self.refund(7).await
    }
}
