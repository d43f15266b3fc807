use std::thread;
use std::time::{Duration, Instant};

use crate::port::Port;
use crate::sandbox::{Sandbox, Server, find_program};

/// A Redis server that keeps its data only in memory.
pub struct Redis {
    server: Server,
    sandbox: Sandbox,
    port: Port,
}

impl Redis {
    /// Starts a primary, with `arguments` added to its command line.
    pub fn start(arguments: &[&str]) -> Self {
        let (sandbox, port) = (Sandbox::new(None), Port::free());
        let mut command = sandbox.command(&find_program("redis-server", &[], "redis-server"));
        command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
        command.args(["--repl-diskless-sync-delay", "0"]).args(arguments);
        Self { server: sandbox.start_server("redis", &mut command, port.number), sandbox, port }
    }

    /// Starts a replica of this server, and waits until it has synchronized.
    pub fn start_replica(&self) -> Self {
        let (replica, started_at) =
            (Self::start(&["--replicaof", "127.0.0.1", &self.port.to_string()]), Instant::now());
        while !replica.run(&["INFO", "replication"]).contains("master_link_status:up") {
            assert!(started_at.elapsed() < Duration::from_mins(1), "no replication:\n{}", replica.sandbox.log());
            thread::sleep(Duration::from_millis(20));
        }
        replica
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number
    }

    /// Runs `command` on a new connection and returns its reply. Panics if the reply is an error.
    pub fn run(&self, command: &[&str]) -> String {
        let mut client = self.sandbox.command(&find_program("redis-cli", &[], "redis-server"));
        self.sandbox.run(client.args(["-e", "-h", "127.0.0.1", "-p", &self.port.to_string()]).args(command))
    }

    /// Makes this replica a primary.
    pub fn promote(&self) {
        self.run(&["REPLICAOF", "NO", "ONE"]);
    }

    /// Kills the server. Its port stays reserved.
    pub fn kill(&mut self) {
        self.server.stop("KILL");
    }
}
