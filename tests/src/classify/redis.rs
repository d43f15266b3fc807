use std::cell::{Cell, RefCell};

use redis::aio::ConnectionManager;
use redis::{Client, Connection, ErrorKind, RedisResult, cmd, pipe};
use retry_runtime::{Policy, Reason, Verdict, classifiers, classify, retry_transient};
use testbed::{Fault, Proxy, Redis, free_port};

use crate::support::{Count, ms, wait_until};

/// The verdict of an error that is not retried, although some commands were applied.
fn partly_applied() -> Verdict {
    Verdict::all([Verdict::PERMANENT, Verdict::INTERRUPTED])
}

fn create_client(port: u16) -> Client {
    Client::open(("127.0.0.1", port)).unwrap()
}

fn connect(port: u16) -> Connection {
    create_client(port).get_connection().unwrap()
}

/// Sends `command`, whose arguments are separated by spaces.
fn send(connection: &mut Connection, command: &str) -> RedisResult<()> {
    redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).exec(connection)
}

#[track_caller]
fn assert_verdict<T>(result: RedisResult<T>, expected: Verdict) {
    super::assert_verdict(result.err().expect("the command fails"), classifiers::redis, expected);
}

#[track_caller]
fn assert_reply(result: RedisResult<()>, expected_code: &str, expected: Verdict) {
    assert_eq!(result.as_ref().unwrap_err().code(), Some(expected_code));
    assert_verdict(result, expected);
}

/// For an error without a source, which a transparent wrapper hides.
#[track_caller]
fn assert_direct_verdict(result: RedisResult<()>, expected: Verdict) {
    let error = result.unwrap_err();
    assert_eq!(classify(&error, classifiers::redis), expected, "{error}");
}

#[tokio::test]
async fn server_that_is_down_is_unavailable() {
    let directory = tempfile::tempdir().unwrap();
    let unix = Client::open(format!("unix://{}/redis.sock", directory.path().display())).unwrap();
    for client in [create_client(free_port()), unix] {
        assert_verdict(client.get_connection(), Verdict::UNAVAILABLE);
        assert_verdict(client.get_multiplexed_async_connection().await, Verdict::UNAVAILABLE);
    }
}

#[tokio::test]
async fn lost_or_late_reply_is_interrupted() {
    let server = Redis::start(&[]);
    let proxy = Proxy::to(server.port());
    for fault in [Fault::CutAfter, Fault::CutAnswerAt(2), Fault::StallAfter] {
        let mut blocking = connect(proxy.port());
        blocking.set_read_timeout(Some(ms(500))).unwrap();
        proxy.once("INCR", fault);
        assert_verdict(send(&mut blocking, "INCR count"), Verdict::INTERRUPTED);

        let mut multiplexed = create_client(proxy.port()).get_multiplexed_async_connection().await.unwrap();
        proxy.once("INCR", fault);
        assert_verdict(cmd("INCR").arg("count").exec_async(&mut multiplexed).await, Verdict::INTERRUPTED);
    }
    assert_eq!((proxy.faults(), server.run(&["GET", "count"]).as_str()), (6, "6"));
}

#[tokio::test]
async fn refused_command_is_unavailable_and_not_applied() {
    let server = Redis::start(&["--busy-reply-threshold", "1"]);
    let connection = &mut connect(server.port());

    server.run(&["CONFIG", "SET", "min-replicas-to-write", "1"]);
    assert_reply(send(connection, "INCR count"), "NOREPLICAS", Verdict::UNAVAILABLE);
    server.run(&["CONFIG", "SET", "min-replicas-to-write", "0"]);

    let mut scripting = connect(server.port());
    scripting.send_packed_command(&cmd("EVAL").arg("while true do end").arg(0).get_packed_command()).unwrap();
    wait_until("the script runs", async || send(connection, "GET count").is_err()).await;
    assert_reply(send(connection, "INCR count"), "BUSY", Verdict::UNAVAILABLE);
    send(connection, "SCRIPT KILL").unwrap();
    scripting.recv_response().unwrap();

    server.run(&["REPLICAOF", "127.0.0.1", &free_port().to_string()]);
    assert_reply(send(connection, "INCR count"), "READONLY", Verdict::UNAVAILABLE);
    server.run(&["CONFIG", "SET", "replica-serve-stale-data", "no"]);
    assert_reply(send(connection, "GET count"), "MASTERDOWN", Verdict::UNAVAILABLE);

    server.promote();
    assert_eq!(server.run(&["EXISTS", "count"]), "0");
}

