//! Indexes the items of a file, and of the files that its `mod` declarations refer to.

use std::ops::Range;
use std::path::Path;

use super::imports::{self, Import};
use super::lexer::Token::{self, Braces, Brackets, Ident, Punct, Str};
use super::lexer::{offset_in, position_outside_generics, split_path, tokenize, unquote};
use super::{Item, ItemId, ItemKind, ScopeId, ScopeKind, Workspace};

impl Workspace {
    /// Indexes the module at `path`. The submodules of `a.rs` are in `a/`, unless `owns_directory` is set, as
    /// it is for `mod.rs` and the crate root.
    pub(super) fn index_file(&mut self, path: &Path, parent: Option<ScopeId>, owns_directory: bool) -> ScopeId {
        let Some(file) = self.files.read(path) else { return self.add_unreadable_module(parent) };
        if let Some(&cached) = self.modules.get(&file) {
            return cached;
        }
        let text = self.files[file].text.clone();
        let scope = self.add_scope(ScopeKind::Module, parent, Some(file), 0..text.len());
        self.modules.insert(file, scope);
        let parent_directory = path.parent().unwrap_or(path);
        let submodule_directory = if owns_directory { parent_directory.to_owned() } else { path.with_extension("") };
        Indexer {
            text: &text,
            scope,
            submodule_directory: &submodule_directory,
            path_attribute_directory: parent_directory,
        }
        .index_items(self, &text);
        scope
    }

    /// Adds an empty module, in which every name is unresolved.
    pub(super) fn add_unreadable_module(&mut self, parent: Option<ScopeId>) -> ScopeId {
        self.has_unreadable_file = true;
        self.add_scope(ScopeKind::Module, parent, None, 0..0)
    }

    /// Returns the scope in which the names in the body of `item` resolve. Indexes a function body on first use.
    pub(crate) fn body_scope(&mut self, item: ItemId) -> ScopeId {
        let (enclosing, range) = (self[item].scope, self[item].body.clone());
        // The body of a macro-generated function is the invocation, which has been indexed.
        let has_block = self[item].kind == ItemKind::Function && !self[item].header.is_empty();
        let Some(file) = self[enclosing].file.filter(|_| has_block) else {
            return enclosing;
        };
        if let Some(&cached) = self.bodies.get(&item) {
            return cached;
        }
        let scope = self.add_scope(ScopeKind::Body, Some(enclosing), Some(file), range.clone());
        self.bodies.insert(item, scope);
        let (text, parent_directory) = (self.files[file].text.clone(), self.files[file].path.with_file_name(""));
        let body = &text[range];
        if ["use", "fn", "const", "static", "struct", "enum", "type", "macro_rules"]
            .iter()
            .any(|keyword| body.contains(keyword))
        {
            Indexer {
                text: &text,
                scope,
                submodule_directory: &parent_directory,
                path_attribute_directory: &parent_directory,
            }
            .index_items(self, body);
        }
        scope
    }
}

#[derive(Clone, Copy)]
struct Indexer<'a> {
    /// The whole file.
    text: &'a str,
    scope: ScopeId,
    /// The directory in which `mod a;` is looked up.
    submodule_directory: &'a Path,
    /// The directory that `#[path]` is relative to.
    path_attribute_directory: &'a Path,
}

/// An item's tokens, split at its keyword.
struct ItemParts<'t, 'a> {
    prefix: &'t [Token<'a>],
    keyword: &'a str,
    /// The tokens from the keyword to the body, the `=` or the `;`.
    header: &'t [Token<'a>],
    body: &'a str,
}

impl<'a> Indexer<'a> {
    fn index_items(self, source: &mut Workspace, part: &'a str) {
        let tokens = tokenize(part);
        source.has_unreadable_file |= matches!(tokens.last(), Some(Punct("(" | "[" | "{")));
        let (mut start, mut index) = (0, 0);
        while let Some(&token) = tokens.get(index) {
            if let Some((parts, end)) = self.parse_item(&tokens, start, index) {
                if source.crate_of(self.scope).with_tests
                    || !parse_attributes(parts.prefix).any(|attribute| requires_test_cfg(&attribute))
                {
                    self.add_item(source, &parts);
                }
                (start, index) = (end, end);
                continue;
            }
            if let [.., Ident(name), Punct("!")] = tokens[..index]
                && let Some(arguments) = token.group()
            {
                self.add_invocation(source, name, arguments);
            }
            // Items also occur in nested blocks, and in the arguments of macros such as `cfg_if!`.
            let is_attribute = matches!(tokens[..index], [.., Punct("#")] | [.., Punct("#"), Punct("!")]);
            if let Some(inside) = token.group().filter(|_| !is_attribute) {
                self.index_items(source, inside);
            }
            index += 1;
            if matches!(token, Punct(";") | Braces(_)) {
                start = index;
            }
        }
    }

