use std::env;
use std::path::PathBuf;

use crate::mariadb::{run_sql, start_and_wait};
use crate::port::Port;
use crate::sandbox::{Sandbox, Server};

/// A MySQL server whose `root` needs no password.
pub struct MySql {
    _server: Server,
    sandbox: Sandbox,
    port: Port,
}

impl MySql {
    /// Starts a new server.
    pub fn start() -> Self {
        let (sandbox, port) = (Sandbox::new(None), Port::free());
        let mysqld = || {
            let mut command = sandbox.command(&find_mysqld());
            command.args(["--no-defaults", "--skip-log-bin", "--performance-schema=OFF", "--innodb-doublewrite=OFF"]);
            command.args(["--innodb-redo-log-capacity=8M", "--innodb-flush-method=nosync"]);
            command.args([format!("--datadir={}", sandbox.path("data")), format!("--tmpdir={}", sandbox.path(""))]);
            command
        };
        sandbox.run(mysqld().arg("--initialize-insecure"));

        let mut command = mysqld();
        // The X plugin would listen on every interface.
        command.args(["--bind-address=127.0.0.1", "--mysqlx=OFF", "--max-connections=1000"]);
        command.args([format!("--port={port}"), format!("--socket={}", sandbox.path("socket"))]);
        Self { _server: start_and_wait(&sandbox, &mut command, port.number), sandbox, port }
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// Runs `sql` as `root`, and returns the rows with tabs between their columns.
    pub fn sql(&self, sql: &str) -> String {
        run_sql(&self.sandbox, sql)
    }
}

/// Returns the `mysqld` that `./dev test-mysql` installs. The one on the `PATH` may be MariaDB.
fn find_mysqld() -> PathBuf {
    let cache = env::var_os("HOME").map(|home| PathBuf::from(home).join(".cache"));
    (cache.into_iter().chain(["/opt".into()]))
        .map(|dir| dir.join("retry-runtime-mysql/bin/mysqld"))
        .find(|candidate| candidate.is_file())
        .expect("MySQL was not found: run `./dev test-mysql`, which installs conda-forge's `mysql-server`")
}
