//! Runs Cargo on a workspace in which `api` retries a function of `db`.

use std::fs;
use std::path::Path;
use std::process::Command;

const API: &str = "#[retry_runtime::retry_transient(classify = io)]
pub async fn handle_request() -> std::io::Result<()> {
    db::save().await
}";

fn write_file(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// Makes `db` contain `sql`, then checks `api`. Returns Cargo's output if the check fails.
fn check_with_sql(workspace: &Path, sql: &str) -> Result<(), String> {
    let db = format!("pub async fn save() -> std::io::Result<()> {{\n    let _ = {sql:?};\n    Ok(())\n}}");
    write_file(&workspace.join("db/src/lib.rs"), &db);
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["check", "--offline", "--color=never", "--target-dir=target", "--package=api"]);
    let output = cargo.current_dir(workspace).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into_owned()) }
}

#[test]
fn edit_in_dependency_rechecks_the_retried_function() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let workspace = Path::new(env!("CARGO_TARGET_TMPDIR")).join("two-crates");
    let runtime = repository.join("retry-runtime");
    let dependencies = format!("[dependencies]\ndb.workspace = true\nretry-runtime.path = {runtime:?}");
    for (path, text) in [
        ("Cargo.toml", "[workspace]\nresolver = '3'\nmembers = ['api']\ndependencies.db.path = 'db'"),
        ("Cargo.lock", &fs::read_to_string(repository.join("Cargo.lock")).unwrap()),
        ("db/Cargo.toml", "[package]\nname = 'db'\nedition = '2024'"),
        ("api/Cargo.toml", &format!("[package]\nname = 'api'\nedition = '2024'\n{dependencies}")),
        ("api/src/lib.rs", API),
    ] {
        write_file(&workspace.join(path), text);
    }

    check_with_sql(&workspace, "SELECT 1").unwrap();
    let error = check_with_sql(&workspace, "INSERT INTO orders DEFAULT VALUES").unwrap_err();
    assert!(error.contains("`save` writes (db/src/lib.rs:2)"), "{error}");
    check_with_sql(&workspace, "SELECT 2").unwrap();
}
