use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use retry_runtime::{Verdict, classifiers, classify};
use testbed::{Fault, Proxy, free_port};
use tokio::io::AsyncWriteExt;

use super::assert_verdict_even_as_text;
use crate::support::ms;

#[track_caller]
fn assert_error(error: io::Error, kind: ErrorKind, expected: Verdict) {
    assert_eq!(error.kind(), kind);
    assert_verdict_even_as_text(error, classifiers::io, expected);
}

/// Returns a connection into which the proxy has just injected `fault`.
fn connect_with_fault(fault: Fault) -> (TcpStream, Proxy) {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Proxy::to(server.local_addr().unwrap().port());
    proxy.once("", fault);
    let mut stream = TcpStream::connect(("127.0.0.1", proxy.port())).unwrap();
    stream.write_all(b"hello").unwrap();
    while proxy.faults() == 0 {
        std::thread::sleep(ms(1));
    }
    (stream, proxy)
}

#[test]
fn connection_refused_is_unavailable() {
    assert_error(
        TcpStream::connect(("127.0.0.1", free_port())).unwrap_err(),
        ErrorKind::ConnectionRefused,
        Verdict::UNAVAILABLE,
    );
}

#[test]
fn timeout_of_a_blocking_socket_is_interrupted() {
    let (mut stream, _proxy) = connect_with_fault(Fault::StallBefore);
    stream.set_read_timeout(Some(ms(10))).unwrap();
    assert_error(stream.read(&mut [0]).unwrap_err(), ErrorKind::WouldBlock, Verdict::INTERRUPTED);
}

#[test]
fn reset_broken_pipe_and_unexpected_eof_are_interrupted() {
    let (mut stream, _proxy) = connect_with_fault(Fault::Reset);
    assert_error(stream.read(&mut [0]).unwrap_err(), ErrorKind::ConnectionReset, Verdict::INTERRUPTED);
    assert_error(stream.write(b"x").unwrap_err(), ErrorKind::BrokenPipe, Verdict::INTERRUPTED);
    let (mut stream, _proxy) = connect_with_fault(Fault::CutBefore);
    assert_error(stream.read_exact(&mut [0]).unwrap_err(), ErrorKind::UnexpectedEof, Verdict::INTERRUPTED);
}

#[tokio::test]
async fn timeouts_are_interrupted() {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let idle_listener = socket.listen(1).unwrap();
    let address = idle_listener.local_addr().unwrap();

    let mut stream = tokio::net::TcpStream::connect(address).await.unwrap();
    let elapsed = tokio::time::timeout(ms(20), stream.write_all(&vec![0; 64 << 20])).await.unwrap_err();
    assert_verdict_even_as_text(elapsed, classifiers::io, Verdict::INTERRUPTED);

    // Once its backlog is full, the listener drops further handshakes.
    let connections: Vec<_> = (0..5).map(|_| TcpStream::connect_timeout(&address, ms(20))).collect();
    assert_error(connections.into_iter().find_map(Result::err).unwrap(), ErrorKind::TimedOut, Verdict::INTERRUPTED);
}

#[test]
fn synthetic_network_errors_are_classified() {
    use ErrorKind::*;
    assert_error(AddrNotAvailable.into(), AddrNotAvailable, Verdict::UNAVAILABLE);
    for kind in [ConnectionAborted, NotConnected, HostUnreachable, NetworkUnreachable, NetworkDown] {
        assert_error(kind.into(), kind, Verdict::INTERRUPTED);
    }
    assert_error(io::Error::other("failed to lookup address information: Try again"), Other, Verdict::UNAVAILABLE);
    let tls = io::Error::new(UnexpectedEof, "peer closed connection without sending TLS close_notify: see the manual");
    assert_error(tls, UnexpectedEof, Verdict::INTERRUPTED);
    #[cfg(target_os = "linux")]
    assert_verdict_even_as_text(io::Error::from_raw_os_error(libc::EHOSTDOWN), classifiers::io, Verdict::INTERRUPTED);
}

#[test]
fn non_network_error_kinds_are_unknown() {
    assert_eq!(classify(&std::fs::read("/no/such/file").unwrap_err(), classifiers::io), Verdict::UNKNOWN);
}
