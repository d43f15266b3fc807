use std::io;
use std::rc::Rc;
use std::sync::Mutex;

use retry_runtime as renamed;
use retry_runtime::retry_transient;
use tokio::time::{Instant, timeout};

use crate::support::{Count, assert_send, ms};

#[tokio::test(start_paused = true)]
async fn caller_gets_the_last_attempts_own_error() {
    #[retry_transient(classify = io)]
    async fn read(calls: &Count) -> io::Result<()> {
        return Err(io::Error::new(io::ErrorKind::BrokenPipe, calls.increment().to_string()));
    }
    assert_eq!(read(&Count::default()).await.unwrap_err().to_string(), "4");
}

#[tokio::test(start_paused = true)]
async fn permanent_error_is_returned_immediately() {
    #[retry_transient(classify = io)]
    async fn read(calls: &Count) -> io::Result<()> {
        calls.increment();
        Err(io::ErrorKind::NotFound)?
    }
    let (calls, started_at) = (Count::default(), Instant::now());
    assert_eq!(read(&calls).await.unwrap_err().kind(), io::ErrorKind::NotFound);
    assert_eq!((calls.get(), started_at.elapsed()), (1, ms(0)));
}

#[tokio::test(start_paused = true)]
async fn waits_double_from_the_base_up_to_the_cap() {
    const BASE: u64 = 200;

    #[retry_transient(max = 2 + 3, base_ms = BASE, cap_ms = 1_000, classify = io, crate = renamed)]
    async fn read(times: &Mutex<Vec<Instant>>) -> io::Result<()> {
        times.lock().unwrap().push(Instant::now());
        Count::default().fail()
    }
    let times = Mutex::default();
    read(&times).await.unwrap_err();
    let times = times.into_inner().unwrap();
    let windows = [150..=250, 300..=500, 600..=1000, 750..=1000, 750..=1000];
    assert_eq!(times.len(), windows.len() + 1);
    for (pair, window) in times.windows(2).zip(windows) {
        assert!(window.contains(&(pair[1] - pair[0]).as_millis()), "{:?} is not in {window:?}", pair[1] - pair[0]);
    }
}

#[tokio::test(start_paused = true)]
async fn extreme_numbers_do_not_overflow() {
    #[retry_transient(max = u32::MAX, base_ms = u64::MAX, cap_ms = u64::MAX, classify = io)]
    async fn slow(calls: &Count) -> io::Result<()> {
        calls.fail_first(100)
    }
    #[retry_transient(max = 0, classify = io)]
    async fn once(calls: &Count) -> io::Result<()> {
        calls.fail_first(1)
    }
    slow(&Count::default()).await.unwrap();
    once(&Count::default()).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn dropping_the_future_stops_the_retrying() {
    #[retry_transient(classify = io)]
    async fn read(calls: &Count) -> io::Result<()> {
        calls.fail()
    }
    let calls = Count::default();
    timeout(ms(50), read(&calls)).await.unwrap_err();
    tokio::time::sleep(ms(60_000)).await;
    assert_eq!(calls.get(), 1);
}

#[tokio::test(start_paused = true)]
async fn error_is_dropped_before_the_wait() {
    struct Holding(#[expect(dead_code)] tokio::sync::OwnedMutexGuard<()>, std::marker::PhantomData<Rc<()>>);

    #[retry_transient(when = |_| true)]
    async fn read(lock: &std::sync::Arc<tokio::sync::Mutex<()>>) -> Result<(), Holding> {
        Err(Holding(lock.clone().lock_owned().await, Default::default()))
    }
    let lock = Default::default();
    let mut call = Box::pin(assert_send(read(&lock)));
    assert!(futures_util::poll!(&mut call).is_pending());
    assert!(lock.try_lock().is_ok());
}

#[tokio::test(start_paused = true)]
async fn generated_identifiers_do_not_shadow_parameters() {
    #[retry_transient(classify = io, deadline_ms = 60_000)]
    async fn read(
        calls: Count,
        call: u32,
        attempt: String,
        wait: u32,
        deadline: u32,
        handed: u32,
        result: u32,
    ) -> io::Result<String> {
        #![allow(clippy::let_and_return)]
        calls.fail_twice()?;
        let failed = Ok(format!("{call}{attempt}{wait}{deadline}{handed}{result}"));
        failed
    }
    assert_eq!(read(Count::default(), 1, "2".into(), 3, 4, 5, 6).await.unwrap(), "123456");
}
