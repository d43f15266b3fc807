//! What the search knows about the types and functions of the database drivers.

use super::calls::Call;
use super::types::{self, Type};
use crate::analysis::body::{Origin, Usage};

#[rustfmt::skip]
const DRIVER_CRATES: &[&str] = &[
    "bb8_postgres", "deadpool_postgres", "diesel", "diesel_async", "retry_runtime", "sea_orm", "sea_query", "sqlx",
    "sqlx_core", "sqlx_mysql", "sqlx_postgres", "sqlx_sqlite", "tokio_postgres",
];

const POOL_SUFFIXES: &[&str] = &["DatabaseConnection", "DbConn", "Ledger", "Pool"];

#[rustfmt::skip]
const CONNECTION_SUFFIXES: &[&str] = &[
    "Acquire", "Client", "Connection", "ConnectionManager", "ConnectionTrait", "Executor", "Object", "Transaction",
    "TransactionTrait",
];

#[rustfmt::skip]
pub(super) const BEGIN_METHODS: &[&str] = &[
    "begin", "begin_with", "begin_with_config", "build_transaction", "savepoint", "start_transaction", "transaction",
    "transaction_with_config",
];

/// Methods of a pool or a connection that send no SQL of the caller's, and may return a connection.
#[rustfmt::skip]
const ACQUIRE_METHODS: &[&str] = &[
    "acquire", "client", "close", "deferrable", "detach", "get", "get_owned", "get_postgres_connection_pool",
    "isolation_level", "ping", "pool", "read_committed", "read_only", "repeatable_read", "rollback", "run",
    "serializable", "start", "timeout_get", "try_acquire",
];

/// Methods that sqlx has both on a connection, which takes the query, and on a query, which takes the connection.
const SYMMETRIC_METHODS: &[&str] =
    &["execute", "execute_many", "fetch", "fetch_all", "fetch_many", "fetch_one", "fetch_optional"];

/// Methods of a connection whose first argument is SQL.
#[rustfmt::skip]
const SQL_METHODS: &[&str] = &[
    "batch_execute", "copy_in", "copy_in_raw", "copy_out", "copy_out_raw", "execute_raw", "execute_unprepared",
    "query", "query_all", "query_all_raw", "query_one", "query_one_raw", "query_opt", "query_raw", "query_typed",
    "simple_query",
];

/// Methods of an ORM's query whose argument is the connection.
#[rustfmt::skip]
const ORM_METHODS: &[&str] = &[
    "all", "count", "exists", "first", "get_result", "get_results", "internal_load", "load", "load_stream", "one",
    "paginate", "stream",
];

const SEA_ORM_WRITE_METHODS: &[&str] = &["delete", "exec", "insert", "save", "update"];

/// The fields are indices into `Call::arguments`.
pub(super) enum DriverCall {
    BuildQuery {
        sql: usize,
        usage: Usage,
    },
    /// An ORM's write, which also runs if there is a `connection`.
    BuildWrite {
        connection: Option<usize>,
    },
    Execute {
        query: usize,
        connection: usize,
        usage: Usage,
    },
    /// A method of `Outbox`, which writes on `connection` if there is one, and otherwise reads.
    Outbox {
        connection: Option<usize>,
    },
    Begin,
    Commit,
    Acquire,
    Connect,
}

pub(super) fn is_driver(path: &[String]) -> bool {
    // A crate may be renamed with its version, as in `sqlx_0_8`.
    matches!(path, [name, _, ..] if DRIVER_CRATES.contains(&name.trim_end_matches(|c: char| !c.is_alphabetic())))
}

/// Iterates over the names of the drivers' types in `types`.
fn list_driver_types(types: &[Type]) -> impl Iterator<Item = &str> {
    // A name without a path may come from a glob import.
    let is_imported = |name: &str| ["AsyncPg", "Database", "MySql", "Pg", "Sqlite"].iter().any(|p| name.starts_with(p));
    let paths = types.iter().filter_map(Type::third_party_path);
    paths.filter(move |path| is_driver(path) || is_imported(&path[0])).filter_map(|path| Some(path.last()?.as_str()))
}

fn has_suffix(name: &str, suffixes: &[&str]) -> bool {
    suffixes.iter().any(|suffix| name.ends_with(suffix))
}

