//! A pool and a connection that record each statement, and model just enough of a server to answer it.

use std::collections::HashMap;
use std::error::Error;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use std::{fmt, io};

use retry_runtime::Verdict;
use retry_runtime::driver::{Begin, BoxFuture, CommitStyle, Condition, Connection, Diagnosis, Dialect, Pool, Sql};

/// When the connection breaks, relative to the statement's execution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    BeforeExecution,
    AfterExecution,
}

#[derive(Default)]
pub(crate) struct Server {
    pub transcript: Vec<String>,
    /// Breaks the connection at the next statement that contains this text.
    pub fault: Option<(&'static str, Fault)>,
    pub committed_write_count: u32,
    pub leased_connection_count: u32,
    /// Connections that went back to the pool inside a transaction.
    pub dirty_release_count: u32,
    /// The columns of the committed ledger row.
    ledger_row: HashMap<String, String>,
}

/// With `IS_PIPELINED`, it has the capabilities of tokio-postgres.
#[derive(Clone)]
pub(crate) struct FakePool<const IS_PIPELINED: bool> {
    dialect: Dialect,
    server: Arc<Mutex<Server>>,
}

pub(crate) struct FakeConnection<const IS_PIPELINED: bool> {
    pool: FakePool<IS_PIPELINED>,
    is_broken: bool,
    is_in_transaction: bool,
    write_count: u32,
    ledger_row: HashMap<String, String>,
    session_marker: String,
    /// MySQL's `@retry_answer`.
    variable: String,
}

pub(crate) struct FakeLease<const IS_PIPELINED: bool>(FakeConnection<IS_PIPELINED>);

#[derive(Debug)]
struct DuplicateKey;

impl<const IS_PIPELINED: bool> FakePool<IS_PIPELINED> {
    pub(crate) fn new(dialect: Dialect) -> Self {
        Self { dialect, server: Arc::default() }
    }

    pub(crate) fn lock_server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().unwrap()
    }

    async fn connect(&self, event: &str) -> FakeConnection<IS_PIPELINED> {
        tokio::time::sleep(Duration::from_millis(1)).await;
        self.lock_server().transcript.push(format!("({event})"));
        FakeConnection {
            pool: self.clone(),
            is_broken: false,
            is_in_transaction: false,
            write_count: 0,
            ledger_row: HashMap::new(),
            session_marker: "0".to_owned(),
            variable: String::new(),
        }
    }
}

impl<const IS_PIPELINED: bool> Pool for FakePool<IS_PIPELINED> {
    type Connection = FakeConnection<IS_PIPELINED>;
    type Lease = FakeLease<IS_PIPELINED>;
    type Error = io::Error;

    async fn lend(&self) -> io::Result<Self::Lease> {
        let connection = self.connect("acquire").await;
        self.lock_server().leased_connection_count += 1;
        Ok(FakeLease(connection))
    }

    fn connection(lease: &mut Self::Lease) -> &mut Self::Connection {
        &mut lease.0
    }

    fn discard(mut lease: Self::Lease) {
        lease.0.is_broken = true;
    }

    async fn discard_idle(&self) {
        self.lock_server().transcript.push("(discard idle connections)".to_owned());
    }

    async fn dial(&self) -> io::Result<Self::Connection> {
        Ok(self.connect("open a dedicated connection").await)
    }
}

impl<const IS_PIPELINED: bool> Drop for FakeLease<IS_PIPELINED> {
    fn drop(&mut self) {
        let mut server = self.0.pool.lock_server();
        server.leased_connection_count -= 1;
        server.dirty_release_count += u32::from(self.0.is_in_transaction && !self.0.is_broken);
        server.transcript.push(if self.0.is_broken { "(discard)" } else { "(release)" }.to_owned());
    }
}

impl<const IS_PIPELINED: bool> FakeConnection<IS_PIPELINED> {
    pub(crate) async fn run_sql(&mut self, sql: Sql<'_>) -> io::Result<Vec<String>> {
        self.run_text(&sql.text(), sql.parameters).await
    }

    /// Suspends before the statement is sent and before its reply, so that a future can be dropped at both points.
    pub(crate) async fn run_text(&mut self, text: &str, parameters: &[&str]) -> io::Result<Vec<String>> {
        tokio::time::sleep(Duration::from_millis(1)).await;
        let reply = self.execute(text, parameters);
        tokio::time::sleep(Duration::from_millis(1)).await;
        reply
    }

    fn execute(&mut self, text: &str, parameters: &[&str]) -> io::Result<Vec<String>> {
        let pool = self.pool.clone();
        let server = &mut *pool.lock_server();
        server.transcript.push(text.to_owned());
        let fault = server.fault.take_if(|(trigger, _)| text.contains(*trigger)).map(|(_, fault)| fault);
        self.is_broken |= fault == Some(Fault::BeforeExecution);
        let mut rows = Vec::new();
        if !self.is_broken {
            for statement in text.split("; ") {
                rows.extend(self.execute_statement(server, statement, parameters)?);
            }
        }
        self.is_broken |= fault.is_some();
        if self.is_broken { Err(io::ErrorKind::ConnectionReset.into()) } else { Ok(rows) }
    }

