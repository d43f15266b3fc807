use crate::port::Port;
use crate::sandbox::{Sandbox, Server, find_program};

/// A PgBouncer in transaction mode, for the user `postgres`.
pub struct PgBouncer {
    _server: Server,
    _sandbox: Sandbox,
    port: Port,
}

impl PgBouncer {
    /// Starts a pooler for `database` on the port `upstream`, with `settings` as additional configuration lines.
    pub fn start(upstream: u16, database: &str, settings: &[&str]) -> Self {
        let (sandbox, port) = (Sandbox::new(None), Port::free());
        sandbox.write("users", "\"postgres\" \"secret\"\n");
        let configuration = format!(
            "[databases]\n{database} = host=127.0.0.1 port={upstream}\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\npool_mode = transaction\n\
             auth_type = trust\nauth_file = users\nignore_startup_parameters = extra_float_digits\n{}\n",
            settings.join("\n")
        );
        sandbox.write("pgbouncer.ini", &configuration);
        let mut command = sandbox.command(&find_program("pgbouncer", &[], "pgbouncer"));
        Self {
            _server: sandbox.start_server("pgbouncer", command.arg("pgbouncer.ini"), port.number),
            _sandbox: sandbox,
            port,
        }
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number
    }
}
