//! The median latency of a successful POST on loopback. The contenders take turns, so that drift affects all alike.

use std::time::Instant;

use axum::body::Bytes;
use benches::http::{Contender, Sender, Server};
use benches::quantile;
use reqwest::Method;

const CONTENDERS: [Contender; 4] =
    [Contender::Bare, Contender::SendWithRetry, Contender::RetryMiddleware, Contender::ReqwestRetry];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let server = Server::start();
    let senders = CONTENDERS.map(|contender| Sender::new(contender, server.port));
    for (length, round_count) in [(100, 20_000), (64 << 10, 5000), (1 << 20, 1000)] {
        let (body, mut samples) = (Bytes::from(vec![b'a'; length]), CONTENDERS.map(|_| Vec::new()));
        for _ in 0..round_count {
            for (sender, samples) in senders.iter().zip(&mut samples) {
                let started_at = Instant::now();
                assert!(sender.send(sender.create_request(Method::POST).body(body.clone())).await);
                samples.push(started_at.elapsed());
            }
        }
        for (contender, samples) in CONTENDERS.iter().zip(&mut samples) {
            println!("{length:>8} bytes  {:<18}{:>10.1?}", format!("{contender:?}"), quantile(samples, 0.5));
        }
    }
}
