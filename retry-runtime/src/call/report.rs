//! Reports events to logs, metrics and hooks, and catches their panics.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::rules::Hooks;
use crate::core::event::Event;
use crate::core::failure::{CallSite, Failure};
use crate::core::policy::{FailureHook, Policy};
use crate::observers;

pub(crate) fn emit_event(event: Event<'_>) {
    for observe in observers::ALL {
        // An observer's panic cannot be reported, and dropping its payload could panic again.
        mem::forget(catch_unwind(AssertUnwindSafe(|| observe(event))));
    }
}

pub(crate) fn report_failure(failure: &Failure<'_>, policy: &Policy, call_hooks: Hooks<'_>) {
    emit_event(Event::Failed(failure));
    run_hooks(failure, policy, call_hooks);
}

pub(super) fn run_hooks(failure: &Failure<'_>, policy: &Policy, call_hooks: Hooks<'_>) {
    let (name, policy_hook, call_hook) = match failure.decision {
        Ok(_) => ("on_retry", policy.on_retry, call_hooks.on_retry),
        Err(_) => ("on_give_up", policy.on_give_up, call_hooks.on_give_up),
    };
    if let Some(hook) = policy_hook {
        run_callback(failure.site, name, || hook(failure));
    }
    if let Some(FailureHook(hook)) = policy.on_failure {
        run_callback(failure.site, "on_failure", || hook(failure));
    }
    if let Some(hook) = call_hook {
        run_callback(failure.site, name, || hook(failure));
    }
}

/// Runs a user's `callback`, and reports a panic as an event.
pub(crate) fn run_callback(site: &'static CallSite, hook: &'static str, callback: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(callback)).is_err() {
        emit_event(Event::HookPanicked(site, hook));
    }
}
