//! Reads the table's statistics and its dead letters.

use std::fmt;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::connection::DedicatedConnection;
use super::message::MessageId;
use super::store::{Store, create_row_error};
use crate::call::report;
use crate::core::event::Event;
use crate::dialects::outbox::parse_micros;
use crate::dialects::session::StatementError;
use crate::dialects::table::Id;

const STATISTICS_INTERVAL: Duration = Duration::from_secs(30);

/// The state of an outbox's whole table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// The number of messages that are waiting, running or awaiting a retry.
    pub depth: u64,
    /// The time since the oldest of those was enqueued, or zero.
    pub oldest_age: Duration,
    /// The number of dead letters.
    pub dead_letter_count: u64,
}

/// A message that workers have given up on. It is kept until it is retried or deleted.
#[derive(Clone)]
#[non_exhaustive]
pub struct DeadLetter {
    /// The message's ID.
    pub id: MessageId,
    /// Its [`Message::NAME`](crate::Message::NAME).
    pub name: String,
    /// When it was enqueued, by the server's clock.
    pub created_at: SystemTime,
    /// The number of attempts that failed or whose lease expired.
    pub attempt_count: u32,
    /// The first 1,000 characters of the last error, with those outside printable ASCII escaped.
    pub error: String,
    /// The message as JSON.
    pub payload: String,
}

/// Omits the payload, and the error, which may quote it.
impl fmt::Debug for DeadLetter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeadLetter")
            .field("id", &self.id)
            .field("name", &self.name)
            .field("created_at", &self.created_at)
            .field("attempt_count", &self.attempt_count)
            .finish_non_exhaustive()
    }
}

pub(super) async fn query_statistics(
    store: &Store,
    connection: &DedicatedConnection,
) -> Result<Statistics, StatementError> {
    let parse_row = |row: String| {
        let mut fields = row.lines();
        Some(Statistics {
            depth: fields.next()?.parse().ok()?,
            oldest_age: parse_micros(fields.next()?)?,
            dead_letter_count: fields.next()?.parse().ok()?,
        })
    };
    connection.run(&store.table.build_statistics()).await?.pop().and_then(parse_row).ok_or_else(create_row_error)
}

pub(super) async fn query_dead_letters(
    store: &Store,
    connection: &DedicatedConnection,
    limit: u32,
) -> Result<Vec<DeadLetter>, StatementError> {
    let parse_row = |row: &String| {
        let mut fields = row.splitn(6, '\n');
        Some(DeadLetter {
            id: MessageId(Id::parse(fields.next()?)?),
            name: fields.next()?.to_owned(),
            created_at: SystemTime::UNIX_EPOCH + parse_micros(fields.next()?)?,
            attempt_count: fields.next()?.parse().ok()?,
            error: fields.next()?.to_owned(),
            payload: fields.next()?.to_owned(),
        })
    };
    let rows = connection.run(&store.table.build_dead_letter_query(limit)).await?;
    rows.iter().map(|row| parse_row(row).ok_or_else(create_row_error)).collect()
}

/// Reports the statistics periodically, and less often if that would take over 2 % of the time.
pub(super) async fn report_statistics(store: &Store, connection: &DedicatedConnection) -> ! {
    loop {
        let start_time = Instant::now();
        let cost = match query_statistics(store, connection).await {
            Ok(Statistics { depth, oldest_age, dead_letter_count }) => {
                report::emit_event(Event::OutboxMeasured {
                    table: &store.table.name,
                    depth,
                    oldest_age,
                    dead_letter_count,
                });
                start_time.elapsed()
            }
            Err(error) => {
                store.report_failure(&error);
                Duration::ZERO
            }
        };
        sleep((cost * 50).clamp(STATISTICS_INTERVAL, STATISTICS_INTERVAL * 10)).await;
    }
}
