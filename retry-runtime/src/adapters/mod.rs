//! The one list of adapters. Each is a thin folder for an outside crate.
//!
//! Two versions of a crate share a folder. It is compiled once for each, under a module that gives the
//! version the crate's plain name.

#![allow(clippy::duplicate_mod, reason = "see above")]

#[cfg(any(feature = "bb8-postgres", feature = "diesel-async-postgres"))]
mod bb8;
#[cfg(feature = "diesel-async-postgres")]
mod diesel_async;
#[cfg(feature = "lapin")]
mod lapin;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "reqwest")]
pub(crate) mod reqwest;
#[cfg(feature = "tokio-postgres")]
pub(crate) mod tokio_postgres;
#[cfg(feature = "tonic")]
mod tonic;

#[cfg(any(feature = "deadpool-postgres", feature = "deadpool-postgres-0_14", feature = "diesel-async-postgres"))]
#[path = "deadpool"]
mod deadpool {
    pub(super) mod errors;

    #[path = "."]
    mod v0_13 {
        use ::deadpool;

        mod pool;
    }

    #[cfg(feature = "deadpool-postgres-0_14")]
    #[path = "."]
    mod v0_12 {
        use ::deadpool_0_12 as deadpool;

        mod pool;
    }
}

#[cfg(feature = "deadpool-postgres")]
#[path = "deadpool_postgres"]
mod deadpool_postgres_0_15 {
    use ::deadpool_postgres;

    pub(super) mod connection;
    mod queries;
}

#[cfg(feature = "deadpool-postgres-0_14")]
#[path = "deadpool_postgres"]
mod deadpool_postgres_0_14 {
    use ::deadpool_postgres_0_14 as deadpool_postgres;

    pub(super) mod connection;
    mod queries;
}

#[cfg(any(feature = "sea-orm", feature = "sqlx-mysql", feature = "sqlx-postgres", feature = "sqlx-sqlite"))]
#[path = "sqlx"]
mod sqlx_0_9 {
    use ::sqlx;
    #[cfg(feature = "sqlx-postgres")]
    use ::sqlx_core::transaction::TransactionManager;

    #[cfg(any(feature = "sqlx-mysql", feature = "sqlx-postgres", feature = "sqlx-sqlite"))]
    mod connection;
    #[cfg(feature = "sqlx-postgres")]
    #[path = "encoded_0_9.rs"]
    mod encoded;
    mod errors;
    #[cfg(feature = "sqlx-postgres")]
    mod executor;
    #[cfg(feature = "sqlx-mysql")]
    pub(super) mod mysql;
    mod pool;
    #[cfg(feature = "sqlx-postgres")]
    pub(super) mod postgres;
    #[cfg(feature = "sqlx-sqlite")]
    pub(super) mod sqlite;
    #[path = "v0_9.rs"]
    mod version;

    #[cfg(feature = "sea-orm")]
    #[path = "../sea_orm"]
    pub(super) mod orm {
        use ::sea_orm;

        mod connection;
        pub(in crate::adapters) mod errors;
        mod mysql;
        mod pool;
        mod sqlx_pool;
        #[path = "v2.rs"]
        mod version;

        const BACKENDS: &[sqlx_pool::Backend] = &[
            #[cfg(feature = "sqlx-mysql")]
            sqlx_pool::backend!(MySql, get_mysql_connection_pool),
            #[cfg(feature = "sqlx-postgres")]
            sqlx_pool::backend!(Postgres, get_postgres_connection_pool),
            #[cfg(feature = "sqlx-sqlite")]
            sqlx_pool::backend!(Sqlite, get_sqlite_connection_pool),
        ];
    }
}

#[cfg(any(
    feature = "sea-orm-1",
    feature = "sqlx-0_8-mysql",
    feature = "sqlx-0_8-postgres",
    feature = "sqlx-0_8-sqlite"
))]
#[path = "sqlx"]
mod sqlx_0_8 {
    use ::sqlx_0_8 as sqlx;
    #[cfg(feature = "sqlx-0_8-postgres")]
    use ::sqlx_0_8::TransactionManager;

    #[cfg(any(feature = "sqlx-0_8-mysql", feature = "sqlx-0_8-postgres", feature = "sqlx-0_8-sqlite"))]
    mod connection;
    #[cfg(feature = "sqlx-0_8-postgres")]
    #[path = "encoded_0_8.rs"]
    mod encoded;
    mod errors;
    #[cfg(feature = "sqlx-0_8-postgres")]
    mod executor;
    #[cfg(feature = "sqlx-0_8-mysql")]
    pub(super) mod mysql;
    mod pool;
    #[cfg(feature = "sqlx-0_8-postgres")]
    pub(super) mod postgres;
    #[cfg(feature = "sqlx-0_8-sqlite")]
    pub(super) mod sqlite;
    #[path = "v0_8.rs"]
    mod version;

    #[cfg(feature = "sea-orm-1")]
    #[path = "../sea_orm"]
    pub(super) mod orm {
        use ::sea_orm_1 as sea_orm;

        mod connection;
        pub(in crate::adapters) mod errors;
        mod mysql;
        mod pool;
        mod sqlx_pool;
        #[path = "v1.rs"]
        mod version;

        const BACKENDS: &[sqlx_pool::Backend] = &[
            #[cfg(feature = "sqlx-0_8-mysql")]
            sqlx_pool::backend!(MySql, get_mysql_connection_pool),
            #[cfg(feature = "sqlx-0_8-postgres")]
            sqlx_pool::backend!(Postgres, get_postgres_connection_pool),
            #[cfg(feature = "sqlx-0_8-sqlite")]
            sqlx_pool::backend!(Sqlite, get_sqlite_connection_pool),
        ];
    }
}

