//! Stores orders from RabbitMQ in MariaDB. Each failure is classified once, and its verdict decides
//! whether the message is requeued or dead-lettered. Ctrl-C in mid-delivery requeues it.
//!
//! ```text
//! AMQP_URL=amqp://localhost DATABASE_URL=mysql://root@localhost/shop cargo run --bin consumer
//! ```
//!
//! A message on `orders` is an order's id and its price in cents, such as `17 2500`.

use std::env;
use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicRejectOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use retry_runtime::classifiers::{amqp, cancelled, mysql};
use retry_runtime::{Marked, Reconnecting, Verdict, classify, retry_transient};
use sqlx::mysql::MySqlPoolOptions;
use sqlx::{Executor, MySqlPool};
use tokio::sync::SetOnce;

static SHUTDOWN: SetOnce<()> = SetOnce::const_new();

/// The broker can deliver a message twice, so the write must be idempotent even without retries.
#[retry_transient(classify = mysql, idempotent)]
async fn store(pool: MySqlPool, message: Vec<u8>) -> Result<()> {
    let (id, cents) = parse(&message).ok_or_else(|| Marked::new(Verdict::USER, "expected an id and a price"))?;
    let insert = sqlx::query("INSERT INTO orders VALUES (?, ?) ON DUPLICATE KEY UPDATE id = id");
    insert.bind(id).bind(cents).execute(&pool).await?;
    Ok(())
}

fn parse(message: &[u8]) -> Option<(i64, i64)> {
    let (id, cents) = str::from_utf8(message).ok()?.split_once(' ')?;
    Some((id.parse().ok()?, cents.parse().ok()?))
}

async fn handle(pool: &MySqlPool, delivery: Delivery) -> Result<()> {
    let mut work = tokio::spawn(store(pool.clone(), delivery.data));
    let joined = tokio::select! {
        joined = &mut work => joined,
        _ = SHUTDOWN.wait() => {
            work.abort();
            work.await
        }
    };
    match joined.unwrap_or_else(|error| Err(error.into())) {
        Ok(()) => {
            delivery.acker.ack(Default::default()).await?;
            println!("acknowledged");
        }
        Err(error) => {
            let verdict = classify(error.as_ref(), (mysql, cancelled));
            let requeue = verdict.is_retryable();
            delivery.acker.reject(BasicRejectOptions { requeue }).await?;
            println!("{}: {verdict}", if requeue { "requeued" } else { "dead-lettered" });
        }
    }
    Ok(())
}

/// Handles deliveries until shutdown or until the channel closes.
async fn consume(broker: &Reconnecting<lapin::Connection>, pool: &MySqlPool) -> Result<()> {
    let connection = tokio::select! {
        connection = broker.get() => connection?,
        _ = SHUTDOWN.wait() => return Ok(()),
    };
    let channel = connection.create_channel().await?;
    channel.basic_qos(1, Default::default()).await?;
    let mut orders = channel.basic_consume("orders".into(), "".into(), Default::default(), Default::default()).await?;
    println!("consuming");
    loop {
        let delivery = tokio::select! {
            biased;
            _ = SHUTDOWN.wait() => None,
            delivery = orders.try_next() => delivery?,
        };
        let Some(delivery) = delivery else { return Ok(()) };
        handle(pool, delivery).await?;
    }
}

async fn open_connection(url: String) -> lapin::Result<lapin::Connection> {
    let connection = lapin::Connection::connect(&url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    let mut dead_letters = FieldTable::default();
    dead_letters.insert("x-dead-letter-exchange".into(), AMQPValue::LongString("".into()));
    dead_letters.insert("x-dead-letter-routing-key".into(), AMQPValue::LongString("orders.dead".into()));
    channel.queue_declare("orders".into(), QueueDeclareOptions::durable(), dead_letters).await?;
    channel.queue_declare("orders.dead".into(), QueueDeclareOptions::durable(), Default::default()).await?;
    Ok(connection)
}

#[tokio::main]
async fn main() -> Result<()> {
    tokio::spawn(async { tokio::signal::ctrl_c().await.map(|()| SHUTDOWN.set(())) });
    let options = MySqlPoolOptions::new().acquire_timeout(Duration::from_secs(3));
    let pool = options.connect(&env::var("DATABASE_URL")?).await?;
    pool.execute("CREATE TABLE IF NOT EXISTS orders (id bigint PRIMARY KEY, cents bigint CHECK (cents > 0))").await?;

    let url = env::var("AMQP_URL")?;
    let broker = Reconnecting::connect(amqp, move || open_connection(url.clone())).await?;
    while !SHUTDOWN.initialized() {
        // The broker requeues the unacknowledged messages of a lost connection.
        match consume(&broker, &pool).await {
            Err(error) if !classify(error.as_ref(), amqp).is_retryable() => return Err(error),
            _ => {}
        }
    }
    broker.close().await;
    Ok(())
}
