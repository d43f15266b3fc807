//! Runs each example as a process, against real servers.

use std::assert_matches;
use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use sqlx::{Connection, Executor, MySqlConnection};
use testbed::{Fault, MariaDb, Postgres, Proxy, RabbitMq, Shutdown, contains, free_port};

struct Program {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl Program {
    fn start(path: &str, variables: &[(&str, String)]) -> Self {
        let mut child = Command::new(path).envs(variables.iter().cloned()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), mpsc::channel());
        thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, lines }
    }

    #[track_caller]
    fn expect_line(&self, prefix: &str) {
        let line = self.lines.recv_timeout(Duration::from_mins(1)).unwrap();
        assert!(line.starts_with(prefix), "{line}");
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[test]
fn demo_shows_errors_and_duplicates_only_without_the_attribute() {
    let output = String::from_utf8(Command::new(env!("CARGO_BIN_EXE_demo")).output().unwrap().stdout).unwrap();
    let row = |label| -> Vec<u32> {
        let cells = output.lines().find_map(|line| line.strip_prefix(label)).unwrap();
        cells.split_whitespace().filter_map(|cell| cell.parse().ok()).collect()
    };
    assert_matches!(row("without the attribute")[..], [(1..), (1..), 0, 0], "{output}");
    assert_matches!(row("with the attribute")[..], [(1..), 0, (1..), (75..)], "{output}");
    assert_matches!(row("a plain retry loop")[..], [(80..), (40..), 0, 0], "{output}");
    assert_matches!(row("transaction(tx = pool)")[..], [(80..), 0, 0, 0], "{output}");
    assert_matches!(row("after_commit")[..], [(100..), (1..), 0], "{output}");
    assert_matches!(row("an Outbox")[..], [(100..), 0, _], "{output}");
    assert_matches!(row("a ledger and a Health")[..], [(50..), 0, 0, 0, (10_000..)], "{output}");
}

fn start_bank(proxy: &Proxy, variables: &[(&str, String)]) -> (Program, u16) {
    let port = free_port();
    let required = [("DATABASE_URL", Postgres::url_at(proxy.port())), ("PORT", port.to_string())];
    let bank = Program::start(env!("CARGO_BIN_EXE_bank"), &[&required, variables].concat());
    bank.expect_line("listening");
    (bank, port)
}

/// Sends SIGTERM, and returns the remaining lines of output.
fn terminate(mut program: Program) -> Vec<String> {
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", program.child.id())]).status().unwrap().success());
    assert!(program.child.wait().unwrap().success());
    program.lines.iter().collect()
}

fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_millis(20));
    }
}

const ONE_CENT: &str = r#"{"from": 1, "to": 2, "cents": 1}"#;
const CLEAN_STOP: &str = "stopped: Unfinished { transactions: 0, commits: 0, hooks: 0 }";

