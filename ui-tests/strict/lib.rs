//! Compiles each branch of the expansion with no prelude, a renamed runtime crate and strict lints.

#![no_implicit_prelude]
#![forbid(unsafe_code)]
#![deny(warnings, unused, unused_qualifications, unused_results, rust_2018_idioms, future_incompatible)]
#![deny(clippy::all, clippy::pedantic, clippy::nursery)]
#![allow(missing_docs, clippy::missing_errors_doc, reason = "these lints check the fixtures' docs, not generated code")]

use ::renamed::{non_idempotent, retry_transient, Failure, Policy, Queue};
use ::sqlx::{Executor, PgConnection, PgPool};
use ::std::boxed::Box;
use ::std::convert::Into;
use ::std::io;
use ::std::marker::{Send, Sync};
use ::std::string::String;
use ::std::vec::Vec;

/// Generated code must compile when these variants shadow the prelude's.
pub enum Shadows {
    Ok,
    Err,
    Some,
    None,
}
#[allow(unused_imports, clippy::enum_glob_use)]
use Shadows::*;

const BASE_MS: u64 = 50;
static POLICY: Policy = Policy::new();

async fn work<T: Send>(value: T) -> io::Result<T> {
    ::std::future::ready(io::Result::Ok(value)).await
}

const fn hook(_: &Failure<'_>) {}

#[retry_transient(crate = ::renamed, classify = io)]
pub async fn plain() -> io::Result<u8> {
    work(1).await
}

#[retry_transient(crate = ::renamed, classify = (pg, cancelled), max = 5, base_ms = BASE_MS, cap_ms = 900)]
pub async fn owned(mut tags: Vec<String>, name: String, (low, high): (u8, u8)) -> io::Result<usize> {
    tags.push(name);
    let _range = work(low..high).await?;
    work(tags.len()).await
}

#[retry_transient(crate = ::renamed, classify = io, deadline_ms = 900, timeout_ms = 90, on_retry = hook, on_give_up = hook)]
pub async fn with_time_limits(name: &str) -> io::Result<&str> {
    work(name).await
}

#[retry_transient(crate = ::renamed, when = |error| error.kind() == io::ErrorKind::Other, policy = POLICY)]
pub async fn generic<T: Into<u64> + ::std::marker::Copy + Send + Sync>(id: T) -> io::Result<impl Send> {
    work(id.into()).await
}

#[retry_transient(crate = ::renamed, classify = pg)]
pub async fn borrowed_connection(connection: &mut PgConnection, table: String) -> ::sqlx::Result<usize> {
    connection.execute("SELECT 1").await.map(|_| table.len())
}

#[retry_transient(crate = ::renamed, classify = io, factor = 3, jitter = none)]
pub fn blocking(path: &str) -> io::Result<Vec<u8>> {
    ::std::fs::read(path)
}

#[retry_transient(crate = ::renamed, classify = io, policy = POLICY)]
pub fn blocking_owned(mut path: String, length: &mut usize) -> io::Result<()> {
    path.push('~');
    ::std::fs::read(path).map(|bytes| *length = bytes.len())
}

#[non_idempotent(crate = ::renamed)]
pub async fn charge() -> io::Result<u8> {
    work(1).await
}

#[non_idempotent(crate = ::renamed, transactional)]
pub async fn debit(connection: &mut PgConnection) -> ::sqlx::Result<u64> {
    connection.execute("UPDATE accounts SET cents = cents - 1").await.map(|done| done.rows_affected())
}

pub struct Bank {
    pool: PgPool,
    policy: Policy,
    accounts: Queue,
    log: Vec<String>,
}

impl Bank {
    #[retry_transient(crate = ::renamed, classify = pg, policy = self.policy)]
    pub async fn append_log(&mut self, line: String) -> io::Result<()> {
        let line = work(line).await?;
        self.log.push(line);
        work(()).await
    }

    #[retry_transient(crate = ::renamed, classify = pg, transaction(tx = self.pool, isolation = serializable, queue = self.accounts))]
    pub async fn transfer(&self) -> ::sqlx::Result<u64> {
        debit(&mut tx).await
    }

    #[retry_transient(crate = ::renamed, classify = pg, transaction(tx = self.pool, read_only))]
    pub async fn balance(&self, owner: String) -> ::sqlx::Result<i64> {
        ::sqlx::query_scalar("SELECT cents FROM accounts WHERE owner = $1").bind(owner).fetch_one(&mut *tx).await
    }
}

#[non_idempotent(crate = ::renamed, put)]
#[::async_trait::async_trait]
pub trait Store: Sync {
    async fn put(&self) -> io::Result<()>;

    #[retry_transient(crate = ::renamed, classify = io)]
    async fn get(&self, key: String) -> io::Result<String> {
        work(key).await
    }
}
