//! A `RetryPool` on a replica, with the primary as its fallback.

use futures_util::future::try_join_all;
use retry_runtime::{CommitUnknown, Policy, RetryPool};
use sqlx::{AssertSqlSafe, PgPool};
use testbed::replies::postgres_refusal;
use testbed::{Fault, Postgres, Proxy, Shutdown};
use tokio::time::timeout;

use crate::support::database::{Database, deadpool};
use crate::support::drivers::CREATE_DEPOSITS;
use crate::support::{Count, ms, new_health, wait_until};

enum Reads {
    Sqlx(RetryPool<PgPool>),
    Deadpool(RetryPool<deadpool_postgres::Pool>),
}

impl Reads {
    async fn fetch_flag(&self, sql: &str) -> anyhow::Result<bool> {
        let fetch = async {
            anyhow::Ok(match self {
                Self::Sqlx(pool) => sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(pool).await?,
                Self::Deadpool(pool) => pool.query_one(sql, &[]).await?.get(0),
            })
        };
        timeout(ms(20_000), fetch).await.expect("the statement did not fall back")
    }

    async fn is_on_replica(&self) -> anyhow::Result<bool> {
        self.fetch_flag(
            "SELECT current_setting('transaction_read_only') = 'on' AND current_setting('cluster_name') = 'replica'",
        )
        .await
    }
}

struct Cluster {
    primary: Database,
    replica: Postgres,
    replica_proxy: Proxy,
}

impl Cluster {
    fn start() -> Self {
        let primary = Database::on_dedicated_server(CREATE_DEPOSITS);
        let replica = primary.server.standby();
        replica.sql("ALTER SYSTEM SET cluster_name = 'replica'");
        replica.restart(Shutdown::Fast);
        Self { replica_proxy: Proxy::to(replica.port()), primary, replica }
    }

    /// The pools have their drivers' default timeouts.
    fn create_pools(&self, policy: Policy) -> [Reads; 2] {
        let urls = [self.primary.url_at("postgres", self.replica_proxy.port()), self.primary.url()];
        let [sqlx_replica, sqlx_primary] =
            urls.each_ref().map(|url| RetryPool::new(PgPool::connect_lazy(url).unwrap()));
        let [replica, primary] = urls.each_ref().map(|url| RetryPool::new(deadpool(url, 10)));
        [
            Reads::Sqlx(sqlx_replica.with_policy(policy).with_fallback(sqlx_primary)),
            Reads::Deadpool(replica.with_policy(policy).with_fallback(primary)),
        ]
    }
}

#[tokio::test]
async fn reads_skip_a_killed_or_unresponsive_replica_until_it_recovers() {
    let cluster = Cluster::start();
    for (reads, is_killed) in
        cluster.create_pools(Policy::new()).iter().flat_map(|reads| [(reads, true), (reads, false)])
    {
        wait_until("reads use the replica", async || reads.is_on_replica().await.unwrap()).await;
        match is_killed {
            true => cluster.replica.stop(Shutdown::Immediate),
            false => cluster.replica_proxy.rule(|_| Some(Fault::StallBefore)),
        }
        let flags = try_join_all((0..200).map(|_| reads.is_on_replica())).await.unwrap();
        assert!(!flags.contains(&true));

        // From now on only the probes connect to the replica.
        let connection_count = cluster.replica_proxy.connections();
        try_join_all((0..200).map(|_| reads.is_on_replica())).await.unwrap();
        assert!(cluster.replica_proxy.connections() - connection_count < 10);
        match is_killed {
            true => cluster.replica.resume(),
            false => cluster.replica_proxy.rule(|_| None),
        }
    }
}

#[tokio::test]
async fn replicas_health_follows_the_probes() {
    let (cluster, health) = (Cluster::start(), new_health());
    let [reads, _] = cluster.create_pools(Policy::new().ride_out(health));
    cluster.replica_proxy.refuse();
    wait_until("the replica is down", async || !reads.is_on_replica().await.unwrap() && health.is_down()).await;
    cluster.replica_proxy.accept();
    wait_until("the replica is up", async || reads.is_on_replica().await.unwrap() && !health.is_down()).await;
}

#[tokio::test]
async fn refused_write_cancelled_read_and_lost_read_each_go_to_the_primary() {
    const WRITE: &str = "INSERT INTO deposits VALUES (1) RETURNING true";
    let (cluster, health) = (Cluster::start(), new_health());
    let cancellation = postgres_refusal("40001", "canceling statement due to conflict with recovery", b'I');
    for (reads, index) in cluster.create_pools(Policy::new().ride_out(health)).iter().zip(1..) {
        for _ in 0..5 {
            reads.fetch_flag(WRITE).await.unwrap();
        }
        assert_eq!(cluster.primary.count("deposits"), 5 * index);
        assert!(reads.is_on_replica().await.unwrap() && !health.is_down());

        for (fault, alias) in [(Fault::Answer(cancellation), "cancelled"), (Fault::StallBefore, "stalled")] {
            wait_until("reads use the replica", async || reads.is_on_replica().await.unwrap()).await;
            cluster.replica_proxy.once(alias, fault);
            let sql = format!("SELECT current_setting('cluster_name') = 'replica' AS {alias}");
            assert!(!reads.fetch_flag(&sql).await.unwrap(), "{alias}");
        }
    }
}

#[tokio::test]
async fn write_whose_reply_is_lost_is_not_sent_to_the_fallback() {
    let (db, execution_count) = (Database::new(CREATE_DEPOSITS), Count::default());
    let direct = RetryPool::new(deadpool(&db.url_at("postgres", db.server.port()), 1));
    let pool = RetryPool::new(deadpool(&db.url(), 1)).with_fallback(direct);
    // The first message prepares the statement, and the second executes it.
    db.proxy.rule(move |message| (message[0] == b'B' && execution_count.increment() == 1).then_some(Fault::CutAfter));
    let error = pool.execute("INSERT INTO deposits VALUES (1)", &[]).await.unwrap_err();
    assert!(CommitUnknown::find(&error).is_some() && db.count("deposits") == 1, "{error:?}");
}
