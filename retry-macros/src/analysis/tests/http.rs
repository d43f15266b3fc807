//! HTTP requests that a retry would apply again.

use super::super::effect::{Effect, UnsafeRequest};
use super::assert_effects;

const ITEMS: &str = r#"use reqwest::{Client, Method, Request, RequestBuilder, header::HeaderName}; use uuid::Uuid;
    const KEY: HeaderName = HeaderName::from_static("idempotency-key");
    const TRACE: &str = "x-trace";
    static RUN_ID: LazyLock<Uuid> = LazyLock::new(|| Uuid::new_v4());
    struct Order { id: Uuid } fn create_order() -> Order { Order { id: Uuid::new_v4() } }
    struct Blog; impl Blog { fn post(&self, id: u8) -> Draft { Draft } }
    async fn submit(request: RequestBuilder) { request.bearer_auth(token).send().await }
    fn add_key(request: RequestBuilder, key: &str) -> RequestBuilder { request.idempotency_key(key) }
    #[non_idempotent] async fn charge(client: &Client) { client.post(url).send().await }
    struct Api { client: Client } impl Api {
        fn build(&self, method: Method) -> RequestBuilder { self.client.request(method, url).header(TRACE, 1) }
        async fn notify(&self) { self.client.post(url).json(&body).send().await }
        async fn subject(&self, client: &Client, order: &Order, blog: &Blog, key: &str) { BODY } }"#;

#[test]
fn post_or_patch_without_key_is_detected() {
    let keyless = [
        "client.post(url).send().await",
        "client.patch(url).query(&[(a, b)]).body(text).send_with_retry(policy).await",
        "reqwest::blocking::Client::new().post(url).send()?",
        "for client in clients { client.post(url).send().await; }",
        "client.request(Method::POST, url).send().await",
        "client.execute(Request::new(reqwest::Method::PATCH, url)).await",
        "let request = client.post(url).build()?; client.execute(request).await",
        "client.post(url).header(TRACE, key).header(\"x-idempotency-key\", key).send().await",
        "let mut request = client.post(url); if a { request = request.idempotency_key(key); } request.send().await",
        "client.post(a).idempotency_key(key).send().await; client.post(b).send().await",
        "self.notify().await",
        "self.build(Method::POST).send().await",
        "submit(client.post(url)).await",
    ];
    let others = [
        "client.get(url).send().await; client.put(url).send().await; client.delete(url).send().await",
        "client.post(url).idempotency_key(key).json(&body).send().await",
        "client.post(url).header(\"Idempotency-Key\", key).send().await",
        "client.post(url).header(KEY, key).send().await",
        "client.post(url).header(HeaderName::from_static(\"idempotency-key\"), key).send().await",
        "let request = client.post(url); let request = request.idempotency_key(key); request.send().await",
        "self.build(Method::GET).send().await",
        "self.build(Method::POST).idempotency_key(key).send().await",
        "submit(add_key(client.post(url), key)).await",
        "if method == Method::POST { client.get(url).send().await }",
        "router.post(handler)",
        "blog.post(1).send().await",
        "charge(client).await",
        "retry_runtime::after_commit(async move { self.notify().await })",
    ];
    assert_effects(
        ITEMS,
        |found| matches!(found.effect, Effect::Request(UnsafeRequest::Keyless(_))),
        &keyless,
        &others,
    );
}

#[test]
fn key_that_each_attempt_generates_is_detected() {
    let generated = [
        "client.post(url).idempotency_key(Uuid::new_v4()).send().await",
        "let key = Uuid::now_v7().to_string(); client.post(url).header(KEY, &key).send().await",
        "client.post(url).idempotency_key(format!(\"order-{}\", rand::random::<u64>())).send().await",
        "add_key(client.post(url), &chrono::Utc::now().to_rfc3339()).send().await",
    ];
    let stable = [
        "client.post(url).idempotency_key(key).header(TRACE, Uuid::new_v4()).send().await",
        "client.post(url).idempotency_key(order.id).send().await",
        "client.post(url).idempotency_key(format!(\"{}-{key}\", *RUN_ID)).send().await",
    ];
    assert_effects(ITEMS, |found| found.effect == Effect::Request(UnsafeRequest::GeneratedKey), &generated, &stable);
}

#[track_caller]
fn assert_keyless_requests(items: &str, keyless: &[&str], others: &[&str]) {
    let items = format!("{ITEMS} {items}");
    assert_effects(&items, |found| matches!(found.effect, Effect::Request(UnsafeRequest::Keyless(_))), keyless, others);
}

#[test]
fn request_is_traced_through_method_that_shares_its_name_with_a_local_one() {
    let items = r#"struct Settings; impl Settings {
            fn bearer_auth(&self, scope: &str) -> String { String::new() }
            fn idempotency_key(&self, scope: &str) -> String { String::new() } }
        trait KeyExt { fn with_key(self, key: &str) -> Self; }
        impl KeyExt for RequestBuilder { fn with_key(self, key: &str) -> Self { self.header(KEY, key) } }"#;
    let others = [
        "client.get(url).bearer_auth(token).send().await",
        "client.post(url).bearer_auth(token).idempotency_key(key).send().await",
        "client.post(url).with_key(key).send().await",
    ];
    assert_keyless_requests(items, &["client.post(url).bearer_auth(token).send().await"], &others);
}

