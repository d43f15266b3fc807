use std::future::{pending, ready};
use std::net::Ipv4Addr;
use std::time::Instant;

use bytes::Bytes;
use retry_runtime::{Policy, Verdict, classifiers, classify, retry_transient, testing};
use testbed::{Fault, Proxy, free_port};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Code, Status};

use super::{assert_verdict, assert_verdict_even_as_text};
use crate::support::grpc::{create_endpoint, echo, start_server};
use crate::support::{Count, ms};

#[retry_transient(classify = grpc, read_only)]
async fn retried_echo(channel: &Channel) -> Result<Bytes, Status> {
    echo(channel).await
}

async fn fetch_error(endpoint: Endpoint) -> Status {
    echo(&endpoint.connect_lazy()).await.unwrap_err()
}

/// Returns `status` as a client receives it from a server.
async fn transmit(status: Status) -> Status {
    fetch_error(create_endpoint(start_server(Server::builder(), move || ready(Err(status.clone()))))).await
}

fn create_pushback(code: Code, millis: &str) -> Status {
    let mut status = Status::new(code, "later");
    status.metadata_mut().insert("grpc-retry-pushback-ms", millis.parse().unwrap());
    status
}

/// Returns the client's error from a server that handles its one connection with `serve`.
async fn fetch_error_from(serve: impl AsyncFnOnce(TcpStream)) -> Status {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let server = async {
        serve(listener.accept().await.unwrap().0).await;
        pending().await
    };
    tokio::select! {
        status = fetch_error(create_endpoint(listener.local_addr().unwrap().port())) => status,
        never = server => never,
    }
}

#[tokio::test]
async fn server_that_is_down_is_unavailable() {
    let directory = tempfile::tempdir().unwrap();
    let unix = Endpoint::from_shared(format!("unix://{}/grpc.sock", directory.path().display())).unwrap();
    for endpoint in [create_endpoint(free_port()), unix] {
        assert_verdict(endpoint.connect().await.unwrap_err(), classifiers::grpc, Verdict::UNAVAILABLE);
        assert_verdict(fetch_error(endpoint).await, classifiers::grpc, Verdict::UNAVAILABLE);
    }
}

#[tokio::test]
async fn status_from_the_server_is_classified_by_code() {
    use Code::*;
    for (codes, expected) in [
        (&[Aborted][..], Verdict::CONFLICT),
        (&[Unavailable, DeadlineExceeded], Verdict::INTERRUPTED),
        (&[Cancelled, Unknown, Internal, DataLoss, ResourceExhausted], Verdict::UNKNOWN),
        (&[InvalidArgument, NotFound, AlreadyExists, PermissionDenied, FailedPrecondition], Verdict::PERMANENT),
        (&[OutOfRange, Unimplemented, Unauthenticated], Verdict::PERMANENT),
    ] {
        for &code in codes {
            // A message that reads like a transient error must not cause a retry.
            let status = transmit(Status::new(code, "connection refused")).await;
            assert_eq!(status.code(), code);
            assert_verdict_even_as_text(status, classifiers::grpc, expected);
        }
    }
}

#[tokio::test]
async fn timeout_of_the_client_or_the_server_is_interrupted() {
    let on_client = create_endpoint(start_server(Server::builder(), pending)).timeout(ms(50));
    let on_server = create_endpoint(start_server(Server::builder().timeout(ms(50)), pending));
    for endpoint in [on_client, on_server] {
        let status = fetch_error(endpoint).await;
        assert_eq!(status.code(), Code::Cancelled);
        assert_verdict(status, classifiers::grpc, Verdict::INTERRUPTED);
    }
}

#[tokio::test]
async fn broken_connection_is_interrupted_and_retried() {
    let proxy = Proxy::to(start_server(Server::builder(), || ready(Ok(()))));
    let channel = create_endpoint(proxy.port()).connect_lazy();
    for fault in [Fault::CutBefore, Fault::CutDuring, Fault::Reset] {
        proxy.once("hello", fault);
        assert_verdict(echo(&channel).await.unwrap_err(), classifiers::grpc, Verdict::INTERRUPTED);
        proxy.once("hello", fault);
        assert_eq!(retried_echo(&channel).await.unwrap(), "hello");
    }
    assert_eq!(proxy.faults(), 6);
}

