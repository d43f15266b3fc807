//! A payout to another bank: reserve the money, call the provider, record its answer. No transaction is open during
//! the call, and each step takes effect once even if the process dies between two of them.

use std::sync::Arc;

use reqwest::StatusCode;
use retry_runtime::http::RequestBuilderExt;
use retry_runtime::{Delivery, Message, Policy, retry_transient};
use serde::{Deserialize, Serialize};

use crate::Bank;
use crate::accounts::{Error, add};

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Payout {
    from: i64,
    cents: u32,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct SendPayout {
    id: i64,
    payout: Payout,
}

impl Message for SendPayout {
    const NAME: &'static str = "send_payout";
}

/// The service that moves the money. It answers 402 if it declines.
#[derive(Clone)]
pub(crate) struct Provider {
    pub(crate) client: reqwest::Client,
    pub(crate) url: String,
}

impl Bank {
    /// Returns the payout's ID.
    #[retry_transient(classify = pg, policy = self.policy, transaction(
        tx = self.ledger,
        key = ("payout", payout.from, key),
        request = payout,
    ))]
    pub(crate) async fn reserve_payout(&self, key: &str, payout: Payout) -> Result<i64, Error> {
        add(&mut tx, payout.from, -i64::from(payout.cents)).await?;
        let id = sqlx::query_scalar("INSERT INTO payouts DEFAULT VALUES RETURNING id").fetch_one(&mut *tx).await?;
        self.outbox.enqueue(&mut tx, &SendPayout { id, payout }).await?;
        Ok(id)
    }

    /// The provider recognizes a repeated delivery by its key, and answers as it did the first time.
    pub(crate) async fn send_payout(
        self: Arc<Self>,
        provider: Provider,
        message: SendPayout,
        delivery: Delivery,
    ) -> anyhow::Result<()> {
        let request = provider.client.post(provider.url).json(&message.payout).idempotency_key(delivery.id);
        let response = request.send_with_retry(Policy::new()).await?;
        // Any other failure leaves the outcome open, so the outbox tries again later.
        let is_paid = response.status() != StatusCode::PAYMENT_REQUIRED && response.error_for_status().map(|_| true)?;
        Ok(self.settle_payout(&message, is_paid, &delivery).await?)
    }

    #[retry_transient(classify = pg, policy = self.policy, transaction(tx = self.ledger, key = delivery.id, request = is_paid))]
    async fn settle_payout(&self, message: &SendPayout, is_paid: bool, delivery: &Delivery) -> Result<(), Error> {
        let update = sqlx::query("UPDATE payouts SET status = $2 WHERE id = $1").bind(message.id);
        update.bind(if is_paid { "paid" } else { "declined" }).execute(&mut *tx).await?;
        if !is_paid {
            add(&mut tx, message.payout.from, message.payout.cents.into()).await?;
        }
        Ok(())
    }
}