#[test]
fn request_is_traced_through_closures() {
    let keyless = [
        "headers.iter().fold(client.post(url), |request, (name, value)| request.header(name, value)).send().await",
        "headers.iter().try_fold(client.post(url), |request, name| Ok(request.header(name, 1)))?.send().await",
        "urls.iter().map(|url| client.post(url)).map(|request| request.send())",
        "urls.iter().filter_map(|url| Some(client.post(url))).map(submit)",
    ];
    let others = [
        "headers.iter().fold(client.get(url), |request, (name, value)| request.header(name, value)).send().await",
        "names.fold(client.post(url).idempotency_key(key), |request, name| request.header(name, 1)).send().await",
        "names.fold(client.post(url), |request, name| request.header(name, 1)).idempotency_key(key).send().await",
        "urls.map(|url| client.post(url)).map(|request| request.idempotency_key(key)).map(|request| request.send())",
        "self.add_key_then(client.post(url), |request| request.send())",
    ];
    assert_keyless_requests("", &keyless, &others);
}

#[test]
fn other_constructors_and_send_methods_are_detected() {
    let keyless = [
        "Client::post(client, url).send().await",
        "client.execute(http::Request::post(url).body(text)?.try_into()?).await",
        "client.execute(Request::try_from(http::Request::patch(url).body(text)?)?).await",
        "client.execute(http::Request::builder().method(Method::POST).uri(url).body(text)?.try_into()?).await",
        "let builder = http::Request::builder().uri(url); client.execute(builder.method(\"POST\").body(text)?).await",
        "client.request(\"POST\".parse()?, url).send().await",
        "client.request(Method::from_str(\"PATCH\")?, url).send().await",
        "client.execute(anyhow::Context::context(client.post(url).build(), \"build\")?).await",
        "client.execute_with_extensions(client.post(url).build()?, &mut extensions).await",
        "ureq::post(url).send(body)",
        "ureq::post(url).send_json(&body)",
        "agent.post(url).send_empty()",
    ];
    let others = [
        "Client::get(client, url).send().await",
        "client.request(\"GET\".parse()?, url).send().await",
        "client.request(\"POST\".parse()?, url).idempotency_key(key).send().await",
        "client.execute(http::Request::post(url).header(KEY, key).body(text)?.try_into()?).await",
        "client.execute(http::Request::builder().method(Method::GET).body(text)?).await",
        "client.execute(http::Request::builder().method(Method::POST).header(KEY, key).body(text)?).await",
        "client.execute(http::Request::builder().header(KEY, key).method(Method::POST).body(text)?).await",
        "let builder = http::Request::builder().header(KEY, key); client.execute(builder.method(Method::POST)).await",
        "ureq::post(url).header(KEY, key).send_json(&body)",
        "ureq::post(url).set(KEY, key).send_json(&body)",
        "builder.header(KEY, key).post().send().await",
        "ureq::put(url).send(body)",
        "sender.send(client.post(url)).await",
        "axum::serve(listener, axum::Router::new().route(\"/\", axum::routing::post(handler).patch(handler))).await",
    ];
    assert_keyless_requests("", &keyless, &others);
}

#[test]
fn key_from_counter_clock_or_new_struct_is_detected() {
    let items = format!(
        r#"{ITEMS} fn generate_id() -> String {{ format!("id-{{:?}}", std::time::SystemTime::now()) }}
        struct Job {{ id: String, name: String }} impl Job {{
            fn new(name: &str) -> Self {{ Self {{ id: generate_id(), name: name.to_owned() }} }}
            fn try_new() -> Result<Self> {{ Ok(Self::new("job")) }}
            fn from_id(id: Option<String>) -> Self {{ Self {{ id: id.unwrap_or_else(generate_id), name }} }}
            fn get_or_create(job: Option<Self>) -> Self {{ if let Some(job) = job {{ return job; }} Self::new("job") }}
            fn with_id(mut self, id: String) -> Self {{ self.id = id; self }} }}"#
    );
    let generated = [
        "client.post(url).idempotency_key(COUNTER.fetch_add(1, Ordering::SeqCst))",
        "client.post(url).idempotency_key(std::time::UNIX_EPOCH.elapsed()?.as_nanos())",
        "let job = Job { id: generate_id(), name }; client.post(url).idempotency_key(&job.id)",
        "let job = Job::new(key); client.post(url).idempotency_key(&job.id)",
        "let Job { id, .. } = Job::try_new()?; client.post(url).idempotency_key(id)",
        "client.post(url).idempotency_key(create_order().id)",
    ];
    let stable = [
        "create_order(); client.post(url).idempotency_key(order.id)",
        "let job = Job::new(key); client.post(url).idempotency_key(&job.name)",
        "let job = Job { id: key.into(), ..Job::new(key) }; client.post(url).idempotency_key(&job.id)",
        "let job = Job::from_id(Some(key.into())); client.post(url).idempotency_key(&job.id)",
        "let job = Job::new(key).with_id(key.into()); client.post(url).idempotency_key(&job.id)",
        "let job = Job::get_or_create(job); client.post(url).idempotency_key(&job.id)",
        "let mut job = Job::new(key); job.id = key.into(); client.post(url).idempotency_key(&job.id)",
        "let (_, order) = (create_order(), order); client.post(url).idempotency_key(order.id)",
    ];
    assert_effects(&items, |found| found.effect == Effect::Request(UnsafeRequest::GeneratedKey), &generated, &stable);
}
