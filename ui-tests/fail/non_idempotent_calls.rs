use std::io::Result;

use retry_runtime::{non_idempotent, retry_transient};
use ui_tests::{charge, charge as pay, print_label};

#[retry_transient(classify = io)]
pub async fn direct() -> Result<()> {
    charge().await // error
}

#[retry_transient(classify = io, idempotent)]
pub async fn renamed() -> Result<()> {
    pay().await // error
}

#[retry_transient(classify = io)]
pub async fn in_closure(labels: Vec<u8>) -> Result<()> {
    Ok(labels.into_iter().for_each(|_| print_label())) // error
}

#[retry_transient(classify = io)]
pub async fn in_select() -> Result<()> {
    tokio::select! { result = charge() => result } // error
}

#[retry_transient(classify = io)]
pub async fn in_join() -> Result<()> {
    tokio::join!(async {}, charge()).1 // error
}

#[retry_transient(classify = io)]
pub async fn spawned() -> Result<()> {
    tokio::spawn(async { charge().await }).await? // error
}

#[retry_transient(classify = io)]
pub async fn as_value() -> Result<()> {
    let print: fn() = print_label; // error
    Ok(print())
}

pub struct Gateway;

impl Gateway {
    #[non_idempotent]
    async fn refund<T>(&self, _order: T) -> Result<()> { Ok(()) }

    #[retry_transient(classify = io)]
    pub async fn method(&self) -> Result<()> {
        self.refund(7).await // error
    }
}

fn main() {}
