//! An index of the crate being compiled and of its path dependencies: their items, scopes and imports.
//!
//! A procedural macro receives one item and no type information, so this module reads the crates' files from
//! disk. Function bodies are indexed lazily, when a call to them is followed.

pub(crate) mod annotations;
mod crates;
pub(crate) mod files;
mod imports;
mod indexer;
pub(crate) mod lexer;
mod manifest;
mod members;
pub(crate) mod resolve;
pub(crate) mod root;
pub(crate) mod signature;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::{Index, Range};
use std::path::Path;

use self::crates::Crate;
use self::files::{File, FileId, Files};
use self::resolve::Globs;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd)]
pub(crate) struct ScopeId(usize);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ItemId(usize);

#[derive(Default)]
pub(crate) struct Workspace {
    pub(crate) files: Files,
    /// Whether the file of a module or a dependency is missing or unparsable, so that methods may be missing too.
    pub(crate) has_unreadable_file: bool,
    /// Each crate comes after its dependencies.
    crates: Vec<Crate>,
    scopes: Vec<Scope>,
    items: Vec<Item>,
    /// Items by name. Each list is sorted by scope, for binary search.
    by_name: HashMap<String, Vec<ItemId>>,
    /// Traits and impls, keyed by the last path segment of the self type and of the trait.
    impls: HashMap<String, Impls>,
    /// The scope of each file that is a module.
    modules: HashMap<FileId, ScopeId>,
    /// The scope of each function body that has been indexed.
    bodies: HashMap<ItemId, ScopeId>,
}

/// The traits and impls for all types that share one name.
#[derive(Default)]
struct Impls {
    scopes: Vec<ScopeId>,
    /// `scopes` grouped by resolved type, with `None` for external types. Cached, because a crate may have
    /// hundreds of types called `Model`.
    by_type: OnceCell<HashMap<Option<ItemId>, Vec<ScopeId>>>,
}

impl Impls {
    fn push(&mut self, scope: ScopeId) {
        self.scopes.push(scope);
        self.by_type.take();
    }
}

pub(crate) struct Scope {
    kind: ScopeKind,
    /// An index into `Workspace::crates`.
    crate_index: usize,
    parent: Option<ScopeId>,
    pub(crate) file: Option<FileId>,
    range: Range<usize>,
    items: Vec<ItemId>,
    children: Vec<ScopeId>,
    /// The module path of each glob import.
    globs: Vec<Vec<String>>,
    /// What `globs` resolve to, computed on first use.
    resolved_globs: OnceCell<Globs>,
}

enum ScopeKind {
    Module,
    Body,
    /// An impl, or a trait, which is indexed as an impl with itself as the self type.
    Impl {
        self_type: Vec<String>,
        trait_path: Vec<String>,
        attributes: Range<usize>,
        header: Range<usize>,
    },
}

pub(crate) struct Item {
    pub(crate) name: String,
    pub(crate) kind: ItemKind,
    pub(crate) scope: ScopeId,
    /// The byte range before the keyword: attributes, visibility and qualifiers such as `async`.
    prefix: Range<usize>,
    /// The byte range between the name and the body: a signature, or a constant's type. Empty for a
    /// macro-generated item.
    pub(crate) header: Range<usize>,
    /// Empty for a declaration in a trait.
    pub(crate) body: Range<usize>,
}

#[derive(PartialEq)]
pub(crate) enum ItemKind {
    Function,
    /// A `const` or a `static`.
    Constant,
    Macro,
    /// A struct, an enum or a trait.
    Type,
    Alias,
    Module(ScopeId),
    Import(Vec<String>),
}

impl Workspace {
    pub(crate) fn module_in(&self, path: &Path) -> Option<ScopeId> {
        self.modules.get(&self.files.find(path)?).copied()
    }

