//! Creates an `Error` or a closed `Client`, which have no public constructors, by logging in over an in-memory stream.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use tokio::io::{AsyncRead, ReadBuf, join, sink};
use tokio::task::unconstrained;
use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, Config, Error, NoTls};

use crate::driver::FromIo;

impl FromIo for Error {
    fn from_io(error: io::Error) -> Self {
        log_in(FailingStream(Some(error))).expect_err("the stream fails")
    }
}

pub(super) fn create_closed_client() -> Client {
    const AUTHENTICATED_AND_READY: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";
    log_in(AUTHENTICATED_AND_READY).expect("the stream accepts any login")
}

fn log_in(responses: impl AsyncRead + Unpin) -> Result<Client, Error> {
    let mut config = Config::new();
    let login = config.user("nobody").ssl_mode(SslMode::Disable).connect_raw(join(responses, sink()), NoTls);
    // `unconstrained` prevents `Pending` when the task's cooperative scheduling budget is exhausted.
    unconstrained(login).now_or_never().expect("the stream never waits").map(|(client, _)| client)
}

struct FailingStream(Option<io::Error>);

impl AsyncRead for FailingStream {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, _: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.take().map_or(Ok(()), Err))
    }
}
