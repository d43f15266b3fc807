//! Cancels an attempt that exceeds the policy's timeout.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::attempt::Attempt;
use super::error_types::Fallible;
use super::rules::ConnectionLossPredicate;
use super::{AttemptResult, Call, History, report};
use crate::core::create_timeout_error;
use crate::core::decision::decide;
use crate::core::event::Event;
use crate::core::failure::{CallSite, Reason};
use crate::core::policy::Policy;
use crate::core::timer::sleep;
use crate::core::verdict::Verdict;

/// How one function handles a timeout. Implementations are zero-sized, so they add nothing to the future.
pub trait OnTimeout<R> {
    /// Returns the timeout as the function's result, or `None` if its error type cannot represent one.
    fn result(&self) -> Option<R>;

    fn is_lost(&self) -> ConnectionLossPredicate;

    fn site(&self) -> &'static CallSite;
}

impl<R, Create, Describe> OnTimeout<R> for (Create, Describe)
where
    Create: Fn() -> Option<R>,
    Describe: Fn() -> (&'static CallSite, ConnectionLossPredicate),
{
    fn result(&self) -> Option<R> {
        self.0()
    }

    fn is_lost(&self) -> ConnectionLossPredicate {
        self.1().1
    }

    fn site(&self) -> &'static CallSite {
        self.1().0
    }
}

pin_project_lite::pin_project! {
    pub struct Timed<'a, F, T> {
        #[pin]
        attempt: Attempt<F>,
        policy: &'a Policy,
        on_timeout: T,
    }
}

/// The action for an attempt that timed out, when the error type cannot represent a timeout.
pub(super) enum TimeoutAction {
    /// The attempt is cancelled, and the next starts after this delay.
    Cancel(Duration),
    /// No retry is allowed, so the attempt keeps running.
    KeepRunning,
}

impl<F: Future> Attempt<F> {
    #[inline]
    pub fn timed<T: OnTimeout<F::Output>>(self, policy: &Policy, on_timeout: T) -> Timed<'_, F, T> {
        Timed { attempt: self, policy, on_timeout }
    }
}

impl<F: Future<Output: Fallible>, T: OnTimeout<F::Output>> Future for Timed<'_, F, T> {
    type Output = AttemptResult<F::Output>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        match this.attempt.as_mut().poll(cx) {
            Poll::Pending => {
                let Some(timeout) = this.policy.attempt_timeout() else { return Poll::Pending };
                let call = this.attempt.call();
                let result = ready!(call.poll_timeout(timeout, this.policy, this.on_timeout, cx));
                Poll::Ready(call.take().end_attempt(result))
            }
            finished => finished,
        }
    }
}

impl Call {
    /// The timer starts when the attempt first returns `Pending`.
    #[cold]
    fn poll_timeout<R>(
        &mut self,
        timeout: Duration,
        policy: &Policy,
        on_timeout: &dyn OnTimeout<R>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<R>> {
        let History { attempt, timer, deadline, retries, waiter, last_error, cancellation, failure_count, .. } =
            self.history();
        if attempt.timeout_action.is_some() {
            return Poll::Pending;
        }
        ready!(timer.get_or_insert_with(|| Box::pin(sleep(timeout))).as_mut().poll(cx));

        let result = on_timeout.result();
        if result.is_none() {
            // There is no error to return, so the attempt is cancelled only if a retry follows or an earlier one failed.
            let decision = match on_timeout.is_lost()(&create_timeout_error()) {
                true => Err(Reason::DeadConnection),
                false => decide(policy, *deadline, retries, waiter, Verdict::INTERRUPTED, &attempt.context),
            };
            match decision {
                Ok(delay) => attempt.timeout_action = Some(TimeoutAction::Cancel(delay)),
                Err(reason) if last_error.is_some() => {
                    (*cancellation, *failure_count) = (Some(reason), *failure_count + 1)
                }
                Err(_) => {
                    attempt.timeout_action = Some(TimeoutAction::KeepRunning);
                    report::emit_event(Event::TimeoutIgnored(on_timeout.site()));
                    return Poll::Pending;
                }
            }
        }
        attempt.context.verdict = Some(Verdict::INTERRUPTED);
        Poll::Ready(result)
    }
}
