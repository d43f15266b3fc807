//! The leases that a worker holds, and the batches that end them.

use std::collections::HashSet;
use std::mem;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::sleep;

use super::connection::DedicatedConnection;
use super::schedule::Schedule;
use crate::core::lock;
use crate::dialects::outbox::{Lease, OutboxTable};

/// The most rows in one statement.
pub(super) const BATCH_SIZE: usize = 500;

/// How long a batch collects leases, so that it does not cost a commit for each message.
const BATCH_DELAY: Duration = Duration::from_millis(5);

pub(super) struct Leases {
    state: Mutex<State>,
    queued: Notify,
    /// Is notified when a lease ends.
    schedule: Arc<Schedule>,
}

#[derive(Default)]
struct State {
    /// Includes the two queues.
    held: HashSet<Lease>,
    to_delete: Vec<Lease>,
    to_release: Vec<Lease>,
}

impl Leases {
    pub(super) fn new(schedule: Arc<Schedule>) -> Self {
        Self { state: Mutex::default(), queued: Notify::new(), schedule }
    }

    pub(super) fn count(&self) -> usize {
        lock(&self.state).held.len()
    }

    pub(super) fn list(&self) -> Vec<Lease> {
        lock(&self.state).held.iter().copied().collect()
    }

    pub(super) fn insert(&self, lease: Lease) {
        lock(&self.state).held.insert(lease);
    }

    /// Stops renewing `leases`.
    pub(super) fn remove(&self, leases: &[Lease]) {
        let mut state = lock(&self.state);
        leases.iter().for_each(|lease| _ = state.held.remove(lease));
        drop(state);
        self.schedule.changed.notify_one();
    }

    pub(super) fn queue_delete(&self, lease: Lease) {
        lock(&self.state).to_delete.push(lease);
        self.queued.notify_one();
    }

    pub(super) fn queue_release(&self, lease: Lease) {
        lock(&self.state).to_release.push(lease);
        self.queued.notify_one();
    }

    /// Writes the queued deletes and releases.
    pub(super) async fn write_batches(&self, table: &OutboxTable, connection: &DedicatedConnection) -> ! {
        loop {
            self.queued.notified().await;
            if lock(&self.state).to_delete.len() < BATCH_SIZE {
                sleep(BATCH_DELAY).await;
            }
            let (to_delete, to_release) = {
                let mut state = lock(&self.state);
                (mem::take(&mut state.to_delete), mem::take(&mut state.to_release))
            };
            let deletes = to_delete.chunks(BATCH_SIZE).map(|leases| (leases, table.build_delete(leases)));
            let releases = to_release.chunks(BATCH_SIZE).map(|leases| (leases, table.build_release(leases)));
            for (leases, script) in deletes.chain(releases).collect::<Vec<_>>() {
                connection.run_with_retries(&[script]).await;
                self.remove(leases);
            }
        }
    }
}
