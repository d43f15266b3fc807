//! A separate database for each test, on a shared MariaDB or MySQL server.

use std::marker::PhantomData;
use std::sync::LazyLock;

use sqlx::MySqlPool;
use sqlx::mysql::MySqlPoolOptions;
use testbed::{MariaDb, MySql, Proxy};

use super::unique_name;

/// A server type of which all tests share one instance.
pub trait SharedServer {
    fn port() -> u16;
    fn sql(sql: &str) -> String;
}

macro_rules! impl_shared_server {
    ($name:ident: $kind:ty) => {
        static $name: LazyLock<$kind> = LazyLock::new(<$kind>::start);

        impl SharedServer for $kind {
            fn port() -> u16 {
                $name.port()
            }

            fn sql(sql: &str) -> String {
                $name.sql(sql)
            }
        }
    };
}

impl_shared_server!(MARIADB: MariaDb);
impl_shared_server!(MYSQL: MySql);

pub struct Schema<S = MariaDb> {
    pub proxy: Proxy,
    pub name: String,
    server: PhantomData<S>,
}

impl Schema {
    pub fn new(tables: &str) -> Self {
        Self::create(tables)
    }
}

impl<S: SharedServer> Schema<S> {
    pub fn create(tables: &str) -> Self {
        let name = unique_name("db");
        S::sql(&format!("CREATE DATABASE {name}; USE {name}; {tables}"));
        Self { proxy: Proxy::to(S::port()), name, server: PhantomData }
    }

    pub fn sql(&self, sql: &str) -> String {
        S::sql(&format!("USE {}; {sql}", self.name))
    }

    pub fn url(&self, user: &str) -> String {
        format!("mysql://{user}@127.0.0.1:{}/{}", self.proxy.port(), self.name)
    }

    pub fn pool(&self, size: u32) -> MySqlPool {
        MySqlPoolOptions::new().max_connections(size).connect_lazy(&self.url("root")).unwrap()
    }
}
