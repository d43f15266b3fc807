//! The size of each future, the allocations of a success, and the heap of calls that wait to retry.

use std::task::{Context, Waker};

use allocation_counter::measure;
use benches::contenders::small;
use benches::query::{Job, drive};
use futures_util::TryStreamExt;
use retry_runtime::RetryPool;

const SUCCEEDS: &Job = &Job { suspensions: 1, fails: false };
const FAILS: &Job = &Job { suspensions: 0, fails: true };

fn row<F: Future>(name: &str, call: fn(&'static Job, u64) -> F) {
    let added = size_of::<F>() - size_of_val(&small::bare(SUCCEEDS, 0));
    let allocations = measure(|| drop(drive(call(SUCCEEDS, 0)))).count_total;
    let [few, many] = [10_000, 100_000].map(|calls| {
        let mut waiting = Vec::with_capacity(calls);
        let heap = measure(|| {
            waiting.extend((0..calls).map(|_| Box::pin(call(FAILS, 0))));
            waiting.retain_mut(|call| call.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        });
        heap.bytes_current / calls as i64
    });
    println!("{name:<24}{added:>12}{allocations:>13}{few:>16}{many:>16}");
}

macro_rules! rows {
    ($($name:ident),*) => { $(row(stringify!($name), small::$name);)* };
}

fn main() -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _timers = runtime.enter();
    println!("{:<24}{:>12}{:>13}{:>32}", "", "added bytes", "allocations", "bytes for each waiting call, of");
    println!("{:>65}{:>16}", "10,000", "100,000");
    benches::with_contenders!(rows);
    rows!(tokio_retry_no_block);

    let server = testbed::Postgres::start();
    let pool = RetryPool::new(runtime.block_on(sqlx::PgPool::connect(&server.url()))?);
    for rows in [10_000, 1_000_000] {
        let stream = sqlx::query("SELECT generate_series(1, $1)").bind(rows).fetch(&pool);
        let heap = measure(|| assert_eq!(runtime.block_on(stream.try_fold(0, async |n, _| Ok(n + 1))).unwrap(), rows));
        println!("RetryPool streams {rows} rows in {} bytes", heap.bytes_max);
    }
    Ok(())
}
