//! A receipt commits with its transfer, and is sent at least once: if the process dies just after sending the email,
//! it is sent again.

use retry_runtime::{Delivery, Message, non_idempotent};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub(crate) struct Receipt {
    pub(crate) id: i64,
    pub(crate) recipient: i64,
    pub(crate) cents: i64,
}

impl Message for Receipt {
    const NAME: &'static str = "receipt";
}

/// A rollback cannot undo an email, so calling this from a transaction does not compile.
#[non_idempotent]
pub(crate) async fn send_email(Receipt { id, recipient, cents }: Receipt, _: Delivery) -> anyhow::Result<()> {
    println!("receipt {id} to {recipient}: you have received {cents} cents");
    Ok(())
}
