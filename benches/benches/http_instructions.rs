//! The client's instructions in 1,000 successful requests on one connection, by callgrind. `run` subtracts those of a
//! bare `send`.

use benches::http::{Contender, Sender, Server, create_runtime};
use gungraun::prelude::*;
use reqwest::{Method, RequestBuilder};
use retry_runtime::http::RequestBuilderExt;
use tokio::runtime::Runtime;

type CreateRequest = fn(&Sender) -> RequestBuilder;

fn create_get(sender: &Sender) -> RequestBuilder {
    sender.create_request(Method::GET)
}

fn create_post<const LENGTH: usize>(sender: &Sender) -> RequestBuilder {
    sender.create_request(Method::POST).header("content-type", "text/plain").body(&[b'a'; LENGTH][..])
}

fn connect(contender: Contender) -> (Runtime, Sender) {
    let (runtime, sender) = (create_runtime(), Sender::new(contender, Server::start().port));
    assert!(runtime.block_on(sender.send(create_get(&sender))));
    (runtime, sender)
}

/// A closure inside a benchmark's own function would match callgrind's toggle, and switch the counting off.
#[inline(never)]
fn repeat_request(runtime: &Runtime, sender: &Sender, create_request: CreateRequest) {
    runtime.block_on(async {
        for _ in 0..1000 {
            assert!(sender.send(create_request(sender)).await);
        }
    });
}

macro_rules! benchmarks {
    ($($name:ident: $contender:ident),*) => {
        $(
            #[library_benchmark]
            #[bench::get(connect(Contender::$contender), create_get)]
            #[bench::post(connect(Contender::$contender), create_post::<100>)]
            #[bench::keyed_post(connect(Contender::$contender), |sender| create_post::<100>(sender).idempotency_key(1))]
            #[bench::large_post(connect(Contender::$contender), create_post::<32_768>)]
            fn $name(client: (Runtime, Sender), create_request: CreateRequest) {
                repeat_request(&client.0, &client.1, create_request);
            }
        )*
        library_benchmark_group!(name = success, benchmarks = [$($name),*]);
    };
}
benchmarks!(bare: Bare, send_with_retry: SendWithRetry, retry_middleware: RetryMiddleware, reqwest_retry: ReqwestRetry);

main!(library_benchmark_groups = success);
