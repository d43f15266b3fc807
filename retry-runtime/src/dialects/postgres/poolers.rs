//! Errors that poolers and proxies generate. They are matched by message, since most share one SQLSTATE.
//!
//! An error is `UNAVAILABLE` only if it occurs at login or while the client waits for a server connection.

use crate::core::verdict::Verdict;
use crate::dialects::io;
use crate::dialects::phrases::matches_any;

pub(super) fn classify_message(text: &str) -> Option<Verdict> {
    // PgDog forwards I/O errors from its connection to the server.
    let io_verdict = || io::classify_message(text.trim_start_matches("net: ").trim_start_matches("io: "));
    match text {
        // PgDog sends this with SQLSTATE 08004, which would otherwise be classified as transient.
        "only TLS connections are allowed" => Some(Verdict::PERMANENT),
        _ if matches_any(UNAVAILABLE_MESSAGES, text) => Some(Verdict::UNAVAILABLE),
        _ if matches_any(INTERRUPTED_MESSAGES, text) => Some(Verdict::INTERRUPTED),
        _ => io_verdict()?.is_retryable().then_some(Verdict::INTERRUPTED),
    }
}

const UNAVAILABLE_MESSAGES: &[&str] = &[
    // PgBouncer.
    "client connections exceeded*",
    "client_idle_timeout",
    "client_login_timeout*",
    "database \"*\" is disabled",
    "database does not allow connections*",
    "no memory for *pool",
    "no more connections allowed*",
    "no working server connection",
    "pgbouncer cannot connect to server",
    "pooler is shutting down",
    "query_timeout",
    "query_wait_timeout",
    "server login has been failing*",
    "server shutting down",
    // Supavisor.
    "(EAUTHQUERY) auth_query connection failed*",
    "(EAUTHQUERY) auth_query secret check timed out",
    "(EAUTHQUERY) connection to database not available",
    "(EAUTHSECRETS)*",
    "(EAUTHTIMEOUT)*",
    "(ECHECKOUT*",
    "(ECIRCUITBREAKER)*",
    "(EJITREQUESTFAILED)*",
    "(EMAXCONN*",
    "(EMAXPOOLSREACHED)*",
    "(EPOOLCHECKOUT)*",
    "(EPOOLCONFIGNOTFOUND)*",
    "(EPOOLRANCHNOTFOUND)*",
    "(EPROXY*",
    "(ESUBSCRIBERETRIES)*",
    "(EWORKERNOTFOUND)*",
    // Older releases have no error tag.
    "Circuit breaker open*",
    "Failed to subscribe to tenant*",
    "Max client connections reached*",
    "Max pools count reached",
    "MaxClientsInSessionMode*",
    "Unable to check out * from the pool due to timeout",
    // pgcat.
    "checkout failure limit reached*",
    "could not get connection from the pool*",
    "Pool down for database*",
    // PgDog.
    "all replicas down",
    "checkout timeout",
    "cluster start timeout",
    "connect timeout",
    "connection pool for user * is down",
    "healthcheck error",
    "healthcheck timeout",
    "initial health check has not been*",
    "no primary",
    "no replicas",
    "pool is banned",
    "pool is not healthy",
    "pool is shut down",
    "replica checkout timeout",
    "replica lag",
    // Neon's proxy, which generates errors only at login.
    "Authentication timed out",
    "Control plane request failed",
    "Control plane request failed: endpoint is temporarily unavailable*",
    "Couldn't connect to compute node*",
    "Failed to acquire permit to connect to the database*",
    "Too many connections attempts",
    "Too many connections to this endpoint*",
    // RDS Proxy.
    "Rate of connection to proxy exceeded*",
    "The IAM authentication failed because of too many competing requests*",
    "The maximum number of client connections to the proxy exceeded*",
    "Timed-out waiting to acquire database connection*",
];

const INTERRUPTED_MESSAGES: &[&str] = &[
    // PgBouncer.
    "admin forced disconnect",
    "bouncer resources exhaustion",
    "connect failed",
    "connect string changed",
    "database configuration changed",
    // pgcat sends this too, but still executes the statement that appears to have failed.
    "idle transaction timeout",
    "out of memory",
    "prepared statement did not exist",
    "prepared statement name is already in use",
    "query timeout",
    "server conn crashed?",
    "server connection closed",
    "Server connection closed",
    "suspend_timeout",
    "transaction timeout",
    // Supavisor.
    "(EDBHANDLEREXITED)*",
    "(EPOOLTERMINATING)*",
    "(EPREPARED*",
    "{:shutdown, :db_termination}",
    "Connection to database closed*",
    "DbHandler error*",
    "DbHandler exited*",
    "Error while sending query",
    // pgcat.
    "error receiving data from server*",
    "pool statement timeout",
    // PgDog.
    "cluster not connected",
    "multi-shard not connected",
    "net: connection closed by peer",
    "net: connection is not sending messages",
    "protocol is out of sync",
    "read timeout",
    "server closed",
    "server connection is not synchronized",
    "server error",
    "server not connected",
];
