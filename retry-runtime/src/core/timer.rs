//! The timer of retry delays: tokio's, or a parked thread's for a blocking call.
//!
//! A blocking call runs the same wait future as an async one, under [`block_on`].

use std::cell::Cell;
use std::mem::DropGuard;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

thread_local! {
    /// Set while `block_on` runs: the time until the earliest pending `Sleep` expires.
    static PARK_TIMEOUT: Cell<Option<Duration>> = const { Cell::new(None) };
}

pin_project_lite::pin_project! {
    #[project = SleepProjection]
    pub(crate) enum Sleep {
        Tokio { #[pin] sleep: tokio::time::Sleep },
        Thread { started_at: Instant, duration: Duration },
    }
}

/// Needs a tokio runtime, unless it is called under [`block_on`].
pub(crate) fn sleep(duration: Duration) -> Sleep {
    match PARK_TIMEOUT.get() {
        Some(_) => Sleep::Thread { started_at: Instant::now(), duration },
        None => Sleep::Tokio { sleep: tokio::time::sleep(duration) },
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        match self.project() {
            SleepProjection::Tokio { sleep } => sleep.poll(cx),
            SleepProjection::Thread { started_at, duration } => {
                let Some(remaining) = duration.checked_sub(started_at.elapsed()) else { return Poll::Ready(()) };
                PARK_TIMEOUT.update(|timeout| timeout.map(|timeout| timeout.min(remaining)));
                Poll::Pending
            }
        }
    }
}

/// Polls `future` to completion, and parks the thread between polls. `future` must run no user code, and may wait only
/// for [`sleep`] and for tokio's synchronization primitives, which need no runtime.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    // On a runtime's thread, a task that has used its cooperative budget would see no channel become ready.
    let mut future = pin!(tokio::task::unconstrained(future));
    let waker = Waker::from(Arc::new(Unparker(thread::current())));
    let _guard = DropGuard::new((), |()| PARK_TIMEOUT.set(None));
    loop {
        PARK_TIMEOUT.set(Some(Duration::MAX));
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        thread::park_timeout(PARK_TIMEOUT.get().unwrap_or_default());
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
