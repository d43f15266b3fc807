//! Indexes a crate and, transitively, its path dependencies.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::manifest::{Dependency, Manifests};
use super::resolve::Resolution;
use super::root::Root;
use super::{Item, ItemId, ItemKind, ScopeId, ScopeKind, Workspace};

#[derive(Default)]
pub(crate) struct Crate {
    pub(crate) package_directory: PathBuf,
    /// Whether `#[cfg(test)]` items are part of the crate.
    pub(super) with_tests: bool,
    /// The root module of each path dependency, by the name that the crate uses for it.
    dependencies: HashMap<String, ItemId>,
}

struct Loader {
    source: Workspace,
    manifests: Manifests,
    /// The library of each visited package. `None` if it is not searched, or is still being indexed.
    libraries: HashMap<PathBuf, Option<(String, ItemId)>>,
}

impl Workspace {
    pub(crate) fn read(root: &Root, package_directory: &Path) -> Self {
        let mut loader = Loader { source: Self::default(), manifests: Manifests::default(), libraries: HashMap::new() };
        let mut dependencies = Vec::new();
        if let Some(manifest) = loader.manifests.read(&mut loader.source.files, package_directory) {
            let is_library = root.path.canonicalize().ok() == manifest.library_path.canonicalize().ok();
            dependencies = manifest.dependencies;
            // Tests, examples and benchmarks have the development dependencies.
            if root.with_tests || !root.path.starts_with(package_directory.join("src")) {
                dependencies.extend(manifest.dev_dependencies);
            }
            if is_library {
                loader.libraries.extend(package_directory.canonicalize().map(|directory| (directory, None)));
            } else if manifest.library_path.is_file() {
                dependencies.push(Dependency {
                    name: String::new(),
                    is_renamed: false,
                    directory: package_directory.to_owned(),
                });
            }
        }
        loader.add_crate(package_directory, dependencies, root.with_tests);
        loader.source.index_file(&root.path, None, true);
        loader.source
    }

    /// Returns a workspace with one empty module.
    pub(crate) fn create_empty() -> (Self, ScopeId) {
        let mut source = Self { crates: vec![Crate::default()], ..Self::default() };
        let module = source.add_scope(ScopeKind::Module, None, None, 0..0);
        (source, module)
    }

    pub(crate) fn crate_of(&self, scope: ScopeId) -> &Crate {
        &self.crates[self[scope].crate_index]
    }

    /// Whether code in `scope` may be able to name items in `other`. A crate cannot name one that depends on it.
    pub(crate) fn may_depend_on(&self, scope: ScopeId, other: ScopeId) -> bool {
        self[scope].crate_index >= self[other].crate_index
    }

    /// Resolves the crate that code in `scope` calls `name`.
    pub(super) fn resolve_crate(&self, scope: ScopeId, name: &str) -> Resolution {
        let root = self.crate_of(scope).dependencies.get(name);
        root.map_or_else(|| Resolution::External(vec![name.to_owned()]), |&root| Resolution::Item(root))
    }
}

impl Loader {
    /// Indexes `dependencies`, and adds the crate that the next root module will belong to.
    fn add_crate(&mut self, package_directory: &Path, dependencies: Vec<Dependency>, with_tests: bool) {
        let load = |dependency: Dependency| {
            let (library_name, root) = self.load_library(&dependency)?;
            Some((if dependency.is_renamed { dependency.name } else { library_name }, root))
        };
        let dependencies = dependencies.into_iter().filter_map(load).collect();
        self.source.crates.push(Crate { package_directory: package_directory.to_owned(), with_tests, dependencies });
    }

    /// Returns the name and the root module of the library of `dependency`.
    fn load_library(&mut self, dependency: &Dependency) -> Option<(String, ItemId)> {
        let directory = dependency.directory.canonicalize().unwrap_or_else(|_| dependency.directory.clone());
        if let Some(cached) = self.libraries.get(&directory) {
            return cached.clone();
        }
        self.libraries.insert(directory.clone(), None);
        let (name, module) = match self.manifests.read(&mut self.source.files, &directory) {
            // The runtime's functions are known by name, as they are when it comes from a registry.
            Some(manifest) if manifest.is_proc_macro || manifest.library_name == "retry_runtime" => return None,
            Some(manifest) => {
                self.add_crate(&directory, manifest.dependencies, false);
                (manifest.library_name, self.source.index_file(&manifest.library_path, None, true))
            }
            None => {
                self.add_crate(&directory, Vec::new(), false);
                (dependency.name.clone(), self.source.add_unreadable_module(None))
            }
        };
        // The item has no name, so only `Crate::dependencies` leads to it.
        let (root, kind) = (ItemId(self.source.items.len()), ItemKind::Module(module));
        self.source.items.push(Item {
            name: String::new(),
            kind,
            scope: module,
            prefix: 0..0,
            header: 0..0,
            body: 0..0,
        });
        self.libraries.insert(directory, Some((name.clone(), root)));
        Some((name, root))
    }
}
