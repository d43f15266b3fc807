//! Two future combinators, which would otherwise cost a dependency on a procedural macro.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

/// Returns the output of `work`, or that of `interrupt` as an error if it completes first.
pub(crate) async fn race<T, E>(work: impl Future<Output = T>, interrupt: impl Future<Output = E>) -> Result<T, E> {
    let (mut work, mut interrupt) = (pin!(work), pin!(interrupt));
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Ok(output)),
        Poll::Pending => interrupt.as_mut().poll(cx).map(Err),
    })
    .await
}

/// Polls both futures, in this order, until both have completed.
pub(crate) async fn join<A: Future + Unpin, B: Future + Unpin>(mut first: A, mut second: B) -> (A::Output, B::Output) {
    match race(&mut first, &mut second).await {
        Ok(output) => (output, second.await),
        Err(output) => (first.await, output),
    }
}
