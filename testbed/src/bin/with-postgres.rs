//! Runs a command with `DATABASE_URL` set to a temporary PostgreSQL server.

use std::process::{Command, ExitCode};

fn main() -> std::io::Result<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    let Some(program) = arguments.next() else {
        eprintln!("usage: with-postgres <command> [argument...]");
        return Ok(ExitCode::FAILURE);
    };
    let server = testbed::Postgres::start();
    let status = Command::new(program).args(arguments).env("DATABASE_URL", server.url()).status()?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
