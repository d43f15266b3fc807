//! Calls to a `#[non_idempotent]` function that an unmarked helper hides from the compile-time check.

use std::io;

use async_trait::async_trait;
use retry_runtime::{Policy, classifiers, non_idempotent, retry_transient};
use tokio::task::yield_now;

use crate::support::Count;
use crate::support::logs::Logs;

#[non_idempotent]
async fn charge(charges: &Count) {
    charges.increment();
    yield_now().await;
}

async fn helper(charges: &Count) {
    charge(charges).await;
    yield_now().await;
}

#[retry_transient(classify = io, when = |_| true, idempotent)]
async fn checkout(charges: &Count) -> io::Result<()> {
    helper(charges).await;
    Count::default().fail()
}

#[tokio::test(start_paused = true)]
async fn write_behind_a_helper_stops_every_enclosing_retry_and_is_named() {
    #[retry_transient(classify = io)]
    async fn order(charges: &Count) -> io::Result<()> {
        let result = checkout(charges).await;
        yield_now().await;
        result
    }
    let (logs, charges) = (Logs::capture(), Count::default());
    Policy::new().retry(classifiers::io, || order(&charges)).await.unwrap_err();
    assert_eq!(charges.get(), 1);
    let logs = logs.take();
    assert_eq!(logs.len(), 3);
    assert!(
        logs.iter().all(|line| line.starts_with("WARN") && line.ends_with(r#"reason="write" write="charge""#)),
        "{logs:#?}"
    );
}

#[tokio::test(start_paused = true)]
async fn attempts_that_fail_before_the_write_are_retried() {
    #[retry_transient(max = 9, classify = io)]
    async fn pay(calls: &Count, charges: &Count) -> io::Result<()> {
        calls.fail_twice()?;
        helper(charges).await;
        Count::default().fail()
    }
    let (calls, charges) = Default::default();
    pay(&calls, &charges).await.unwrap_err();
    assert_eq!((calls.get(), charges.get()), (3, 1));
}

#[tokio::test(start_paused = true)]
async fn write_in_a_sibling_future_does_not_stop_retries() {
    #[retry_transient(classify = io)]
    async fn read(calls: &Count) -> io::Result<()> {
        yield_now().await;
        yield_now().await;
        calls.fail_twice()
    }
    let (calls, charges) = Default::default();
    let (_, read, ()) = tokio::join!(checkout(&charges), read(&calls), async {
        yield_now().await;
        charge(&charges).await
    });
    read.unwrap();
    assert_eq!(charges.get(), 2);
}

#[tokio::test(start_paused = true)]
async fn sync_transactional_and_trait_writes_count_too() {
    #[non_idempotent]
    fn mail(writes: &Count) {
        writes.increment();
    }
    #[non_idempotent(transactional)]
    async fn debit(writes: &Count) {
        writes.increment();
    }
    #[async_trait]
    trait Store {
        async fn put(&self);
        async fn delete(&self);
    }
    #[async_trait]
    #[non_idempotent(delete)]
    impl Store for Count {
        #[non_idempotent]
        async fn put(&self) {
            self.increment();
        }

        async fn delete(&self) {
            self.increment();
        }
    }

    for write in 0..4 {
        let writes = Count::default();
        let attempt = || {
            // This write happens before the attempt's future is created.
            if write == 0 {
                mail(&writes);
            }
            async {
                match write {
                    1 => debit(&writes).await,
                    2 => writes.put().await,
                    3 => writes.delete().await,
                    _ => {}
                }
                Count::default().fail()
            }
        };
        Policy::new().retry(classifiers::io, attempt).await.unwrap_err();
        assert_eq!(writes.get(), 1, "write {write}");
    }
}
