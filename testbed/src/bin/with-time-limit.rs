//! A Cargo runner that kills a test binary, and names the test, when one test exceeds its time limit.
//!
//! It reads libtest's output, so it covers every test of every crate, including one that blocks its thread.
//! `TEST_TIME_LIMIT` is the limit in seconds.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

/// With several threads, libtest prints this after the name of a test that has run for [`WARNING_DELAY`].
const WARNING: &str = " has been running for over 60 seconds";
const WARNING_DELAY: Duration = Duration::from_mins(1);

/// The tests that libtest's output shows to be running.
#[derive(Default)]
struct RunningTests {
    /// The time of libtest's warning, by test name.
    warned_at: BTreeMap<String, Instant>,
    partial_line: Vec<u8>,
}

impl RunningTests {
    fn parse_output(&mut self, output: &[u8]) {
        for &byte in output {
            if byte != b'\n' {
                self.partial_line.push(byte);
                continue;
            }
            let line = String::from_utf8_lossy(&self.partial_line);
            if let Some((_, name)) = line.strip_suffix(WARNING).and_then(|prefix| prefix.split_once("test ")) {
                self.warned_at.insert(name.to_owned(), Instant::now());
            } else {
                // The result line of a `should_panic` test or a doctest has a suffix after the name.
                self.warned_at.retain(|name, _| !line.contains(&format!("test {name} ")));
            }
            self.partial_line.clear();
        }
    }

    /// Returns the name and deadline of the test that has run the longest.
    fn find_oldest(&self, time_limit: Duration) -> Option<(&str, Instant)> {
        let (name, warned_at) = self.warned_at.iter().min_by_key(|(_, warned_at)| **warned_at)?;
        Some((name, *warned_at + time_limit.saturating_sub(WARNING_DELAY)))
    }

    /// With one thread, libtest prints no warning. It prints `test <name> ... ` before the test starts.
    fn parse_started_test(&self) -> Option<&str> {
        Some(str::from_utf8(&self.partial_line).ok()?.strip_prefix("test ")?.split_once(" ... ")?.0)
    }
}

fn read_time_limit() -> io::Result<Duration> {
    match env::var("TEST_TIME_LIMIT") {
        Ok(seconds) => (seconds.parse::<u32>().map(|seconds| Duration::from_secs(seconds.into())))
            .map_err(|_| io::Error::other(format!("TEST_TIME_LIMIT must be a number of seconds, not {seconds:?}"))),
        // On its first run, a compile-error test compiles its dependencies.
        Err(_) if env::var("CARGO_PKG_NAME").is_ok_and(|name| name == "ui-tests") => Ok(Duration::from_mins(15)),
        Err(_) => Ok(Duration::from_mins(5)),
    }
}

fn main() -> io::Result<ExitCode> {
    let mut arguments = env::args_os().skip(1);
    let Some(program) = arguments.next() else {
        eprintln!("usage: with-time-limit <test binary> [argument...]");
        return Ok(ExitCode::FAILURE);
    };
    let time_limit = read_time_limit()?;
    // The terse format does not name the tests that finish, so a slow test would look like a hung one.
    let arguments = arguments.filter(|argument| argument != "-q" && argument != "--quiet");
    let mut child = Command::new(&program).args(arguments).stdout(Stdio::piped()).spawn()?;

    let (mut stdout, (sender, receiver)) = (child.stdout.take().unwrap(), mpsc::channel());
    thread::spawn(move || {
        let mut buffer = [0; 8192];
        while let Ok(length @ 1..) = stdout.read(&mut buffer) {
            let _ = sender.send(buffer[..length].to_vec());
        }
    });

    let (mut running_tests, mut last_output_at) = (RunningTests::default(), Instant::now());
    loop {
        match receiver.recv_timeout(Duration::from_millis(100)) {
            Ok(output) => {
                io::stdout().write_all(&output).and_then(|()| io::stdout().flush())?;
                running_tests.parse_output(&output);
                last_output_at = Instant::now();
            }
            // The exit status is polled in both cases, because a subprocess can keep the pipe open.
            Err(error) => match child.try_wait()? {
                Some(status) if status.success() => return Ok(ExitCode::SUCCESS),
                Some(status) => {
                    eprintln!("{} failed with {status}", program.display());
                    return Ok(ExitCode::FAILURE);
                }
                None if error == RecvTimeoutError::Disconnected => thread::sleep(Duration::from_millis(5)),
                None => {}
            },
        }
        let (name, deadline) = running_tests
            .find_oldest(time_limit)
            .unwrap_or((running_tests.parse_started_test().unwrap_or("(unnamed)"), last_output_at + time_limit));
        if Instant::now() >= deadline {
            eprintln!("\nerror: test {name} exceeded the time limit of {time_limit:?} (TEST_TIME_LIMIT)");
            child.kill().and_then(|()| child.wait())?;
            return Ok(ExitCode::FAILURE);
        }
    }
}
