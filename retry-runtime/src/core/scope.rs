//! Thread-local state through which nested calls communicate while they are polled.
//!
//! Writes and give-ups propagate to enclosing calls. Each record has a sequence number, and an attempt reads the
//! counter before each poll, so it sees its own nested calls' records and none from other futures in the same task. The
//! [`Mode`] propagates to nested calls, and is set for one poll at a time.

use std::cell::Cell;
use std::mem::DropGuard;
use std::pin::Pin;
use std::task::{Context, Poll};

use super::verdict::Verdict;

thread_local! {
    static SEQUENCE_NUMBER: Cell<SequenceNumber> = const { Cell::new(SequenceNumber(0)) };
    static LAST_WRITE: Cell<Option<(SequenceNumber, &'static str)>> = const { Cell::new(None) };
    static LAST_GIVE_UP: Cell<Option<(SequenceNumber, GiveUp)>> = const { Cell::new(None) };
    static MODE: Cell<Mode> = const { Cell::new(Mode { in_transaction: false, isolation_rank: 0, savepoint_depth: 0, replayed: false, without_waits: false, commit: SimulatedCommit::Known, injected_failures: None }) };
}

/// Orders the writes and give-ups that are recorded on this thread.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct SequenceNumber(u64);

impl SequenceNumber {
    #[inline]
    pub(crate) fn current() -> Self {
        SEQUENCE_NUMBER.get()
    }

    fn next() -> Self {
        SEQUENCE_NUMBER.update(|current| Self(current.0 + 1));
        SEQUENCE_NUMBER.get()
    }

    pub(crate) fn write_since(self) -> Option<&'static str> {
        self.filter_newer(LAST_WRITE.get())
    }

    pub(crate) fn give_up_since(self) -> Option<GiveUp> {
        self.filter_newer(LAST_GIVE_UP.get())
    }

    fn filter_newer<T>(self, record: Option<(Self, T)>) -> Option<T> {
        record.filter(|(number, _)| *number > self).map(|(_, record)| record)
    }
}

/// Describes a call that gave up, so that an enclosing call can count its retries.
#[derive(Clone, Copy)]
pub(crate) struct GiveUp {
    pub(crate) retries: u32,
    pub(crate) verdict: Verdict,
    /// Whether the call waited for the server until its deadline.
    pub(crate) wait_timed_out: bool,
}

/// Records a non-idempotent write, which prevents a retry of every attempt that is being polled.
pub fn record_write(name: &'static str) {
    LAST_WRITE.set(Some((SequenceNumber::next(), name)));
}

/// Calls [`record_write`], except inside a transaction, where a rollback undoes the write.
pub fn record_transactional_write(name: &'static str) {
    if !current_mode().in_transaction {
        record_write(name);
    }
}

pub(crate) fn record_give_up(give_up: GiveUp) {
    LAST_GIVE_UP.set(Some((SequenceNumber::next(), give_up)));
}

/// Settings that a future inherits from the futures that enclose it.
#[derive(Clone, Copy)]
pub(crate) struct Mode {
    pub(crate) in_transaction: bool,
    /// Of the isolation level that the enclosing transaction declared.
    pub(crate) isolation_rank: u8,
    pub(crate) savepoint_depth: u32,
    pub(crate) replayed: bool,
    pub(crate) without_waits: bool,
    pub(crate) commit: SimulatedCommit,
    /// How many attempts of each call fail without running, and with which verdict.
    pub(crate) injected_failures: Option<(u32, Verdict)>,
}

/// The COMMIT outcome that a test simulates.
#[derive(Clone, Copy, PartialEq)]
#[allow(dead_code, reason = "only `testing` constructs the faults")]
pub(crate) enum SimulatedCommit {
    Known,
    UnknownAndApplied,
    UnknownAndLost,
    ReplyLost,
    RequestLost,
}

pub(crate) fn current_mode() -> Mode {
    MODE.get()
}

/// Whether `testing::replayed` applies. It does not inside a transaction, which is replayed as a whole.
#[inline]
pub(crate) fn is_replaying() -> bool {
    cfg!(feature = "testing") && current_mode().replayed && !current_mode().in_transaction
}

/// Limits the retried functions inside a transaction's `body` to one attempt.
pub(crate) fn enter_transaction<F: Future>(body: F, isolation_rank: u8) -> impl Future<Output = F::Output> {
    WithMode::new(body, move |mode: &mut Mode| {
        *mode = Mode { in_transaction: true, isolation_rank, savepoint_depth: 0, ..*mode }
    })
}

pin_project_lite::pin_project! {
    /// Applies `change` to the [`Mode`] during each poll of `future`.
    pub(crate) struct WithMode<F, C> {
        #[pin]
        future: F,
        change: C,
    }
}

impl<F, C: Fn(&mut Mode)> WithMode<F, C> {
    pub(crate) fn new(future: F, change: C) -> Self {
        Self { future, change }
    }
}

impl<F: Future, C: Fn(&mut Mode)> Future for WithMode<F, C> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let mut mode = MODE.get();
        (this.change)(&mut mode);
        // Restored on drop, so that a panic does not leak the mode to the next task.
        let _guard = DropGuard::new(MODE.replace(mode), |previous| MODE.set(previous));
        this.future.poll(cx)
    }
}
