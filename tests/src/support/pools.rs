//! Pool constructors for the remaining drivers. Each takes a URL and a size, and connects lazily.

use diesel_async::AsyncPgConnection;
use diesel_async::pooled_connection::{AsyncDieselConnectionManager as Manager, bb8, deadpool};

pub type DieselDeadpool = deadpool::Pool<AsyncPgConnection>;
pub type DieselBb8 = bb8::Pool<AsyncPgConnection>;

pub fn diesel_deadpool(url: &str, size: u32) -> DieselDeadpool {
    DieselDeadpool::builder(Manager::new(url)).max_size(size as usize).build().unwrap()
}

pub fn diesel_bb8(url: &str, size: u32) -> DieselBb8 {
    DieselBb8::builder().max_size(size).build_unchecked(Manager::new(url))
}

pub fn deadpool_0_14(url: &str, size: u32) -> deadpool_postgres_0_14::Pool {
    let manager = deadpool_postgres_0_14::Manager::new(url.parse().unwrap(), tokio_postgres::NoTls);
    deadpool_postgres_0_14::Pool::builder(manager).max_size(size as usize).build().unwrap()
}

pub fn sqlx<DB: sqlx::Database>(url: &str, size: u32) -> sqlx::Pool<DB> {
    sqlx::pool::PoolOptions::new().max_connections(size).connect_lazy(url).unwrap()
}

pub fn sqlx_0_8<DB: sqlx_0_8::Database>(url: &str, size: u32) -> sqlx_0_8::Pool<DB> {
    sqlx_0_8::pool::PoolOptions::new().max_connections(size).connect_lazy(url).unwrap()
}
