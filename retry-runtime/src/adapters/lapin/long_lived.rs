use std::error::Error;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use lapin::{ConnectionState, ErrorKind, Event};
use tokio::time::timeout;

use crate::driver::long_lived::Connection;

/// Keep lapin's automatic recovery disabled: it reports neither the disconnection nor why recovery failed.
impl Connection for lapin::Connection {
    async fn lost(&self) -> Box<dyn Error + Send + Sync> {
        // lapin emits no event for a disconnection before the subscription, or for an explicit `close`.
        const POLL_INTERVAL: Duration = Duration::from_millis(500);

        let mut events = pin!(self.events_listener());
        loop {
            match timeout(POLL_INTERVAL, events.next()).await {
                // Channel errors are delivered as the same event.
                Ok(Some(Event::Error(error))) if !self.is_open() => return error.into(),
                Ok(Some(_)) => {}
                Err(_) if self.is_open() => {}
                Ok(None) | Err(_) => {
                    return lapin::Error::from(ErrorKind::InvalidConnectionState(ConnectionState::Closed)).into();
                }
            }
        }
    }

    fn is_open(&self) -> bool {
        self.status().connected()
    }

    async fn close(&self) {
        // An error means that the connection is already closed.
        let _ = lapin::Connection::close(self, 200, "OK".into()).await;
    }
}
