use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::client::query_postgres;
use crate::port::Port;
use crate::sandbox::{Sandbox, find_program};

/// A PostgreSQL cluster whose superuser, `postgres`, needs no password. The role `guarded` needs one.
pub struct Postgres {
    sandbox: Sandbox,
    bin: PathBuf,
    port: Port,
}

/// A PostgreSQL shutdown mode.
#[derive(Clone, Copy, Debug)]
pub enum Shutdown {
    /// Ends the sessions and writes a checkpoint.
    Fast,
    /// Simulates a crash: the next start replays the write-ahead log.
    Immediate,
}

impl Postgres {
    /// Starts a new cluster.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a new cluster with `settings` as additional configuration lines.
    pub fn start_with(settings: &[&str]) -> Self {
        Self::initialise().launch(settings)
    }

    /// Like [`start_with`](Self::start_with), but copies a data directory instead of running `initdb`. All
    /// copies in a process have the same system identifier, so a client cannot tell their clusters apart.
    pub fn start_from_template(settings: &[&str]) -> Self {
        static TEMPLATE: LazyLock<Postgres> = LazyLock::new(Postgres::initialise);
        let server = Self::empty();
        server.sandbox.copy_data_from(&TEMPLATE.sandbox);
        server.launch(settings)
    }

    /// Starts a new cluster that also accepts TLS, with a self-signed certificate.
    pub fn start_with_tls() -> Self {
        let server = Self::initialise();
        let mut openssl = server.sandbox.command(&find_program("openssl", &[], "openssl"));
        openssl.args(["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=testbed"]);
        server.sandbox.run(openssl.args(["-keyout", "data/server.key", "-out", "data/server.crt"]));
        server.launch(&["ssl = on"])
    }

    /// Starts a standby that streams from this server.
    pub fn standby(&self) -> Self {
        let standby = Self::empty();
        let options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname"];
        standby.sandbox.run(standby.build_command("pg_basebackup").args(options).arg(self.url()));
        standby.launch(&[])
    }

    fn initialise() -> Self {
        let server = Self::empty();
        let options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync", "--pgdata=data"];
        server.sandbox.run(server.build_command("initdb").args(options));
        let rules = "host all guarded 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 trust\n\
            host replication all 127.0.0.1/32 trust\nlocal all all trust\n";
        server.sandbox.write("data/pg_hba.conf", rules);
        server
    }

    fn empty() -> Self {
        let bin = find_program("initdb", &[], "postgresql").canonicalize().unwrap().with_file_name("");
        Self { sandbox: Sandbox::new(Some(&bin.join("pg_ctl"))), bin, port: Port::free() }
    }

    fn launch(self, settings: &[&str]) -> Self {
        // Tests kill processes, not the operating system, so no write is lost without fsync.
        let configuration = format!(
            "listen_addresses = '127.0.0.1'\nport = {}\nunix_socket_directories = '{}'\n\
             fsync = off\nshared_buffers = 32MB\nmax_connections = 300\n{}\n",
            self.port,
            self.socket_dir(),
            settings.join("\n")
        );
        self.sandbox.write("data/postgresql.conf", &configuration);
        self.resume();
        self
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// The superuser's URL.
    pub fn url(&self) -> String {
        Self::url_at(self.port())
    }

    /// The superuser's URL through a proxy or pooler that listens on `port`.
    pub fn url_at(port: u16) -> String {
        format!("postgres://postgres@127.0.0.1:{port}/postgres")
    }

    /// The directory of the Unix socket.
    pub fn socket_dir(&self) -> String {
        self.sandbox.path("")
    }

    /// Runs `sql` as the superuser, and returns the rows with `|` between their columns.
    pub fn sql(&self, sql: &str) -> String {
        self.sql_in("postgres", sql)
    }

    /// Like [`sql`](Self::sql), but in `database`.
    pub fn sql_in(&self, database: &str, sql: &str) -> String {
        query_postgres(self.port(), database, sql).unwrap_or_else(|error| panic!("{sql:?} failed: {error}"))
    }

    /// Changes a setting of the whole server, and waits until new sessions have it.
    pub fn set(&self, name: &str, value: &str) {
        self.sql(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.run_pg_ctl(&["reload"]);
        while self.sql(&format!("SHOW {name}")) != value {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }

    /// Stops the server, and waits until it has stopped.
    pub fn stop(&self, mode: Shutdown) {
        self.run_pg_ctl(&["stop", "--mode", &format!("{mode:?}").to_lowercase()]);
    }

    /// Starts a stopped server, and waits until it is ready.
    pub fn resume(&self) {
        self.run_pg_ctl(&["start", "--log", "log"]);
    }

    /// Stops the server and starts it again.
    pub fn restart(&self, mode: Shutdown) {
        self.stop(mode);
        self.resume();
    }

    /// Promotes this standby to a primary.
    pub fn promote(&self) {
        self.run_pg_ctl(&["promote"]);
    }

    /// Returns the server's log.
    pub fn log(&self) -> String {
        self.sandbox.log()
    }

    fn run_pg_ctl(&self, arguments: &[&str]) {
        self.sandbox.run(self.build_command("pg_ctl").args(["--pgdata=data", "--wait"]).args(arguments));
    }

    fn build_command(&self, name: &str) -> Command {
        self.sandbox.command(&self.bin.join(name))
    }
}
