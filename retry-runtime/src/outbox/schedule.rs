//! When a worker should claim each name, and from where in the table's index.
//!
//! A deleted row stays in the index while an old snapshot exists, so a claim starts at a cursor and not at the oldest
//! entry. A commit in this process, a retry and a poll each move the cursor back as far as their message needs.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::Span;

use crate::core::lock;
use crate::dialects::table::Id;

/// Bounds the timers and the spans. A poll finds the message of a timer that is left out.
const MAX_ENTRY_COUNT: usize = 4096;

/// A message may never reach this worker, and its span must end regardless.
const SPAN_LIFETIME: Duration = Duration::from_secs(5);

/// SQLite's clock counts whole milliseconds.
const CLOCK_RESOLUTION: Duration = Duration::from_millis(1);

/// A value of `due_at`, in Unix microseconds by the server's clock.
pub(super) type Cursor = i64;

pub(super) struct Schedule {
    pub(super) names: Vec<&'static str>,
    pub(super) changed: Notify,
    state: Mutex<State>,
    /// The spans of the messages that this process has enqueued recently.
    spans: Mutex<HashMap<Id, (Instant, Span)>>,
}

#[derive(Default)]
struct State {
    /// For each name, where its next claim starts, if it may have a due message.
    cursors: Vec<Option<Cursor>>,
    timers: BinaryHeap<Reverse<(Instant, usize, Cursor)>>,
    /// The server's clock had passed this value at this instant.
    clock: Option<(Cursor, Instant)>,
    /// The index of the name that was claimed last.
    last_index: usize,
}

impl Schedule {
    pub(super) fn new(names: Vec<&'static str>) -> Self {
        let state = Mutex::new(State { cursors: vec![None; names.len()], ..State::default() });
        Self { names, changed: Notify::new(), state, spans: Mutex::default() }
    }

    pub(super) fn find_name(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|own| *own == name)
    }

    /// Schedules a claim after `delay`, for a row whose `due_at` was set no earlier than `write_time`.
    pub(super) fn wake(&self, name_index: usize, write_time: Instant, delay: Duration) {
        let cursor = lock(&self.state).clock.map_or(0, |(server_time, instant)| {
            let (ahead, behind) = (write_time - instant, instant - write_time + CLOCK_RESOLUTION);
            server_time + ahead.as_micros() as i64 - behind.as_micros() as i64
        });
        self.add_claim(name_index, cursor, delay);
    }

    pub(super) fn add_claim(&self, name_index: usize, cursor: Cursor, delay: Duration) {
        let mut state = lock(&self.state);
        if delay.is_zero() {
            state.rewind_cursor(name_index, cursor);
        } else if state.timers.len() < MAX_ENTRY_COUNT {
            state.timers.push(Reverse((Instant::now() + delay + CLOCK_RESOLUTION, name_index, cursor)));
        }
        drop(state);
        self.changed.notify_one();
    }

    pub(super) fn set_clock(&self, server_time: Cursor) {
        lock(&self.state).clock = Some((server_time, Instant::now()));
    }

    /// Applies the timers that have expired, and returns when the next one does.
    pub(super) fn fire_timers(&self) -> Option<Instant> {
        let (mut state, now) = (lock(&self.state), Instant::now());
        while let Some(&Reverse((time, name_index, cursor))) = state.timers.peek() {
            if time > now {
                return Some(time);
            }
            state.timers.pop();
            state.rewind_cursor(name_index, cursor);
        }
        None
    }

    /// Takes the cursor of the next name in turn that has one.
    pub(super) fn take_claim(&self) -> Option<(usize, Cursor)> {
        let state = &mut *lock(&self.state);
        let name_count = state.cursors.len();
        let mut indexes = (1..=name_count).map(|offset| (state.last_index + offset) % name_count);
        let claim = indexes.find_map(|index| Some((index, state.cursors[index].take()?)))?;
        state.last_index = claim.0;
        Some(claim)
    }

    /// Links a span for the message to the current one. Holding the current one itself would delay its end.
    pub(super) fn open_span(&self, id: Id) {
        let producer = Span::current();
        if !producer.is_disabled() && lock(&self.spans).len() < MAX_ENTRY_COUNT {
            let span = tracing::info_span!(target: "retry_runtime", parent: None, "outbox_message", message_id = %id);
            span.follows_from(&producer);
            lock(&self.spans).insert(id, (Instant::now() + SPAN_LIFETIME, span));
        }
    }

    pub(super) fn take_span(&self, id: Id) -> Option<Span> {
        lock(&self.spans).remove(&id).map(|(_, span)| span)
    }

    pub(super) fn expire_spans(&self) {
        let now = Instant::now();
        // Collected, since closing a span runs the subscriber, which must not happen under the lock.
        let expired: Vec<_> = lock(&self.spans).extract_if(|_, (expiry, _)| *expiry <= now).collect();
        drop(expired);
    }
}

impl State {
    fn rewind_cursor(&mut self, name_index: usize, cursor: Cursor) {
        let current = self.cursors[name_index].get_or_insert(cursor);
        *current = cursor.min(*current);
    }
}
