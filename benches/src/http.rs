//! A server that counts deposits, and the HTTP clients that are compared.

use std::collections::HashSet;
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::http::HeaderMap;
use reqwest::{Client, Method, RequestBuilder, Url};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use retry_runtime::Policy;
use retry_runtime::http::{RequestBuilderExt, RetryMiddleware};

const DELAY: Duration = Duration::from_millis(1);
const POLICY: Policy = Policy::new().base(DELAY).cap(DELAY);

#[derive(Default)]
struct Deposits {
    keys: HashSet<Vec<u8>>,
    count: usize,
}

/// Applies a deposit for each request, unless it has seen the request's key before.
pub struct Server {
    pub port: u16,
    deposits: Arc<Mutex<Deposits>>,
}

impl Server {
    /// Runs on its own thread, so that callgrind does not count it.
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), deposits: Arc::default() };
        let deposits = Arc::clone(&server.deposits);
        let router = Router::new().fallback(move |headers: HeaderMap, _: Bytes| async move {
            let mut deposits = deposits.lock().unwrap();
            let key = headers.get("idempotency-key");
            deposits.count += usize::from(key.is_none_or(|key| deposits.keys.insert(key.as_bytes().to_vec())));
        });
        let serve = async { axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await };
        thread::spawn(|| create_runtime().block_on(serve));
        server
    }

    pub fn deposit_count(&self) -> usize {
        self.deposits.lock().unwrap().count
    }
}

pub fn create_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[derive(Clone, Copy, Debug)]
pub enum Contender {
    Bare,
    SendWithRetry,
    RetryMiddleware,
    ReqwestRetry,
}

/// A contender's client. Each one that retries has three retries, 1 ms apart.
pub struct Sender {
    contender: Contender,
    url: Url,
    client: Client,
    with_middleware: ClientWithMiddleware,
}

impl Sender {
    pub fn new(contender: Contender, port: u16) -> Self {
        let client = Client::builder().no_proxy().build().unwrap();
        let builder = ClientBuilder::new(client.clone());
        let builder = match contender {
            Contender::Bare | Contender::SendWithRetry => builder,
            Contender::RetryMiddleware => builder.with(RetryMiddleware::new(POLICY)),
            Contender::ReqwestRetry => {
                let policy = ExponentialBackoff::builder().retry_bounds(DELAY, DELAY).build_with_max_retries(3);
                builder.with(RetryTransientMiddleware::new_with_policy(policy))
            }
        };
        let url = format!("http://127.0.0.1:{port}/deposits").parse().unwrap();
        Self { contender, url, client, with_middleware: builder.build() }
    }

    pub fn create_request(&self, method: Method) -> RequestBuilder {
        self.client.request(method, self.url.clone())
    }

    /// Returns whether the request succeeded.
    pub async fn send(&self, request: RequestBuilder) -> bool {
        let response = match self.contender {
            Contender::Bare => request.send().await.ok(),
            Contender::SendWithRetry => request.send_with_retry(POLICY).await.ok(),
            _ => self.with_middleware.execute(request.build().unwrap()).await.ok(),
        };
        response.is_some_and(|response| response.status().is_success())
    }
}
