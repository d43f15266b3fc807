//! Detects that a request may have been redirected.
//!
//! A server can apply a POST and redirect to a page that refuses the connection. reqwest then returns the same error,
//! with the same URL, as if the POST had never been sent. The one observable difference is that its future yields at
//! each redirect: it calls `wake_by_ref` and returns `Pending`. Any other yield also counts as a redirect, which can only
//! prevent a retry.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use tokio::task::coop::unconstrained;

thread_local! {
    /// Thread-local, because a wake from another thread during a poll is not a yield.
    static YIELD_COUNT: Cell<u64> = const { Cell::new(0) };
}

struct CountingWaker(Waker);

impl Wake for CountingWaker {
    /// A channel consumes the waker that it stored, as when the pool hands over a connection. That is not a yield.
    fn wake(self: Arc<Self>) {
        self.0.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        YIELD_COUNT.update(|count| count + 1);
        self.0.wake_by_ref();
    }
}

/// Watches the polls of one attempt.
#[derive(Default)]
pub(super) struct RedirectDetector {
    waker: Option<Arc<CountingWaker>>,
    pub(super) may_be_redirected: bool,
}

impl RedirectDetector {
    pub(super) fn poll<F: Future>(&mut self, future: Pin<&mut F>, cx: &Context<'_>) -> Poll<F::Output> {
        self.waker.take_if(|waker| !waker.0.will_wake(cx.waker()));
        let waker = self.waker.get_or_insert_with(|| Arc::new(CountingWaker(cx.waker().clone())));
        let yield_count = YIELD_COUNT.get();
        // tokio's cooperative yield would look like a redirect.
        let poll = pin!(unconstrained(future)).poll(&mut Context::from_waker(&Arc::clone(waker).into()));
        self.may_be_redirected |= poll.is_pending() && YIELD_COUNT.get() != yield_count;
        poll
    }
}
