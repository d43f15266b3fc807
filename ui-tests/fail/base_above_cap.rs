use retry_runtime::retry_transient;

const BASE_MS: u64 = 6000;

#[retry_transient(classify = io, base_ms = BASE_MS)] // error
async fn read() -> std::io::Result<()> { Ok(()) }

#[tokio::main(flavor = "current_thread")]
async fn main() {
    read().await.unwrap();
}