    /// Returns the body scope of the function `name` at `line` and `column` in the file of `module`. For a
    /// macro-generated function, returns the scope that encloses the macro.
    pub(crate) fn scope_at(&mut self, module: ScopeId, name: &str, line: usize, column: usize) -> ScopeId {
        let Some(file) = self[module].file else { return module };
        let offset = self.files[file].offset_at(line, column);
        let mut scope = module;
        loop {
            let contains_offset =
                |&&child: &&ScopeId| self[child].file == Some(file) && self[child].range.contains(&offset);
            if let Some(&child) = self[scope].children.iter().find(contains_offset) {
                scope = child;
                continue;
            }
            let items = &self[scope].items;
            let preceding = items[..items.partition_point(|&item| self[item].prefix.start <= offset)].last().copied();
            match preceding.filter(|&item| self[item].kind == ItemKind::Function && offset < self[item].body.end) {
                Some(function) if self[function].body.contains(&offset) => scope = self.body_scope(function),
                Some(function) if self[function].name == name => return self.body_scope(function),
                _ => return scope,
            }
        }
    }

    pub(crate) fn file_of(&self, scope: ScopeId) -> Option<&File> {
        self[scope].file.map(|file| &self.files[file])
    }

    pub(crate) fn header(&self, item: ItemId) -> &str {
        self.text(self[item].scope, &self[item].header)
    }

    pub(crate) fn body(&self, item: ItemId) -> &str {
        self.text(self[item].scope, &self[item].body)
    }

    pub(crate) fn prefix(&self, item: ItemId) -> &str {
        self.text(self[item].scope, &self[item].prefix)
    }

    /// Whether `item` has no body.
    pub(crate) fn is_declaration(&self, item: ItemId) -> bool {
        let body = &self[item].body;
        body.is_empty() && !self.text(self[item].scope, &(0..body.start)).ends_with('{')
    }

    /// Whether the function `item` is `async` or returns a future.
    pub(crate) fn is_async(&self, item: ItemId) -> bool {
        self.prefix(item).trim_ascii_end().ends_with("async") || self.header(item).contains("Future")
    }

    fn text(&self, scope: ScopeId, range: &Range<usize>) -> &str {
        self.file_of(scope).map_or("", |file| &file.text[range.clone()])
    }

    /// Returns every item called `name`, in any scope.
    pub(crate) fn items_named(&self, name: &str) -> &[ItemId] {
        self.by_name.get(name).map_or(&[], Vec::as_slice)
    }

    fn items_named_in(&self, scope: ScopeId, name: &str) -> &[ItemId] {
        let named = self.items_named(name);
        let named = &named[named.partition_point(|&item| self[item].scope < scope)..];
        &named[..named.partition_point(|&item| self[item].scope == scope)]
    }

    /// Iterates over `scope` and its enclosing scopes, innermost first.
    fn ancestors(&self, scope: ScopeId) -> impl Iterator<Item = ScopeId> {
        std::iter::successors(Some(scope), |&scope| self[scope].parent)
    }

    fn add_scope(
        &mut self,
        kind: ScopeKind,
        parent: Option<ScopeId>,
        file: Option<FileId>,
        range: Range<usize>,
    ) -> ScopeId {
        let id = ScopeId(self.scopes.len());
        // A body scope is reached through `bodies`, not through `children`.
        if let Some(parent) = parent.filter(|_| !matches!(kind, ScopeKind::Body)) {
            self.scopes[parent.0].children.push(id);
        }
        let (items, children, globs, resolved_globs) = Default::default();
        let crate_index = parent.map_or(self.crates.len() - 1, |parent| self[parent].crate_index);
        self.scopes.push(Scope { kind, crate_index, parent, file, range, items, children, globs, resolved_globs });
        id
    }

    fn add_item(&mut self, item: Item) {
        let id = ItemId(self.items.len());
        let named = self.by_name.entry(item.name.clone()).or_default();
        named.insert(named.partition_point(|other| self.items[other.0].scope <= item.scope), id);
        self.scopes[item.scope.0].items.push(id);
        self.items.push(item);
    }
}

impl Index<ScopeId> for Workspace {
    type Output = Scope;

    fn index(&self, id: ScopeId) -> &Scope {
        &self.scopes[id.0]
    }
}

impl Index<ItemId> for Workspace {
    type Output = Item;

    fn index(&self, id: ItemId) -> &Item {
        &self.items[id.0]
    }
}
