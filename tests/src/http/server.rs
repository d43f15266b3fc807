//! A hyper server on loopback that follows a script, over HTTP/1 and HTTP/2.

use std::collections::VecDeque;
use std::future::pending;
use std::sync::{Arc, Mutex};

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

/// What the server does after it has read a request.
#[derive(Clone, Debug)]
pub enum Reply {
    Status(u16),
    WithHeaders(u16, Vec<(&'static str, String)>),
    Disconnect,
    Stall,
    /// Only for HTTP/2.
    ResetStream(h2::Reason),
}

impl Reply {
    pub fn retry_after(status: u16, value: &str) -> Self {
        Self::WithHeaders(status, vec![("retry-after", value.to_owned())])
    }

    pub fn redirect(status: u16, location: &str) -> Self {
        Self::WithHeaders(status, vec![("location", location.to_owned())])
    }
}

#[derive(Clone)]
pub struct Server {
    pub port: u16,
    script: Arc<Mutex<VecDeque<Reply>>>,
    requests: Arc<Mutex<Vec<Request<Bytes>>>>,
}

impl Server {
    /// After `script`, every reply is 200. Each response's body is the number of its request, from 1.
    pub async fn start(script: impl IntoIterator<Item = Reply>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, script) = (listener.local_addr().unwrap().port(), script.into_iter().collect());
        let server = Self { port, script: Arc::new(Mutex::new(script)), requests: Arc::default() };
        let acceptor = server.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(acceptor.clone().serve_connection(stream));
            }
        });
        server
    }

    pub fn url(&self) -> String {
        format_url(self.port)
    }

    pub fn requests(&self) -> Vec<Request<Bytes>> {
        self.requests.lock().unwrap().clone()
    }

    pub fn request_count(&self) -> usize {
        self.requests.lock().unwrap().len()
    }

    async fn serve_connection(self, stream: TcpStream) {
        stream.set_nodelay(true).unwrap();
        let (builder, disconnect) = (auto::Builder::new(TokioExecutor::new()), Arc::new(Notify::new()));
        let service = service_fn(|request| self.clone().handle_request(request, Arc::clone(&disconnect)));
        tokio::select! {
            _ = builder.serve_connection(TokioIo::new(stream), service) => {}
            () = disconnect.notified() => {}
        }
    }

    async fn handle_request(
        self,
        request: Request<Incoming>,
        disconnect: Arc<Notify>,
    ) -> Result<Response<Full<Bytes>>, h2::Error> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        self.requests.lock().unwrap().push(Request::from_parts(head, body));
        let reply = self.script.lock().unwrap().pop_front();
        let (status, headers) = match reply.unwrap_or(Reply::Status(200)) {
            Reply::Status(status) => (status, Vec::new()),
            Reply::WithHeaders(status, headers) => (status, headers),
            Reply::Disconnect => {
                disconnect.notify_one();
                pending().await
            }
            Reply::Stall => pending().await,
            Reply::ResetStream(reason) => return Err(reason.into()),
        };
        let response = headers.into_iter().fold(Response::builder(), |head, (name, value)| head.header(name, value));
        Ok(response.status(status).body(self.request_count().to_string().into()).unwrap())
    }
}

pub fn format_url(port: u16) -> String {
    format!("http://127.0.0.1:{port}/")
}
