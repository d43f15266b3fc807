//! Temporary servers on loopback, and a proxy that injects connection faults.
//!
//! Each server has a temporary directory and a port that stays reserved while the server is down. A server is stopped
//! when its value is dropped or the process exits, even by a signal. Any failure panics, so a missing server fails a
//! test and never skips it.

mod client;
mod failover;
mod mariadb;
mod mysql;
mod pgbouncer;
mod port;
mod postgres;
mod proxy;
mod rabbitmq;
mod redis;
pub mod replies;
mod sandbox;

pub use failover::Replicated;
pub use mariadb::MariaDb;
pub use mysql::MySql;
pub use pgbouncer::PgBouncer;
pub use port::free_port;
pub use postgres::{Postgres, Shutdown};
pub use proxy::{Fault, Proxy, contains};
pub use rabbitmq::RabbitMq;
pub use redis::Redis;
