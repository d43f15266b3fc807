//! Resolves a path in a scope, through modules, imports and globs.

use std::collections::HashSet;

use super::lexer::is_type_name;
use super::{ItemId, ItemKind, ScopeId, ScopeKind, Workspace};

/// The maximum number of imports followed for one path, which terminates import cycles.
const MAX_IMPORTS: u32 = 32;

#[derive(Clone, PartialEq)]
pub(crate) enum Resolution {
    Item(ItemId),
    /// A path into a third-party crate, or a name from the prelude or from a third party's glob import.
    External(Vec<String>),
    /// A name that a module of the workspace should have, but that is generated or could not be read.
    Unresolved,
}

impl Resolution {
    pub(crate) fn item(&self) -> Option<ItemId> {
        if let Self::Item(item) = *self { Some(item) } else { None }
    }
}

#[derive(PartialEq)]
enum Module {
    Local(ScopeId),
    External(Vec<String>),
}

/// What the glob imports of one scope refer to.
#[derive(Default)]
pub(super) struct Globs {
    modules: HashSet<ScopeId>,
    has_third_party: bool,
}

/// The state of resolving one path.
struct Resolver<'a> {
    source: &'a Workspace,
    imports_left: u32,
    /// `false` while resolving a glob's own path, which could otherwise recurse into that glob.
    follows_globs: bool,
}

impl Workspace {
    /// Resolves `path` in `scope`. Different namespaces or `#[cfg]` conditions can give several results.
    pub(crate) fn resolve(&self, scope: ScopeId, path: &[impl AsRef<str>]) -> Vec<Resolution> {
        Resolver { source: self, imports_left: MAX_IMPORTS, follows_globs: true }.resolve_path(scope, path)
    }

    fn enclosing_module(&self, scope: ScopeId) -> ScopeId {
        self.ancestors(scope).find(|&scope| matches!(self[scope].kind, ScopeKind::Module)).unwrap_or(scope)
    }

    fn resolve_globs(&self, scope: ScopeId) -> &Globs {
        self[scope].resolved_globs.get_or_init(|| {
            let mut globs = Globs::default();
            for path in &self[scope].globs {
                let mut resolver = Resolver { source: self, imports_left: MAX_IMPORTS, follows_globs: false };
                for resolution in resolver.resolve_modules(scope, path) {
                    match resolution {
                        Module::Local(module) => _ = globs.modules.insert(module),
                        Module::External(_) => globs.has_third_party = true,
                    }
                }
            }
            globs
        })
    }

    /// Whether a glob import in `scope`, or in a module that it imports, refers to a third-party module.
    fn has_third_party_glob(&self, scope: ScopeId) -> bool {
        let globs = self.resolve_globs(scope);
        globs.has_third_party || globs.modules.iter().any(|&module| self.resolve_globs(module).has_third_party)
    }

    /// Returns the items called `name` that globs import into `scope`. The search is breadth-first, and stops
    /// at the first level with a match.
    fn find_glob_imports(&self, scope: ScopeId, name: &str) -> Vec<ItemId> {
        let named = self.items_named(name);
        let (mut seen, mut frontier) = (HashSet::from([scope]), vec![scope]);
        while !named.is_empty() && !frontier.is_empty() {
            let is_imported = |&item: &ItemId| {
                frontier.iter().any(|&scope| self.resolve_globs(scope).modules.contains(&self[item].scope))
            };
            let found: Vec<_> =
                named.iter().copied().filter(is_imported).filter(|&item| self.is_visible(item, scope)).collect();
            if !found.is_empty() {
                return found;
            }
            let next = frontier.iter().flat_map(|&scope| &self.resolve_globs(scope).modules).copied();
            frontier = next.filter(|&module| !self[module].globs.is_empty() && seen.insert(module)).collect();
        }
        Vec::new()
    }

    /// Iterates over the bodies around `scope` and their module, innermost first.
    fn list_lexical_scopes(&self, scope: ScopeId) -> impl Iterator<Item = ScopeId> {
        let module = self.enclosing_module(scope);
        let bodies = self.ancestors(scope).take_while(move |&scope| scope != module);
        bodies.filter(|&scope| matches!(self[scope].kind, ScopeKind::Body)).chain([module])
    }

    fn is_namespace(&self, item: ItemId) -> bool {
        matches!(self[item].kind, ItemKind::Module(_) | ItemKind::Type | ItemKind::Alias)
    }

    fn to_module(&self, resolution: Resolution) -> Option<Module> {
        match resolution {
            Resolution::Item(item) if let ItemKind::Module(module) = self[item].kind => Some(Module::Local(module)),
            Resolution::External(path) => Some(Module::External(path)),
            _ => None,
        }
    }

    fn is_visible(&self, item: ItemId, from: ScopeId) -> bool {
        self.ancestors(from).any(|scope| scope == self[item].scope) || self.prefix(item).contains("pub")
    }
}

