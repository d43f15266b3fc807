mod after_commit;
mod api_forms;
mod cancellation;
mod cleanup;
mod composition;
mod failover;
mod failover_soak;
mod isolation;
mod liveness;
mod lost_commit;
mod mysql;
mod other_servers;
mod pgbouncer;
mod queue;
mod round_trips;
mod soak;

use anyhow::Result;
use retry_runtime::Policy;
use testbed::{Fault, Proxy, contains};

use crate::conformance::cuts::inject_commit_fault;
use crate::support::database::Database;
use crate::support::drivers::{CREATE_DEPOSITS, DEPOSIT, Driver, find_commit_unknown};
use crate::support::{Count, wait_until};

/// Runs a deposit and injects `fault` at its COMMIT. Blocks the commit status query until `meanwhile` returns or
/// replaces the proxy's rule.
async fn deposit_with_commit_fault(
    db: &Database,
    driver: &Driver,
    fault: Fault,
    meanwhile: impl AsyncFnOnce(),
) -> Result<()> {
    inject_commit_fault(&db.proxy, fault, driver.run(Policy::new(), DEPOSIT), meanwhile).await
}

/// Forwards all messages, and returns after `times` commit status queries.
async fn wait_for_status_queries(proxy: &Proxy, times: u32) {
    let query_count = Count::default();
    let counter = query_count.clone();
    proxy.watch(move |message| _ = contains(message, "END TRANSACTION").then(|| counter.increment()));
    wait_until("the commit status is queried", async || query_count.get() >= times).await;
}

/// Returns the SQLSTATE of the error in `result`.
#[track_caller]
fn extract_sqlstate(result: Result<()>) -> String {
    let error = result.unwrap_err();
    let of_sqlx = || Some(error.downcast_ref::<sqlx::Error>()?.as_database_error()?.code()?.into_owned());
    let of_tokio = || Some(error.downcast_ref::<tokio_postgres::Error>()?.code()?.code().to_owned());
    of_sqlx().or_else(of_tokio).unwrap_or_else(|| format!("{error:?}"))
}
