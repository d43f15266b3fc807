//! `Reconnecting` with a mock connection, on a paused clock.

use std::assert_matches;
use std::error::Error;
use std::io;
use std::sync::Arc;

use futures_util::future::try_join_all;
use retry_runtime::{Budget, Connection, Marked, Policy, ReconnectError, Reconnecting, Redial, Verdict, classifiers};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep};

use super::Events;
use crate::support::{Count, ms};

#[derive(Debug, Default)]
struct MockConnection(SetOnce<()>);

impl Connection for MockConnection {
    async fn lost(&self) -> Box<dyn Error + Send + Sync> {
        self.0.wait().await;
        Marked::new(Verdict::PERMANENT, "cut").into()
    }

    fn is_open(&self) -> bool {
        !self.0.initialized()
    }
}

async fn disconnect(reconnecting: &Reconnecting<MockConnection>) {
    reconnecting.get().await.unwrap().0.set(()).unwrap();
}

/// `outcome` takes the connection attempt's number, from 1. If it returns `None`, the attempt hangs.
async fn connect(
    redial: Redial,
    outcome: fn(u32) -> Option<anyhow::Result<()>>,
) -> (Result<Reconnecting<MockConnection>, ReconnectError>, Count) {
    let connect_count = Count::default();
    let counter = connect_count.clone();
    let connector = move || {
        let outcome = outcome(counter.increment());
        async move {
            match outcome {
                Some(outcome) => outcome.map(|()| MockConnection::default()),
                None => std::future::pending().await,
            }
        }
    };
    (redial.connect(classifiers::io, connector).await, connect_count)
}

fn succeed_if(is_success: bool) -> Option<anyhow::Result<()>> {
    Some(if is_success { Ok(()) } else { Err(io::Error::from(io::ErrorKind::ConnectionRefused).into()) })
}

#[tokio::test(start_paused = true)]
async fn concurrent_callers_share_one_connection_attempt() {
    let (reconnecting, connect_count) = connect(Redial::new(), |_| succeed_if(true)).await;
    let reconnecting = reconnecting.unwrap();
    disconnect(&reconnecting).await;
    let connections = try_join_all((0..1000).map(|_| reconnecting.get())).await.unwrap();
    assert!(connections.iter().all(|connection| connection.is_open()));
    assert_eq!(connect_count.get(), 2);
}

#[tokio::test(start_paused = true)]
async fn max_redials_is_reset_for_each_outage() {
    let (reconnecting, connect_count) =
        connect(Redial::new().max_redials(3), |attempt| succeed_if(matches!(attempt, 1 | 4 | 7))).await;
    let reconnecting = reconnecting.unwrap();
    let events = Events::of(&reconnecting);
    for _ in 0..3 {
        disconnect(&reconnecting).await;
    }
    assert_matches!(reconnecting.get().await, Err(ReconnectError::Exhausted(_)));
    assert_eq!(events.names(), ["disconnect", "reconnect", "disconnect", "reconnect", "disconnect", "abort"]);
    assert_eq!(connect_count.get(), 10);
}

#[tokio::test(start_paused = true)]
async fn policy_limits_apply_only_to_the_first_connection() {
    static BUDGET: Budget = Budget::with_reserve(2);
    let redial = Redial::new().policy(Policy::new().max(1).deadline(ms(500)).budget(&BUDGET));
    let (never, connect_count) = connect(redial, |_| succeed_if(false)).await;
    assert!(matches!(never, Err(ReconnectError::Exhausted(_))) && connect_count.get() == 2);

    let reconnecting = connect(redial, |attempt| succeed_if(attempt % 100 == 1)).await.0.unwrap();
    disconnect(&reconnecting).await;
    reconnecting.get().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn unresponsive_connect_times_out_and_long_retry_after_is_honoured() {
    let outcome = |attempt| match attempt {
        2 => None,
        3 => Some(Err(Marked::new(Verdict::UNAVAILABLE.after(ms(60_000)), "later").into())),
        _ => Some(Ok(())),
    };
    let reconnecting = connect(Redial::new(), outcome).await.0.unwrap();
    disconnect(&reconnecting).await;
    let started_at = Instant::now();
    reconnecting.get().await.unwrap();
    assert!((ms(70_000)..ms(70_400)).contains(&started_at.elapsed()), "{:?}", started_at.elapsed());
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_fires_nothing_and_leaves_no_task() {
    let (reconnecting, connect_count) = connect(Redial::new(), |_| succeed_if(true)).await;
    let reconnecting = reconnecting.unwrap();
    let (events, connection) = (Events::of(&reconnecting), reconnecting.clone().get().await.unwrap());
    drop(reconnecting);
    connection.0.set(()).unwrap();
    sleep(ms(60_000)).await;
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    assert_eq!((events.names().len(), connect_count.get(), tasks), (0, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn close_drops_a_connection_without_a_close_handshake() {
    let reconnecting = connect(Redial::new(), |_| succeed_if(true)).await.0.unwrap();
    let connection = Arc::downgrade(&reconnecting.get().await.unwrap());
    reconnecting.close().await;
    assert!(connection.upgrade().is_none());
    assert_matches!(reconnecting.get().await, Err(ReconnectError::Closed));
}

#[tokio::test(start_paused = true)]
async fn panic_while_connecting_fails_get_instead_of_hanging() {
    let reconnecting =
        connect(
            Redial::new(),
            |attempt| if attempt == 1 { succeed_if(true) } else { std::panic::resume_unwind(Box::new(())) },
        )
        .await
        .0
        .unwrap();
    disconnect(&reconnecting).await;
    assert_matches!(reconnecting.get().await, Err(ReconnectError::Closed));
}
