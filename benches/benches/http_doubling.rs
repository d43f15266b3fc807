//! Deposits that are applied twice when the reply to a POST is lost.

use benches::http::{Contender, Sender, Server};
use reqwest::Method;
use retry_runtime::http::RequestBuilderExt;
use testbed::{Fault, Proxy};

const DEPOSITS: usize = 1000;

async fn measure(contender: Contender, has_keys: bool, loss_interval: usize) {
    let server = Server::start();
    let proxy = Proxy::to(server.port);
    proxy.every(loss_interval, "POST", Fault::CutAfter);
    let (sender, mut error_count) = (Sender::new(contender, proxy.port()), 0);
    for id in 0..DEPOSITS {
        let request = sender.create_request(Method::POST);
        error_count += usize::from(!sender.send(if has_keys { request.idempotency_key(id) } else { request }).await);
    }
    let (name, keys) = (format!("{contender:?}"), if has_keys { "with keys" } else { "without keys" });
    let doubled_count = server.deposit_count() - DEPOSITS;
    println!(
        "{name:<15}{keys:<13}1 in {loss_interval:<4} replies lost{doubled_count:>6} of {DEPOSITS} doubled{error_count:>6} errors"
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    for has_keys in [false, true] {
        for contender in [Contender::SendWithRetry, Contender::ReqwestRetry] {
            for loss_interval in [100, 20, 10, 5] {
                measure(contender, has_keys, loss_interval).await;
            }
        }
    }
}
