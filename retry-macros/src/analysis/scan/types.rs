//! Resolves the types that signatures, fields and `let` statements declare.
//!
//! A type is a list: `Arc<dyn Store>` gives `Arc` at depth 0 and `Store` at depth 1. It is empty if unknown.

use crate::analysis::source::lexer::Token::{self, Ident, Parens, Punct};
use crate::analysis::source::lexer::{is_type_name, position_outside_generics, split_declarations, split_path};
use crate::analysis::source::lexer::{split_type, tokenize};
use crate::analysis::source::resolve::Resolution;
use crate::analysis::source::signature::Signature;
use crate::analysis::source::{ItemId, ItemKind, ScopeId, Workspace};

/// The maximum number of aliases, bounds and `Deref` impls that one type follows, which terminates cycles.
const MAX_EXPANSIONS: u32 = 32;

/// Types that have no async methods of their own, and stand for the value that they contain.
pub(super) const POINTERS: &[&str] = &["Arc", "Box", "Data", "Extension", "Option", "Pin", "Rc", "Result", "State"];

/// Name suffixes of collection types. A method such as `insert` belongs to the collection, not to its element type.
const COLLECTION_SUFFIXES: &[&str] = &["Cache", "Deque", "Map", "Sender", "Set", "Vec"];

/// Traits whose methods run no code of the caller's that could reach a database.
#[rustfmt::skip]
const NEUTRAL_TRAITS: &[&str] = &[
    "AsRef", "AsyncBufRead", "AsyncRead", "AsyncWrite", "Clone", "Copy", "Debug", "Future", "Into", "IntoIterator",
    "Iterator", "Send", "Sized", "Stream", "Sync", "TryStream", "Unpin",
];

#[derive(Clone, PartialEq)]
pub(super) struct Type {
    pub(super) resolution: Resolution,
    /// The number of wrappers around it. Types at the same depth are alternatives.
    pub(super) depth: usize,
    /// Whether it is a trait, as in `dyn Store`, `impl Store` or `T: Store`.
    is_bound: bool,
}

impl Type {
    fn new(resolution: Resolution) -> Self {
        Self { resolution, depth: 0, is_bound: false }
    }

    /// Returns the type that stands for any driver's type called `name`.
    pub(super) fn from_driver(name: &str) -> Self {
        Self::new(Resolution::External(vec!["sqlx".to_owned(), name.to_owned()]))
    }

    pub(super) fn third_party_path(&self) -> Option<&[String]> {
        if let Resolution::External(path) = &self.resolution { Some(path) } else { None }
    }

    pub(super) fn third_party_name(&self) -> Option<&str> {
        Some(self.third_party_path()?.last()?)
    }
}

fn is_collection(name: &str) -> bool {
    COLLECTION_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Whether the type is known, and no part of it is declared in the workspace.
pub(super) fn is_third_party(types: &[Type]) -> bool {
    !types.is_empty() && types.iter().all(|ty| ty.third_party_path().is_some())
}

pub(super) fn is_callback(types: &[Type]) -> bool {
    let name = strip_pointers(types).and_then(Type::third_party_name);
    name.is_some_and(|name| matches!(name.trim_prefix("Async"), "Fn" | "FnMut" | "FnOnce"))
}

/// Whether `types` is known only by a third-party trait, whose impl may do anything.
pub(super) fn is_third_party_trait(types: &[Type]) -> bool {
    types.iter().any(|ty| ty.is_bound && ty.third_party_name().is_some_and(|name| !NEUTRAL_TRAITS.contains(&name)))
}

/// Returns the outermost type that is not one of `POINTERS`.
pub(super) fn strip_pointers(types: &[Type]) -> Option<&Type> {
    types.iter().find(|ty| ty.third_party_name().is_none_or(|name| !POINTERS.contains(&name)))
}

/// The scope and the signature in which names resolve.
#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub(super) source: &'a Workspace,
    pub(super) scope: ScopeId,
    pub(super) header: &'a str,
}

