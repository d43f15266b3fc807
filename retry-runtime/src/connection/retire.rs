//! Closes the connection of a statement that timed out or was dropped.
//!
//! A server keeps running a statement whose client has gone. The connection therefore keeps its pool slot until
//! the statement ends, or abandoned statements would accumulate on the server without bound.

use std::mem::DropGuard;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Instant, timeout};

use super::state::{ConnectionState, DEFAULT_STATEMENT_TIMEOUT, reset_connection};
use super::watchdog::{ProbeResult, Watchdog};
use crate::dialects::session::{SessionId, SessionStatus};
use crate::driver::{Connection, Pool, Sql};

/// Most statements end within this time, and are not worth cancelling.
const CANCEL_DELAY: Duration = Duration::from_millis(10);

/// When to check first whether the connection is unresponsive. The interval then doubles.
const FIRST_PROBE_DELAY: Duration = Duration::from_millis(100);

/// `statement` is the text that may still be running, if it is known.
pub(super) fn spawn_retirement<P: Pool>(lease: P::Lease, watchdog: Watchdog, statement: Option<String>) {
    // A runtime that shuts down drops its tasks unfinished.
    let mut lease = DropGuard::new(lease, P::discard);
    let Ok(runtime) = Handle::try_current() else { return };
    runtime.spawn(async move {
        let connection = P::connection(&mut lease);
        if !connection.dialect().database().is_embedded() {
            wait_until_idle(connection, &watchdog, statement).await;
        } else if reset_connection(connection).await == ConnectionState::Healthy {
            P::give_back(DropGuard::dismiss(lease), DEFAULT_STATEMENT_TIMEOUT);
        }
    });
}

/// Returns once the server is no longer running `statement` for `connection`.
async fn wait_until_idle(connection: &mut impl Connection, watchdog: &Watchdog, statement: Option<String>) {
    let (start_time, cancel) = (Instant::now(), connection.cancel());
    let mut ping = connection.send(Sql::PING);
    if timeout(CANCEL_DELAY, &mut ping).await.is_ok() {
        return;
    }
    if let Some(cancel) = cancel {
        tokio::spawn(timeout(DEFAULT_STATEMENT_TIMEOUT, cancel));
    }

    // Only another connection can tell an unresponsive connection from a long statement.
    let mut interval = FIRST_PROBE_DELAY;
    while timeout(interval, &mut ping).await.is_err() {
        // Other sessions may run the same text, but this one started before it was abandoned.
        let id = statement.clone().map(|text| SessionId::Statement { text, min_age: start_time.elapsed() / 2 });
        match watchdog.probe_session(id.as_ref()).await {
            // While the server is unreachable, nobody else could use the slot.
            ProbeResult::Status(SessionStatus::Active) | ProbeResult::Unreachable | ProbeResult::Queued => {
                interval = (interval * 2).min(DEFAULT_STATEMENT_TIMEOUT);
            }
            ProbeResult::Status(_) | ProbeResult::Refused => return,
        }
    }
}
