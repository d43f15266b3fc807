//! Records each attempt's outcome in a [`Health`], and reports the resulting events.

use super::report;
use crate::core::diagnosis::{Condition, Diagnosis};
use crate::core::failure::{CallSite, Reason};
use crate::core::health::waiter::Waiter;
use crate::core::health::{FailureKind, Health};
use crate::core::scope::{self, GiveUp};
use crate::core::verdict::Verdict;

impl Health {
    /// Whether calls have failed to reach the server, or to write to it, for 500 ms without a success. A pool that has no
    /// free connection does not count.
    ///
    /// It becomes `false` at the next success, or when no call is waiting and none has failed for 5 s. A readiness
    /// check that stops all traffic therefore lets traffic resume.
    pub fn is_down(&self) -> bool {
        self.has_recent_failure() && {
            let (is_down, event) = self.refresh_status();
            event.map(report::emit_event);
            is_down
        }
    }
}

/// Only reads an atomic while the server is healthy, so successful calls do not contend.
#[inline]
pub(super) fn record_success(health: &Health) {
    if health.has_recent_failure() {
        record_response(health, false);
    }
}

#[cold]
pub(super) fn record_response(health: &Health, is_write: bool) {
    // Only the whole transaction counts, because reads in its body succeed even on a demoted primary.
    if !scope::current_mode().in_transaction {
        health.record_success(is_write).map(report::emit_event);
    }
}

/// The details of a failed attempt that `Health` and the observers need.
pub(super) struct FailureDetails<'a> {
    pub(super) site: &'static CallSite,
    pub(super) verdict: Verdict,
    pub(super) give_up_reason: Option<Reason>,
    pub(super) diagnosis: Option<&'a Diagnosis>,
    pub(super) nested: Option<GiveUp>,
    /// `false` if the error is known to come from the driver or from this crate, and not from the server.
    pub(super) is_reply: bool,
    pub(super) is_read_only: bool,
}

pub(super) fn record_failure(health: &Health, waiter: &Waiter, details: &FailureDetails<'_>) {
    let (verdict, mode) = (details.verdict, scope::current_mode());
    let is_throttled = details.diagnosis.is_some_and(|diagnosis| diagnosis.condition == Condition::Throttled);
    if is_throttled || verdict.is(Verdict::CONFLICT) || (verdict.is(Verdict::PERMANENT) && details.is_reply) {
        record_success(health);
    } else if verdict.is_retryable() && !mode.in_transaction && !mode.without_waits {
        health.record_failure(details.to_failure_kind(waiter)).map(report::emit_event);
    }
}

impl FailureDetails<'_> {
    fn to_failure_kind(&self, waiter: &Waiter) -> FailureKind {
        let is_timeout = self.diagnosis.is_some_and(Diagnosis::is_timeout);
        let condition = self.diagnosis.map_or(Condition::Other, |diagnosis| diagnosis.condition);
        let failures = FailureKind::Failures(self.nested.map_or(1, |nested| nested.retries.saturating_add(1)));
        match self.give_up_reason {
            // The function's own connection is lost, or the call timed out in a queue.
            Some(Reason::DeadConnection | Reason::Deadline) => FailureKind::CallSpecific,
            _ if self.is_read_only => FailureKind::ReadOnly,
            _ if condition == Condition::PoolTimeout => FailureKind::PoolTimeout,
            _ if condition == Condition::Unreachable || !self.verdict.may_have_applied() => failures,
            // This call is still interrupted although the server has recovered for other calls.
            _ if waiter.has_seen_recovery() => FailureKind::CallSpecific,
            // A slow nested function must not count again through its caller.
            _ if is_timeout && self.nested.is_some() => FailureKind::CallSpecific,
            _ if is_timeout => FailureKind::Timeout(self.site),
            _ => failures,
        }
    }
}
