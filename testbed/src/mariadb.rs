use std::process::Command;
use std::sync::LazyLock;

use crate::client::query_mysql;
use crate::port::{Port, free_port};
use crate::sandbox::{Sandbox, Server, find_program, is_listening};

/// A MariaDB server whose `root` needs no password.
pub struct MariaDb {
    server: Server,
    sandbox: Sandbox,
    port: Port,
    command: Command,
}

impl MariaDb {
    /// Starts a new server.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a Galera cluster of one node.
    pub fn start_galera() -> Self {
        let provider = find_program("libgalera_smm.so", &["/usr/lib/galera", "/usr/lib64/galera-4"], "galera-4");
        Self::start_with(&[
            "--wsrep-on",
            "--wsrep-cluster-address=gcomm://",
            "--wsrep-node-address=127.0.0.1",
            "--binlog-format=ROW",
            &format!("--wsrep-provider={}", provider.display()),
            &format!("--wsrep-provider-options=gcache.size=4M;gmcast.listen_addr=tcp://127.0.0.1:{}", free_port()),
        ])
    }

    /// Starts a new server with the additional command-line `options`.
    pub fn start_with(options: &[&str]) -> Self {
        static TEMPLATE: LazyLock<Sandbox> = LazyLock::new(|| {
            let sandbox = Sandbox::new(None);
            let mut install = build_command(&sandbox, "mariadb-install-db");
            sandbox.run(install.args(["--auth-root-authentication-method=normal", "--skip-test-db"]));
            sandbox
        });
        let (sandbox, port) = (Sandbox::new(None), Port::free());
        sandbox.copy_data_from(&TEMPLATE);

        let mut command = build_command(&sandbox, "mariadbd");
        command.args(["--bind-address=127.0.0.1", "--skip-name-resolve", "--innodb-buffer-pool-size=32M"]);
        command.arg("--max-connections=1000");
        command.args([format!("--port={port}"), format!("--socket={}", sandbox.path("socket"))]).args(options);
        Self { server: start_and_wait(&sandbox, &mut command, port.number), sandbox, port, command }
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// Runs `sql` as `root`, and returns the rows with tabs between their columns.
    pub fn sql(&self, sql: &str) -> String {
        run_sql(&self.sandbox, sql)
    }

    /// Kills the server, and starts it again on the same data.
    pub fn crash_and_recover(&mut self) {
        self.server.stop("KILL");
        self.server = start_and_wait(&self.sandbox, &mut self.command, self.port.number);
    }

    /// Shuts the server down gracefully.
    pub fn stop(&mut self) {
        self.server.stop("TERM");
    }
}

/// Starts a MariaDB or MySQL server, and waits until a query succeeds. An open `port` alone does not show that.
pub(crate) fn start_and_wait(sandbox: &Sandbox, command: &mut Command, port: u16) -> Server {
    sandbox.start_server_until("mysqld", command, || {
        query_mysql(&sandbox.path("socket"), "DO 1").is_ok() && is_listening(port)
    })
}

/// Runs `sql` on the MariaDB or MySQL server in `sandbox`.
pub(crate) fn run_sql(sandbox: &Sandbox, sql: &str) -> String {
    // `DELIMITER` is a command of the `mariadb` program, which the server does not understand.
    if !sql.contains("DELIMITER") {
        return query_mysql(&sandbox.path("socket"), sql).unwrap_or_else(|error| panic!("{sql:?} failed: {error}"));
    }
    let mut client = sandbox.command(&find_program("mariadb", &[], "mariadb-server"));
    client.args(["--no-defaults", "--user=root", "--batch", "--skip-column-names", "--execute", sql]);
    sandbox.run(client.arg(format!("--socket={}", sandbox.path("socket"))))
}

fn build_command(sandbox: &Sandbox, name: &str) -> Command {
    let mut command = sandbox.command(&find_program(name, &[], "mariadb-server"));
    command.args(["--no-defaults", "--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=2"]);
    command.args([format!("--datadir={}", sandbox.path("data")), format!("--tmpdir={}", sandbox.path(""))]);
    command
}