#[tokio::test]
async fn missed_keep_alive_is_interrupted() {
    let proxy = Proxy::to(start_server(Server::builder(), pending));
    proxy.once("hello", Fault::StallAfter);
    let endpoint = create_endpoint(proxy.port()).http2_keep_alive_interval(ms(200)).keep_alive_timeout(ms(200));
    assert_verdict(fetch_error(endpoint).await, classifiers::grpc, Verdict::INTERRUPTED);
    assert_eq!(proxy.faults(), 1);
}

#[tokio::test]
async fn reset_stream_is_unavailable_only_if_it_was_refused() {
    for (reason, expected) in [
        (h2::Reason::REFUSED_STREAM, Verdict::UNAVAILABLE),
        (h2::Reason::NO_ERROR, Verdict::INTERRUPTED),
        (h2::Reason::CANCEL, Verdict::INTERRUPTED),
    ] {
        let status = fetch_error_from(async |socket| {
            let mut connection = h2::server::handshake(socket).await.unwrap();
            while let Some(Ok((_request, mut response))) = connection.accept().await {
                response.send_reset(reason);
            }
        });
        assert_verdict(status.await, classifiers::grpc, expected);
    }
}

#[tokio::test]
async fn go_away_is_unavailable_only_for_a_stream_that_it_excludes() {
    for (last_stream_id, expected) in [(0, Verdict::UNAVAILABLE), (1, Verdict::INTERRUPTED)] {
        let status = fetch_error_from(async |mut socket| {
            let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
            socket.write_all(&settings).await.unwrap();
            let mut received = Vec::new();
            while !testbed::contains(&received, "hello") {
                assert_ne!(socket.read_buf(&mut received).await.unwrap(), 0);
            }
            let go_away = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, last_stream_id, 0, 0, 0, 0];
            socket.write_all(&go_away).await.unwrap();
            socket.shutdown().await.unwrap();
            let _ = socket.read_to_end(&mut received).await;
        });
        assert_verdict(status.await, classifiers::grpc, expected);
    }
}

#[tokio::test]
async fn server_without_http2_is_not_retried() {
    let status = fetch_error_from(async |mut socket| {
        socket.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        pending().await
    });
    assert_verdict(status.await, classifiers::grpc, Verdict::UNKNOWN);
}

#[tokio::test]
async fn pushback_sets_the_delay_or_forbids_a_retry() {
    let forbidden = Verdict::all([Verdict::INTERRUPTED, Verdict::PERMANENT]);
    for (code, millis, expected) in [
        (Code::Unavailable, "250", Verdict::INTERRUPTED.after(ms(250))),
        (Code::ResourceExhausted, "0", Verdict::UNAVAILABLE.after(ms(0))),
        (Code::Unavailable, "-1", forbidden),
        (Code::Unavailable, "soon", forbidden),
        (Code::InvalidArgument, "250", Verdict::PERMANENT),
    ] {
        assert_eq!(classify(&transmit(create_pushback(code, millis)).await, classifiers::grpc), expected);
    }

    let calls = Count::default();
    let throttle_once = move || ready(calls.fail_first(1).map_err(|_| create_pushback(Code::ResourceExhausted, "400")));
    let (port, started_at) = (start_server(Server::builder(), throttle_once), Instant::now());
    assert_eq!(retried_echo(&create_endpoint(port).connect_lazy()).await.unwrap(), "hello");
    assert!(started_at.elapsed() >= ms(400));
}

#[tokio::test(start_paused = true)]
async fn timeout_becomes_deadline_exceeded() {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct AppError(#[from] Status);

    #[retry_transient(classify = grpc, read_only, timeout_ms = 10)]
    async fn stall() -> Result<(), AppError> {
        pending().await
    }
    let call = Policy::new().timeout(ms(10)).retry(classifiers::grpc, pending::<Result<(), Status>>);
    for status in [tokio::time::timeout(ms(60_000), call).await.unwrap().unwrap_err(), stall().await.unwrap_err().0] {
        assert_eq!(status.code(), Code::DeadlineExceeded);
        assert_verdict(status, classifiers::grpc, Verdict::INTERRUPTED);
    }
}

#[tokio::test]
async fn injected_failure_is_retried() {
    let channel = create_endpoint(start_server(Server::builder(), || ready(Ok(())))).connect_lazy();
    assert_eq!(testing::fail_attempts(1, Verdict::UNAVAILABLE, retried_echo(&channel)).await.unwrap(), "hello");
}