#[tokio::test]
async fn server_that_loads_its_data_is_unavailable() {
    let slow_loading = ["--key-load-delay", "10000", "--loading-process-events-interval-bytes", "1024"];
    let server = Redis::start(&[&slow_loading[..], &["--enable-debug-command", "yes"]].concat());
    server.run(&["DEBUG", "POPULATE", "10000"]);
    let (connection, mut reloading) = (&mut connect(server.port()), connect(server.port()));
    reloading.send_packed_command(&cmd("DEBUG").arg("RELOAD").get_packed_command()).unwrap();
    wait_until("the server loads", async || send(connection, "GET count").is_err()).await;
    assert_reply(send(connection, "GET count"), "LOADING", Verdict::UNAVAILABLE);
}

#[test]
fn connection_limit_is_retryable() {
    let server = Redis::start(&[]);
    let held = &mut connect(server.port());
    send(held, "CONFIG SET maxclients 1").unwrap();
    // The server replies and closes at once, so the client sees either the reply or the closed socket.
    let error =
        create_client(server.port()).get_connection().and_then(|mut extra| send(&mut extra, "PING")).unwrap_err();
    assert!(classify(&error, classifiers::redis).is_retryable(), "{error}");
}

#[tokio::test]
async fn blocked_command_on_a_demoted_primary_is_interrupted() {
    let server = Redis::start(&[]);
    let mut connection = connect(server.port());
    let blocked = std::thread::spawn(move || send(&mut connection, "BLPOP jobs 0"));
    wait_until("the client blocks", async || server.run(&["INFO", "clients"]).contains("blocked_clients:1")).await;
    server.run(&["REPLICAOF", "127.0.0.1", &free_port().to_string()]);
    assert_reply(blocked.join().unwrap(), "UNBLOCKED", Verdict::INTERRUPTED);
}

#[test]
fn invalid_command_or_password_is_permanent() {
    let server = Redis::start(&[]);
    let connection = &mut connect(server.port());
    send(connection, "SET name ada").unwrap();
    assert_reply(send(connection, "INCR name"), "ERR", Verdict::PERMANENT);
    assert_reply(send(connection, "LPOP name"), "WRONGTYPE", Verdict::PERMANENT);
    assert_direct_verdict(cmd("GET").arg("name").query::<u8>(connection).map(drop), Verdict::UNKNOWN);
    send(connection, "CONFIG SET maxmemory 1").unwrap();
    assert_reply(send(connection, "SET name grace"), "OOM", Verdict::PERMANENT);
    send(connection, "CONFIG SET requirepass secret").unwrap();
    let client = Client::open(format!("redis://:wrong@127.0.0.1:{}", server.port())).unwrap();
    assert_verdict(client.get_connection(), Verdict::PERMANENT);
}

#[test]
fn error_reply_in_a_pipeline_transaction_or_script_may_have_applied() {
    let server = Redis::start(&[]);
    let connection = &mut connect(server.port());
    assert_direct_verdict(pipe().incr("count", 1).lpop("count", None).exec(connection), partly_applied());
    assert_direct_verdict(pipe().atomic().incr("count", 1).lpop("count", None).exec(connection), partly_applied());
    let script = "redis.call('INCR', 'count') redis.call('LPOP', 'count')";
    assert_direct_verdict(cmd("EVAL").arg(script).arg(0).exec(connection), partly_applied());
    assert_eq!(server.run(&["GET", "count"]), "3");

    // The primary is demoted between two commands of a pipeline.
    let mut demoting = pipe();
    demoting.incr("count", 1).cmd("REPLICAOF").arg("127.0.0.1").arg(free_port()).incr("count", 1);
    assert_direct_verdict(demoting.exec(connection), Verdict::INTERRUPTED);
    assert_eq!(server.run(&["GET", "count"]), "4");
}

#[test]
fn text_of_a_script_error_is_not_reported_as_a_code() {
    #[retry_transient(classify = redis, read_only, on_give_up = |failure| code.set(failure.code().map(str::to_owned)))]
    fn run_script(connection: &mut Connection, code: &Cell<Option<String>>) -> RedisResult<()> {
        cmd("EVAL").arg("return redis.error_reply('ada@example.com is unknown')").arg(0).exec(connection)
    }
    let (server, code) = (Redis::start(&[]), Cell::new(None));
    let error = run_script(&mut connect(server.port()), &code).unwrap_err();
    assert_eq!((error.code(), code.take().as_deref()), (Some("ada@example.com"), Some("ERR")));
}

#[test]
fn discarded_transaction_has_the_verdict_of_its_refused_commands() {
    let server = Redis::start(&[]);
    let connection = &mut connect(server.port());
    assert_direct_verdict(pipe().atomic().incr("count", 1).cmd("NONSENSE").exec(connection), Verdict::PERMANENT);
    server.run(&["REPLICAOF", "127.0.0.1", &free_port().to_string()]);
    assert_direct_verdict(pipe().atomic().get("count").incr("count", 1).exec(connection), Verdict::UNAVAILABLE);
    assert_eq!(server.run(&["EXISTS", "count"]), "0");
}