    /// Parses the item whose keyword is `tokens[index]`, and returns it with the index after its last token.
    fn parse_item<'t>(self, tokens: &'t [Token<'a>], start: usize, index: usize) -> Option<(ItemParts<'t, 'a>, usize)> {
        let Ident(keyword) = tokens[index] else { return None };
        let (prefix, rest) = (&tokens[start..index], &tokens[index + 1..]);
        let has_value = match (keyword, rest) {
            ("fn" | "mod" | "struct" | "enum" | "trait", [Ident(_), ..]) | ("macro_rules", [Punct("!"), ..]) => false,
            ("impl", _) if matches!(prefix.last(), None | Some(Brackets(_) | Ident("unsafe"))) => false,
            ("const" | "static", [Ident(_), Punct(":"), ..] | [Ident("mut" | "ref"), Ident(_), Punct(":"), ..]) => true,
            ("type" | "use", [Ident(_) | Punct("::") | Braces(_), ..]) => true,
            _ => return None,
        };
        let end =
            rest.iter().position(|token| matches!(token, Punct(";")) || (!has_value && matches!(token, Braces(_))));
        let (length, last) = match (end, rest.last()?.source()) {
            (Some(end), _) => (end, rest[end]),
            // A declaration in a macro's arguments needs no `;`, as in Diesel's `define_sql_function!`.
            (None, last) if keyword == "fn" && last != "{" => (rest.len(), Punct(&last[last.len()..])),
            (None, _) => return None,
        };
        let header = &rest[..length];
        let (header, body) =
            match has_value.then(|| position_outside_generics(header, |token| matches!(token, Punct("=")))) {
                Some(Some(equals)) => (
                    &header[..equals],
                    &self.text[self.range(header[equals].source()).end..self.range(last.source()).start],
                ),
                _ => (header, last.group().unwrap_or(&last.source()[..0])),
            };
        Some((ItemParts { prefix, keyword, header, body }, index + length + 2))
    }

    fn add_item(self, source: &mut Workspace, parts: &ItemParts<'_, 'a>) {
        let name = parts.header.iter().filter_map(Token::ident).find(|word| !matches!(*word, "mut" | "ref"));
        let kind = match (parts.keyword, name) {
            ("use", _) => return self.add_imports(source, parts),
            ("impl", _) => return self.add_impl(source, parts),
            ("mod", Some(name)) => {
                let modules = self.add_modules(source, name, parts);
                return modules
                    .into_iter()
                    .for_each(|module| self.add_named(source, name, ItemKind::Module(module), parts));
            }
            ("fn", _) => ItemKind::Function,
            ("const" | "static", _) => ItemKind::Constant,
            ("macro_rules", _) => ItemKind::Macro,
            ("type", _) => ItemKind::Alias,
            _ => ItemKind::Type,
        };
        let Some(name) = name else { return };
        self.add_named(source, name, kind, parts);
        if parts.keyword == "trait" {
            self.add_members(source, parts, &[name], &[]);
        }
    }

    fn add_named(self, source: &mut Workspace, name: &'a str, kind: ItemKind, parts: &ItemParts<'_, 'a>) {
        let body = self.range(parts.body);
        let header = self.range(name).end..self.header_end(parts);
        source.add_item(Item {
            name: name.to_owned(),
            kind,
            scope: self.scope,
            prefix: self.prefix(parts),
            header,
            body,
        });
    }

    /// Indexes `name!(function, …)` as a definition of `function`, if the macro generates exactly that function.
    fn add_invocation(self, source: &mut Workspace, name: &'a str, arguments: &'a str) {
        let is_template =
            |&item: &ItemId| source[item].kind == ItemKind::Macro && generates_one_function(source.body(item));
        if source.items_named(name).iter().any(is_template)
            && let Some(Ident(function)) = tokenize(arguments).first()
        {
            let start = self.range(name).start;
            let (prefix, header, body) = (start..start, 0..0, start..self.range(arguments).end + 1);
            source.add_item(Item {
                name: (*function).to_owned(),
                kind: ItemKind::Function,
                scope: self.scope,
                prefix,
                header,
                body,
            });
        }
    }

    fn add_imports(self, source: &mut Workspace, parts: &ItemParts<'_, 'a>) {
        let mut imports = Vec::new();
        imports::flatten(&[], parts.header, &mut imports);
        for import in imports {
            match import {
                Import::Glob(path) => source.scopes[self.scope.0].globs.push(path),
                Import::Named { name, path } => source.add_item(Item {
                    name: name.to_owned(),
                    kind: ItemKind::Import(path),
                    scope: self.scope,
                    prefix: self.prefix(parts),
                    header: 0..0,
                    body: 0..0,
                }),
            }
        }
    }

    fn add_impl(self, source: &mut Workspace, parts: &ItemParts<'_, 'a>) {
        let header = parts.header;
        let header =
            &header[..position_outside_generics(header, |token| token == Ident("where")).unwrap_or(header.len())];
        let (trait_path, self_type) =
            header.split_at(position_outside_generics(header, |token| token == Ident("for")).unwrap_or(0));
        self.add_members(source, parts, &parse_outer_path(self_type), &parse_outer_path(trait_path));
    }

