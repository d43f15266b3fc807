//! Creates a `reqwest::Error`, which has no public constructor, by reading a body that fails.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use hyper::body::{Body, Bytes, Frame};

use crate::driver::FromIo;

impl FromIo for reqwest::Error {
    fn from_io(error: io::Error) -> Self {
        let mut body = reqwest::Body::wrap(FailingBody(Some(error)));
        match Pin::new(&mut body).poll_frame(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(Err(error))) => error,
            _ => unreachable!("the body fails at its first poll"),
        }
    }
}

#[cfg(feature = "reqwest-middleware")]
impl FromIo for reqwest_middleware::Error {
    fn from_io(error: io::Error) -> Self {
        Self::Reqwest(FromIo::from_io(error))
    }
}

struct FailingBody(Option<io::Error>);

impl Body for FailingBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Poll::Ready(self.0.take().map(Err))
    }
}
