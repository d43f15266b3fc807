//! A temporary directory whose processes are stopped when this process exits.

use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

/// PostgreSQL and PgBouncer refuse to run as root.
const NOBODY: u32 = 65534;

/// A script that waits for its standard input to close, which happens even on SIGKILL, and then cleans up.
const WATCHDOG: &str = r#"
    read -r _
    for file in "$1"/*.group; do [ -f "$file" ] && kill -s KILL -- "-$(cat "$file")"; done
    [ -n "$2" ] && "$2" stop --pgdata "$1/data" --mode immediate
    rm -rf "$1" || { sleep 1; rm -rf "$1"; }
"#;

pub(crate) struct Sandbox {
    dir: PathBuf,
    as_nobody: bool,
    watchdog: Child,
}

impl Sandbox {
    /// Pass `pg_ctl` if `data` will hold a PostgreSQL cluster that must be stopped.
    pub(crate) fn new(pg_ctl: Option<&Path>) -> Self {
        let dir = tempfile::Builder::new().prefix("testbed-").tempdir().unwrap().keep();
        let as_nobody = dir.metadata().unwrap().uid() == 0;
        if as_nobody {
            chown(&dir, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut watchdog = command("sh".as_ref(), &dir, as_nobody);
        watchdog.args(["-c", WATCHDOG, "watchdog"]).arg(&dir).args(pg_ctl);
        watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // The watchdog has its own process group, so that Ctrl-C does not kill it.
        Self { watchdog: watchdog.process_group(0).spawn().unwrap(), dir, as_nobody }
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.dir.join(name).display().to_string()
    }

    pub(crate) fn write(&self, name: &str, contents: &str) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn command(&self, program: &Path) -> Command {
        command(program, &self.dir, self.as_nobody)
    }

    /// Copies the `data` directory of `template`, whose server must not be running.
    pub(crate) fn copy_data_from(&self, template: &Self) {
        self.run(self.command("cp".as_ref()).args(["-Rp", &template.path("data"), "data"]));
    }

    /// Runs `command` to completion and returns its standard output. Panics if it fails.
    pub(crate) fn run(&self, command: &mut Command) -> String {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        assert!(output.status.success(), "{command:?} failed:\n{stdout}\n{stderr}\n{}", self.log());
        stdout
    }

    /// Starts a server, and waits until it listens on `port`.
    pub(crate) fn start_server(&self, name: &str, command: &mut Command, port: u16) -> Server {
        self.start_server_until(name, command, || is_listening(port))
    }

    /// Starts a server, and waits until `is_ready` returns true.
    pub(crate) fn start_server_until(&self, name: &str, command: &mut Command, is_ready: impl Fn() -> bool) -> Server {
        let log = fs::File::options().create(true).append(true).open(self.path("log")).unwrap();
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).process_group(0).spawn().unwrap();
        // The file name includes the process ID, so that dropping a stopped server does not affect its replacement.
        let mut server = Server { group_file: self.path(&format!("{name}-{}.group", child.id())), child };
        fs::write(&server.group_file, server.child.id().to_string()).unwrap();

        let started_at = Instant::now();
        while !is_ready() {
            let is_starting =
                server.child.try_wait().unwrap().is_none() && started_at.elapsed() < Duration::from_mins(3);
            assert!(is_starting, "{name} did not start:\n{}", self.log());
            thread::sleep(Duration::from_millis(20));
        }
        server
    }

    pub(crate) fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap_or_default()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // `wait` first closes the watchdog's standard input, which starts the cleanup.
        let _ = self.watchdog.wait();
    }
}

/// Builds a command with a clean environment, so that no variable can point it at another server.
fn command(program: &Path, dir: &Path, as_nobody: bool) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", env::var_os("PATH").unwrap_or_default()).env("HOME", dir).env("LC_ALL", "C");
    command.current_dir(dir).stdin(Stdio::null());
    if as_nobody {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

/// The process group of a running server.
pub(crate) struct Server {
    child: Child,
    group_file: String,
}

impl Server {
    pub(crate) fn stop(&mut self, signal: &str) {
        if fs::remove_file(&self.group_file).is_ok() {
            send_signal(signal, &format!("-{}", self.child.id()));
            let _ = self.child.wait();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop("KILL");
    }
}

pub(crate) fn is_listening(port: u16) -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok()
}

fn send_signal(signal: &str, target: &str) {
    let _ = Command::new("sh").args(["-c", r#"kill -s "$0" -- "$1""#, signal, target]).status();
}

/// Finds a program in `preferred`, on the `PATH`, or where distributions keep servers.
pub(crate) fn find_program(name: &str, preferred: &[&str], package: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest = versions.map(|version| version.path().join("bin")).filter(|bin| bin.join(name).is_file()).max();
    let path = env::var_os("PATH").unwrap_or_default();
    (preferred.iter().map(PathBuf::from).chain(env::split_paths(&path)).chain(newest))
        .chain(["/usr/sbin", "/usr/libexec"].map(PathBuf::from))
        .map(|dir| dir.join(name))
        .find(|candidate| candidate.is_file())
        .unwrap_or_else(|| panic!("`{name}` was not found: run `./dev test`, or install the package `{package}`"))
}
