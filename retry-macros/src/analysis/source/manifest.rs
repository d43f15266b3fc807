//! Reads a package's library target and path dependencies from its `Cargo.toml`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};

use super::files::Files;

pub(super) struct Manifest {
    pub(super) library_name: String,
    pub(super) library_path: PathBuf,
    pub(super) is_proc_macro: bool,
    pub(super) dependencies: Vec<Dependency>,
    pub(super) dev_dependencies: Vec<Dependency>,
}

#[derive(Clone)]
pub(super) struct Dependency {
    /// The key in the manifest, with `_` for each `-`.
    pub(super) name: String,
    /// Whether code calls the crate `name`, whatever its library is called.
    pub(super) is_renamed: bool,
    pub(super) directory: PathBuf,
}

#[derive(Default)]
pub(super) struct Manifests {
    /// The path dependencies in `[workspace.dependencies]` by directory, or `None` for no workspace root.
    workspaces: HashMap<PathBuf, Option<Vec<Dependency>>>,
}

impl Manifests {
    /// Returns `None` if the manifest in `directory` is missing or invalid.
    pub(super) fn read(&mut self, files: &mut Files, directory: &Path) -> Option<Manifest> {
        with_manifest(files, directory, |files, manifest| {
            let root = directory.join(find_string(manifest, &["package", "workspace"]).unwrap_or_default());
            let inherited = root.ancestors().find_map(|root| self.read_workspace(files, root)).unwrap_or_default();
            let targets = find_value(manifest, &["target"]).and_then(DeValue::as_table);
            let tables: Vec<_> = targets
                .into_iter()
                .flat_map(DeTable::values)
                .map(|target| target.get_ref())
                .chain([manifest])
                .collect();
            let list =
                |key| tables.iter().flat_map(|table| list_dependencies(table, key, directory, &inherited)).collect();
            let name = find_string(manifest, &["lib", "name"]).or(find_string(manifest, &["package", "name"]))?;
            Some(Manifest {
                library_name: name.replace('-', "_"),
                library_path: directory.join(find_string(manifest, &["lib", "path"]).unwrap_or("src/lib.rs")),
                is_proc_macro: find_value(manifest, &["lib", "proc-macro"]).and_then(DeValue::as_bool) == Some(true),
                dependencies: list("dependencies"),
                dev_dependencies: list("dev-dependencies"),
            })
        })
    }

    fn read_workspace(&mut self, files: &mut Files, directory: &Path) -> Option<Vec<Dependency>> {
        let read = || {
            with_manifest(files, directory, |_, manifest| {
                Some(list_dependencies(find_value(manifest, &["workspace"])?, "dependencies", directory, &[]))
            })
        };
        self.workspaces.entry(directory.to_owned()).or_insert_with(read).clone()
    }
}

fn with_manifest<T>(
    files: &mut Files,
    directory: &Path,
    callback: impl FnOnce(&mut Files, &DeValue<'_>) -> Option<T>,
) -> Option<T> {
    let file = files.read(&directory.join("Cargo.toml"))?;
    let text = files[file].text.clone();
    callback(files, &DeValue::Table(DeTable::parse(&text).ok()?.into_inner()))
}

/// Returns the path dependencies in the table `key` of `parent`. `workspace = true` refers to `inherited`.
fn list_dependencies(parent: &DeValue<'_>, key: &str, directory: &Path, inherited: &[Dependency]) -> Vec<Dependency> {
    let entries = find_value(parent, &[key]).and_then(DeValue::as_table).into_iter().flatten();
    let parse_entry = |name: String, entry: &DeValue<'_>| {
        if find_value(entry, &["workspace"]).is_some() {
            return inherited.iter().find(|dependency| dependency.name == name).cloned();
        }
        let is_renamed = find_value(entry, &["package"]).is_some();
        Some(Dependency { name, is_renamed, directory: directory.join(find_string(entry, &["path"])?) })
    };
    entries.filter_map(|(name, entry)| parse_entry(name.get_ref().replace('-', "_"), entry.get_ref())).collect()
}

fn find_value<'v, 'a>(value: &'v DeValue<'a>, keys: &[&str]) -> Option<&'v DeValue<'a>> {
    keys.iter().try_fold(value, |value, &key| Some(value.get(key)?.get_ref()))
}

fn find_string<'v>(value: &'v DeValue<'_>, keys: &[&str]) -> Option<&'v str> {
    find_value(value, keys)?.as_str()
}
