//! The routes, and the status for each error.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use retry_runtime::classifiers::pg;
use retry_runtime::{CommitUnknown, classify};

use crate::accounts::{Error, Transfer};
use crate::payouts::Payout;
use crate::{Bank, PRIMARY};

pub(crate) fn routes(bank: Arc<Bank>) -> Router {
    Router::new()
        .route("/transfers", post(post_transfer))
        .route("/payouts", post(post_payout))
        .route("/accounts/{id}", get(get_account))
        .route("/ready", get(get_readiness))
        .with_state(bank)
}

struct IdempotencyKey(String);

impl<S: Sync> FromRequestParts<S> for IdempotencyKey {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        let key = parts.headers.get("idempotency-key").and_then(|key| key.to_str().ok()).filter(|key| !key.is_empty());
        key.map(|key| Self(key.to_owned()))
            .ok_or((StatusCode::BAD_REQUEST, "the request needs an Idempotency-Key header"))
    }
}

async fn post_transfer(State(bank): State<Arc<Bank>>, key: IdempotencyKey, Json(transfer): Json<Transfer>) -> Response {
    bank.transfer(&key.0, transfer).await.map(|receipt| (StatusCode::CREATED, Json(receipt))).into_response()
}

async fn post_payout(State(bank): State<Arc<Bank>>, key: IdempotencyKey, Json(payout): Json<Payout>) -> Response {
    bank.reserve_payout(&key.0, payout).await.map(|id| (StatusCode::ACCEPTED, Json(id))).into_response()
}

async fn get_account(State(bank): State<Arc<Bank>>, Path(id): Path<i64>) -> Result<Json<i64>, Error> {
    bank.balance(id).await.map(Json)
}

/// The replica does not matter, because reads fall back to the primary.
async fn get_readiness() -> StatusCode {
    if PRIMARY.is_down() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, text) = match &self {
            Self::NoAccount(_) => (StatusCode::NOT_FOUND, self.to_string()),
            Self::Overdrawn(_) => (StatusCode::CONFLICT, self.to_string()),
            Self::KeyReused(_) => (StatusCode::UNPROCESSABLE_ENTITY, "this key belongs to another request".into()),
            // The key makes it safe to repeat even a transfer that may have committed.
            Self::Database(error) if CommitUnknown::find(error).is_some() || classify(error, pg).is_retryable() => {
                (StatusCode::SERVICE_UNAVAILABLE, "try again with the same key".into())
            }
            Self::Database(_) => (StatusCode::INTERNAL_SERVER_ERROR, "the database refused this request".into()),
        };
        (status, text).into_response()
    }
}
