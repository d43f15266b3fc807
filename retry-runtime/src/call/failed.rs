//! Classifies a failed attempt, decides whether to retry, and reports the result.

use std::mem::ManuallyDrop;
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::Duration;
use std::{io, mem};

use super::outage::{self, FailureDetails};
use super::rules::{Rules, UntypedRules};
use super::timed::TimeoutAction;
use super::wait::Wait;
use super::{AttemptState, Call, History, StoredError, find_injected_failure, report};
use crate::core::decision::{FailureContext, Pacing, decide};
use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::event::Event;
use crate::core::failure::{Failure, Reason};
use crate::core::marked::Marked;
use crate::core::policy::Policy;
use crate::core::scope::{self, GiveUp};
use crate::core::verdict::Verdict;
use crate::core::{DynError, classify, create_timeout_error};

/// An attempt that failed, timed out or must be replayed.
pub struct Failed<R, E> {
    pub(super) call: Call,
    pub(super) error: Option<E>,
    /// Constructs `Err`. Writing `Err` directly would add a second compile error if `R` is not a `Result`.
    pub(super) into_result: fn(E) -> R,
}

/// The retry loop reassigns its `Failed` after the delay. If that could drop the old value, the compiler would store it
/// in the future, which would then be `Send` only for an error type that is.
pub(super) type Undecided<R, E> = ManuallyDrop<Failed<R, E>>;

impl<R, E> Failed<R, E> {
    /// Returns the call's error, or the retry delay. The error is dropped here, so a non-`Send` one is allowed.
    #[cold]
    pub fn decide(self, policy: &Policy, rules: Rules<'_, E>) -> ControlFlow<R, Wait<R, E>> {
        let Self { mut call, error, into_result } = self;
        let history = call.history();
        let boxing = rules.error_type.boxing;
        let unwrap = |stored: StoredError| (boxing.as_ref()?.unwrap)(stored.error);
        let error = match (error, history.cancellation.take(), find_injected_failure(history.failure_count)) {
            (Some(error), ..) => error,
            (None, Some(reason), _) => {
                let stored = history.last_error.take().expect("only a call with a stored error is cancelled");
                let (verdict, error) =
                    (stored.verdict, unwrap(stored).expect("the stored error has the function's type"));
                history.report_cancellation(policy, &rules.untyped, verdict, reason, (rules.error_type.as_dyn)(&error));
                return Break(into_result(error));
            }
            (None, None, Some(verdict)) => {
                let from_io =
                    rules.from_io.expect("`fail_attempts` needs an error type that can be made from an `io::Error`");
                // A conversion such as tonic's discards the source, and the mark with it.
                history.attempt.context.verdict = Some(verdict);
                from_io(io::Error::other(Marked::new(verdict, "`testing::fail_attempts` injected this failure")))
            }
            (None, None, None) => {
                let wait = history.prepare_repeat(policy, &rules.untyped);
                history.watch_shutdown(policy);
                return Continue(Wait::new(call, wait, into_result));
            }
        };

        let ignores_shutdown = history.attempt.context.pacing.ignores_shutdown();
        let matches_when = || rules.when.is_some_and(|when| when(&error));
        let (verdict, decision) =
            history.decide_retry(policy, &rules.untyped, (rules.error_type.as_dyn)(&error), &matches_when);
        let conflict = history.last_error.take().filter(|stored| stored.verdict.is(Verdict::CONFLICT));
        match decision {
            Ok(wait) => {
                let may_be_returned =
                    verdict.is(Verdict::CONFLICT) || policy.shutdown.is_some() || policy.attempt_timeout().is_some();
                let boxing = boxing.as_ref().filter(|_| may_be_returned);
                history.last_error = boxing.map(|boxing| StoredError { error: (boxing.wrap)(error), verdict });
                if !ignores_shutdown {
                    history.watch_shutdown(policy);
                }
                Continue(Wait::new(call, wait, into_result))
            }
            // Return the conflict that aborted the transaction: its owner can retry that, but not the later error.
            Err(Reason::InTransaction) => Break(into_result(conflict.and_then(unwrap).unwrap_or(error))),
            Err(_) => Break(into_result(error)),
        }
    }
}

impl History {
    fn watch_shutdown(&mut self, policy: &Policy) {
        self.drain = policy.shutdown.map(|shutdown| Box::pin(shutdown.wait_for_drain()) as _);
    }

    fn report_cancellation(
        &self,
        policy: &Policy,
        rules: &UntypedRules<'_>,
        verdict: Verdict,
        reason: Reason,
        error: Option<&DynError>,
    ) {
        let code = error.and_then(rules.diagnose).and_then(|diagnosis| diagnosis.code);
        let (site, attempt, code) = (rules.site, self.failure_count, code.as_deref());
        let failure = Failure { site, attempt, verdict, decision: Err(reason), error, code, write: None };
        report::report_failure(&failure, policy, rules.hooks);
    }

