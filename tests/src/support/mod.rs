pub mod database;
pub mod drivers;
pub mod grpc;
pub mod logs;
pub mod mariadb;
pub mod pools;
pub mod rabbitmq;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use retry_runtime::{Health, Policy};

/// A policy with a base delay of 1 ms, for tests on a real clock.
pub const FAST_RETRY: Policy = Policy::new().base(ms(1));

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Returns a `Health` that no other test shares.
pub fn new_health() -> &'static Health {
    Box::leak(Box::default())
}

pub fn connection_reset() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}

/// A counter that is shared by its clones.
#[derive(Clone, Debug, Default)]
pub struct Count(Arc<AtomicU32>);

impl Count {
    /// Returns the new count.
    pub fn increment(&self) -> u32 {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub fn get(&self) -> u32 {
        self.0.load(SeqCst)
    }

    /// Counts a call, and fails the first `failures` of them.
    pub fn fail_first(&self, failures: u32) -> io::Result<()> {
        if self.increment() <= failures { Err(connection_reset()) } else { Ok(()) }
    }

    pub fn fail_twice(&self) -> io::Result<()> {
        self.fail_first(2)
    }

    pub fn fail(&self) -> io::Result<()> {
        self.fail_first(u32::MAX)
    }
}

/// Compiles only if the future is `Send`.
pub fn assert_send<F: Future + Send>(future: F) -> F {
    future
}

/// Polls until `condition` holds. Panics with `description` after one minute.
pub async fn wait_until(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let polling = async {
        loop {
            let started_at = tokio::time::Instant::now();
            if condition().await {
                break;
            }
            // An expensive condition is polled less often, which leaves the CPU to the other tests.
            tokio::time::sleep((4 * started_at.elapsed()).clamp(ms(10), ms(100))).await;
        }
    };
    let result = tokio::time::timeout(Duration::from_mins(1), polling).await;
    result.unwrap_or_else(|_| panic!("timed out after 60 s waiting until {description}"));
}

/// Returns `prefix` with a suffix that is unique in this process.
pub fn unique_name(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}_{}", NEXT.fetch_add(1, SeqCst))
}

pub fn read_env_setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}
