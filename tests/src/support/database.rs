//! A separate database for each test, on a shared or a dedicated PostgreSQL server.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use sqlx::PgPool;
use sqlx::postgres::PgPoolOptions;
use testbed::{Postgres, Proxy};
use tokio_postgres::{Client, NoTls};

use super::unique_name;

/// Autovacuum would visit hundreds of databases every minute.
static SHARED: LazyLock<Arc<Postgres>> = LazyLock::new(|| {
    Arc::new(Postgres::start_with(&["autovacuum = off", "max_connections = 600", "shared_buffers = 128MB"]))
});

pub struct Database {
    /// The proxy that [`url`](Self::url) points to.
    pub proxy: Proxy,
    pub server: Arc<Postgres>,
    pub name: String,
}

impl Database {
    pub fn new(schema: &str) -> Self {
        Self::on(Arc::clone(&SHARED), schema)
    }

    /// Creates the database on a new server, which the test may reconfigure or stop.
    pub fn on_dedicated_server(schema: &str) -> Self {
        Self::on(Postgres::start_from_template(&[]), schema)
    }

    pub fn on(server: impl Into<Arc<Postgres>>, schema: &str) -> Self {
        let (server, name) = (server.into(), unique_name("db"));
        server.sql(&format!("CREATE DATABASE {name}"));
        server.sql_in(&name, schema);
        Self { proxy: Proxy::to(server.port()), server, name }
    }

    pub fn sql(&self, sql: &str) -> String {
        self.server.sql_in(&self.name, sql)
    }

    pub fn count(&self, from: &str) -> usize {
        self.sql(&format!("SELECT count(*) FROM {from}")).parse().unwrap()
    }

    /// Counts this database's other sessions that match `condition`.
    pub fn count_sessions(&self, condition: &str) -> usize {
        self.count(&format!(
            "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() AND {condition}"
        ))
    }

    pub fn url(&self) -> String {
        self.url_at("postgres", self.proxy.port())
    }

    pub fn url_at(&self, user: &str, port: u16) -> String {
        format!("postgres://{user}@127.0.0.1:{port}/{}", self.name)
    }
}

pub fn sqlx_pool(url: &str, size: u32) -> PgPool {
    PgPoolOptions::new().max_connections(size).acquire_timeout(Duration::from_secs(5)).connect_lazy(url).unwrap()
}

pub fn deadpool(url: &str, size: u32) -> deadpool_postgres::Pool {
    let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), NoTls);
    deadpool_postgres::Pool::builder(manager).max_size(size as usize).build().unwrap()
}

pub async fn client(url: &str) -> Result<Client, tokio_postgres::Error> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

pub type Bb8 = bb8::Pool<bb8_postgres::PostgresConnectionManager<NoTls>>;

pub fn bb8(url: &str, size: u32) -> Bb8 {
    Bb8::builder()
        .max_size(size)
        .build_unchecked(bb8_postgres::PostgresConnectionManager::new(url.parse().unwrap(), NoTls))
}
