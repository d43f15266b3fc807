//! A shop whose process is killed between a commit and its mail, with `after_commit` and with an outbox.

use std::collections::HashSet;
use std::future::pending;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::try_join_all;
use retry_runtime::{Message, Outbox, after_commit, retry_transient};
use serde::{Deserialize, Serialize};
use sqlx::PgPool;
use testbed::Postgres;
use tokio::time::sleep;

const KILL_COUNT: usize = 5;
const MAILS_PER_KILL: usize = 20;

#[derive(Deserialize, Serialize)]
struct Mail {
    order_id: i32,
}

impl Message for Mail {
    const NAME: &'static str = "mail";
}

async fn send_mail(mail: Mail) {
    sleep(Duration::from_millis(30)).await;
    println!("{}", mail.order_id);
}

#[retry_transient(classify = pg, transaction(tx = pool))]
async fn place_order(pool: &PgPool, outbox: Option<&Outbox<PgPool>>) -> sqlx::Result<()> {
    let order_id = sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id").fetch_one(&mut *tx).await?;
    match outbox {
        Some(outbox) => drop(outbox.enqueue(&mut tx, &Mail { order_id }).await?),
        None => after_commit(send_mail(Mail { order_id })),
    }
    Ok(())
}

/// The child process. It places orders and prints each mail. In the mode `worker`, it only sends what is left.
pub(crate) async fn run_shop(url: &str, mode: &str) -> anyhow::Result<()> {
    let pool = PgPool::connect(url).await?;
    let outbox = Outbox::open(pool.clone()).await?;
    let worker = outbox.worker().handle(|mail, _| send_mail(mail).map(anyhow::Ok));
    // The default lease would make the demo wait 10 s.
    let worker = worker.lease(Duration::from_secs(2));
    if mode == "worker" {
        let is_empty = async {
            while !outbox.get_statistics().await.is_ok_and(|statistics| statistics.depth == 0) {
                sleep(Duration::from_millis(200)).await;
            }
        };
        worker.run(is_empty).await;
        return Ok(());
    }
    tokio::spawn(worker.run(pending::<()>()));
    let place_orders = async || -> sqlx::Result<!> {
        loop {
            place_order(&pool, (mode == "outbox").then_some(&outbox)).await?;
            sleep(Duration::from_millis(rand::random_range(10..30))).await;
        }
    };
    Ok(try_join_all((0..8).map(|_| place_orders())).await.map(drop)?)
}

pub(crate) fn compare(server: &Postgres) -> anyhow::Result<()> {
    println!("a process that sends a mail for each order is killed {KILL_COUNT} times\n");
    println!("{:<24}{:>8}{:>12}{:>12}", "", "orders", "never sent", "sent twice");
    for (label, mode) in [("after_commit", "hook"), ("an Outbox", "outbox")] {
        server.sql("DROP TABLE IF EXISTS orders; CREATE TABLE orders (id serial)");
        let mut mails = Vec::new();
        for mode in [mode; KILL_COUNT].into_iter().chain(["worker"]) {
            let mut child =
                Command::new(std::env::current_exe()?).args([&server.url(), mode]).stdout(Stdio::piped()).spawn()?;
            for (index, line) in BufReader::new(child.stdout.take().expect("it is piped")).lines().enumerate() {
                mails.push(line?);
                if index == MAILS_PER_KILL && mode != "worker" {
                    child.kill()?;
                }
            }
            child.wait()?;
        }
        let (orders, sent) =
            (server.sql("SELECT id FROM orders"), mails.iter().map(String::as_str).collect::<HashSet<_>>());
        let unsent_count = orders.lines().filter(|id| !sent.contains(id)).count();
        println!("{label:<24}{:>8}{unsent_count:>12}{:>12}", orders.lines().count(), mails.len() - sent.len());
    }
    Ok(())
}