impl Resolver<'_> {
    fn resolve_path(&mut self, scope: ScopeId, path: &[impl AsRef<str>]) -> Vec<Resolution> {
        let Some((name, modules)) = path.split_last() else { return Vec::new() };
        let (name, source) = (name.as_ref(), self.source);
        let mut found = Vec::new();
        let mut may_be_third_party = false;
        if modules.is_empty() {
            found = self.resolve_lexically(scope, name);
            // The prelude, a primitive type or a macro may have the name, too.
            may_be_third_party = found.is_empty()
                && (is_type_name(name)
                    || matches!(name, "drop" | "size_of" | "size_of_val" | "str")
                    || (self.follows_globs
                        && source.list_lexical_scopes(scope).any(|scope| source.has_third_party_glob(scope))));
        } else {
            for module in self.resolve_modules(scope, modules) {
                match module {
                    Module::Local(module) => {
                        found.extend(self.resolve_name(module, name));
                        may_be_third_party |=
                            found.is_empty() && self.follows_globs && source.has_third_party_glob(module);
                    }
                    Module::External(mut path) => {
                        path.push(name.to_owned());
                        found.push(Resolution::External(path));
                    }
                }
            }
        }
        if found.is_empty() {
            found.push(if may_be_third_party {
                Resolution::External(vec![name.to_owned()])
            } else {
                Resolution::Unresolved
            });
        }
        found
    }

    fn resolve_lexically(&mut self, scope: ScopeId, name: &str) -> Vec<Resolution> {
        let scopes = self.source.list_lexical_scopes(scope);
        scopes.map(|scope| self.resolve_name(scope, name)).find(|found| !found.is_empty()).unwrap_or_default()
    }

    /// Returns nothing if `path` leads into the workspace but not to a module.
    fn resolve_modules(&mut self, scope: ScopeId, path: &[impl AsRef<str>]) -> Vec<Module> {
        let source = self.source;
        let mut modules = vec![Module::Local(source.enclosing_module(scope))];
        for (index, segment) in path.iter().map(AsRef::as_ref).enumerate() {
            let mut next = Vec::new();
            for module in modules {
                match (module, segment) {
                    (module, "self") => next.push(module),
                    (Module::External(mut path), _) => {
                        path.push(segment.to_owned());
                        next.push(Module::External(path));
                    }
                    (_, "crate") => next.extend(source.ancestors(scope).last().map(Module::Local)),
                    (Module::Local(module), "super") => {
                        next.extend(source[module].parent.map(|parent| Module::Local(source.enclosing_module(parent))));
                    }
                    (_, name) if index == 0 => {
                        let mut found = self.resolve_lexically(scope, name);
                        // A function does not shadow a crate.
                        found.retain(|resolution| resolution.item().is_none_or(|item| source.is_namespace(item)));
                        // Nor does an imported macro or function of the same name, as in `use anyhow::anyhow`.
                        found.retain(|resolution| !matches!(resolution, Resolution::External(path) if path[0] == name));
                        if found.is_empty() {
                            found.push(source.resolve_crate(scope, name));
                        }
                        next.extend(found.into_iter().filter_map(|resolution| source.to_module(resolution)));
                    }
                    (Module::Local(module), name) => {
                        let found = self.resolve_name(module, name);
                        next.extend(found.into_iter().filter_map(|resolution| source.to_module(resolution)));
                    }
                }
            }
            next.dedup();
            modules = next;
        }
        modules
    }

    fn resolve_name(&mut self, scope: ScopeId, name: &str) -> Vec<Resolution> {
        let source = self.source;
        let mut items = source.items_named_in(scope, name).to_vec();
        // A module does not shadow a function of the same name: `mod save; use save::*;`
        let are_modules = items.iter().all(|&item| matches!(source[item].kind, ItemKind::Module(_)));
        if are_modules && self.follows_globs && !source[scope].globs.is_empty() {
            items.extend(source.find_glob_imports(scope, name));
        }
        let mut found = Vec::new();
        for item in items {
            match &source[item].kind {
                ItemKind::Import(path) => found.extend(self.resolve_import(item, path)),
                _ => found.push(Resolution::Item(item)),
            }
        }
        found
    }

    fn resolve_import(&mut self, import: ItemId, path: &[String]) -> Vec<Resolution> {
        let (source, Some(imports_left)) = (self.source, self.imports_left.checked_sub(1)) else { return Vec::new() };
        self.imports_left = imports_left;
        let (scope, name) = (source[import].scope, &source[import].name);
        let [first, rest @ ..] = path else { return Vec::new() };
        if first != name && !rest.is_empty() {
            return self.resolve_path(scope, path);
        }
        // In `use save::save` and `use db as store`, the first segment is a module or a crate, never this import.
        let mut found = if first == name {
            let items = source.items_named_in(scope, name).iter().filter(|&&item| source.is_namespace(item));
            items.copied().map(Resolution::Item).collect()
        } else {
            self.resolve_lexically(scope, first)
        };
        if found.is_empty() {
            found.push(source.resolve_crate(scope, first));
        }
        if rest.is_empty() {
            return found;
        }
        let resolve_rest = |module| match module {
            Module::Local(module) => self.resolve_path(module, rest),
            Module::External(_) => vec![Resolution::External(path.to_vec())],
        };
        found.into_iter().filter_map(|resolution| source.to_module(resolution)).flat_map(resolve_rest).collect()
    }
}