/// Whether `types` is a pool, a connection or a transaction.
pub(super) fn is_connection(types: &[Type]) -> bool {
    list_driver_types(types).any(|name| has_suffix(name, POOL_SUFFIXES) || has_suffix(name, CONNECTION_SUFFIXES))
}

pub(super) fn is_pool(types: &[Type]) -> bool {
    // The pool itself may be a third party's, as in `bb8::Pool<AsyncPgConnection>`.
    let mut names = types.iter().filter_map(|ty| ty.third_party_path()?.last());
    // A `TransactionSource<PgPool>` may be a transaction.
    names.any(|name| has_suffix(name, POOL_SUFFIXES))
        && is_connection(types)
        && !list_driver_types(types).any(|name| name == "TransactionSource")
}

pub(super) fn is_query(types: &[Type]) -> bool {
    list_driver_types(types).any(|name| name.starts_with("Query") && name != "QueryResult" || name == "Separated")
}

/// Whether each method of `types` returns the same type.
pub(super) fn is_builder(types: &[Type]) -> bool {
    is_query(types) || list_driver_types(types).any(|name| name.ends_with("PoolOptions"))
}

pub(super) fn classify_call(call: &Call<'_, '_>) -> Option<DriverCall> {
    if (cfg!(feature = "diesel") && is_diesel_write(call)) || (cfg!(feature = "sea-orm") && is_sea_orm_write(call)) {
        let is_executed = call.is_method && call.arguments.len() == 2 && call.name() != "insert_into";
        return Some(DriverCall::BuildWrite { connection: is_executed.then_some(1) });
    }
    if let Some(outbox_call) = classify_outbox_call(call) {
        return Some(outbox_call);
    }
    let is_on_driver = is_driver(&call.path) || is_builder(call.receiver_types());
    if is_on_driver && call.name().starts_with("connect") && !call.passes_connection() {
        return Some(DriverCall::Connect);
    }
    if call.is_method { classify_method(call) } else { classify_function(call) }
}

fn classify_outbox_call(call: &Call<'_, '_>) -> Option<DriverCall> {
    let (receiver, arguments) = call.arguments.split_first()?;
    let is_outbox = receiver.types.iter().any(|ty| ty.third_party_name() == Some("Outbox"))
        || (is_driver(&call.path) && call.path.iter().any(|segment| segment == "Outbox"));
    let may_be_outbox = is_outbox || (call.is_method && receiver.types.is_empty());
    let connection = match (call.name(), arguments) {
        // Other queues have an `enqueue` too, but it takes no connection.
        ("enqueue", [tx, _]) if is_outbox || (may_be_outbox && is_connection(&tx.types)) => Some(1),
        ("retry_dead_letter" | "delete_dead_letter", _) if may_be_outbox => Some(0),
        ("list_dead_letters", _) if is_outbox => None,
        _ => return None,
    };
    Some(DriverCall::Outbox { connection })
}

fn classify_function(call: &Call<'_, '_>) -> Option<DriverCall> {
    let (sql, usage) = match call.name() {
        _ if call.path.len() > 1 && !is_driver(&call.path) => return None,
        "query" | "query_as" | "query_scalar" | "query_with" | "query_as_with" | "query_scalar_with" | "raw_sql"
        | "sql_query" => (0, Usage::Statement),
        "from_string" | "from_sql_and_values" => (1, Usage::Statement),
        "sql" | "cust" | "cust_with_values" | "cust_with_expr" | "cust_with_exprs" => (0, Usage::Fragment),
        name if BEGIN_METHODS.contains(&name)
            && call.arguments.first().is_some_and(|first| is_connection(&first.types)) =>
        {
            return Some(DriverCall::Begin);
        }
        // `Executor::execute(connection, sql)` or `RunQueryDsl::load(query, connection)`.
        name if call.arguments.len() == 2 && (SYMMETRIC_METHODS.contains(&name) || ORM_METHODS.contains(&name)) => {
            let connection = usize::from(!is_connection(&call.arguments[0].types));
            let usage = if ORM_METHODS.contains(&name) { Usage::OrmQuery } else { Usage::Statement };
            return Some(DriverCall::Execute { query: 1 - connection, connection, usage });
        }
        _ => return None,
    };
    (sql < call.arguments.len()).then_some(DriverCall::BuildQuery { sql, usage })
}

