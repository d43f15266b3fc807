//! Runs a list of SQL statements as a transaction, on any adapter.

use anyhow::Result;
use diesel_async::{AsyncPgConnection, SimpleAsyncConnection};
use futures_util::future::BoxFuture;
use retry_runtime::{CommitUnknown, Policy, retry_transient};
use sea_orm::ConnectionTrait as _;
use sea_orm_1::ConnectionTrait as _;
use sqlx::{AssertSqlSafe, Executor};
use sqlx_0_8::Executor as _;
use tokio::sync::Mutex;

use super::Count;
use super::database::{self, Database};
use super::pools::{DieselBb8, DieselDeadpool};

/// The table has no unique constraint, which would hide a duplicated write.
pub const CREATE_DEPOSITS: &str = "CREATE TABLE deposits (id int)";
pub const DEPOSIT: &[&str] = &["INSERT INTO deposits VALUES (1)"];

#[derive(Clone, Copy)]
pub struct KeyedCall<'a> {
    pub key: &'a str,
    pub request: u32,
    pub statements: &'a [&'a str],
    pub value: u32,
    pub hook_count: &'a Count,
}

pub trait TransactionDriver: Send + Sync {
    /// Runs `statements` in a transaction. The error of a statement that starts with `?` is ignored.
    fn run<'a>(&'a self, policy: Policy, statements: &'a [&str]) -> BoxFuture<'a, Result<()>>;

    fn is_pool(&self) -> bool;

    /// Opens a ledger on this pool. Returns `None` for a single connection.
    fn with_ledger(&self) -> BoxFuture<'_, Option<Driver>> {
        Box::pin(async { None })
    }

    /// Like [`run`](Self::run), with an idempotency key. The body returns `value`, and registers an after-commit hook
    /// that increments `hook_count`.
    fn run_keyed<'a>(&'a self, _: KeyedCall<'a>) -> BoxFuture<'a, Result<u32>> {
        unimplemented!("only a ledger has keys")
    }

    /// Whether an unresponsive connection keeps its pool slot.
    fn keeps_dead_connections(&self) -> bool {
        std::any::type_name::<Self>().contains("sea_orm")
    }
}

/// Implements [`TransactionDriver`] with the attribute, for a pool or for a `Mutex` around one connection.
macro_rules! transacts {
    ($pool:ty, $classify:ident, |$tx:ident, $sql:ident| $send:expr) => {
        transacts! { @ $pool, true, &$pool, |this| this, $classify, |$tx, $sql| $send,
            fn with_ledger(&self) -> futures_util::future::BoxFuture<'_, Option<$crate::support::drivers::Driver>> {
                let opening = retry_runtime::Ledger::open(self.clone());
                Box::pin(async { Some($crate::support::drivers::Driver::of(opening.await.unwrap())) })
            }
        }
        transacts! { @ retry_runtime::Ledger<$pool>, true, &retry_runtime::Ledger<$pool>, |this| this, $classify, |$tx, $sql| $send,
            fn run_keyed<'a>(
                &'a self,
                call: $crate::support::drivers::KeyedCall<'a>,
            ) -> futures_util::future::BoxFuture<'a, anyhow::Result<u32>> {
                #[retry_transient(classify = $classify, transaction($tx = ledger, key = ("test", call.key), request = call.request))]
                async fn run(ledger: &retry_runtime::Ledger<$pool>, call: &$crate::support::drivers::KeyedCall<'_>) -> anyhow::Result<u32> {
                    transacts!(@each call.statements, |$sql| $send);
                    let hook_count = call.hook_count.clone();
                    retry_runtime::after_commit(async move { _ = hook_count.increment() });
                    Ok(call.value)
                }
                Box::pin(async move { run(self, &call).await })
            }
        }
    };
    (one $connection:ty, $classify:ident, |$tx:ident, $sql:ident| $send:expr) => {
        transacts!(@ tokio::sync::Mutex<$connection>, false, &mut $connection, |this| &mut *this.lock().await,
            $classify, |$tx, $sql| $send,);
    };
    (@each $statements:expr, |$sql:ident| $send:expr) => {
        for statement in $statements {
            let $sql = statement.trim_prefix('?');
            match $send.await {
                Err(error) if !statement.starts_with('?') => return Err(error.into()),
                _ => {}
            }
        }
    };
    (@ $subject:ty, $is_pool:literal, $source:ty, |$this:ident| $source_expression:expr, $classify:ident, |$tx:ident, $sql:ident| $send:expr, $($more:tt)*) => {
        impl $crate::support::drivers::TransactionDriver for $subject {
            fn run<'a>(
                &'a self,
                policy: retry_runtime::Policy,
                statements: &'a [&str],
            ) -> futures_util::future::BoxFuture<'a, anyhow::Result<()>> {
                #[retry_transient(classify = $classify, policy = policy, transaction($tx = source))]
                async fn run(source: $source, policy: retry_runtime::Policy, statements: &[&str]) -> anyhow::Result<()> {
                    transacts!(@each statements, |$sql| $send);
                    Ok(())
                }
                let $this = self;
                Box::pin(async move { run($source_expression, policy, statements).await })
            }

            fn is_pool(&self) -> bool {
                $is_pool
            }

            $($more)*
        }
    };
}
pub(crate) use transacts;

