use std::io::Result;

use retry_runtime::{non_idempotent, retry_transient};

#[non_idempotent(put, delete)]
pub trait Store {
    fn get(&self) -> Result<()>;
    fn put(&self) -> Result<()>;
    fn delete(&self) -> Result<()>;
}

#[retry_transient(classify = io)]
pub async fn generic(store: &impl Store) -> Result<()> {
    store.get()
}

#[retry_transient(classify = io)]
pub async fn dynamic(store: &dyn Store) -> Result<()> {
    store.get()
}

#[async_trait::async_trait]
pub trait Mailer: Sync {
    #[non_idempotent]
    async fn send(&self) -> Result<()>;

    async fn ping(&self) -> Result<()>;

    #[retry_transient(classify = io)]
    async fn notify(&self) -> Result<()> {
        self.ping().await
    }
}
