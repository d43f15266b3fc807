//! The transactional outbox.

mod adapters;
mod delivery;
mod faults;
mod observing;
mod opening;
mod processes;
mod scaling;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use retry_runtime::bounds::PoolHandle;
use retry_runtime::outbox::Worker;
use retry_runtime::{Delivery, Message, MessageId, Outbox};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::support::{ms, wait_until};

/// A text that only the poll contains.
const POLL: &str = "LIMIT 1), -1)";

/// For tests that wait for a lease to expire. A shorter one could expire on a loaded machine.
const SHORT_LEASE: Duration = ms(2000);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Note(String);

impl Message for Note {
    const NAME: &'static str = "note";
}

/// Its name differs from `Note`'s only in case.
#[derive(Serialize, Deserialize)]
struct OtherNote(u32);

impl Message for OtherNote {
    const NAME: &'static str = "Note";
}

/// An outbox together with its pool.
struct Fixture<P> {
    outbox: Outbox<P>,
    pool: P,
}

impl<P: Producer> Fixture<P> {
    async fn open(pool: P) -> Self {
        Self { outbox: Outbox::open(pool.clone()).await.unwrap(), pool }
    }
}

impl<P> std::ops::Deref for Fixture<P> {
    type Target = Outbox<P>;

    fn deref(&self) -> &Outbox<P> {
        &self.outbox
    }
}

trait Producer: PoolHandle + Clone + Send + Sync + 'static {
    /// Enqueues `texts` in one transaction. A text that starts with `!` is enqueued in a savepoint that is rolled back,
    /// and the text `fail` rolls back the transaction.
    fn produce<'a>(outbox: &'a Fixture<Self>, texts: &'a [&str]) -> BoxFuture<'a, anyhow::Result<Vec<MessageId>>>;
}

async fn enqueue_many<P: Producer>(outbox: &Fixture<P>, count: usize) -> Vec<String> {
    let texts: Vec<_> = (0..count).map(|index| format!("{index:04}")).collect();
    P::produce(outbox, &texts.iter().map(String::as_str).collect::<Vec<_>>()).await.unwrap();
    texts
}

/// Returns the numbers of waiting messages and of dead letters.
async fn count_rows<P>(outbox: &Outbox<P>) -> (u64, u64) {
    let statistics = outbox.get_statistics().await.unwrap();
    (statistics.depth, statistics.dead_letter_count)
}

/// Records each call of a handler.
#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<Vec<(String, Delivery)>>>);

impl Inbox {
    fn create_worker<P>(&self, outbox: &Outbox<P>) -> Worker {
        self.create_worker_with(outbox, |_, _| async { Ok::<_, Infallible>(()) })
    }

    /// The handler records the call, and then runs `handler`.
    fn create_worker_with<
        P,
        E: std::error::Error + Send + 'static,
        F: Future<Output = Result<(), E>> + Send + 'static,
    >(
        &self,
        outbox: &Outbox<P>,
        handler: impl Fn(String, Delivery) -> F + Send + Sync + 'static,
    ) -> Worker {
        let inbox = self.clone();
        outbox.worker().handle(move |Note(text), delivery: Delivery| {
            inbox.0.lock().unwrap().push((text.clone(), delivery.clone()));
            handler(text, delivery)
        })
    }

    /// Returns the texts in sorted order.
    fn list_texts(&self) -> Vec<String> {
        let mut texts: Vec<_> = self.0.lock().unwrap().iter().map(|(text, _)| text.clone()).collect();
        texts.sort();
        texts
    }

    fn list_attempts(&self) -> Vec<(MessageId, u32)> {
        self.0.lock().unwrap().iter().map(|(_, delivery)| (delivery.id, delivery.attempt)).collect()
    }

    fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    async fn wait_for(&self, count: usize) {
        wait_until(&format!("{count} deliveries"), async || self.count() >= count).await;
    }
}

struct RunningWorker {
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl RunningWorker {
    fn spawn(worker: Worker) -> Self {
        let (shutdown, receiver) = oneshot::channel();
        Self { shutdown, task: tokio::spawn(worker.run(receiver)) }
    }

    /// Starts the shutdown at once, and returns a future for its end.
    fn stop(self) -> impl Future<Output = ()> {
        self.shutdown.send(()).expect("the worker has exited by itself");
        async { self.task.await.unwrap() }
    }

    /// Drops the worker's future, which leaves its leases as a crash would.
    async fn abort(self) {
        self.task.abort();
        assert!(self.task.await.unwrap_err().is_cancelled());
    }
}
