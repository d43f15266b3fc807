//! The delay between two attempts.

use std::mem::ManuallyDrop;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::Call;
use super::failed::{Failed, Undecided};
use crate::core::failure::Reason;
use crate::core::{scope, timer};

/// The timer is boxed in the call's `History`, so that the enclosing future stores only pointers.
pub struct Wait<R, E> {
    call: Call,
    into_result: fn(E) -> R,
}

impl<R, E> Wait<R, E> {
    pub(super) fn new(mut call: Call, wait: Duration, into_result: fn(E) -> R) -> Self {
        call.history().delay = Some(if scope::current_mode().without_waits { Duration::ZERO } else { wait });
        Self { call, into_result }
    }

    /// Waits on this thread, with no runtime.
    pub fn block(self) -> <Self as Future>::Output {
        timer::block_on(self)
    }
}

/// Returns `Break` to make the next attempt, or `Continue` if the call was cancelled and must give up.
impl<R, E> Future for Wait<R, E> {
    type Output = ControlFlow<Call, Undecided<R, E>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let is_cancelled = ready!(self.call.poll_delay(cx));
        let (call, into_result) = (self.call.take(), self.into_result);
        Poll::Ready(if is_cancelled {
            Continue(ManuallyDrop::new(Failed { call, error: None, into_result }))
        } else {
            Break(call)
        })
    }
}

impl Call {
    #[cold]
    fn poll_delay(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let history = self.history();
        if let Some(delay) = history.delay.take() {
            history.timer = (!delay.is_zero()).then(|| Box::pin(timer::sleep(delay)));
            // A zero delay must still yield to other tasks.
            if delay.is_zero() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        if history.drain.take_if(|drain| drain.as_mut().poll(cx).is_ready()).is_some() {
            // Without a stored error, one last attempt produces the error to return.
            history.cancellation = history.last_error.is_some().then_some(Reason::Shutdown);
            history.timer = None;
            history.waiter.cancel();
        }
        if let Some(timer) = &mut history.timer {
            ready!(timer.as_mut().poll(cx));
        }
        history.timer = None;
        ready!(history.waiter.poll_ready(cx));
        history.drain = None;
        Poll::Ready(history.cancellation.is_some())
    }
}
