//! A tonic server and client for one unary method, whose messages are raw bytes.

use std::convert::Infallible;
use std::net::Ipv4Addr;

use bytes::{Buf, BufMut, Bytes};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status};
use tower::service_fn;

#[derive(Clone, Copy)]
struct RawCodec;

impl Codec for RawCodec {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }
}

impl Decoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}

/// Runs `server` until the runtime ends, and returns its port. It echoes each request for which `handler` succeeds.
pub fn start_server<F>(server: Server, handler: impl Fn() -> F + Clone + Send + Sync + 'static) -> u16
where
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let method = service_fn(move |request: Request<Bytes>| {
        let result = handler();
        async { result.await.map(|()| Response::new(request.into_inner())) }
    });
    let service = service_fn(move |request: http::Request<tonic::body::Body>| {
        let method = method.clone();
        async { Ok::<_, Infallible>(tonic::server::Grpc::new(RawCodec).unary(method, request).await) }
    });
    let incoming = TcpIncoming::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let port = incoming.local_addr().unwrap().port();
    tokio::spawn(server.serve_with_incoming(service, incoming));
    port
}

pub fn create_endpoint(port: u16) -> Endpoint {
    Endpoint::from_shared(format!("http://127.0.0.1:{port}")).unwrap()
}

/// Sends the message `hello`, as a generated client would.
pub async fn echo(channel: &Channel) -> Result<Bytes, Status> {
    let mut client = tonic::client::Grpc::new(channel.clone());
    client.ready().await.unwrap();
    let path = "/test.Echo/Echo".parse().unwrap();
    client.unary(Request::new(Bytes::from("hello")), path, RawCodec).await.map(Response::into_inner)
}
