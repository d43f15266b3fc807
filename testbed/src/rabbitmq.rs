use std::process::Command;

use crate::port::Port;
use crate::sandbox::{Sandbox, Server, find_program};

/// A RabbitMQ broker with its default user, `guest`.
pub struct RabbitMq {
    broker: Option<Server>,
    _port_mapper: Server,
    sandbox: Sandbox,
    /// For AMQP, Erlang's port mapper, the node, and `rabbitmqctl`.
    ports: [Port; 4],
    /// Serialises `rabbitmqctl` calls, which all listen on the same port.
    ctl_lock: std::sync::Mutex<()>,
}

impl RabbitMq {
    /// Starts a new broker.
    pub fn start() -> Self {
        let (sandbox, ports) = (Sandbox::new(None), [(); 4].map(|()| Port::free()));
        sandbox.write("plugins", "[].");
        sandbox.write("rabbitmq.conf", "");
        let mut epmd = sandbox.command(&find_program("epmd", &[], "rabbitmq-server"));
        epmd.args(["-address", "127.0.0.1", "-port", &ports[1].to_string()]);
        let _port_mapper = sandbox.start_server("epmd", &mut epmd, ports[1].number);
        let mut server = Self { broker: None, _port_mapper, sandbox, ports, ctl_lock: Default::default() };
        server.resume();
        server
    }

    /// The AMQP port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.ports[0].number
    }

    /// The default user's URL.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port())
    }

    /// Runs `rabbitmqctl`.
    pub fn ctl(&self, arguments: &[&str]) -> String {
        let _guard = self.ctl_lock.lock();
        self.sandbox.run(self.build_command("rabbitmqctl").args(arguments))
    }

    /// Shuts the broker down gracefully.
    pub fn stop(&mut self) {
        self.ctl(&["stop", &self.sandbox.path("pid")]);
        self.broker = None;
    }

    /// Starts a stopped broker, and waits until it listens.
    pub fn resume(&mut self) {
        self.broker =
            Some(self.sandbox.start_server("rabbitmq", &mut self.build_command("rabbitmq-server"), self.port()));
    }

    fn build_command(&self, name: &str) -> Command {
        const ERLANG: &str = "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}";

        // The programs on the `PATH` are wrappers that use the system's broker.
        let mut command = self.sandbox.command(&find_program(name, &["/usr/lib/rabbitmq/bin"], "rabbitmq-server"));
        let [amqp, epmd, node, ctl] = self.ports.each_ref().map(|port| port.to_string());
        command.env("LC_ALL", "C.UTF-8").env("ERL_EPMD_ADDRESS", "127.0.0.1").env("ERL_EPMD_PORT", epmd);
        for (name, value) in [
            ("NODENAME", format!("testbed{amqp}@localhost")),
            ("NODE_IP_ADDRESS", "127.0.0.1".into()),
            ("NODE_PORT", amqp),
            ("DIST_PORT", node),
            ("CTL_DIST_PORT_MIN", ctl.clone()),
            ("CTL_DIST_PORT_MAX", ctl),
            ("SERVER_ADDITIONAL_ERL_ARGS", ERLANG.into()),
            ("CTL_ERL_ARGS", ERLANG.into()),
            ("MNESIA_BASE", self.sandbox.path("data")),
            ("LOG_BASE", self.sandbox.path("logs")),
            ("PID_FILE", self.sandbox.path("pid")),
            ("CONF_ENV_FILE", self.sandbox.path("no-env")),
            ("CONFIG_FILE", self.sandbox.path("rabbitmq.conf")),
            ("ADVANCED_CONFIG_FILE", self.sandbox.path("advanced.config")),
            ("ENABLED_PLUGINS_FILE", self.sandbox.path("plugins")),
        ] {
            command.env(format!("RABBITMQ_{name}"), value);
        }
        command
    }
}
