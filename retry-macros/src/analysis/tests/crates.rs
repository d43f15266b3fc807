//! Calls into path dependencies.

use std::thread;
use std::time::Duration;

use super::super::effect::{Effect, Unseen};
use super::Package;

/// Creates a workspace in which `api` has `manifest` and `body`, and `my-db` re-exports a write from `base`.
fn create_workspace(manifest: &str, body: &str) -> Package {
    Package::new(&[
        ("Cargo.toml", "[workspace.dependencies]\nmy-db = { path = 'db' } # it's inherited"),
        ("api/Cargo.toml", &format!("package.name = 'api'\n{manifest}")),
        ("api/src/lib.rs", &format!("fn subject() {{ {body} }}")),
        ("db/Cargo.toml", "package.name = 'my-db'\nlib.path = 'db.rs'\ndependencies.base.path = '../base'"),
        ("db/db.rs", "pub use base::*; pub fn read() {} #[cfg(test)] pub fn read() { WRITE }"),
        ("base/Cargo.toml", "package.name = 'base'"),
        ("base/src/lib.rs", "pub fn purge() { crate::run() }\nfn run() { WRITE }"),
    ])
}

#[test]
fn every_form_of_path_dependency_is_followed() {
    for (manifest, body) in [
        ("[dependencies]\nmy-db = { path = '../db' }", "my_db::purge()"),
        ("[dependencies]\nmy-db.workspace = true", "use my_db::purge; purge()"),
        ("[dependencies.store]\npackage = 'my-db'\npath = '../db'", "use store as db; db::purge()"),
        ("[target.'cfg(unix)'.dependencies]\nmy-db.path = '../db'", "::my_db::purge()"),
    ] {
        let write = create_workspace(manifest, body).describe_write("api/src/lib.rs");
        assert_eq!(write.as_deref(), Some("purge base/src/lib.rs:2"), "{manifest}");
    }
}

#[test]
fn test_code_of_a_dependency_is_ignored() {
    let workspace = create_workspace("dependencies.my-db.workspace = true", "my_db::read()");
    assert_eq!(workspace.map_findings("api/src/lib.rs", |finding| Some(finding.effect.clone())), []);
}

#[test]
fn binary_reaches_the_library_of_its_package() {
    let workspace = create_workspace("", "");
    workspace.write("base/src/bin/tool.rs", "fn subject() { base::purge() }");
    assert!(workspace.describe_write("base/src/bin/tool.rs").is_some());
}

#[test]
fn dependency_with_invalid_manifest_is_unseen() {
    let workspace = create_workspace("dependencies.my-db.workspace = true", "my_db::read()");
    workspace.write("db/Cargo.toml", "[package");
    let effects = workspace.map_findings("api/src/lib.rs", |finding| Some(finding.effect.clone()));
    assert_eq!(effects, [Effect::Unseen(Unseen::Unresolved)]);
}

#[test]
fn edit_in_dependency_invalidates_the_cache() {
    let workspace = create_workspace("dependencies.my-db.workspace = true", "my_db::purge()");
    assert!(workspace.describe_write("api/src/lib.rs").is_some());
    workspace.write("base/src/lib.rs", "pub fn purge() {}");
    thread::sleep(Duration::from_millis(10));
    assert_eq!(workspace.describe_write("api/src/lib.rs"), None);
}
