//! The retry loop that every entry point uses, independent of any driver or database.

mod attempt;
pub(crate) mod error_types;
pub(crate) mod failed;
mod outage;
pub(crate) mod report;
pub(crate) mod rules;
pub(crate) mod timed;
mod wait;

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::Pin;
use std::time::Duration;

use self::error_types::{Fallible, Probe};
use self::failed::{Failed, Undecided};
use self::timed::TimeoutAction;
use crate::core::decision::{Deadline, FailureContext};
use crate::core::event::Event;
use crate::core::failure::{CallSite, Reason};
use crate::core::health::Health;
use crate::core::health::waiter::Waiter;
use crate::core::policy::Policy;
use crate::core::scope::{self, GiveUp};
use crate::core::timer::Sleep;
use crate::core::verdict::Verdict;

/// Repeats `$attempt`, which consumes `$call` and evaluates to an [`AttemptResult`], until it succeeds or the policy
/// gives up. `$rules` is evaluated only after a failure. Each delay is awaited, unless the last argument is `block`.
///
/// A macro, because two closures could not let each attempt borrow `&mut self` and a hook read `self`.
#[doc(hidden)]
#[macro_export]
macro_rules! __retry_loop {
    // The attribute writes the second rule's `if` itself, and only with the feature `testing`. Even a constant
    // condition would add instructions to a successful call.
    (@ $policy:expr, $call:ident = $first:expr, $attempt:expr, |$error_type:pat_param| $rules:expr $(, $block:ident)? $(,)?) => {{
        let mut $call = $first;
        'call: loop {
            let (mut failed, $error_type) = match $attempt.check_success($policy) {
                ::core::ops::ControlFlow::Break(ok) => break ok,
                ::core::ops::ControlFlow::Continue(failure) => failure,
            };
            $call = loop {
                let wait = match ::core::mem::ManuallyDrop::into_inner(failed).decide($policy, $rules) {
                    ::core::ops::ControlFlow::Break(error) => break 'call error,
                    ::core::ops::ControlFlow::Continue(wait) => wait,
                };
                failed = match ::core::cfg_select! { $(all() => wait.$block(),)? _ => wait.await } {
                    ::core::ops::ControlFlow::Break(call) => break call,
                    ::core::ops::ControlFlow::Continue(cancelled) => cancelled,
                };
            };
        }
    }};
    ($policy:expr, $call:ident = $first:expr, $attempt:expr, $($rest:tt)*) => {
        retry_loop!(@ $policy, $call = $first, if $call.skips_attempt() { $call.skip() } else { $attempt }, $($rest)*)
    };
}
pub use __retry_loop as retry_loop;

/// The state of one call. It allocates only when needed, and is passed by value so that a future stores it once.
#[doc(hidden)]
pub struct Call(Option<Box<History>>);

#[derive(Default)]
struct History {
    /// Set at the first failure.
    site: Option<&'static CallSite>,
    deadline: Deadline,
    failure_count: u32,
    retries: u32,
    waiter: Waiter,
    replayed: bool,
    /// The latest attempt's error, if the call may have to return it later.
    last_error: Option<StoredError>,
    /// Set when the call must give up with `last_error`, without another attempt.
    cancellation: Option<Reason>,
    /// Completes when the policy's `Shutdown` drains.
    drain: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
    /// Set if the call's success would show that this server accepts writes.
    write_health: Option<&'static Health>,
    /// Times the running attempt, and then the delay after it.
    timer: Option<Pin<Box<Sleep>>>,
    /// The next delay. Its timer starts at the first poll, which shows whether the call blocks.
    delay: Option<Duration>,
    attempt: AttemptState,
}

struct StoredError {
    error: Box<dyn Any + Send + Sync>,
    verdict: Verdict,
}

/// State that is reset after each attempt.
#[derive(Default)]
struct AttemptState {
    context: FailureContext,
    /// The nested call that gave up in the poll in which the attempt failed.
    nested: Option<GiveUp>,
    timeout_action: Option<TimeoutAction>,
}

impl Call {
    /// Reads the clock only if the policy has a deadline.
    #[inline]
    pub fn new(policy: &Policy) -> Self {
        policy.call_timeout().map_or(Self(None), |timeout| Self::with_deadline(Deadline::after(Some(timeout))))
    }

