//! Each policy option through each entry point, on a paused clock.
//!
//! A real server cannot share a paused clock, so the pools here use a mock connector.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::future::BoxFuture;
use retry_runtime::classifiers::pg;
use retry_runtime::{Budget, Failure, Policy, Reason, Redial, RetryPool, Verdict, classify, retry_transient, testing};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_postgres::{Client, Config, NoTls};

use crate::support::{Count, ms, new_health};

#[derive(Clone, Default)]
struct Outage {
    connect_count: Count,
    is_unresponsive: bool,
}

impl Outage {
    /// Fails immediately with "connection closed", or never completes if `is_unresponsive`.
    async fn open_connection<T>(self) -> Result<T, tokio_postgres::Error> {
        self.connect_count.increment();
        let (socket, peer) = tokio::io::duplex(1024);
        let _peer = self.is_unresponsive.then_some(peer);
        Err(Config::new().user("any").connect_raw(socket, NoTls).await.err().unwrap())
    }

    fn pool(&self) -> deadpool_postgres::Pool {
        deadpool_postgres::Pool::builder(deadpool_postgres::Manager::from_connect(
            Config::new(),
            self.clone(),
            Default::default(),
        ))
        .build()
        .unwrap()
    }
}

impl deadpool_postgres::Connect for Outage {
    fn connect(&self, _: &Config) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        Box::pin(self.clone().open_connection())
    }
}

#[derive(Clone, Copy, Debug)]
enum Entry {
    Attribute,
    Policy,
    Transaction,
    PolicyTransaction,
    Pool,
    FirstConnection,
}

const ENTRIES: [Entry; 6] = [
    Entry::Attribute,
    Entry::Policy,
    Entry::Transaction,
    Entry::PolicyTransaction,
    Entry::Pool,
    Entry::FirstConnection,
];

impl Entry {
    async fn call(self, policy: Policy, outage: &Outage) -> anyhow::Result<()> {
        #[retry_transient(classify = pg, policy = policy)]
        async fn attribute(policy: Policy, outage: &Outage) -> anyhow::Result<()> {
            Ok(outage.clone().open_connection().await?)
        }
        #[retry_transient(classify = pg, policy = &policy, transaction(tx = outage.pool()))]
        async fn transaction(policy: Policy, outage: &Outage) -> anyhow::Result<()> {
            Ok(())
        }
        let owned = outage.clone();
        match self {
            Self::Attribute => attribute(policy, outage).await,
            Self::Policy => Ok(policy.retry(pg, || outage.clone().open_connection()).await?),
            Self::Transaction => transaction(policy, outage).await,
            Self::PolicyTransaction => policy.transaction(&outage.pool()).run(pg, async |_| Ok(())).await,
            Self::Pool => {
                Ok(RetryPool::new(outage.pool()).with_policy(policy).execute("DELETE FROM t", &[]).await.map(drop)?)
            }
            Self::FirstConnection => Ok(Redial::new()
                .policy(policy)
                .connect(pg, move || owned.clone().open_connection::<retry_runtime::PgSession>())
                .await
                .map(drop)?),
        }
    }

    /// Runs a call that fails. Returns the attempt count, the elapsed time and the reason for giving up.
    async fn fail(self, policy: Policy, is_unresponsive: bool) -> (u32, Duration, Reason) {
        thread_local!(static SEEN: RefCell<Vec<(u32, Option<Reason>)>> = const { RefCell::new(Vec::new()) });
        fn record(failure: &Failure) {
            SEEN.with_borrow_mut(|seen| seen.push((failure.attempt(), failure.reason())));
        }

        let (outage, started_at) = (Outage { is_unresponsive, ..Outage::default() }, Instant::now());
        let error = self.call(policy.on_retry(record).on_give_up(record), &outage).await.unwrap_err();
        assert_eq!(classify(error.as_ref(), pg), Verdict::INTERRUPTED, "{self:?}: {error:?}");
        let seen = SEEN.take();
        assert!(seen.iter().map(|&(attempt, _)| attempt).eq(1..=outage.connect_count.get()), "{self:?}: {seen:?}");
        (outage.connect_count.get(), started_at.elapsed(), seen.last().unwrap().1.unwrap())
    }
}

