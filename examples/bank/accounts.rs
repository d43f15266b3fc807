//! A read, and a transfer that commits once for each key.

use retry_runtime::{KeyReused, non_idempotent, retry_transient};
use sqlx::PgConnection;

use crate::Bank;
use crate::receipts::Receipt;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("there is no account {0}")]
    NoAccount(i64),
    #[error("account {0} does not hold that much")]
    Overdrawn(i64),
    #[error(transparent)]
    KeyReused(#[from] KeyReused),
    #[error(transparent)]
    Database(#[from] sqlx::Error),
}

#[derive(Clone, Copy, serde::Deserialize, serde::Serialize)]
pub(crate) struct Transfer {
    pub(crate) from: i64,
    pub(crate) to: i64,
    pub(crate) cents: u32,
}

impl Bank {
    /// The balance may be slightly stale if it comes from the replica.
    pub(crate) async fn balance(&self, id: i64) -> Result<i64, Error> {
        let balance = sqlx::query_scalar("SELECT cents FROM accounts WHERE id = $1").bind(id);
        balance.fetch_optional(&self.reads).await?.ok_or(Error::NoAccount(id))
    }

    /// Returns the receipt ID. The payer is part of the key, so that one client cannot consume another's key.
    #[retry_transient(classify = pg, policy = self.policy, transaction(
        tx = self.ledger,
        isolation = serializable,
        queue = self.transfers,
        key = ("transfer", transfer.from, key),
        request = transfer,
    ))]
    pub(crate) async fn transfer(&self, key: &str, transfer: Transfer) -> Result<i64, Error> {
        let cents = i64::from(transfer.cents);
        add(&mut tx, transfer.from, -cents).await?;
        add(&mut tx, transfer.to, cents).await?;
        let id = sqlx::query_scalar("SELECT nextval('receipt_ids')").fetch_one(&mut *tx).await?;
        self.outbox.enqueue(&mut tx, &Receipt { id, recipient: transfer.to, cents }).await?;
        Ok(id)
    }
}

#[non_idempotent(transactional)]
pub(crate) async fn add(tx: &mut PgConnection, id: i64, cents: i64) -> Result<(), Error> {
    let update = sqlx::query_scalar("UPDATE accounts SET cents = cents + $2 WHERE id = $1 RETURNING cents");
    match update.bind(id).bind(cents).fetch_optional(tx).await? {
        None => Err(Error::NoAccount(id)),
        Some(..0_i64) => Err(Error::Overdrawn(id)),
        Some(_) => Ok(()),
    }
}
