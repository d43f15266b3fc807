//! A sqlx connection to any database.

use super::sqlx::pool::PoolConnection;
use super::sqlx::{Database, Transaction};
use crate::connection::pool_handle::Borrowable;
use crate::connection::source::ConnectionSource;
use crate::driver::kinds::{Direct, IsTransaction};
use crate::driver::{Connection, Pool};

impl<DB: Database> IsTransaction<Direct> for Transaction<'_, DB> {}

impl<DB: Database<Connection: Connection>> Borrowable for PoolConnection<DB> {
    type Connection = DB::Connection;

    fn borrow_as_source<P: Pool<Connection = DB::Connection>>(&mut self) -> ConnectionSource<'_, P> {
        Borrowable::borrow_as_source(&mut **self)
    }
}

/// Implements `Connection` for one database's connection type, with any extra items. Generic code would need a
/// dozen bounds.
macro_rules! connection {
    ($connection:ty, $database:ty, $dialect:ident, $diagnose:path; $($items:tt)*) => {
        const _: () = {
            use super::sqlx::{self, Executor, Row, Transaction};
            use super::version::{HONOURS_DISABLED_CACHE, trusted};
            use $crate::core::DynError;
            use $crate::driver::{Begin, BoxFuture, Connection, Diagnosis, Dialect, Sql};

            $crate::connection::pool_handle::impl_parent!(Transaction<'_, $database>, $connection, |parent| {
                sqlx::Connection::begin(&mut **parent)
            });

            $crate::connection::transaction_handle::impl_transaction_handle!(&mut $connection, $connection, |tx, sql| {
                sqlx::Connection::is_in_transaction(tx).then(|| Connection::send(tx, sql))
            });

            impl Connection for $connection {
                type Error = sqlx::Error;
                type Transaction<'c> = Transaction<'c, $database>;

                fn dialect(&self) -> Dialect {
                    Dialect::$dialect
                }

                fn begin(&mut self, begin: Begin) -> BoxFuture<'_, sqlx::Result<Self::Transaction<'_>>> {
                    Box::pin(sqlx::Connection::begin_with(self, trusted(begin.text().into_owned())))
                }

                fn send<'a>(&'a mut self, sql: Sql<'a>) -> BoxFuture<'a, sqlx::Result<Vec<String>>> {
                    Box::pin(async move {
                        let text = sql.text();
                        // A pooler may not support prepared statements. A connection that has some shows that it does.
                        let has_prepared = sqlx::Connection::cached_statements_size(self) > 0;
                        let saves_round_trip = !sql.parameters.is_empty() && HONOURS_DISABLED_CACHE;
                        let is_persistent = sql.is_cacheable && sql.commands.is_empty() && (has_prepared || saves_round_trip);
                        let rows = match sql.parameters {
                            [] if !is_persistent => self.fetch_all(trusted(&*text)),
                            values => {
                                let query = sqlx::query(trusted(&*text)).persistent(is_persistent);
                                self.fetch_all(values.iter().fold(query, |query, &value| query.bind(value)))
                            }
                        };
                        let last = |row: &<$database as sqlx::Database>::Row| {
                            Ok(row.try_get_unchecked::<Option<String>, _>(row.len() - 1)?.unwrap_or_default())
                        };
                        rows.await?.iter().map(last).collect()
                    })
                }

                fn send_in<'a>(
                    tx: &'a mut Self::Transaction<'_>,
                    sql: Sql<'a>,
                ) -> BoxFuture<'a, sqlx::Result<Vec<String>>> {
                    Self::send(tx, sql)
                }

                fn commit<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, sqlx::Result<()>> {
                    Box::pin(tx.commit())
                }

                fn rollback<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, sqlx::Result<()>> {
                    Box::pin(tx.rollback())
                }

                fn begin_savepoint(&mut self) -> Option<BoxFuture<'_, sqlx::Result<Self::Transaction<'_>>>> {
                    sqlx::Connection::is_in_transaction(self).then(|| Box::pin(sqlx::Connection::begin(self)) as _)
                }

                fn diagnose(node: &DynError) -> Option<Diagnosis> {
                    $diagnose(node)
                }

                $($items)*
            }
        };
    };
}
pub(super) use connection;