    fn add_members(self, source: &mut Workspace, parts: &ItemParts<'_, 'a>, self_type: &[&str], trait_path: &[&str]) {
        let owned = |path: &[&str]| path.iter().map(|&segment| segment.to_owned()).collect();
        let kind = ScopeKind::Impl {
            self_type: owned(self_type),
            trait_path: owned(trait_path),
            attributes: self.prefix(parts),
            header: self.range(parts.keyword).end..self.header_end(parts),
        };
        let scope = source.add_scope(kind, Some(self.scope), source[self.scope].file, self.range(parts.body));
        for &name in self_type.last().into_iter().chain(trait_path.last()) {
            source.impls.entry(name.to_owned()).or_default().push(scope);
        }
        Self { scope, ..self }.index_items(source, parts.body);
    }

    /// Indexes a module. `#[cfg_attr(…, path = "…")]` gives it several alternative files.
    fn add_modules(self, source: &mut Workspace, name: &str, parts: &ItemParts<'_, 'a>) -> Vec<ScopeId> {
        let mut paths = Vec::new();
        parse_attributes(parts.prefix).for_each(|attribute| collect_path_attributes(&attribute, &mut paths));
        let mut paths: Vec<_> = paths.iter().map(|path| self.path_attribute_directory.join(path)).collect();
        let default_path = self.submodule_directory.join(name.trim_start_matches("r#"));
        let parent = Some(self.scope);
        if !self.text[self.range(parts.body).start..].starts_with(';') {
            let directory = paths.pop().unwrap_or(default_path);
            let scope = source.add_scope(ScopeKind::Module, parent, source[self.scope].file, self.range(parts.body));
            Indexer { scope, submodule_directory: &directory, path_attribute_directory: &directory, ..self }
                .index_items(source, parts.body);
            return vec![scope];
        }
        let mut modules: Vec<_> = paths.iter().map(|path| source.index_file(path, parent, true)).collect();
        if !parse_attributes(parts.prefix).any(|attribute| attribute.first() == Some(&Ident("path"))) {
            let (file, mod_rs) = (default_path.with_extension("rs"), default_path.join("mod.rs"));
            if source.files.read(&file).is_some() {
                modules.push(source.index_file(&file, parent, false));
            } else if modules.is_empty() || source.files.read(&mod_rs).is_some() {
                modules.push(source.index_file(&mod_rs, parent, true));
            }
        }
        modules
    }

    fn prefix(self, parts: &ItemParts<'_, 'a>) -> Range<usize> {
        let keyword = self.range(parts.keyword).start;
        parts.prefix.first().map_or(keyword, |first| self.range(first.source()).start)..keyword
    }

    /// Returns the offset of the `{` or `=` that opens the body.
    fn header_end(self, parts: &ItemParts<'_, 'a>) -> usize {
        let start = self.range(parts.body).start;
        start - usize::from(self.text[..start].ends_with(['{', '=']))
    }

    fn range(self, part: &str) -> Range<usize> {
        let start = offset_in(self.text, part);
        start..start + part.len()
    }
}

fn parse_attributes<'a>(prefix: &[Token<'a>]) -> impl Iterator<Item = Vec<Token<'a>>> {
    prefix.iter().filter_map(|token| match token {
        // Derives are the most common attributes and are irrelevant here, so they are not tokenized.
        Brackets(attribute) if !attribute.starts_with("derive") => Some(tokenize(attribute)),
        _ => None,
    })
}

fn collect_path_attributes(attribute: &[Token<'_>], paths: &mut Vec<String>) {
    match *attribute {
        [Ident("path"), Punct("="), Str(path)] => paths.push(unquote(path)),
        [Ident("cfg_attr"), Token::Parens(list)] => {
            tokenize(list).split(|&token| token == Punct(",")).for_each(|part| collect_path_attributes(part, paths));
        }
        _ => {}
    }
}

/// Whether a macro's rules are `($name:ident …) => { fn $name … }`.
fn generates_one_function(rules: &str) -> bool {
    let ([matcher, _, output] | [matcher, _, output, _]) = tokenize(rules)[..] else { return false };
    let [Punct("$"), name, ..] = tokenize(matcher.group().unwrap_or_default())[..] else { return false };
    let output = tokenize(output.group().unwrap_or_default());
    output.windows(3).filter(|function| function[0] == Ident("fn")).eq([[Ident("fn"), Punct("$"), name]])
}

/// Whether `condition` is `cfg(test)` or `cfg(all(test, …))`.
fn requires_test_cfg(condition: &[Token<'_>]) -> bool {
    match condition {
        [Ident("cfg" | "all"), Token::Parens(list)] => tokenize(list)
            .split(|&token| token == Punct(","))
            .any(|part| part == [Ident("test")] || requires_test_cfg(part)),
        _ => false,
    }
}

/// `<T> &a::B<T>` → `a::B`
fn parse_outer_path<'a>(mut tokens: &[Token<'a>]) -> Vec<&'a str> {
    while let Some(word) = position_outside_generics(tokens, |token| token.ident().is_some()) {
        let length = tokens[word..].iter().take_while(|token| matches!(token, Ident(_) | Punct("::"))).count();
        match split_path(&tokens[word..word + length]).1 {
            path if path == ["for"] => tokens = &tokens[word + length..],
            path => return path,
        }
    }
    Vec::new()
}