    fn execute_statement(&mut self, server: &mut Server, sql: &str, parameters: &[&str]) -> io::Result<Option<String>> {
        let command = sql.split(' ').next().unwrap_or_default();
        if let "COMMIT" | "END" = command {
            server.committed_write_count += self.write_count;
            server.ledger_row.extend(self.ledger_row.drain());
        }
        match command {
            "BEGIN" | "START" => self.is_in_transaction = true,
            "WRITE" => self.write_count += 1,
            "COMMIT" | "END" | "ROLLBACK" if !sql.contains(" TO ") => {
                // SQLite's marker is transactional. MySQL's is set after COMMIT.
                if command == "ROLLBACK" && self.is_in_transaction {
                    self.session_marker = "0".to_owned();
                }
                (self.write_count, self.is_in_transaction) = (0, sql.ends_with("AND CHAIN"));
                self.ledger_row.clear();
            }
            _ if let [value, ..] = parameters => {
                self.ledger_row.insert("value".to_owned(), (*value).to_owned());
                return Ok(Some("stored".to_owned()));
            }
            "INSERT" if self.is_in_transaction && !server.ledger_row.is_empty() => {
                return Err(io::Error::other(DuplicateKey));
            }
            "INSERT" if self.is_in_transaction => self.ledger_row = parse_ledger_row(sql),
            _ if let Some((_, marker)) = sql.split_once("user_version = ").or(sql.split_once("@retry_mark = ")) => {
                self.session_marker = marker.to_owned();
            }
            _ => {}
        }
        Ok(self.answer_query(server, sql))
    }

    /// Recognises each query by a fragment of its text.
    fn answer_query(&mut self, server: &Server, sql: &str) -> Option<String> {
        const SERVER_IDENTITY: &str = "7 10 000000010000000000000001 f";
        const TABLE_IDENTITY: &str = "e 5";

        let status = if server.committed_write_count > 0 { "committed" } else { "aborted" };
        let column = |name: &str| server.ledger_row.get(name).map_or("", String::as_str);
        let ledger_row = ["call_id", "attempt", "request", "value"].map(column).join(" ");
        let lookup = match server.ledger_row.is_empty() {
            true => format!("absent {TABLE_IDENTITY} 0"),
            false => format!("found {ledger_row}"),
        };
        let rows = [
            ("' ', version,", format!("1 {TABLE_IDENTITY}")),
            ("SELECT version ||", format!("1 {TABLE_IDENTITY}")),
            ("relnamespace::regnamespace", "public.retry_ledger".to_owned()),
            ("'`.`retry_ledger`'", "`bank`.`retry_ledger`".to_owned()),
            ("SELECT '\"retry_ledger\"'", "\"retry_ledger\"".to_owned()),
            ("pg_backend_pid(), date_part", format!("731 42 20 {SERVER_IDENTITY}")),
            ("SHOW retry.backend", "42 20".to_owned()),
            ("'forgotten'", format!("{SERVER_IDENTITY} off {status} 1")),
            ("'gone'", "gone".to_owned()),
            ("'absent'", lookup),
            ("|| attempt ||", ledger_row),
            ("NOWAIT", "0".to_owned()),
            ("SELECT (true", "true".to_owned()),
            ("cast(@retry_mark", self.session_marker.clone()),
            ("temp.user_version", self.session_marker.clone()),
            ("cast(@retry_answer", self.variable.clone()),
        ];
        let (_, row) = rows.into_iter().find(|(fragment, _)| sql.contains(fragment))?;
        if sql.contains("INTO @retry_answer") || sql.starts_with("SET @retry_answer") {
            self.variable = row;
            return None;
        }
        Some(row)
    }
}

/// Reads the quoted IDs of a ledger's `INSERT`: the row's, and with a key the call's and the request's.
fn parse_ledger_row(insert: &str) -> HashMap<String, String> {
    let ids: Vec<_> = insert.split('\'').filter(|part| part.len() == 32 && !part.contains(' ')).collect();
    let attempt = if [" 2 END", "', 2,"].iter().any(|fragment| insert.contains(fragment)) { "2" } else { "1" };
    let columns =
        [("call_id", *ids.get(1).unwrap_or(&ids[0])), ("request", ids.get(2).unwrap_or(&"")), ("attempt", attempt)];
    columns.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}

impl<const IS_PIPELINED: bool> Connection for FakeConnection<IS_PIPELINED> {
    type Error = io::Error;
    type Transaction<'c> = &'c mut Self;

    const COMMIT_STYLE: CommitStyle = if IS_PIPELINED { CommitStyle::Pipelined } else { CommitStyle::Separate };

    fn dialect(&self) -> Dialect {
        self.pool.dialect
    }

    fn begin(&mut self, begin: Begin) -> BoxFuture<'_, io::Result<&mut Self>> {
        Box::pin(async move { self.run_text(&begin.text(), &[]).await.map(|_| self) })
    }

    fn send<'a>(&'a mut self, sql: Sql<'a>) -> BoxFuture<'a, io::Result<Vec<String>>> {
        Box::pin(self.run_sql(sql))
    }

    fn send_in<'a>(tx: &'a mut &mut Self, sql: Sql<'a>) -> BoxFuture<'a, io::Result<Vec<String>>> {
        Box::pin(tx.run_sql(sql))
    }

    fn commit<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, io::Result<()>> {
        Box::pin(async { tx.run_text("COMMIT", &[]).await.map(drop) })
    }

    fn rollback<'c>(tx: Self::Transaction<'c>) -> BoxFuture<'c, io::Result<()>> {
        Box::pin(async { tx.run_text("ROLLBACK", &[]).await.map(drop) })
    }

    fn queue_in(tx: &mut &mut Self, sql: Sql<'_>) -> BoxFuture<'static, io::Result<Vec<String>>> {
        Box::pin(std::future::ready(tx.execute(&sql.text(), sql.parameters)))
    }

    fn diagnose(node: &(dyn Error + 'static)) -> Option<Diagnosis> {
        node.is::<DuplicateKey>().then(|| Diagnosis::new(Verdict::PERMANENT, "23505", Condition::Rejected))
    }
}

impl fmt::Display for DuplicateKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("duplicate key")
    }
}

impl Error for DuplicateKey {}
