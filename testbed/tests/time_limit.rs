//! Runs `with-time-limit` on shell scripts that print what libtest prints.

use std::process::Command;

/// Returns whether the runner succeeded, and its standard error.
fn run_script(time_limit: &str, script: &str) -> (bool, String) {
    let mut runner = Command::new(env!("CARGO_BIN_EXE_with-time-limit"));
    let output = runner.env("TEST_TIME_LIMIT", time_limit).args(["sh", "-c", script]).output().unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn hung_test_is_named_and_slow_test_that_finished_is_not() {
    let script = "printf 'test slow has been running for over 60 seconds\ntest slow ... ok\n'
        printf 'test slow_too has been running for over 60 seconds\n'; exec sleep 600";
    let (is_success, stderr) = run_script("62", script);
    assert!(!is_success && stderr.contains("test slow_too exceeded"), "{stderr}");
}

#[test]
fn hung_test_is_named_with_one_thread() {
    let (is_success, stderr) = run_script("2", "printf 'test first ... ok\ntest second ... '; exec sleep 600");
    assert!(!is_success && stderr.contains("test second exceeded"), "{stderr}");
}

#[test]
fn exit_status_is_propagated() {
    assert_eq!(["exit 0", "exit 101"].map(|script| run_script("60", script).0), [true, false]);
}

#[test]
fn invalid_time_limit_is_rejected() {
    let (is_success, stderr) = run_script("5m", "exit 0");
    assert!(!is_success && stderr.contains("must be a number of seconds"), "{stderr}");
}
