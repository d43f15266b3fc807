//! A worker's options, and its start and shutdown.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::delivery::{Context, Settings};
use super::dispatcher::Dispatcher;
use super::handler::Handler;
use super::inspection::report_statistics;
use super::message::{Delivery, Message};
use super::schedule::Schedule;
use super::store::Store;
use crate::call::error_types::AsDyn;
use crate::core::classify::Classifier;
use crate::core::combinators::race;
use crate::core::lock;
use crate::core::policy::Policy;

/// How long a shutdown waits for the database after the last handler has finished.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// Delivers an [`Outbox`](crate::Outbox)'s messages to their handlers, at least once and in no fixed order.
///
/// Any number of workers may share a table. Except on SQLite, each opens two connections outside the pool.
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    store: Arc<Store>,
    schedules: Arc<Mutex<Vec<Weak<Schedule>>>>,
    settings: Settings,
}

impl Worker {
    /// Up to 30 retries in 12 hours, with delays from 1 s to 30 minutes, and a timeout of 10 minutes. A ledger with the
    /// default retention therefore still has a message's key at its last attempt.
    pub const DEFAULT_POLICY: Policy = Policy::new()
        .max(30)
        .base(Duration::from_secs(1))
        .cap(Duration::from_mins(30))
        .deadline(Duration::from_hours(12))
        .timeout(Duration::from_mins(10));

    pub(super) fn new(store: Arc<Store>, schedules: Arc<Mutex<Vec<Weak<Schedule>>>>) -> Self {
        let (policy, lease_duration) = (Self::DEFAULT_POLICY, Duration::from_secs(10));
        let settings = Settings { handlers: Vec::new(), policy, classifier: None, concurrency: 8, lease_duration };
        Self { store, schedules, settings }
    }

    /// Adds the handler for messages of type `M`. The worker leaves messages of any other name in the table.
    ///
    /// An error, a panic and a payload that does not decode are retried. An error whose verdict is `PERMANENT` or
    /// `USER` makes a dead letter, as does the last retry. A [`Marked`](crate::Marked) gives an error its verdict.
    ///
    /// # Panics
    ///
    /// Panics if the worker already has a handler for `M::NAME`.
    #[track_caller]
    pub fn handle<M: Message, E: AsDyn<Via> + Send, Via, F: Future<Output = Result<(), E>> + Send + 'static>(
        mut self,
        handler: impl Fn(M, Delivery) -> F + Send + Sync + 'static,
    ) -> Self {
        let is_new = self.settings.handlers.iter().all(|handler| handler.site.function != M::NAME);
        assert!(is_new, "the worker already has a handler for the message name `{}`", M::NAME);
        self.settings.handlers.push(Handler::new(handler));
        self
    }

    /// Replaces [`DEFAULT_POLICY`](Self::DEFAULT_POLICY). The deadline counts from a message's first attempt. A budget,
    /// a `Health` and a `Shutdown` are ignored, since the table holds a retry at no cost.
    pub fn policy(mut self, policy: Policy) -> Self {
        self.settings.policy = policy;
        self
    }

    /// Classifies the handlers' errors, so that a permanent one makes a dead letter at once.
    pub fn classify(mut self, classifier: impl Classifier + Send + Sync + 'static) -> Self {
        self.settings.classifier = Some(Box::new(classifier));
        self
    }

    /// Sets how many handlers run at once, from 1 to 100,000. The default is 8. Handlers that use the producers'
    /// pool should not be able to occupy all of it.
    pub fn concurrency(mut self, handler_count: usize) -> Self {
        self.settings.concurrency = handler_count.clamp(1, 100_000);
        self
    }

    /// Sets how long a dead worker's messages stay hidden from others, from 100 ms to an hour. The default is 10 s. A
    /// lease is renewed while its handler runs.
    pub fn lease(mut self, duration: Duration) -> Self {
        self.settings.lease_duration = duration.clamp(Duration::from_millis(100), Duration::from_hours(1));
        self
    }

    /// Delivers messages until `shutdown` completes. It then lets the running handlers finish, and releases its other
    /// messages. If the database is down at that point, it waits 5 s for it.
    ///
    /// It waits out any other failure of the database, and logs a warning for each failed statement.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future cancels the running handlers. As after a crash, their messages are delivered again once the
    /// leases expire.
    pub async fn run(self, shutdown: impl Future) {
        let context = self.start();
        let stop = async {
            shutdown.await;
            let _ = context.stop.set(());
            context.schedule.changed.notify_one();
            let mut deadline = Instant::now() + FLUSH_TIMEOUT;
            while Instant::now() < deadline {
                sleep(FLUSH_TIMEOUT / 50).await;
                if context.running_count.load(Relaxed) > 0 {
                    deadline = Instant::now() + FLUSH_TIMEOUT;
                }
            }
        };
        // `stop` is polled first, so that a `shutdown` that has already completed starts no handler.
        let _ = race(stop, race(dispatch(&context, false), report_statistics(&context.store, &context.writer))).await;
    }

    /// Delivers messages until none with a handler is running, due, or due within 500 ms. It is meant for tests.
    ///
    /// # Cancel safety
    ///
    /// As for [`run`](Self::run).
    pub async fn run_until_idle(self) {
        dispatch(&self.start(), true).await;
    }

    fn start(self) -> Arc<Context> {
        let context = Arc::new(Context::new(self.store, self.settings));
        let mut schedules = lock(&self.schedules);
        schedules.retain(|schedule| schedule.strong_count() > 0);
        schedules.push(Arc::downgrade(&context.schedule));
        context
    }
}

async fn dispatch(context: &Arc<Context>, until_idle: bool) {
    let write_batches = context.leases.write_batches(&context.store.table, &context.writer);
    let Ok(()) = race(Box::pin(Dispatcher::new(Arc::clone(context)).run(until_idle)), Box::pin(write_batches)).await;
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.settings.handlers.iter().map(|handler| handler.site.function).collect();
        f.debug_struct("Worker").field("handlers", &names).finish_non_exhaustive()
    }
}
