use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use retry_runtime::retry_transient;
use testbed::{Postgres, Shutdown};

use crate::support::database::{deadpool, sqlx_pool};
use crate::support::{Count, wait_until};

struct Readers {
    sqlx: sqlx::PgPool,
    deadpool: deadpool_postgres::Pool,
    reads: [Count; 2],
    retries: [Count; 2],
    done: AtomicBool,
}

const SLOW_READ: &str = "SELECT $1::int8 FROM pg_sleep(0.05)";

impl Readers {
    #[retry_transient(max = 40, base_ms = 20, cap_ms = 1000, classify = pg, on_retry = |_| _ = self.retries[0].increment())]
    async fn with_sqlx(&self, id: i64) -> anyhow::Result<i64> {
        Ok(sqlx::query_scalar(SLOW_READ).bind(id).fetch_one(&self.sqlx).await?)
    }

    #[retry_transient(max = 40, base_ms = 20, cap_ms = 1000, classify = pg, on_retry = |_| _ = self.retries[1].increment())]
    async fn with_deadpool(&self, id: i64) -> anyhow::Result<i64> {
        Ok(self.deadpool.get().await?.query_one(SLOW_READ, &[&id]).await?.get(0))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_see_no_error_across_a_fast_and_an_immediate_restart() {
    let server = Postgres::start_from_template(&[]);
    let (sqlx, deadpool) = (sqlx_pool(&server.url(), 4), deadpool(&server.url(), 4));
    let readers = Arc::new(Readers {
        sqlx,
        deadpool,
        reads: Default::default(),
        retries: Default::default(),
        done: false.into(),
    });
    let tasks: Vec<_> = (0..8)
        .map(|id| {
            let (readers, driver) = (Arc::clone(&readers), id as usize % 2);
            tokio::spawn(async move {
                while !readers.done.load(SeqCst) {
                    let read = if driver == 0 { readers.with_sqlx(id).await } else { readers.with_deadpool(id).await };
                    assert_eq!(read.unwrap(), id);
                    readers.reads[driver].increment();
                }
            })
        })
        .collect();

    let counts = |counts: &[Count; 2]| [counts[0].get(), counts[1].get()];
    let reading = async || {
        let before = counts(&readers.reads);
        wait_until("both drivers read", async || {
            counts(&readers.reads).iter().zip(before).all(|(now, before)| *now > before + 8)
        })
        .await;
    };
    for how in [Shutdown::Fast, Shutdown::Immediate] {
        reading().await;
        let before = counts(&readers.retries);
        server.restart(how);
        reading().await;
        assert!(
            counts(&readers.retries).iter().zip(before).all(|(now, before)| *now > before),
            "{how:?} hit no reader"
        );
    }
    readers.done.store(true, SeqCst);
    futures_util::future::try_join_all(tasks).await.unwrap();
}