transacts!(sqlx::PgPool, pg, |tx, sql| tx.execute(AssertSqlSafe(sql)));
transacts!(sqlx::MySqlPool, mysql, |tx, sql| tx.execute(AssertSqlSafe(sql)));
transacts!(deadpool_postgres::Pool, pg, |tx, sql| tx.batch_execute(sql));
transacts!(database::Bb8, pg, |tx, sql| tx.batch_execute(sql));
transacts!(one tokio_postgres::Client, pg, |tx, sql| tx.batch_execute(sql));
transacts!(sqlx::SqlitePool, sqlite, |tx, sql| tx.execute(AssertSqlSafe(sql)));
transacts!(one sqlx::PgConnection, pg, |tx, sql| tx.execute(AssertSqlSafe(sql)));
transacts!(one sqlx::SqliteConnection, sqlite, |tx, sql| tx.execute(AssertSqlSafe(sql)));
transacts!(sqlx_0_8::PgPool, pg, |tx, sql| tx.execute(sql));
transacts!(sqlx_0_8::MySqlPool, mysql, |tx, sql| tx.execute(sql));
transacts!(sqlx_0_8::SqlitePool, sqlite, |tx, sql| tx.execute(sql));
transacts!(one sqlx_0_8::PgConnection, pg, |tx, sql| tx.execute(sql));
transacts!(one sqlx_0_8::SqliteConnection, sqlite, |tx, sql| tx.execute(sql));
transacts!(deadpool_postgres_0_14::Pool, pg, |tx, sql| tx.batch_execute(sql));
transacts!(DieselDeadpool, pg, |tx, sql| tx.batch_execute(sql));
transacts!(DieselBb8, pg, |tx, sql| tx.batch_execute(sql));
transacts!(one AsyncPgConnection, pg, |tx, sql| tx.batch_execute(sql));
transacts!(sea_orm::DatabaseConnection, any_database, |tx, sql| tx.execute_unprepared(sql));
transacts!(sea_orm_1::DatabaseConnection, any_database, |tx, sql| tx.execute_unprepared(sql));

pub fn any_database(node: &(dyn std::error::Error + 'static)) -> Option<retry_runtime::Verdict> {
    use retry_runtime::classifiers::{mysql, pg, sqlite};
    pg(node).or_else(|| mysql(node)).or_else(|| sqlite(node))
}

pub struct Driver(Box<dyn TransactionDriver>);

impl Driver {
    pub fn of(subject: impl TransactionDriver + 'static) -> Self {
        Self(Box::new(subject))
    }

    /// Returns pools of one connection, so that a leaked or unreplaced connection fails the test.
    pub fn pools(url: &str) -> [Self; 2] {
        Self::pools_of(url, 1)
    }

    pub fn pools_of(url: &str, size: u32) -> [Self; 2] {
        [Self::of(database::sqlx_pool(url, size)), Self::of(database::deadpool(url, size))]
    }

    pub async fn all(db: &Database) -> [Self; 3] {
        let [sqlx, deadpool] = Self::pools(&db.url());
        [sqlx, deadpool, Self::of(Mutex::new(database::client(&db.url()).await.unwrap()))]
    }
}

impl std::ops::Deref for Driver {
    type Target = dyn TransactionDriver;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

pub fn find_commit_unknown(result: &Result<()>) -> Option<&CommitUnknown> {
    CommitUnknown::find(result.as_ref().err()?.as_ref())
}
