//! The HTTP/2 frames that tell whether a request was processed.

use h2::Reason;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, sink};
use tokio::net::{TcpListener, TcpStream};

use super::server::{Reply, Server, format_url};
use super::{ALWAYS_UNAVAILABLE, Sender, expect_outcome};
use crate::support::Count;

#[tokio::test]
async fn refused_stream_is_retried_after_the_two_retries_of_reqwest() {
    for sender in Sender::all_http2() {
        let server = Server::start(vec![Reply::ResetStream(Reason::REFUSED_STREAM); 3]).await;
        let outcome = sender.send(sender.create_client().post(server.url()).body("order")).await;
        assert_eq!((outcome, server.request_count()), (expect_outcome(Some(200), &["unavailable"]), 4));
    }
}

#[tokio::test]
async fn other_stream_reset_is_ambiguous() {
    for sender in Sender::all_http2() {
        for reason in [Reason::NO_ERROR, Reason::INTERNAL_ERROR, Reason::CANCEL, Reason::ENHANCE_YOUR_CALM] {
            let (server, client) = (Server::start(vec![Reply::ResetStream(reason); 2]).await, sender.create_client());
            assert_eq!(sender.send(client.post(server.url())).await, expect_outcome(None, &["interrupted: write"]));
            assert_eq!(sender.send(client.get(server.url())).await, expect_outcome(Some(200), &["interrupted"]));
        }
    }
}

/// Replies to the first request with a GOAWAY, and closes. hyper's server does not let a test choose that frame.
async fn send_goaway(mut stream: TcpStream, last_stream_id: u32, reason: Reason, request_count: Count) {
    const EMPTY_SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
    const GOAWAY_HEADER: &[u8] = b"\0\0\x08\x07\0\0\0\0\0";
    const HEADERS_TYPE: u8 = 1;

    let (mut preface, mut header) = ([0; 24], [0; 9]);
    stream.read_exact(&mut preface).await.unwrap();
    stream.write_all(EMPTY_SETTINGS).await.unwrap();
    while header[3] != HEADERS_TYPE {
        stream.read_exact(&mut header).await.unwrap();
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        stream.read_exact(&mut vec![0; length as usize]).await.unwrap();
    }
    request_count.increment();
    let frame = [GOAWAY_HEADER, &last_stream_id.to_be_bytes(), &u32::from(reason).to_be_bytes()].concat();
    stream.write_all(&frame).await.unwrap();
    stream.shutdown().await.unwrap();
    // Closing with unread data would reset the connection.
    let _ = copy(&mut stream, &mut sink()).await;
}

#[tokio::test]
async fn only_clean_goaway_before_the_stream_allows_keyless_retry() {
    let cases = [
        (0, Reason::NO_ERROR, &ALWAYS_UNAVAILABLE[..]),
        (1, Reason::NO_ERROR, &["interrupted: write"]),
        (0, Reason::INTERNAL_ERROR, &["interrupted: write"]),
        (1, Reason::INTERNAL_ERROR, &["interrupted: write"]),
    ];
    for sender in Sender::all_http2() {
        for (last_stream_id, reason, failures) in cases {
            let (listener, request_count) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Count::default());
            let (url, server_count) = (format_url(listener.local_addr().unwrap().port()), request_count.clone());
            tokio::spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    tokio::spawn(send_goaway(stream, last_stream_id, reason, server_count.clone()));
                }
            });
            let client = sender.configure_client().retry(reqwest::retry::never()).build().unwrap();
            assert_eq!(
                sender.send(client.post(url)).await,
                expect_outcome(None, failures),
                "{last_stream_id} {reason:?}"
            );
            assert_eq!(request_count.get() as usize, failures.len());
        }
    }
}