#[cfg(feature = "error-stack")]
pub(crate) mod error_stack;

use std::io;

use crate::core::DynError;
use crate::core::diagnosis::Diagnosis;
use crate::dialects;

/// Says what one error of a chain, or its message, means to one driver.
pub(crate) type DiagnoseFn = fn(&DynError) -> Option<Diagnosis>;

pub(crate) const POSTGRES: &[DiagnoseFn] = &[
    #[cfg(feature = "sqlx-postgres")]
    sqlx_0_9::postgres::diagnose,
    #[cfg(feature = "sqlx-0_8-postgres")]
    sqlx_0_8::postgres::diagnose,
    #[cfg(feature = "sea-orm")]
    sqlx_0_9::orm::errors::diagnose,
    #[cfg(feature = "sea-orm-1")]
    sqlx_0_8::orm::errors::diagnose,
    #[cfg(feature = "tokio-postgres")]
    tokio_postgres::errors::diagnose,
    #[cfg(feature = "deadpool-postgres")]
    deadpool_postgres_0_15::connection::diagnose_pool,
    #[cfg(feature = "deadpool-postgres-0_14")]
    deadpool_postgres_0_14::connection::diagnose_pool,
    #[cfg(feature = "diesel-async-postgres")]
    diesel_async::errors::diagnose,
];

pub(crate) const MYSQL: &[DiagnoseFn] = &[
    #[cfg(feature = "sqlx-mysql")]
    sqlx_0_9::mysql::diagnose,
    #[cfg(feature = "sqlx-0_8-mysql")]
    sqlx_0_8::mysql::diagnose,
    #[cfg(feature = "sea-orm")]
    sqlx_0_9::orm::errors::diagnose,
    #[cfg(feature = "sea-orm-1")]
    sqlx_0_8::orm::errors::diagnose,
];

pub(crate) const SQLITE: &[DiagnoseFn] = &[
    #[cfg(feature = "sqlx-sqlite")]
    sqlx_0_9::sqlite::diagnose,
    #[cfg(feature = "sqlx-0_8-sqlite")]
    sqlx_0_8::sqlite::diagnose,
    #[cfg(feature = "sea-orm")]
    sqlx_0_9::orm::errors::diagnose,
    #[cfg(feature = "sea-orm-1")]
    sqlx_0_8::orm::errors::diagnose,
];

pub(crate) const AMQP: &[DiagnoseFn] = &[
    #[cfg(feature = "lapin")]
    lapin::errors::diagnose,
];

pub(crate) const HTTP: &[DiagnoseFn] = &[
    #[cfg(feature = "reqwest")]
    reqwest::errors::diagnose,
];

pub(crate) const GRPC: &[DiagnoseFn] = &[
    #[cfg(feature = "tonic")]
    tonic::diagnose,
];

pub(crate) const REDIS: &[DiagnoseFn] = &[
    #[cfg(feature = "redis")]
    redis::diagnose,
];

/// Declares `ErrorTypes` as nested pairs, with `io::Error` in the place of a driver that is off.
macro_rules! error_types {
    ($($name:ident = $error:ty, if $enabled:meta;)*) => {
        $(
            #[cfg($enabled)]
            type $name = $error;
            #[cfg(not($enabled))]
            type $name = io::Error;
        )*
        /// The error types that a timeout can become, in order of preference.
        pub(crate) type ErrorTypes = (io::Error, error_types!(@pairs $($name)*));
    };
    (@pairs) => { () };
    (@pairs $first:ident $($rest:ident)*) => { ($first, error_types!(@pairs $($rest)*)) };
}

error_types! {
    SeaOrm = ::sea_orm::DbErr, if feature = "sea-orm";
    SeaOrm1 = ::sea_orm_1::DbErr, if feature = "sea-orm-1";
    Sqlx = ::sqlx::Error, if any(feature = "sqlx-mysql", feature = "sqlx-postgres", feature = "sqlx-sqlite");
    Sqlx0_8 = ::sqlx_0_8::Error, if any(feature = "sqlx-0_8-mysql", feature = "sqlx-0_8-postgres", feature = "sqlx-0_8-sqlite");
    Diesel = ::diesel::result::Error, if feature = "diesel-async-postgres";
    TokioPostgres = ::tokio_postgres::Error, if feature = "tokio-postgres";
    Deadpool = ::deadpool_postgres::PoolError, if feature = "deadpool-postgres";
    Deadpool0_14 = ::deadpool_postgres_0_14::PoolError, if feature = "deadpool-postgres-0_14";
    Lapin = ::lapin::Error, if feature = "lapin";
    Reqwest = ::reqwest::Error, if feature = "reqwest";
    ReqwestMiddleware = ::reqwest_middleware::Error, if feature = "reqwest-middleware";
    Redis = ::redis::RedisError, if feature = "redis";
    Tonic = ::tonic::Status, if feature = "tonic";
}

/// Diagnoses the error of a call whose driver is not known.
pub(crate) fn diagnose(error: &DynError) -> Option<Diagnosis> {
    let any_driver = |node: &DynError| {
        [POSTGRES, MYSQL, SQLITE, AMQP, HTTP, GRPC, REDIS].into_iter().flatten().find_map(|read| read(node))
    };
    dialects::diagnose(error, any_driver).or_else(|| dialects::diagnose_text(error))
}
