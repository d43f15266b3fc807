//! Readers across a restart, without the attribute and with it.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use futures_util::future::join_all;
use retry_runtime::{Failure, retry_transient};
use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use testbed::{Postgres, Shutdown};

const READERS: i32 = 8;
const NAME: &str = "SELECT name FROM users, pg_sleep(0.02) WHERE id = $1";

struct Users {
    pool: PgPool,
    waits: Mutex<Vec<Duration>>,
}

impl Users {
    async fn name_without(&self, id: i32) -> sqlx::Result<String> {
        sqlx::query_scalar(NAME).bind(id).fetch_one(&self.pool).await
    }

    #[retry_transient(max = 3, base_ms = 100, classify = pg, on_retry = |failure| self.record(failure))]
    async fn name(&self, id: i32) -> sqlx::Result<String> {
        sqlx::query_scalar(NAME).bind(id).fetch_one(&self.pool).await
    }

    fn record(&self, failure: &Failure) {
        self.waits.lock().unwrap().extend(failure.wait());
    }
}

pub(crate) async fn compare(server: &Arc<Postgres>) -> anyhow::Result<()> {
    server.sql("CREATE TABLE users AS SELECT id, 'user ' || id AS name FROM generate_series(1, 100) AS id");
    println!("{READERS} readers, while PostgreSQL is restarted once and crashed once\n");
    println!("{:<24}{:>8}{:>8}{:>9}{:>14}", "", "calls", "errors", "retries", "longest wait");
    measure("without the attribute", server, Users::name_without).await?;
    measure("with the attribute", server, Users::name).await
}

async fn measure(
    label: &str,
    server: &Arc<Postgres>,
    read: impl AsyncFn(&Users, i32) -> sqlx::Result<String>,
) -> anyhow::Result<()> {
    // Each attempt can wait this long for a connection, and sqlx's default is 30 s.
    let pool = PgPoolOptions::new().acquire_timeout(Duration::from_secs(3)).connect(&server.url()).await?;
    let users = Users { pool, waits: Mutex::default() };

    let server = Arc::clone(server);
    let restarts = thread::spawn(move || {
        for mode in [Shutdown::Fast, Shutdown::Immediate] {
            thread::sleep(Duration::from_secs(1));
            server.restart(mode);
        }
        thread::sleep(Duration::from_secs(1));
    });
    let reader = async |id| {
        let mut results = Vec::new();
        while !restarts.is_finished() {
            results.push(read(&users, id).await);
        }
        results
    };
    let results: Vec<_> = join_all((1..=READERS).map(reader)).await.into_iter().flatten().collect();
    restarts.join().expect("the server did not restart");

    let errors = results.iter().filter(|result| result.is_err()).count();
    let waits = users.waits.into_inner()?;
    let longest = waits.iter().max().map_or_default(Duration::as_millis);
    println!("{label:<24}{:>8}{errors:>8}{:>9}{longest:>11} ms", results.len(), waits.len());
    Ok(())
}
