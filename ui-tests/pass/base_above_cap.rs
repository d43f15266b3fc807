use retry_runtime::retry_transient;

const BASE_MS: u64 = 5000;

#[retry_transient(classify = io, base_ms = BASE_MS)]
async fn read() -> std::io::Result<()> { Ok(()) }

#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    read().await.unwrap();
}
