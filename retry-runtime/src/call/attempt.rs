//! Runs one attempt, and collects the writes and give-ups that its nested calls record.

use std::mem::{self, ManuallyDrop};
use std::pin::Pin;
use std::task::{Context, Poll};

use super::error_types::Fallible;
use super::{AttemptResult, Call};
use crate::core::scope::{self, SequenceNumber};

pin_project_lite::pin_project! {
    pub struct Attempt<F> {
        #[pin]
        future: F,
        call: Call,
    }
}

impl Call {
    #[inline]
    pub fn attempt<F: Future>(self, future: F) -> Attempt<F> {
        Attempt { future, call: self }
    }

    /// Like one poll of an [`Attempt`]. Sharing the code would add instructions to both.
    #[inline]
    pub fn attempt_blocking<R: Fallible>(mut self, attempt: impl FnOnce() -> R) -> AttemptResult<R> {
        let before = SequenceNumber::current();
        let result = ManuallyDrop::new(attempt());
        if !result.is_ok() {
            return self.with_records(before, true).end_attempt(Some(ManuallyDrop::into_inner(result)));
        }
        let is_replayed = self.should_replay_since(before);
        self.end_attempt((!is_replayed).then_some(ManuallyDrop::into_inner(result)))
    }

    /// A success is never retried, so its writes matter only to `testing::replayed`.
    #[inline]
    fn should_replay_since(&mut self, since: SequenceNumber) -> bool {
        scope::is_replaying() && {
            self.collect_records(since, false);
            self.should_replay()
        }
    }

    /// Runs `operation` as part of the current attempt, and records any write that it executes.
    #[inline]
    pub(crate) fn track_writes<T>(&mut self, operation: impl FnOnce() -> T) -> T {
        let before = SequenceNumber::current();
        let output = operation();
        self.collect_records(before, false);
        output
    }

    #[inline]
    fn collect_records(&mut self, since: SequenceNumber, has_failed: bool) {
        if SequenceNumber::current() != since {
            *self = self.take().with_records(since, has_failed);
        }
    }

    /// Takes `self` by value, so that the success path need not keep the call's address in a register.
    #[cold]
    fn with_records(mut self, since: SequenceNumber, has_failed: bool) -> Self {
        if let Some(name) = since.write_since() {
            self.context().write_name.get_or_insert(name);
        }
        // A nested give-up counts only if the attempt failed in the same poll. Otherwise the body handled it.
        if has_failed && let Some(give_up) = since.give_up_since() {
            self.history().attempt.nested = Some(give_up);
        }
        self
    }

    /// Whether `testing::replayed` requires this successful attempt to run again.
    #[inline]
    pub(crate) fn should_replay(&mut self) -> bool {
        scope::is_replaying() && self.write_name().is_none() && !mem::replace(&mut self.history().replayed, true)
    }
}

impl<F> Attempt<F> {
    pub(super) fn call(self: Pin<&mut Self>) -> &mut Call {
        self.project().call
    }
}

impl<F: Future<Output: Fallible>> Future for Attempt<F> {
    type Output = AttemptResult<F::Output>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let before = SequenceNumber::current();
        match this.future.poll(cx) {
            Poll::Ready(ok) if ok.is_ok() => {
                let is_replayed = this.call.should_replay_since(before);
                Poll::Ready(this.call.take().end_attempt((!is_replayed).then_some(ok)))
            }
            Poll::Ready(error) => {
                // `with_records` cannot panic. `ManuallyDrop` avoids a copy of the result for the unwind path.
                let error = ManuallyDrop::new(error);
                let call = this.call.take().with_records(before, true);
                Poll::Ready(call.end_attempt(Some(ManuallyDrop::into_inner(error))))
            }
            Poll::Pending => {
                this.call.collect_records(before, false);
                Poll::Pending
            }
        }
    }
}