    fn decide_retry(
        &mut self,
        policy: &Policy,
        rules: &UntypedRules<'_>,
        error: Option<&DynError>,
        matches_when: &dyn Fn() -> bool,
    ) -> (Verdict, Result<Duration, Reason>) {
        let AttemptState { mut context, nested, .. } = mem::take(&mut self.attempt);
        let is_own_transaction = context.diagnosis.is_some();
        let diagnosis = context.diagnosis.take().or_else(|| (rules.diagnose)(error?));
        let (mut verdict, source) = determine_verdict(error, &context, rules, matches_when);

        let may_be_disconnect = source == VerdictSource::Classifier && !verdict.is(Verdict::CONFLICT);
        let follows_conflict = self.last_error.as_ref().is_some_and(|stored| stored.verdict.is(Verdict::CONFLICT));
        let condition = Condition::from_diagnosis(&diagnosis);
        context.is_read_only = condition == Condition::ReadOnly && verdict.is_retryable();
        context.is_throttled = condition == Condition::Throttled;
        self.write_health = self.write_health.or(policy.health.filter(|_| context.is_read_only));
        match condition {
            Condition::LockWithImplicitRollback if rules.borrows_mutably => {
                context.give_up_reason = Some(Reason::InTransaction)
            }
            // The previous attempt's conflict aborted a transaction that is hidden in an argument.
            Condition::Aborted if follows_conflict && !is_own_transaction => {
                (verdict, context.give_up_reason) = (Verdict::CONFLICT, Some(Reason::InTransaction));
            }
            _ if may_be_disconnect && error.is_some_and(rules.is_lost) => {
                context.give_up_reason = Some(Reason::DeadConnection);
            }
            _ => {}
        }
        // Count a nested call's retries only if its verdict matches. `when` has no verdict to compare.
        let nested = nested.filter(|nested| source == VerdictSource::When || nested.verdict.is(verdict));
        if nested.is_some_and(|nested| nested.wait_timed_out) {
            context.give_up_reason.get_or_insert(Reason::Deadline);
        }
        let (site, give_up_reason) = (rules.site, context.give_up_reason);
        let is_reply = diagnosis.as_ref().is_none_or(|found| found.code.is_some());
        let (diagnosis, is_read_only) = (diagnosis.as_ref(), context.is_read_only);
        let details = FailureDetails { site, verdict, give_up_reason, diagnosis, nested, is_reply, is_read_only };
        self.record_outcome(policy, &details);

        let mut retries = self.retries.saturating_add(nested.map_or(0, |nested| nested.retries));
        let decision = decide(policy, self.deadline, &mut retries, &mut self.waiter, verdict, &context);
        let decision = decision.map_err(|reason| if context.is_in_doubt { Reason::CommitUnknown } else { reason });
        // During an outage, the retries of nested calls do not count toward `max` either.
        if !self.waiter.is_queued() {
            self.retries = retries;
        }
        self.report_failure(policy, rules, &details, decision, error, context.write_name);
        if let Err(reason) = decision
            && verdict.is_retryable()
        {
            let has_waited = self.waiter.has_waited() || nested.is_some_and(|nested| nested.wait_timed_out);
            scope::record_give_up(GiveUp {
                retries,
                verdict,
                wait_timed_out: has_waited && reason == Reason::Deadline,
            });
        }
        (verdict, decision)
    }

    /// Returns the delay after an attempt that produced no error, because it was cancelled or is replayed.
    fn prepare_repeat(&mut self, policy: &Policy, rules: &UntypedRules<'_>) -> Duration {
        let action = mem::take(&mut self.attempt).timeout_action;
        let Some(TimeoutAction::Cancel(wait)) = action else { return Duration::ZERO };
        let diagnosis = Some(&Diagnosis::timed_out(Condition::Other));
        let verdict = Verdict::INTERRUPTED;
        let details = FailureDetails {
            site: rules.site,
            verdict,
            give_up_reason: None,
            diagnosis,
            nested: None,
            is_reply: false,
            is_read_only: false,
        };
        self.record_outcome(policy, &details);
        self.report_failure(policy, rules, &details, Ok(wait), Some(&create_timeout_error()), None);
        wait
    }

    fn record_outcome(&self, policy: &Policy, details: &FailureDetails<'_>) {
        if let Some(health) = policy.health {
            outage::record_failure(health, &self.waiter, details);
        }
    }

    fn report_failure(
        &mut self,
        policy: &Policy,
        rules: &UntypedRules<'_>,
        details: &FailureDetails<'_>,
        decision: Result<Duration, Reason>,
        error: Option<&DynError>,
        write: Option<&'static str>,
    ) {
        self.site = Some(rules.site);
        self.failure_count = self.failure_count.saturating_add(1);
        let failure = Failure {
            site: rules.site,
            attempt: self.failure_count,
            verdict: details.verdict,
            decision,
            error,
            code: details.diagnosis.and_then(|diagnosis| diagnosis.code.as_deref()),
            write,
        };
        report::emit_event(if self.waiter.is_queued() { Event::Queued(&failure) } else { Event::Failed(&failure) });
        report::run_hooks(&failure, policy, rules.hooks);
    }
}

/// Where a verdict came from.
#[derive(PartialEq)]
enum VerdictSource {
    Mark,
    Classifier,
    When,
}

fn determine_verdict(
    error: Option<&DynError>,
    context: &FailureContext,
    rules: &UntypedRules<'_>,
    matches_when: &dyn Fn() -> bool,
) -> (Verdict, VerdictSource) {
    if let Some(verdict) = error.filter(|_| context.pacing != Pacing::Reconnect).and_then(classify::find_mark) {
        return (verdict, VerdictSource::Mark);
    }
    let classified = context.verdict.or_else(|| Some(classify::run_classifier(error?, rules.classifier?)));
    match classified.unwrap_or(Verdict::UNKNOWN) {
        verdict if !verdict.is_retryable() && matches_when() => (Verdict::INTERRUPTED, VerdictSource::When),
        verdict => (verdict, VerdictSource::Classifier),
    }
}
