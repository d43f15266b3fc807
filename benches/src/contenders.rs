//! Three function bodies, each wrapped by every compared library with 3 retries and a base delay of 100 ms.

use std::io;
use std::time::Duration;

use ::backon::{ExponentialBuilder, Retryable};
use ::tokio_retry::RetryIf;
use ::tokio_retry2::RetryError;
use retry_runtime::{Policy, classifiers, retry_transient};

use crate::query::{Connection, Job, User, inlined_query, query};

const BASE: Duration = Duration::from_millis(100);

static POLICY: Policy = Policy::new();

const RETRY_IF: ::retry_if::ExponentialBackoffConfig = ::retry_if::ExponentialBackoffConfig {
    max_retries: 3,
    t_wait: BASE,
    backoff: 2.0,
    t_wait_max: None,
    backoff_max: None,
};

#[inline]
fn tokio_retry_waits() -> impl Iterator<Item = Duration> {
    use ::tokio_retry::strategy::{ExponentialBackoff, jitter};
    ExponentialBackoff::from_millis(2).factor(50).map(jitter).take(3)
}

#[inline]
fn tokio_retry2_waits() -> impl Iterator<Item = Duration> {
    use ::tokio_retry2::strategy::{ExponentialBackoff, jitter};
    ExponentialBackoff::from_millis(2).factor(50).map(jitter).take(3)
}

/// Writes each contender around one body. Where `?` has to end one attempt, the body is in an async block.
macro_rules! contenders {
    (|$job:ident, $id:ident| -> Result<$value:ty, $error:ty> { $($body:tt)* }) => {
        use super::*;

        type Output = Result<$value, $error>;

        pub async fn bare($job: &Job, $id: u64) -> Output {
            $($body)*
        }

        pub async fn hand_written($job: &Job, $id: u64) -> Output {
            let mut retries = 0;
            loop {
                match async move { $($body)* }.await {
                    Err(error) if retries < 3 && is_transient(&error) => {}
                    result => return result,
                }
                tokio::time::sleep(BASE * (1 << retries)).await;
                retries += 1;
            }
        }

        #[retry_transient(max = 3, base_ms = 100, classify = pg)]
        pub async fn attribute($job: &Job, $id: u64) -> Output {
            $($body)*
        }

        #[retry_transient(policy = POLICY, classify = pg)]
        pub async fn attribute_with_policy($job: &Job, $id: u64) -> Output {
            $($body)*
        }

        pub async fn policy_retry($job: &Job, $id: u64) -> Output {
            POLICY.retry(classifiers::pg, move || async move { $($body)* }).await
        }

        pub async fn backon($job: &Job, $id: u64) -> Output {
            let waits = ExponentialBuilder::new().with_min_delay(BASE).with_jitter();
            (move || async move { $($body)* }).retry(waits).when(is_transient).await
        }

        fn failed_transiently(result: &Output) -> bool {
            result.as_ref().is_err_and(is_transient)
        }

        #[::retry_if::retry(RETRY_IF, failed_transiently)]
        pub async fn retry_if($job: &Job, $id: u64) -> Output {
            $($body)*
        }

        pub async fn tokio_retry($job: &Job, $id: u64) -> Output {
            RetryIf::start(tokio_retry_waits(), move || async move { $($body)* }, is_transient).await
        }

        pub async fn tokio_retry2($job: &Job, $id: u64) -> Output {
            let sort = |error| match is_transient(&error) {
                true => RetryError::transient(error),
                false => RetryError::permanent(error),
            };
            let attempt = move || async move { async move { $($body)* }.await.map_err(sort) };
            ::tokio_retry2::Retry::spawn(tokio_retry2_waits(), attempt).await
        }

        pub async fn tryhard($job: &Job, $id: u64) -> Output {
            ::tryhard::retry_fn(move || async move { $($body)* }).retries(3).exponential_backoff(BASE).await
        }
    };
}

/// Acquires a connection and reads a row, with sqlx's error type.
pub mod row {
    pub(super) fn is_transient(error: &sqlx::Error) -> bool {
        matches!(error, sqlx::Error::Io(error) if super::is_transient(error))
    }

    contenders!(|job, id| -> Result<User, sqlx::Error> {
        let connection = query::<sqlx::Result<Connection>>(job, id).await?;
        let user = query::<sqlx::Result<User>>(job, connection.0).await?;
        sqlx::Result::Ok(User { id: user.id + 1, ..user })
    });
}

/// One query whose result fits in registers.
pub mod small {
    contenders!(|job, id| -> Result<u64, io::Error> { io::Result::Ok(query::<io::Result<u64>>(job, id).await? + 1) });

    /// The best case for another library: it retries the query's future directly, with no async block.
    pub async fn tokio_retry_no_block(job: &Job, id: u64) -> Output {
        Ok(RetryIf::start(tokio_retry_waits(), move || query::<Output>(job, id), is_transient).await? + 1)
    }
}

/// Like `small`, but the query is inlined.
pub mod inlined {
    contenders!(|job, id| -> Result<u64, io::Error> {
        io::Result::Ok(inlined_query::<io::Result<u64>>(job, id).await? + 1)
    });
}

/// Writes each blocking contender around one body.
macro_rules! blocking_contenders {
    (|$job:ident, $id:ident| -> $output:ty { $($body:tt)* }) => {
        pub fn bare($job: &Job, $id: u64) -> $output {
            $($body)*
        }

        #[retry_transient(max = 3, base_ms = 100, classify = pg)]
        pub fn attribute($job: &Job, $id: u64) -> $output {
            $($body)*
        }

        pub fn policy_retry($job: &Job, $id: u64) -> $output {
            POLICY.retry_blocking(classifiers::pg, move || -> $output { $($body)* })
        }

        pub fn backon($job: &Job, $id: u64) -> $output {
            let waits = ExponentialBuilder::new().with_min_delay(BASE).with_jitter();
            ::backon::BlockingRetryable::retry(move || -> $output { $($body)* }, waits).when(is_transient).call()
        }
    };
}

/// The bodies of `small` and `row`, with blocking queries.
pub mod blocking {
    use super::*;

    #[inline(never)]
    fn query<T: From<u64>, E: From<io::Error>>(job: &Job, id: u64) -> Result<T, E> {
        if job.fails { Err(io::Error::from(io::ErrorKind::ConnectionReset).into()) } else { Ok(id.into()) }
    }

    pub mod small {
        use super::*;

        blocking_contenders!(|job, id| -> io::Result<u64> { Ok(query::<u64, io::Error>(job, id)? + 1) });
    }

    pub mod row {
        use super::*;
        use crate::contenders::row::is_transient;

        blocking_contenders!(|job, id| -> sqlx::Result<User> {
            let connection = query::<Connection, sqlx::Error>(job, id)?;
            let user = query::<User, sqlx::Error>(job, connection.0)?;
            Ok(User { id: user.id + 1, ..user })
        });
    }
}

fn is_transient(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionReset
}

/// Invokes the macro `$receiver` with the name of every contender.
#[macro_export]
macro_rules! with_contenders {
    ($receiver:ident) => {
        $receiver! {
            bare, hand_written, attribute, attribute_with_policy, policy_retry,
            backon, retry_if, tokio_retry, tokio_retry2, tryhard
        }
    };
}
