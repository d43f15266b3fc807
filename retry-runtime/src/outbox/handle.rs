//! The outbox's handle, and `enqueue`.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::connection::DedicatedConnection;
use super::inspection::{self, DeadLetter, Statistics};
use super::message::{Message, MessageId, get_call_site};
use super::options::OutboxOptions;
use super::payload::{encode_payload, encode_trace_context};
use super::schedule::Schedule;
use super::store::Store;
use super::worker::Worker;
use crate::call::report;
use crate::connection::error::ConnectionError;
use crate::connection::pool_handle::PoolHandle;
use crate::connection::transaction_handle::TransactionHandle;
use crate::core::event::Event;
use crate::core::marked::Marked;
use crate::core::verdict::Verdict;
use crate::core::{lock, scope};
use crate::dialects::table::{Id, Script};
use crate::driver::{BoxFuture, FromIo, Pool, Sql};
use crate::table::error::{OutboxError, TableError};
use crate::transaction::hooks::{after_commit, is_collecting_hooks};

/// When a worker first looks for a message of a transaction whose commit this crate cannot observe.
const EXPECTED_COMMIT_DELAY: Duration = Duration::from_millis(20);

/// A table of messages. Each commits with the transaction that enqueued it, and a [`Worker`] then delivers it at least
/// once. The [module](crate::outbox) has an example.
///
/// Clones are cheap. A commit wakes the workers of all clones at once, and any other worker polls each second.
#[doc(alias("job queue", "background job"))]
pub struct Outbox<P> {
    shared: Arc<Shared>,
    pool_type: PhantomData<fn() -> P>,
}

struct Shared {
    store: Arc<Store>,
    insert: String,
    capture_trace_context: fn() -> Option<String>,
    /// The schedules of this process's running workers.
    schedules: Arc<Mutex<Vec<Weak<Schedule>>>>,
}

impl<P: PoolHandle> Outbox<P> {
    /// Opens the table `retry_outbox`, and creates it if it is missing. [`OutboxOptions`] changes the name.
    ///
    /// # Errors
    ///
    /// Fails if the server is unreachable, if the table cannot be created or has an unknown version, or if the role
    /// lacks a privilege on it. It does not retry.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe. The table may have been created.
    pub async fn open(pool: P) -> Result<Self, OutboxError> {
        OutboxOptions::new().open(pool).await
    }

    /// Inserts `message` in the transaction `tx`, which need not be one that this crate began.
    ///
    /// # Errors
    ///
    /// Returns the driver's error. It is permanent if the message is over 1 MiB as JSON, if it would not be read back
    /// as an equal value, or if `tx` is a connection with no open transaction.
    ///
    /// # Cancel safety
    ///
    /// The message may have been inserted, so `tx` should be rolled back.
    pub fn enqueue<'a, M: Message>(
        &'a self,
        tx: impl TransactionHandle<<P::Pool as Pool>::Connection> + 'a,
        message: &M,
    ) -> BoxFuture<'a, Result<MessageId, ConnectionError<P::Pool>>> {
        let (shared, name, payload) = (&*self.shared, get_call_site::<M>().function, encode_payload(message));
        let refuse = |reason| FromIo::from_io(std::io::Error::other(Marked::new(Verdict::PERMANENT, reason)));
        Box::pin(async move {
            let (payload, id, start_time) = (payload.map_err(refuse)?, Id::generate(), Instant::now());
            let trace_context = encode_trace_context((shared.capture_trace_context)());
            let parameters = [&id.to_string(), name, &payload, &trace_context];
            let insert = tx.send(Sql::with_parameters(&shared.insert, &parameters).cacheable(true));
            let insert =
                insert.ok_or_else(|| refuse("`enqueue` needs a transaction, and the connection has none open"))?;
            // A repeat would have another ID, so no handler could tell that it is one.
            scope::record_transactional_write("Outbox::enqueue");
            insert.await?;
            report::emit_event(Event::MessageEnqueued { name, id: &id });
            shared.announce_message(name, id, start_time);
            Ok(MessageId(id))
        })
    }
}