/// Sends an HTTP request and returns the status and body. Returns `None` and disconnects after `timeout`.
fn send_request(port: u16, line: &str, key: &str, body: &str, timeout: Option<Duration>) -> Option<String> {
    let (mut stream, mut response) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    let headers = format!("idempotency-key: {key}\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
    stream.write_all(format!("{line} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes()).ok()?;
    stream.set_read_timeout(timeout).unwrap();
    stream.read_to_string(&mut response).ok()?;
    Some(format!("{} {}", response.get(9..12)?, response.split_once("\r\n\r\n").unwrap().1))
}

#[test]
fn bank_moves_money_once_for_a_key_and_refuses_its_reuse() {
    let server = Postgres::start();
    let proxy = Proxy::to(server.port());
    let (bank, port) = start_bank(&proxy, &[]);
    let post = |key, to, cents| {
        let body = format!(r#"{{"from": 1, "to": {to}, "cents": {cents}}}"#);
        send_request(port, "POST /transfers", key, &body, None).unwrap()
    };

    assert_eq!([post("a", 2, 250), post("a", 2, 250)], ["201 1", "201 1"]);
    assert!(post("a", 2, 251).starts_with("422"));
    assert!(post("", 2, 1).starts_with("400"));
    assert_eq!(post("b", 3, 1), "404 there is no account 3");
    assert!(post("b", 2, 751).starts_with("409"));
    let balances = ["GET /accounts/1", "GET /accounts/2"].map(|line| send_request(port, line, "", "", None).unwrap());
    assert_eq!(balances, ["200 750", "200 1250"]);
    bank.expect_line("receipt 1 to 2: you have received 250 cents");
}

/// Accepts one request, and returns its connection and its idempotency key.
fn accept_payout(provider: &TcpListener) -> (TcpStream, String) {
    let (stream, mut request) = (provider.accept().unwrap().0, Vec::new());
    BufReader::new(&stream).read_until(b'}', &mut request).unwrap();
    let key = str::from_utf8(&request).unwrap().lines().find_map(|line| line.strip_prefix("idempotency-key: "));
    (stream, key.unwrap().to_owned())
}

#[test]
fn payout_is_settled_once_although_the_bank_is_killed_during_the_call() {
    let (server, provider) = (Postgres::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (proxy, variables) =
        (Proxy::to(server.port()), [("PROVIDER_URL", format!("http://{}", provider.local_addr().unwrap()))]);
    let respond = |mut stream: TcpStream, status| write!(stream, "HTTP/1.0 {status} \r\n\r\n").unwrap();
    let post = |port, key| send_request(port, "POST /payouts", key, r#"{"from": 1, "cents": 100}"#, None).unwrap();
    let read_state = || {
        server.sql("SELECT string_agg(status, ' ' ORDER BY id), (SELECT cents FROM accounts WHERE id = 1) FROM payouts")
    };

    let (bank, port) = start_bank(&proxy, &variables);
    assert_eq!([post(port, "a"), post(port, "a")], ["202 1", "202 1"]);
    let (_unanswered, first_key) = accept_payout(&provider);
    drop(bank);
    assert_eq!(read_state(), "reserved|900");

    let (_bank, port) = start_bank(&proxy, &variables);
    let (stream, key) = accept_payout(&provider);
    assert_eq!(key, first_key);
    respond(stream, 201);
    assert_eq!(post(port, "b"), "202 2");
    respond(accept_payout(&provider).0, 402);
    wait_until(|| server.sql("SELECT count(due_at) FROM retry_outbox") == "0");
    assert_eq!(read_state(), "paid declined|900");
}

#[test]
fn clients_that_time_out_and_retry_get_one_transfer_and_one_receipt_each() {
    let server = Postgres::start();
    let proxy = Proxy::to(server.port());
    let (mut bank, port) = start_bank(&proxy, &[]);
    let timeouts = AtomicU32::new(0);
    let transfer = |key: u64| {
        let (mut random, body) = (StdRng::seed_from_u64(key), ONE_CENT);
        for attempt in 1.. {
            let timeout = Duration::from_micros(random.random_range(1..2000 << attempt.min(15)));
            match send_request(port, "POST /transfers", &key.to_string(), body, Some(timeout)) {
                None => drop(timeouts.fetch_add(1, Ordering::Relaxed)),
                Some(response) if response.starts_with("503") => {}
                Some(response) => return format!("receipt {}", response.strip_prefix("201 ").expect(&response)),
            }
        }
        unreachable!()
    };
    let expected_receipts: BTreeSet<_> = thread::scope(|scope| {
        let transfer = &transfer;
        let client = |client: u64| scope.spawn(move || (0..25).map(|n| transfer(client * 25 + n)).collect::<Vec<_>>());
        (0..8).map(client).collect::<Vec<_>>().into_iter().flat_map(|client| client.join().unwrap()).collect()
    });
    assert!(timeouts.into_inner() >= 20);
    assert_eq!((expected_receipts.len(), &*server.sql("SELECT cents FROM accounts ORDER BY id")), (200, "800\n1200"));

    let next_receipt = || bank.lines.recv_timeout(Duration::from_secs(90)).unwrap();
    let mailed: BTreeSet<_> = (0..200).map(|_| next_receipt().split(" to ").next().unwrap().to_owned()).collect();
    assert_eq!(mailed, expected_receipts);
    bank.child.kill().unwrap();
    assert_eq!(bank.lines.iter().count(), 0);
}

#[test]
fn bank_waits_for_its_database_and_retries_an_interrupted_migration() {
    let server = Postgres::start();
    let proxy = Proxy::to(server.port());
    let (mut refusal_count, mut fault) = (0, Some(Fault::CutAfter));
    proxy.rule(move |message| {
        refusal_count += 1;
        if refusal_count <= 8 {
            Some(Fault::CutBefore)
        } else {
            fault.take_if(|_| contains(message, "CREATE TABLE accounts"))
        }
    });
    let (_bank, port) = start_bank(&proxy, &[("RETRY_POLICY", r#"{"base": "10ms"}"#.to_owned())]);
    assert_eq!((send_request(port, "GET /accounts/1", "", "", None).unwrap(), proxy.faults()), ("200 1000".into(), 9));

    let mut misconfigured = Command::new(env!("CARGO_BIN_EXE_bank"));
    let output = misconfigured.env("DATABASE_URL", server.url()).env("RETRY_POLICY", r#"{"cap": "soon"}"#).output();
    assert!(String::from_utf8(output.unwrap().stderr).unwrap().contains("invalid `cap`"));
}

#[test]
fn bank_reports_an_outage_of_the_primary_only_and_stops_during_one() {
    let server = Postgres::start();
    let (proxy, replica) = (Proxy::to(server.port()), Proxy::to(server.port()));
    let variables =
        [("REPLICA_URL", Postgres::url_at(replica.port())), ("RETRY_POLICY", r#"{"deadline": "1h"}"#.to_owned())];
    let (bank, port) = start_bank(&proxy, &variables);
    let get = |line| send_request(port, line, "", "", None).unwrap();
    assert_eq!((get("GET /accounts/1"), replica.connections() > 0), ("200 1000".into(), true));
    replica.refuse();
    assert_eq!([get("GET /accounts/1"), get("GET /ready")], ["200 1000", "200 "]);

    proxy.refuse();
    let transfer = thread::spawn(move || send_request(port, "POST /transfers", "a", ONE_CENT, None));
    wait_until(|| get("GET /ready") == "503 ");
    assert_eq!(terminate(bank), [CLEAN_STOP]);
    assert!(transfer.join().unwrap().unwrap().starts_with("503"));
}

#[test]
fn bank_that_stops_under_load_answers_each_committed_transfer_and_leaves_no_session() {
    let server = Postgres::start();
    let proxy = Proxy::to(server.port());
    let (bank, port) = start_bank(&proxy, &[]);
    let created_count = AtomicU32::new(0);
    let lines = thread::scope(|scope| {
        for client in 0..8 {
            let post = move |index| send_request(port, "POST /transfers", &format!("{client}-{index}"), ONE_CENT, None);
            let (responses, created_count) = ((0..).map_while(post), &created_count);
            scope.spawn(move || {
                responses.for_each(|response| {
                    _ = created_count.fetch_add(response.starts_with("201").into(), Ordering::Relaxed)
                });
            });
        }
        wait_until(|| created_count.load(Ordering::Relaxed) >= 50);
        terminate(bank)
    });
    assert_eq!(lines.last().unwrap(), CLEAN_STOP);
    assert_eq!(server.sql("SELECT cents - 1000 FROM accounts WHERE id = 2"), created_count.into_inner().to_string());
    wait_until(|| server.sql("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'") == "1");
}

#[test]
fn listener_receives_notifications_after_a_restart() {
    let server = Postgres::start();
    let listener = Program::start(env!("CARGO_BIN_EXE_listen"), &[("DATABASE_URL", server.url())]);
    listener.expect_line("listening");
    server.restart(Shutdown::Fast);
    listener.expect_line("disconnected");
    listener.expect_line("listening");
    server.sql("NOTIFY jobs, 'hello'");
    listener.expect_line("job: hello");
}

#[tokio::test(flavor = "multi_thread")]
async fn consumer_acknowledges_dead_letters_reconnects_and_requeues_at_shutdown() -> anyhow::Result<()> {
    let (broker, database) = (RabbitMq::start(), MariaDb::start());
    database.sql("CREATE DATABASE shop");
    let (proxy, url) = (Proxy::to(broker.port()), format!("mysql://root@127.0.0.1:{}/shop", database.port()));
    let variables = [("AMQP_URL", format!("amqp://127.0.0.1:{}", proxy.port())), ("DATABASE_URL", url.clone())];
    let mut consumer = Program::start(env!("CARGO_BIN_EXE_consumer"), &variables);
    consumer.expect_line("consuming");
    proxy.cut_all();
    consumer.expect_line("consuming");

    let connection = lapin::Connection::connect(&broker.url(), Default::default()).await?;
    let channel = connection.create_channel().await?;
    let publish = |order: &'static str| {
        channel.basic_publish("".into(), "orders".into(), Default::default(), order.as_bytes(), Default::default())
    };
    for (order, expected_line) in
        [("1 250", "acknowledged"), ("one", "dead-lettered: user"), ("2 0", "dead-lettered: permanent")]
    {
        publish(order).await?;
        consumer.expect_line(expected_line);
    }
    assert_eq!(database.sql("SELECT * FROM shop.orders"), "1\t250");

    let mut blocker = MySqlConnection::connect(&url).await?;
    blocker.execute("LOCK TABLES orders WRITE").await?;
    publish("3 100").await?;
    while !database.sql("SHOW PROCESSLIST").contains("INSERT INTO orders") {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Command::new("sh").args(["-c", &format!("kill -s INT {}", consumer.child.id())]).status()?;
    consumer.expect_line("requeued: interrupted");
    assert!(consumer.child.wait()?.success());

    let queues = broker.ctl(&["list_queues", "--silent", "name", "messages"]);
    let mut queues: Vec<_> = queues.lines().collect();
    queues.sort_unstable();
    assert_eq!(queues, ["orders\t1", "orders.dead\t2"]);
    Ok(())
}