    pub(crate) fn with_deadline(deadline: Deadline) -> Self {
        Self(deadline.0.map(|_| Box::new(History { deadline, ..History::default() })))
    }

    /// Ends an attempt that the entry point ran itself. A `result` of `None` repeats it at once, without counting it.
    pub(crate) fn end_attempt<R>(self, result: Option<R>) -> AttemptResult<R> {
        AttemptResult { call: self, result }
    }

    /// Whether a test makes the next attempt fail.
    #[inline]
    pub fn skips_attempt(&self) -> bool {
        find_injected_failure(self.0.as_ref().map_or(0, |history| history.failure_count)).is_some()
    }

    pub fn skip<R>(self) -> AttemptResult<R> {
        self.end_attempt(None)
    }

    /// Records that the attempt wrote to the server, which ends a read-only period in the policy's `Health`.
    pub(crate) fn record_accepted_write(&mut self, policy: &Policy) {
        if policy.health.is_some_and(Health::has_recent_failure) {
            self.history().write_health = policy.health;
        }
    }

    #[cfg(feature = "reqwest")]
    pub(crate) fn drop_last_error(&mut self) {
        if let Some(history) = &mut self.0 {
            history.last_error = None;
        }
    }

    pub(crate) fn context(&mut self) -> &mut FailureContext {
        &mut self.history().attempt.context
    }

    /// Returns the name of the non-idempotent write that the attempt executed, if any.
    pub(crate) fn write_name(&self) -> Option<&'static str> {
        self.0.as_ref()?.attempt.context.write_name
    }

    fn history(&mut self) -> &mut History {
        self.0.get_or_insert_default()
    }

    #[inline]
    fn take(&mut self) -> Self {
        Self(self.0.take())
    }
}

/// Returns the verdict that `testing::fail_attempts` gives to the attempt after `failure_count` failed ones.
#[inline]
fn find_injected_failure(failure_count: u32) -> Option<Verdict> {
    let mode = cfg!(feature = "testing").then(scope::current_mode)?;
    mode.injected_failures
        .filter(|(count, _)| failure_count < *count && !mode.in_transaction)
        .map(|(_, verdict)| verdict)
}

/// A finished attempt.
pub struct AttemptResult<R> {
    call: Call,
    /// `None` if the attempt must be repeated without an error, because it was cancelled or is replayed.
    result: Option<R>,
}

impl<R> AttemptResult<R> {
    /// Returns `Break` with the call's value, or `Continue` with the failure and a probe for its error type.
    #[inline]
    pub fn check_success<E>(self, policy: &Policy) -> ControlFlow<R, (Undecided<R, E>, Probe<E>)>
    where
        R: Fallible<Error = E>,
    {
        match self.result {
            Some(ok) if ok.is_ok() => {
                // Nothing below can panic. `ManuallyDrop` avoids a copy of the result for the unwind path.
                let ok = ManuallyDrop::new(ok);
                if let Some(history) = self.call.0 {
                    history.report_recovery();
                }
                if let Some(budget) = policy.budget {
                    budget.deposit();
                }
                if let Some(health) = policy.health {
                    outage::record_success(health);
                }
                Break(ManuallyDrop::into_inner(ok))
            }
            result => {
                let error = result.and_then(R::error);
                Continue((
                    ManuallyDrop::new(Failed { call: self.call, error, into_result: R::from_error }),
                    Probe::TYPE,
                ))
            }
        }
    }
}

#[cfg(feature = "reqwest")]
impl<T, E> AttemptResult<Result<T, E>> {
    /// If the attempt failed or timed out, lets the entry point add what it knows before the retry decision.
    pub(crate) fn describe_failure(mut self, describe: impl FnOnce(&E, &mut FailureContext)) -> Self {
        if let Some(Err(error)) = &self.result {
            describe(error, self.call.context());
        }
        self
    }
}

impl History {
    #[cold]
    fn report_recovery(self: Box<Self>) {
        if let Some(health) = self.write_health {
            outage::record_response(health, true);
        }
        if let Some(site) = self.site {
            report::emit_event(Event::Recovered(site));
        }
    }
}