impl<P> Outbox<P> {
    pub(super) fn new(store: Arc<Store>, capture_trace_context: fn() -> Option<String>) -> Self {
        let (insert, schedules) = (store.table.build_insert(), Arc::default());
        Self { shared: Arc::new(Shared { store, insert, capture_trace_context, schedules }), pool_type: PhantomData }
    }

    /// Creates a worker with no handlers.
    pub fn worker(&self) -> Worker {
        Worker::new(Arc::clone(&self.shared.store), Arc::clone(&self.shared.schedules))
    }

    /// Counts the waiting messages and the dead letters, which reads the whole table.
    ///
    /// # Errors
    ///
    /// Fails if the query does. It does not retry.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn get_statistics(&self) -> Result<Statistics, OutboxError> {
        let statistics = inspection::query_statistics(&self.shared.store, &self.create_connection()).await;
        statistics.map_err(|error| OutboxError::from_statement_error(error, "count its messages"))
    }

    /// Returns up to `limit` dead letters, oldest first.
    ///
    /// # Errors
    ///
    /// Fails if the query does. It does not retry.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn list_dead_letters(&self, limit: u32) -> Result<Vec<DeadLetter>, OutboxError> {
        let dead_letters = inspection::query_dead_letters(&self.shared.store, &self.create_connection(), limit).await;
        dead_letters.map_err(|error| OutboxError::from_statement_error(error, "list its dead letters"))
    }

    /// Makes a dead letter due, with the same ID and all of its retries. Returns `false` if `id` is not a dead letter.
    ///
    /// A ledger may have pruned that ID by now, so first check that no earlier attempt took effect.
    ///
    /// # Errors
    ///
    /// Fails if the statement does, and it may then have been applied. It does not retry.
    ///
    /// # Cancel safety
    ///
    /// The statement may have been applied.
    pub async fn retry_dead_letter(&self, id: MessageId) -> Result<bool, OutboxError> {
        self.change_row(self.shared.store.table.build_dead_letter_retry(id.0), "retry a dead letter").await
    }

    /// Deletes a dead letter. Returns `false` if `id` is not one.
    ///
    /// # Errors
    ///
    /// Fails if the statement does, and it may then have been applied. It does not retry.
    ///
    /// # Cancel safety
    ///
    /// The statement may have been applied.
    pub async fn delete_dead_letter(&self, id: MessageId) -> Result<bool, OutboxError> {
        self.change_row(self.shared.store.table.build_dead_letter_delete(id.0), "delete a dead letter").await
    }

    fn create_connection(&self) -> DedicatedConnection {
        DedicatedConnection::new(&self.shared.store)
    }

    async fn change_row(&self, script: Script, operation: &str) -> Result<bool, OutboxError> {
        let rows = self.create_connection().run(&script).await;
        Ok(rows.map_err(|error| OutboxError::from_statement_error(error, operation))? == ["1"])
    }
}

impl Shared {
    /// Wakes this process's workers for `name` after the commit. They still claim the row, since a savepoint's
    /// rollback may have removed it.
    fn announce_message(&self, name: &str, id: Id, start_time: Instant) {
        let schedules: Vec<_> = lock(&self.schedules).iter().filter_map(Weak::upgrade).collect();
        for schedule in schedules {
            let Some(name_index) = schedule.find_name(name) else { continue };
            schedule.open_span(id);
            if is_collecting_hooks() {
                after_commit(async move { schedule.wake(name_index, start_time, Duration::ZERO) });
            } else {
                schedule.wake(name_index, start_time, EXPECTED_COMMIT_DELAY);
            }
        }
    }
}

impl<P> Clone for Outbox<P> {
    fn clone(&self) -> Self {
        Self { shared: Arc::clone(&self.shared), pool_type: PhantomData }
    }
}

impl<P> fmt::Debug for Outbox<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("table", &self.shared.store.table.name).finish_non_exhaustive()
    }
}