fn classify_method(call: &Call<'_, '_>) -> Option<DriverCall> {
    let (name, [receiver, arguments @ ..]) = (call.name(), &call.arguments[..]) else { return None };
    let is_on_connection = is_connection(&receiver.types);
    // A receiver of unknown type is assumed to be a driver's, if the call has the form of a driver's call.
    let may_be_driver = !types::is_third_party(&receiver.types) && call.may_return_future();
    let is_on_query = is_query(&receiver.types) || call.passes_connection();
    let takes_sql = arguments.len() > 1
        || arguments.iter().flat_map(|argument| &argument.text).any(|part| matches!(part.origin, Origin::Literal(..)));
    let run_argument = DriverCall::Execute { query: 1, connection: 0, usage: Usage::Statement };
    let run_receiver = |usage| DriverCall::Execute { query: 0, connection: 1, usage };
    Some(match name {
        _ if BEGIN_METHODS.contains(&name) && (is_on_connection || !types::is_third_party(&receiver.types)) => {
            DriverCall::Begin
        }
        "commit" if arguments.is_empty() && (is_on_connection || call.is_awaited()) => DriverCall::Commit,
        _ if is_on_connection && ACQUIRE_METHODS.contains(&name) => DriverCall::Acquire,
        _ if arguments.is_empty() => return None,
        _ if is_on_connection && name.starts_with("prepare") => {
            DriverCall::BuildQuery { sql: 1, usage: Usage::Statement }
        }
        _ if SYMMETRIC_METHODS.contains(&name) && is_on_connection => run_argument,
        _ if SYMMETRIC_METHODS.contains(&name) && is_on_query => run_receiver(Usage::Statement),
        _ if SYMMETRIC_METHODS.contains(&name) && may_be_driver && name != "fetch" => {
            if takes_sql {
                run_argument
            } else {
                run_receiver(Usage::Statement)
            }
        }
        _ if SQL_METHODS.contains(&name) && (is_on_connection || (may_be_driver && call.is_awaited())) => run_argument,
        _ if ORM_METHODS.contains(&name) && (is_on_query || (may_be_driver && call.is_awaited())) => {
            run_receiver(Usage::OrmQuery)
        }
        // With a known connection these are writes. With an argument of unknown type, they may be.
        _ if cfg!(feature = "sea-orm")
            && SEA_ORM_WRITE_METHODS.contains(&name)
            && may_be_driver
            && call.is_awaited() =>
        {
            return matches!(arguments, [argument] if argument.types.is_empty())
                .then(|| run_receiver(Usage::Statement));
        }
        // SeaORM's loaders take the related entity first.
        "load_one" | "load_many" | "load_many_to_many" => {
            DriverCall::Execute { query: 0, connection: arguments.len(), usage: Usage::OrmQuery }
        }
        _ => return None,
    })
}

fn is_diesel_write(call: &Call<'_, '_>) -> bool {
    let builds_query = matches!(
        call.chained_method(),
        Some("execute" | "filter" | "get_result" | "get_results" | "returning" | "set")
    );
    match call.name() {
        "insert_into" | "save_changes" if call.is_method => call.arguments.len() == 2,
        _ if call.is_method => false,
        "insert_into" | "insert_or_ignore_into" | "replace_into" => true,
        // A name without a path may come from a glob import.
        "update" | "delete" | "copy_from" => is_driver(&call.path) || (call.path.len() == 1 && builds_query),
        _ => false,
    }
}

fn is_sea_orm_write(call: &Call<'_, '_>) -> bool {
    let owner = call.path.iter().nth_back(1).map(String::as_str);
    match (owner, call.name()) {
        (_, "exec_with_returning" | "exec_with_returning_keys" | "exec_without_returning") => true,
        // Matches `user.insert(db).await`, but not `cache.insert(key).await`.
        (None, name) if SEA_ORM_WRITE_METHODS.contains(&name) => {
            let is_model = |ty: &Type| ty.third_party_name() == Some("ActiveModel");
            let is_orm_call = call.passes_connection() || call.receiver_types().iter().any(is_model);
            call.is_method && call.arguments.len() == 2 && is_orm_call && call.may_return_future()
        }
        (Some(_), "insert_many" | "update_many" | "delete_many" | "delete_by_id") => true,
        (Some(owner), "insert" | "save" | "update" | "delete") => {
            matches!(owner, "Entity" | "ActiveModel" | "Query")
                || matches!(call.chained_method(), Some("exec" | "on_conflict"))
        }
        (Some("Insert" | "Update" | "Delete"), "one" | "many") => true,
        _ => false,
    }
}