impl Context<'_> {
    pub(super) fn resolve_type(self, ty: &[Token<'_>]) -> Vec<Type> {
        self.expand_type(ty, false, &mut { MAX_EXPANSIONS })
    }

    pub(super) fn resolve_type_path(self, path: &[&str]) -> Vec<Type> {
        self.expand_path(path, &mut { MAX_EXPANSIONS })
    }

    pub(super) fn is_third_party_type(self, path: &[&str]) -> bool {
        is_third_party(&self.resolve_type_path(path))
    }

    /// Returns the type that `T(…)` or `T::new(…)` constructs, given the callee's `path` with imports resolved.
    pub(super) fn infer_constructed_type(self, path: &[String]) -> Vec<Type> {
        let path: Vec<_> = path.iter().map(String::as_str).collect();
        let Some(last) = path.iter().position(|segment| is_type_name(segment)) else { return Vec::new() };
        let mut types = self.resolve_type_path(&path[..=last]);
        // A third-party constructor may wrap its argument, as `Mutex::new` does.
        let may_wrap = is_third_party(&types) && path[last] != "String" && !is_collection(path[last]);
        types.extend(may_wrap.then(|| Type { depth: 1, ..Type::new(Resolution::Unresolved) }));
        types
    }

    pub(super) fn infer_constant(self, item: ItemId) -> Vec<Type> {
        let is_constant = self.source[item].kind == ItemKind::Constant;
        let mut types =
            if is_constant { self.enter(item).resolve_type(&tokenize(self.source.header(item))) } else { Vec::new() };
        types.extend((is_constant && types.is_empty()).then(|| Type::new(Resolution::Unresolved)));
        types
    }

    pub(super) fn infer_result(self, callees: &[ItemId]) -> Vec<Type> {
        let mut types = Vec::new();
        for &callee in callees.iter().filter(|&&callee| self.source[callee].kind == ItemKind::Function) {
            for ty in self.enter(callee).resolve_type(&Signature::parse(self.source.header(callee)).output) {
                if !types.contains(&ty) {
                    types.push(ty);
                }
            }
        }
        types
    }

    /// Returns the first struct in `owners` that has the field `name`, and the field's type.
    pub(super) fn infer_field(self, owners: &[Type], name: &str) -> Option<(ItemId, Vec<Type>)> {
        let mut found = owners.iter().filter_map(|owner| owner.resolution.item()).filter_map(|item| {
            let context = self.enter(item);
            if let Ok(index) = name.parse::<usize>() {
                let fields = tokenize(context.header).into_iter().find_map(Token::group).map(tokenize)?;
                return Some((item, context.resolve_type(split_declarations(&fields).get(index)?)));
            }
            let fields = tokenize(self.source.body(item));
            let mut fields = split_declarations(&fields).into_iter().map(split_type);
            let (_, ty) = fields.find(|(before, ty)| before.last() == Some(&Ident(name)) && !ty.is_empty())?;
            Some((item, context.resolve_type(ty)))
        });
        let (item, mut types) = found.next()?;
        // Under `cfg`, one name can stand for several structs.
        types.extend(found.flat_map(|(_, types)| types));
        Some((item, types))
    }

    /// Returns the context of the declaration of `item`.
    fn enter(self, item: ItemId) -> Self {
        Self { scope: self.source[item].scope, header: self.source.header(item), ..self }
    }

    fn expand_type(self, ty: &[Token<'_>], mut is_bound: bool, fuel: &mut u32) -> Vec<Type> {
        let (mut types, mut depth) = (Vec::new(), 0_usize);
        for (index, &token) in ty.iter().enumerate() {
            let inner = match (token, ty.get(index + 1)) {
                (Punct(bracket @ ("<" | ">")), _) => {
                    (depth, is_bound) = (if bracket == "<" { depth + 1 } else { depth.saturating_sub(1) }, false);
                    continue;
                }
                (Ident("dyn" | "impl"), _) => {
                    is_bound = true;
                    continue;
                }
                (Ident("fn"), _) => return vec![Type::new(Resolution::External(vec!["Fn".to_owned()]))],
                (Ident("_"), _) => vec![Type::new(Resolution::Unresolved)],
                (Ident(_), Some(Punct("::" | "="))) => continue,
                (Ident(name), _) if is_type_name(name) || name == "str" => {
                    self.expand_path(&split_path(&ty[..=index]).1, fuel)
                }
                (Parens(inside), _) if !tokenize(inside).contains(&Punct(",")) => {
                    self.expand_type(&tokenize(inside), false, fuel)
                }
                _ => continue,
            };
            let is_last = is_callback(&inner) || inner.iter().filter_map(Type::third_party_name).any(is_collection);
            types.extend(inner.into_iter().map(|ty| Type {
                depth: ty.depth + depth,
                is_bound: ty.is_bound || is_bound,
                ..ty
            }));
            if is_last {
                break;
            }
        }
        types
    }

    fn expand_path(self, path: &[&str], fuel: &mut u32) -> Vec<Type> {
        let (source, unresolved) = (self.source, || vec![Type::new(Resolution::Unresolved)]);
        let Some(fuel_left) = fuel.checked_sub(1) else { return unresolved() };
        *fuel = fuel_left;
        match path {
            ["Self"] => {
                let Some(scope) = source.enclosing_impl(self.scope) else { return unresolved() };
                let path: Vec<_> = source.self_type(scope).iter().map(String::as_str).collect();
                let mut types = Self { scope, ..self }.expand_path(&path, fuel);
                // The index does not have the `T` of `impl Store for Arc<T>`.
                types.extend(is_third_party(&types).then(|| Type { depth: 1, ..Type::new(Resolution::Unresolved) }));
                return types;
            }
            [name] if let Some(bounds) = self.find_bounds(name) => {
                let mut types = self.expand_type(&bounds, true, fuel);
                // A blanket impl or a supertrait may add methods.
                types.extend(unresolved());
                return types;
            }
            // An associated type.
            [owner, _, ..] if is_type_name(owner) => return unresolved(),
            _ => {}
        }
        let mut types = Vec::new();
        for resolution in source.resolve(self.scope, path) {
            let mut expand_alias = |alias| self.enter(alias).expand_type(&tokenize(source.body(alias)), false, fuel);
            match resolution.item().map(|item| (item, &source[item].kind)) {
                Some((alias, ItemKind::Alias)) => types.extend(expand_alias(alias)),
                Some((_, ItemKind::Type)) => {
                    let targets = source.members(&resolution, "Target").into_iter().flat_map(expand_alias);
                    types.push(Type::new(resolution));
                    types.extend(targets.map(|ty| Type { depth: ty.depth + 1, ..ty }));
                }
                Some(_) => {}
                None => types.push(Type::new(resolution)),
            }
        }
        types
    }

    /// If `name` is a type parameter of the signature or of the enclosing impl, returns its bounds.
    fn find_bounds(&self, name: &str) -> Option<Vec<Token<'_>>> {
        let impl_header = self.source.enclosing_impl(self.scope).map_or("", |scope| self.source.impl_text(scope).1);
        let mut bounds = (name.len() == 1 && self.source.items_named(name).is_empty()).then(Vec::new);
        for header in [self.header, impl_header].into_iter().filter(|header| header.contains(name)).map(tokenize) {
            for (index, _) in header.array_windows().enumerate().filter(|(_, pair)| **pair == [Ident(name), Punct(":")])
            {
                let rest = &header[index + 1..];
                let end = position_outside_generics(rest, |token| matches!(token, Punct("," | ">")));
                bounds.get_or_insert_default().extend(&rest[..end.unwrap_or(rest.len())]);
            }
        }
        bounds
    }
}