#[tokio::test(start_paused = true)]
async fn max_base_and_cap_bound_attempts_and_delays() {
    for entry in ENTRIES {
        let (attempts, elapsed, reason) = entry.fail(Policy::new().max(4).base(ms(1000)).cap(ms(2000)), false).await;
        assert_eq!((attempts, reason), (5, Reason::Attempts), "{entry:?}");
        assert!((ms(750 + 3 * 1500)..=ms(1250 + 3 * 2000)).contains(&elapsed), "{entry:?}: {elapsed:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn no_retry_starts_after_the_deadline() {
    for entry in ENTRIES {
        let (attempts, elapsed, reason) = entry.fail(Policy::new().max(99).deadline(ms(1000)), false).await;
        assert_eq!((attempts, reason), (4, Reason::Deadline), "{entry:?}");
        assert!(elapsed <= ms(1000));
    }
}

#[tokio::test(start_paused = true)]
async fn timeout_abandons_each_attempt() {
    for entry in ENTRIES {
        let (attempts, elapsed, _) = entry.fail(Policy::new().timeout(ms(5000)), true).await;
        assert_eq!((attempts, elapsed.as_secs()), (4, 20), "{entry:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn budget_stops_the_retries() {
    for entry in ENTRIES {
        let budget = Box::leak(Box::new(Budget::with_reserve(2)));
        let (attempts, _, reason) = entry.fail(Policy::new().budget(budget), false).await;
        assert_eq!((attempts, reason), (3, Reason::Budget), "{entry:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn call_waits_for_an_outage_until_the_deadline() {
    for entry in ENTRIES {
        let (health, budget) = (new_health(), Box::leak(Box::new(Budget::with_reserve(2))));
        let (attempts, elapsed, reason) = entry.fail(Policy::new().budget(budget).ride_out(health), false).await;
        assert_eq!((elapsed.as_secs(), reason, health.is_down()), (30, Reason::Deadline, true), "{entry:?}");
        assert!((300..=600).contains(&attempts), "{entry:?}: {attempts}");
    }
}

#[tokio::test(start_paused = true)]
async fn timeout_while_connecting_is_an_outage() {
    for entry in [Entry::Transaction, Entry::PolicyTransaction, Entry::Pool, Entry::FirstConnection] {
        let health = new_health();
        let (_, _, reason) = entry.fail(Policy::new().timeout(ms(500)).ride_out(health), true).await;
        assert_eq!((reason, health.is_down()), (Reason::Deadline, true), "{entry:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn connecting_is_bounded_without_a_timeout_option() {
    for entry in [Entry::Transaction, Entry::PolicyTransaction, Entry::Pool, Entry::FirstConnection] {
        let (outage, started_at) = (Outage { is_unresponsive: true, ..Outage::default() }, Instant::now());
        entry.call(Policy::new(), &outage).await.unwrap_err();
        // A pool that shows no progress at all may only be queueing, so each attempt tries it twice.
        let expected_count = if let Entry::FirstConnection = entry { 4 } else { 8 };
        let (connect_count, elapsed) = (outage.connect_count.get(), started_at.elapsed());
        assert_eq!((connect_count, elapsed.as_secs()), (expected_count, 10 * u64::from(expected_count)), "{entry:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn extreme_durations_are_clamped_and_do_not_busy_loop() {
    for entry in ENTRIES {
        let (attempts, elapsed, _) =
            entry.fail(Policy::new().max(100).base(Duration::ZERO).cap(Duration::ZERO), false).await;
        assert!(attempts == 101 && elapsed >= ms(100), "{entry:?}: {elapsed:?}");
        let (_, elapsed, _) = entry
            .fail(
                Policy::new().max(1).base(Duration::MAX).cap(ms(100)).deadline(Duration::MAX).timeout(Duration::MAX),
                false,
            )
            .await;
        assert!(elapsed <= ms(100));
        assert_eq!(entry.fail(Policy::new().deadline(Duration::ZERO).timeout(Duration::ZERO), true).await.0, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn layers_do_not_multiply_attempts() {
    for entry in ENTRIES {
        let outage = Outage::default();
        let middle = || Policy::new().retry(pg, || entry.call(Policy::new(), &outage));
        Policy::new().retry(pg, middle).await.unwrap_err();
        assert_eq!(outage.connect_count.get(), 4, "{entry:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn panic_in_a_hook_changes_nothing() {
    for entry in ENTRIES {
        let (outage, panic) = (Outage::default(), |_: &Failure| std::panic::resume_unwind(Box::new(())));
        entry.call(Policy::new().on_retry(panic).on_give_up(panic), &outage).await.unwrap_err();
        assert_eq!(outage.connect_count.get(), 4, "{entry:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn without_waits_is_scoped_to_its_own_future() {
    for entry in ENTRIES {
        let timed = async |outage: Outage| {
            let started_at = Instant::now();
            entry.call(Policy::new(), &outage).await.unwrap_err();
            (outage.connect_count.get(), started_at.elapsed().is_zero())
        };
        let both = tokio::join!(testing::without_waits(timed(Outage::default())), timed(Outage::default()));
        assert_eq!(both, ((4, true), (4, false)), "{entry:?}");
    }
}
