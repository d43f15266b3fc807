use super::{counter, gauge};
use crate::core::event::Event;

pub(crate) fn observe(event: Event<'_>) {
    let counter = match event {
        Event::Failed(failure) | Event::Queued(failure) => {
            let (module, function, verdict) = (failure.module(), failure.function(), failure.verdict().name());
            match failure.reason() {
                None => {
                    counter!("retry_retries_total", "module" => module, "function" => function, "verdict" => verdict)
                }
                Some(reason) => counter!(
                    "retry_give_ups_total",
                    "module" => module, "function" => function, "verdict" => verdict, "reason" => reason.name()
                ),
            }
        }
        Event::Recovered(site) => {
            counter!("retry_recoveries_total", "module" => site.module, "function" => site.function)
        }
        Event::CommitResolved { site, status } => {
            counter!("retry_commits_resolved_total", "module" => site.module, "function" => site.function, "status" => status)
        }
        Event::KeyRepeated(site) => {
            counter!("retry_repeated_keys_total", "module" => site.module, "function" => site.function)
        }
        Event::OrphanTerminated(site) => {
            counter!("retry_orphans_terminated_total", "module" => site.module, "function" => site.function)
        }
        Event::PruneFailed { table, .. } => counter!("retry_prune_failures_total", "table" => table.to_owned()),
        Event::MessageDelivered { name } => counter!("retry_outbox_deliveries_total", "name" => name),
        Event::DeadLetter { name, reason, .. } => {
            counter!("retry_outbox_dead_letters_total", "name" => name, "reason" => reason.name())
        }
        Event::OutboxFailed { table, .. } => counter!("retry_outbox_failures_total", "table" => table.to_owned()),
        Event::OutboxMeasured { table, depth, oldest_age, dead_letter_count } => {
            gauge!("retry_outbox_depth", "table" => table.to_owned()).set(depth as f64);
            gauge!("retry_outbox_oldest_age_seconds", "table" => table.to_owned()).set(oldest_age);
            return gauge!("retry_outbox_dead_letters", "table" => table.to_owned()).set(dead_letter_count as f64);
        }
        // Increment and decrement instead of setting, so that the order of two reports does not matter.
        Event::Down { health } => return gauge!("retry_server_down", "health" => health).increment(1),
        Event::Up { health, .. } => return gauge!("retry_server_down", "health" => health).decrement(1),
        Event::HookPanicked(..) | Event::HooksLost(_) | Event::TimeoutIgnored(_) | Event::MessageEnqueued { .. } => {
            return;
        }
    };
    counter.increment(1);
}
