//! After-commit hooks.

use std::cell::RefCell;
use std::future::poll_fn;
use std::mem::{self, DropGuard};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Context, Poll};

use tokio::task::JoinHandle;

use crate::call::report;
use crate::core::event::Event;
use crate::core::failure::CallSite;
use crate::core::policy::Policy;
use crate::driver::BoxFuture;

thread_local! {
    /// The hooks of the transaction whose body is being polled.
    static COLLECTING: RefCell<Option<CommitHooks>> = const { RefCell::new(None) };
}

/// Runs `hook` once the enclosing transaction is known to have committed.
///
/// Hooks run once and in order, on their own task, so they run even if the caller's future is dropped. Otherwise
/// the call waits for them. The hooks of an attempt that did not commit, or that ended as
/// [`CommitUnknown`](crate::CommitUnknown), never run. A hook may register others, which run right after it. Each runs in
/// the tracing span that registered it. Hooks are lost if the process exits, unless it waits for a
/// [`Shutdown`](crate::Shutdown).
///
/// ```
/// # #[cfg(feature = "sqlx-postgres")] mod example {
/// # async fn send_receipt(_: i64) {}
/// #[retry_runtime::retry_transient(classify = pg, transaction(tx = pool))]
/// async fn order(pool: &sqlx::PgPool) -> sqlx::Result<i64> {
///     let id = sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id").fetch_one(&mut *tx).await?;
///     retry_runtime::after_commit(send_receipt(id));
///     Ok(id)
/// }
/// # }
/// ```
///
/// # Panics
///
/// Panics outside a transaction's body, as in a task that the body spawned, where the hook could run before the commit.
#[track_caller]
pub fn after_commit(hook: impl Future<Output = ()> + Send + 'static) {
    let Some(mut hooks) = COLLECTING.take() else {
        panic!(
            "`after_commit` was called outside a transaction: call it from the body of a `transaction(...)` \
             function or from a helper that the body awaits, and not from a spawned task"
        );
    };
    #[cfg(feature = "tracing")]
    let hook = tracing::Instrument::in_current_span(hook);
    hooks.0.push(Box::pin(hook));
    COLLECTING.set(Some(hooks));
}

/// Whether [`after_commit`] can be called here.
#[cfg(feature = "outbox")]
pub(crate) fn is_collecting_hooks() -> bool {
    COLLECTING.with_borrow(Option::is_some)
}

/// The hooks of one attempt.
#[derive(Default)]
pub(super) struct CommitHooks(Vec<BoxFuture<'static, ()>>);

impl CommitHooks {
    /// Adds the hooks that are registered during `poll`.
    pub(super) fn collect_during<T>(&mut self, poll: impl FnOnce() -> T) -> T {
        let outer_hooks = COLLECTING.replace(Some(mem::take(self)));
        // Restored on drop, so that a panic leaves nothing behind for the next task.
        let _guard =
            DropGuard::new(outer_hooks, |outer_hooks| *self = COLLECTING.replace(outer_hooks).unwrap_or_default());
        poll()
    }

    pub(super) fn pass_to_enclosing_transaction(self) {
        COLLECTING.with_borrow_mut(|enclosing| enclosing.as_mut().map(|enclosing| enclosing.0.extend(self.0)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn spawn(self, site: &'static CallSite, policy: &Policy) -> Option<JoinHandle<()>> {
        let shutdown = policy.shutdown;
        // In reverse order, so that the hooks that a hook registers are popped next.
        let track = move |hooks: Self| {
            hooks
                .0
                .into_iter()
                .rev()
                .map(move |hook| (hook, shutdown.map(|shutdown| shutdown.track(|work| &mut work.hooks))))
        };
        let mut stack: Vec<_> = track(self).collect();
        let is_empty = stack.is_empty();
        let run_hooks = async move {
            while let Some((mut hook, _work)) = stack.pop() {
                let mut registered = Self::default();
                let poll_hook = |cx: &mut Context<'_>| {
                    catch_unwind(AssertUnwindSafe(|| registered.collect_during(|| hook.as_mut().poll(cx))))
                        .unwrap_or_else(|_| {
                            report::emit_event(Event::HookPanicked(site, "after_commit"));
                            Poll::Ready(())
                        })
                };
                poll_fn(poll_hook).await;
                stack.extend(track(registered));
            }
        };
        (!is_empty).then(|| tokio::spawn(run_hooks))
    }
}
