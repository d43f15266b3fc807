//! `RetryPool` as a sqlx executor.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures_core::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::encoded::{Encoded, methods_on_text};
use super::sqlx::postgres::{PgQueryResult, PgRow, PgStatement, PgTypeInfo};
use super::sqlx::{self, Describe, Either, Execute, Executor, PgPool, Postgres};
use crate::core::lock;
use crate::driver::BoxFuture;
use crate::pool::RetryPool;
use crate::pool::resender::SendFn;

type Item = Either<PgQueryResult, PgRow>;
type Slot = Arc<Mutex<Option<Item>>>;

impl RetryPool<PgPool> {
    /// Runs a query whose whole result is buffered before the caller sees any of it.
    fn run_buffered<'q, T: Send + 'static>(
        &self,
        query: impl Execute<'q, Postgres>,
        send: SendFn<PgPool, Encoded, T>,
    ) -> BoxFuture<'static, sqlx::Result<T>> {
        let (query, pool) = (Encoded::new(query), self.clone());
        Box::pin(async move {
            let query = query?;
            pool.resend(query.text(), &query, send).await
        })
    }

    /// Runs a query that puts each item in `slot`, and continues when it is next polled.
    async fn run_streaming(self, query: sqlx::Result<Encoded>, slot: Slot) -> sqlx::Result<()> {
        let query = (query?, slot);
        let send: SendFn<PgPool, (Encoded, Slot), ()> = |connection, (query, slot), progress| {
            progress.record_send();
            let mut items = connection.fetch_many(query.to_send());
            Box::pin(async move {
                while let mut item @ Some(_) = items.try_next().await? {
                    progress.record_row();
                    // The stream finds the item as soon as this has yielded, so no wake-up is needed.
                    poll_fn(|_| {
                        item.take().map_or(Poll::Ready(()), |item| {
                            *lock(slot) = Some(item);
                            Poll::Pending
                        })
                    })
                    .await;
                }
                Ok(())
            })
        };
        self.resend(query.0.text(), &query, send).await
    }
}

impl<'p> Executor<'p> for &RetryPool<PgPool> {
    type Database = Postgres;

    fn execute<'e, 'q: 'e, E: 'q + Execute<'q, Postgres>>(self, query: E) -> BoxFuture<'e, sqlx::Result<PgQueryResult>>
    where
        'p: 'e,
    {
        self.run_buffered(query, |connection, query, progress| {
            progress.record_send();
            connection.execute(query.to_send())
        })
    }

    fn fetch_all<'e, 'q: 'e, E: 'q + Execute<'q, Postgres>>(self, query: E) -> BoxFuture<'e, sqlx::Result<Vec<PgRow>>>
    where
        'p: 'e,
    {
        self.run_buffered(query, |connection, query, progress| {
            progress.record_send();
            connection.fetch_all(query.to_send())
        })
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Postgres>>(
        self,
        query: E,
    ) -> BoxFuture<'e, sqlx::Result<Option<PgRow>>>
    where
        'p: 'e,
    {
        self.run_buffered(query, |connection, query, progress| {
            progress.record_send();
            connection.fetch_optional(query.to_send())
        })
    }

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Postgres>>(
        self,
        query: E,
    ) -> BoxStream<'e, sqlx::Result<Either<PgQueryResult, PgRow>>>
    where
        'p: 'e,
    {
        let slot = Arc::default();
        let mut running = Some(Box::pin(self.clone().run_streaming(Encoded::new(query), Arc::clone(&slot))));
        let next = stream::poll_fn(move |cx| match running.as_mut().map(|running| running.as_mut().poll(cx)) {
            Some(Poll::Pending) => lock(&slot).take().map_or(Poll::Pending, |item| Poll::Ready(Some(Ok(item)))),
            Some(Poll::Ready(result)) => {
                running = None;
                Poll::Ready(result.err().map(Err))
            }
            None => Poll::Ready(None),
        });
        next.boxed()
    }

    methods_on_text!('p);
}
