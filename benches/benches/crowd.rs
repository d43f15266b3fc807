//! 10,000 callers during an outage of a simulated server, on a paused clock.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use backon::Retryable;
use benches::outage::backon_backoff;
use benches::quantile;
use futures_util::future::try_join_all;
use retry_runtime::{Health, Policy, classifiers};
use tokio::time::Instant;

const CALLERS: usize = 10_000;

static DB: Health = Health::new();
static POLICY: Policy = Policy::new().ride_out(&DB);
static REFUSED: AtomicUsize = AtomicUsize::new(0);

/// Fails until `recovers_at`, and then returns the time since `recovers_at`.
async fn query(recovers_at: Instant) -> io::Result<Duration> {
    Instant::now().checked_duration_since(recovers_at).ok_or_else(|| {
        REFUSED.fetch_add(1, Relaxed);
        io::ErrorKind::ConnectionRefused.into()
    })
}

async fn measure<F>(name: &str, seconds: u64, call: impl Fn(Instant) -> F) -> anyhow::Result<()>
where
    F: Future<Output = io::Result<Duration>> + Send + 'static,
{
    let recovers_at = Instant::now() + Duration::from_secs(seconds);
    let ended = try_join_all((0..CALLERS).map(|_| tokio::spawn(call(recovers_at)))).await?;
    let mut delays = ended.into_iter().collect::<io::Result<Vec<_>>>()?;
    let (retries, p99) = (REFUSED.swap(0, Relaxed) - CALLERS, quantile(&mut delays, 0.99).as_millis());
    println!("{name:<10}{seconds:>10}{retries:>18}{p99:>10}");
    Ok(())
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> anyhow::Result<()> {
    println!("{:<10}{:>10}{:>18}{:>10}", "", "outage, s", "refused retries", "p99, ms");
    for seconds in [1, 10, 25] {
        measure("Health", seconds, |recovers_at| POLICY.retry(classifiers::io, move || query(recovers_at))).await?;
        measure("backon", seconds, |recovers_at| (move || query(recovers_at)).retry(backon_backoff())).await?;
    }
    Ok(())
}
