//! The conformance suite, which every adapter must pass on a real server. To add an adapter, add a `transacts!` line
//! and an entry in `conforms!`.

pub mod cuts;
mod evidence;
pub mod ledger;
mod liveness;
mod own_pool;
pub mod servers;
pub mod suite;

use diesel_async::{AsyncConnection, AsyncPgConnection};
use retry_runtime::retry_transient;
use sqlx::{Connection as _, MySql, PgConnection, Postgres};
use sqlx_0_8::Connection as _;
use tokio::sync::Mutex;

use self::own_pool::OwnPool;
use self::servers::Serializable;
use crate::support::database::{Database, bb8, client, deadpool, sqlx_pool};
use crate::support::drivers::{Driver, transacts};
use crate::support::mariadb::Schema;
use crate::support::pools;

macro_rules! conforms {
    ($($name:ident $(with $ledger:ident)? on $server:ty: |$url:ident, $size:pat_param| $connect:expr;)*) => {$(
        mod $name {
            use super::*;

            async fn connect($url: &str, $size: u32) -> Driver {
                Driver::of($connect)
            }

            conforms! { @tests suite, $server =>
                conflicts_are_rerun_and_other_errors_roll_back,
                fault_at_any_message_commits_at_most_once,
                lost_commit_reply_is_not_replayed,
                dropped_future_leaves_no_open_transaction,
                all_connections_to_a_demoted_primary_are_discarded,
                orphaned_transaction_blocks_no_call,
                timeout_recovers_from_an_unresponsive_connection
            }
            conforms! { @tests evidence, $server => body_that_ends_its_transaction_gives_commit_unknown }
            $(conforms! { @tests $ledger, $server =>
                ledger_resolves_a_fault_at_any_message,
                ledger_resolves_a_second_fault_during_resolution,
                ledger_resolves_an_unresponsive_commit_without_a_timeout,
                ledger_repeats_an_unresponsive_status_query,
                key_runs_the_body_once_and_rejects_a_different_request,
                fault_in_a_duplicate_request_does_not_block_its_key,
                after_commit_hooks_run_once_after_cancellation_at_any_poll,
                dead_sessions_end_without_a_timeout,
                missing_row_is_not_believed_in_a_replaced_table,
                key_that_was_never_seen_free_gives_commit_unknown,
                refused_ledger_row_gives_its_own_error_at_once,
                key_is_not_reused_after_a_body_ended_its_transaction
            })?
        }
    )*};
    (@tests $suite:ident, $server:ty => $($test:ident),*) => {$(
        #[tokio::test]
        async fn $test() {
            $suite::$test::<$server>(connect).await;
        }
    )*};
}

transacts!(OwnPool, pg, |tx, sql| tx.batch_execute(sql));

conforms! {
    sqlx_postgres with ledger on Database: |url, size| sqlx_pool(url, size);
    sqlx_mariadb with ledger on Schema: |url, size| pools::sqlx::<MySql>(url, size);
    sqlx_oracle_mysql with ledger on Schema<testbed::MySql>: |url, size| pools::sqlx::<MySql>(url, size);
    one_sqlx_connection on Database: |url, _| Mutex::new(PgConnection::connect(url).await.unwrap());
    sqlx_0_8_postgres with ledger on Database: |url, size| pools::sqlx_0_8::<sqlx_0_8::Postgres>(url, size);
    sqlx_0_8_mariadb with ledger on Schema: |url, size| pools::sqlx_0_8::<sqlx_0_8::MySql>(url, size);
    one_sqlx_0_8_connection on Database: |url, _| Mutex::new(sqlx_0_8::PgConnection::connect(url).await.unwrap());
    sea_orm_postgres with ledger on Database: |url, size| sea_orm::DatabaseConnection::from(pools::sqlx::<Postgres>(url, size));
    sea_orm_mariadb with ledger on Schema: |url, size| sea_orm::DatabaseConnection::from(pools::sqlx::<MySql>(url, size));
    sea_orm_oracle_mysql with ledger on Schema<testbed::MySql>: |url, size|
        sea_orm::DatabaseConnection::from(pools::sqlx::<MySql>(url, size));
    sea_orm_1_postgres with ledger on Database: |url, size|
        sea_orm_1::DatabaseConnection::from(pools::sqlx_0_8::<sqlx_0_8::Postgres>(url, size));
    sea_orm_1_mariadb with ledger on Schema: |url, size|
        sea_orm_1::DatabaseConnection::from(pools::sqlx_0_8::<sqlx_0_8::MySql>(url, size));
    diesel_deadpool with ledger on Database: |url, size| pools::diesel_deadpool(url, size);
    diesel_bb8 with ledger on Database: |url, size| pools::diesel_bb8(url, size);
    one_diesel_connection on Database: |url, _| Mutex::new(AsyncPgConnection::establish(url).await.unwrap());
    deadpool_postgres_0_14 with ledger on Database: |url, size| pools::deadpool_0_14(url, size);
    deadpool_postgres with ledger on Database: |url, size| deadpool(url, size);
    bb8_postgres with ledger on Database: |url, size| bb8(url, size);
    one_client on Database: |url, _| Mutex::new(client(url).await.unwrap());
    sqlx_serializable with ledger on Serializable: |url, size| sqlx_pool(url, size);
    deadpool_serializable with ledger on Serializable: |url, size| deadpool(url, size);
    diesel_serializable with ledger on Serializable: |url, size| pools::diesel_deadpool(url, size);
    from_outside with ledger on Database: |url, size| OwnPool(bb8(url, size));
}
