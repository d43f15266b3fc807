//! The contexts in which a retried function can be declared, and the attributes that it can be combined with.

use std::fmt::Debug;
use std::io;
use std::rc::Rc;

use async_trait::async_trait;
use axum::extract::{Path, State};
use axum::handler::Handler;
use axum::http::StatusCode;
use retry_runtime::{Policy, non_idempotent, retry_transient};

use crate::support::logs::Logs;
use crate::support::{Count, assert_send};

#[tokio::test(start_paused = true)]
async fn type_aliases_and_coercions_are_preserved() {
    type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

    #[retry_transient(classify = io)]
    async fn read(calls: &Count, early: bool) -> Outcome<(Box<dyn Debug + Send>, &'static [u8])> {
        calls.fail_twice()?;
        if early {
            return Ok((Box::new("early"), &[1]));
        }
        Ok((Box::new("7".parse::<u8>()?), &[1, 2]))
    }
    assert_eq!(format!("{:?}", read(&Count::default(), true).await.unwrap()), r#"("early", [1])"#);
    assert_eq!(format!("{:?}", read(&Count::default(), false).await.unwrap()), "(7, [1, 2])");
}

#[tokio::test(start_paused = true)]
async fn native_async_trait_methods_are_retried() {
    trait Store {
        fn calls(&self) -> &Count;
        async fn get(&self, key: String) -> io::Result<String>;
        fn promised(&self) -> impl Future<Output = io::Result<u8>> + Send;

        #[retry_transient(classify = io)]
        async fn provided(&self) -> io::Result<u32> {
            self.calls().fail_twice().map(|()| self.calls().get())
        }
    }
    impl Store for Count {
        fn calls(&self) -> &Count {
            self
        }

        #[retry_transient(classify = io)]
        async fn get(&self, key: String) -> io::Result<String> {
            self.fail_twice().map(|()| key)
        }

        #[retry_transient(classify = io)]
        async fn promised(&self) -> io::Result<u8> {
            self.fail_twice().map(|()| 1)
        }
    }
    assert_eq!(Store::get(&Count::default(), "k".into()).await.unwrap(), "k");
    assert_eq!(Count::default().promised().await.unwrap(), 1);
    assert_eq!(Count::default().provided().await.unwrap(), 3);
}

struct Secret(u8);

#[async_trait]
trait Boxed: Send + Sync {
    async fn get(&self, key: String, secret: Secret, pair: (u8, String)) -> io::Result<String>;
    async fn change(&mut self, tags: Vec<u8>, text: &str) -> io::Result<String>;
    async fn traced_outside(&self, key: String) -> io::Result<String>;
    async fn traced_inside(&self, key: String) -> io::Result<String>;

    #[retry_transient(classify = io)]
    async fn provided(&self, calls: &Count) -> io::Result<u32> {
        calls.fail_twice().map(|()| calls.get())
    }
}

#[derive(Default)]
struct Service {
    calls: Count,
    retry: Policy,
    changes: u8,
}

#[async_trait]
impl Boxed for Service {
    #[retry_transient(classify = io, policy = self.retry)]
    async fn get(&self, mut key: String, secret: Secret, (mut n, text): (u8, String)) -> io::Result<String> {
        key.push('!');
        n += secret.0;
        self.calls.fail_twice()?;
        Ok(format!("{key}{n}") + &text)
    }

    #[retry_transient(classify = io)]
    async fn change(&mut self, mut tags: Vec<u8>, mut text: &str) -> io::Result<String> {
        self.changes += 1;
        tags.push(self.changes);
        text = &text[1..];
        self.calls.fail_twice()?;
        Ok(format!("{tags:?}{text}"))
    }

    #[tracing::instrument(skip_all)]
    #[retry_transient(classify = io)]
    async fn traced_outside(&self, key: String) -> io::Result<String> {
        self.calls.fail_twice().map(|()| key)
    }

    #[retry_transient(classify = io)]
    #[tracing::instrument(skip_all)]
    async fn traced_inside(&self, key: String) -> io::Result<String> {
        self.calls.fail_twice().map(|()| key)
    }
}

#[tokio::test(start_paused = true)]
async fn async_trait_methods_are_retried() {
    let service = || Box::new(Service::default()) as Box<dyn Boxed>;
    assert_eq!(service().get("k".into(), Secret(2), (1, "t".into())).await.unwrap(), "k!3t");
    assert_eq!(service().change(vec![0], "xy").await.unwrap(), "[0, 3]y");
    assert_eq!(service().traced_outside("k".into()).await.unwrap(), "k");
    assert_eq!(service().traced_inside("k".into()).await.unwrap(), "k");
    assert_eq!(service().provided(&Count::default()).await.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn async_trait_methods_without_send_are_retried() {
    #[async_trait(?Send)]
    trait Local {
        async fn get(&self, key: Rc<u8>) -> io::Result<Rc<u8>>;
    }
    #[async_trait(?Send)]
    impl Local for Count {
        #[retry_transient(classify = io)]
        async fn get(&self, key: Rc<u8>) -> io::Result<Rc<u8>> {
            self.fail_twice().map(|()| key)
        }
    }
    assert_eq!(*Local::get(&Count::default(), Rc::new(4)).await.unwrap(), 4);
}

#[tokio::test(start_paused = true)]
async fn instrument_in_either_order_gives_one_span_around_the_retries() {
    #[tracing::instrument(skip(calls, secret), err, ret)]
    #[retry_transient(classify = io)]
    async fn outside(calls: Count, secret: Secret, mut key: String) -> io::Result<String> {
        key.push(secret.0.into());
        calls.fail_twice().map(|()| key)
    }
    #[retry_transient(classify = io)]
    #[tracing::instrument(skip(calls, secret))]
    async fn inside(calls: Count, secret: Secret, mut key: String) -> io::Result<String> {
        key.push(secret.0.into());
        calls.fail_twice().map(|()| key)
    }
    let logs = Logs::capture();
    assert_eq!(assert_send(outside(Count::default(), Secret(b'!'), "k".into())).await.unwrap(), "k!");
    assert_eq!(assert_send(inside(Count::default(), Secret(b'!'), "k".into())).await.unwrap(), "k!");
    let spans: Vec<_> = logs.take().iter().map(|line| line.split(": ").next().unwrap().to_owned()).collect();
    assert_eq!(
        spans,
        [r#"WARN outside{key="k"}"#, r#"WARN outside{key="k"}"#, r#"WARN inside{key="k"}"#, r#"WARN inside{key="k"}"#]
    );
}

#[tokio::test(start_paused = true)]
async fn functions_generated_by_macro_rules_are_retried() {
    macro_rules! reader {
        ($name:ident($this:ident, $key:ident: $ty:ty) -> $result:ty, $max:expr, $classify:expr, $body:block) => {
            struct Made {
                calls: Count,
                changes: u8,
            }
            impl Made {
                #[retry_transient(max = $max, classify = $classify)]
                async fn $name(&mut $this, mut $key: $ty) -> $result $body
            }
        };
    }
    reader!(made(self, key: String) -> io::Result<String>, 2, io, {
        key.push('!');
        self.changes += 1;
        self.calls.fail_twice().map(|()| key)
    });
    assert_eq!(Made { calls: Count::default(), changes: 0 }.made("k".into()).await.unwrap(), "k!");
}

#[tokio::test(start_paused = true)]
async fn mockall_mocks_marked_traits_and_retried_methods() {
    #[non_idempotent(put)]
    #[mockall::automock]
    #[async_trait]
    trait Store {
        async fn get(&self) -> io::Result<u8>;
        async fn put(&self, value: u8) -> io::Result<()>;
    }
    #[retry_transient(classify = io)]
    async fn read(store: &(dyn Store + Sync)) -> io::Result<u8> {
        store.get().await
    }
    let (mut store, calls) = (MockStore::new(), Count::default());
    store.expect_get().times(3).returning(move || calls.fail_twice().map(|()| 9));
    store.expect_put().times(1).returning(|_| Ok(()));
    let value = read(&store).await.unwrap();
    store.put(value).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn retried_function_is_a_valid_axum_handler() {
    #[retry_transient(when = |status| *status == StatusCode::SERVICE_UNAVAILABLE)]
    async fn handler(
        State(calls): State<Count>,
        Path(path): Path<String>,
        body: String,
    ) -> Result<impl axum::response::IntoResponse, StatusCode> {
        calls.fail_twice().map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
        Ok(path + &body)
    }
    #[retry_transient(when = |_| true)]
    async fn plain(State(calls): State<Count>, body: String) -> Result<String, StatusCode> {
        calls.fail_twice().map_err(|_| StatusCode::SERVICE_UNAVAILABLE).map(|()| body)
    }
    let _routed = axum::Router::<Count>::new().route("/{id}", axum::routing::get(handler));
    let response = plain.call(axum::extract::Request::new("hello".into()), Count::default()).await;
    assert_eq!(axum::body::to_bytes(response.into_body(), 99).await.unwrap(), "hello");
}