#[test]
fn constructed_cluster_sentinel_and_tls_errors_are_classified() {
    for (reply, expected) in [
        ("-CLUSTERDOWN The cluster is down\r\n", Verdict::INTERRUPTED),
        ("-TRYAGAIN Multiple keys request during rehashing of slot\r\n", Verdict::INTERRUPTED),
        ("-MOVED 3999 127.0.0.1:6381\r\n", Verdict::PERMANENT),
        ("-ERR max number of clients reached\r\n", Verdict::UNAVAILABLE),
    ] {
        assert_verdict(redis::parse_redis_value(reply.as_bytes()).unwrap().extract_error(), expected);
    }
    for (kind, description, detail, expected) in [
        (ErrorKind::MasterNameNotFoundBySentinel, "no master", "", Verdict::UNAVAILABLE),
        (ErrorKind::NoValidReplicasFoundBySentinel, "no replica", "", Verdict::UNAVAILABLE),
        (ErrorKind::ClusterConnectionNotFound, "No connections found", "", Verdict::INTERRUPTED),
        (ErrorKind::Io, "connection dropped", "", Verdict::INTERRUPTED),
        (ErrorKind::Io, "SSL Handshake error", "unexpected EOF", Verdict::UNAVAILABLE),
        (ErrorKind::Io, "SSL Handshake error", "certificate verify failed", Verdict::PERMANENT),
    ] {
        assert_direct_verdict(Err((kind, description, detail.to_owned()).into()), expected);
    }
}

#[tokio::test]
async fn write_survives_the_promotion_of_a_replica() {
    #[retry_transient(classify = redis, idempotent, on_retry = |failure| on_retry(failure))]
    async fn rename(mut manager: ConnectionManager, on_retry: &dyn Fn(&retry_runtime::Failure<'_>)) -> RedisResult<()> {
        cmd("SET").arg("name").arg("grace").exec_async(&mut manager).await
    }
    let primary = RefCell::new(Redis::start(&[]));
    let (replica, proxy) = (primary.borrow().start_replica(), Proxy::to(primary.borrow().port()));
    let manager = create_client(proxy.port()).get_connection_manager().await.unwrap();

    // The connection fails, and clients reach the replica before it is promoted.
    proxy.once("grace", Fault::CutBefore);
    proxy.redirect(replica.port());
    let verdicts = RefCell::new(Vec::new());
    let fail_over = |failure: &retry_runtime::Failure<'_>| {
        verdicts.borrow_mut().push(failure.verdict());
        primary.borrow_mut().kill();
        if failure.code() == Some("READONLY") {
            replica.promote();
        }
    };
    rename(manager, &fail_over).await.unwrap();
    assert_eq!(verdicts.take(), [Verdict::INTERRUPTED, Verdict::UNAVAILABLE]);
    assert_eq!((proxy.faults(), replica.run(&["GET", "name"]).as_str()), (1, "grace"));
}

#[test]
fn blocking_function_reconnects_only_if_it_takes_the_client() {
    #[retry_transient(classify = redis, read_only)]
    fn with_client(client: &Client) -> RedisResult<String> {
        cmd("ECHO").arg("hello").query(&mut client.get_connection()?)
    }
    #[retry_transient(classify = redis, read_only, on_give_up = |failure| reason.set(failure.reason()))]
    fn with_connection(connection: &mut Connection, reason: &Cell<Option<Reason>>) -> RedisResult<String> {
        cmd("ECHO").arg("hello").query(connection)
    }
    let server = Redis::start(&[]);
    let (proxy, reason) = (Proxy::to(server.port()), Cell::new(None));
    proxy.once("hello", Fault::CutAfter);
    assert_eq!(with_client(&create_client(proxy.port())).unwrap(), "hello");

    let connection = &mut connect(proxy.port());
    proxy.once("hello", Fault::Answer(b"-LOADING Redis is loading the dataset in memory\r\n"));
    assert_eq!(with_connection(connection, &reason).unwrap(), "hello");
    proxy.once("hello", Fault::CutAfter);
    with_connection(connection, &reason).unwrap_err();
    assert_eq!((proxy.faults(), reason.get()), (3, Some(Reason::DeadConnection)));
}

#[tokio::test(start_paused = true)]
async fn policy_timeout_becomes_a_redis_error() {
    let calls = Count::default();
    let attempt = || {
        calls.increment();
        std::future::pending::<RedisResult<()>>()
    };
    let call = Policy::new().timeout(ms(10)).retry(classifiers::redis, attempt);
    let error = tokio::time::timeout(ms(60_000), call).await.unwrap().unwrap_err();
    assert!(error.is_timeout() && calls.get() == 4);
    assert_verdict(Err::<(), _>(error), Verdict::INTERRUPTED);
}
