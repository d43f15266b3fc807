//! A mock driver with no I/O and no allocation, so that instruction counts are reproducible.

use std::hint::black_box;
use std::io;
use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

/// The behaviour of each mock query.
pub struct Job {
    pub suspensions: u32,
    pub fails: bool,
}

/// A query's future. A driver's is polled out of line, but a cache's or a mock's may be `INLINED`.
pub struct Query<'a, R, const INLINED: bool = false> {
    job: &'a Job,
    id: u64,
    suspensions: u32,
    result: PhantomData<fn() -> R>,
}

pub fn query<R>(job: &Job, id: u64) -> Query<'_, R> {
    Query { job, id, suspensions: job.suspensions, result: PhantomData }
}

pub fn inlined_query<R>(job: &Job, id: u64) -> Query<'_, R, true> {
    Query { job, id, suspensions: job.suspensions, result: PhantomData }
}

impl<T: From<u64>, E: From<io::Error>, const INLINED: bool> Query<'_, Result<T, E>, INLINED> {
    #[inline(always)]
    fn poll_inline(&mut self, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        if self.suspensions > 0 {
            self.suspensions -= 1;
            black_box(cx);
            return Poll::Pending;
        }
        let reset = || io::Error::from(io::ErrorKind::ConnectionReset).into();
        Poll::Ready(if self.job.fails { Err(reset()) } else { Ok(self.id.into()) })
    }

    #[inline(never)]
    fn poll_out_of_line(&mut self, cx: &mut Context<'_>) -> Poll<Result<T, E>> {
        self.poll_inline(cx)
    }
}

impl<T: From<u64>, E: From<io::Error>, const INLINED: bool> Future for Query<'_, Result<T, E>, INLINED> {
    type Output = Result<T, E>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if INLINED { self.poll_inline(cx) } else { self.poll_out_of_line(cx) }
    }
}

/// A mock pooled connection, with a destructor that is not inlined.
pub struct Connection(pub u64);

impl From<u64> for Connection {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

impl Drop for Connection {
    #[inline(never)]
    fn drop(&mut self) {
        black_box(self);
    }
}

/// Too large for registers, as most results are.
pub struct User {
    pub id: u64,
    pub name: String,
    pub email: String,
}

impl From<u64> for User {
    fn from(id: u64) -> Self {
        Self { id, name: String::new(), email: String::new() }
    }
}

/// Polls `future` to completion through a trait object, as an executor does, so that it is not inlined.
#[inline(always)]
pub fn drive<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        let future: Pin<&mut dyn Future<Output = T>> = future.as_mut();
        if let Poll::Ready(output) = black_box(future).poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}
