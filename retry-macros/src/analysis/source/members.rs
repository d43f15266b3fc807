//! Looks up the associated functions and constants of a type.

use std::collections::HashMap;

use super::lexer::Token::{Ident, Parens, Punct};
use super::lexer::{split_declarations, split_type, tokenize};
use super::resolve::Resolution;
use super::{ItemId, ItemKind, ScopeId, ScopeKind, Workspace};

impl Workspace {
    /// Returns the name under which `ty` is defined, ignoring import renames.
    pub(crate) fn type_name<'a>(&'a self, ty: &'a Resolution) -> &'a str {
        match ty {
            Resolution::Item(item) => &self[*item].name,
            Resolution::External(path) => path.last().map_or("", String::as_str),
            Resolution::Unresolved => "",
        }
    }

    /// Returns the items that `ty::name` may refer to. If `ty` is a trait, that includes the member of each impl.
    pub(crate) fn members(&self, ty: &Resolution, name: &str) -> Vec<ItemId> {
        if self.items_named(name).is_empty() {
            return Vec::new();
        }
        let impls = self.impls_of(ty);
        let members_in = |scope| self.items_named_in(scope, name).iter().copied();
        let own: Vec<_> = impls.iter().flat_map(|&scope| members_in(scope)).collect();
        // An inherent member shadows a trait's member, and an impl's member overrides the trait's default.
        let inherent: Vec<_> =
            own.iter().copied().filter(|&member| self.trait_path(self[member].scope).is_empty()).collect();
        let is_trait = ty.item().is_some_and(|item| self.is_trait(item));
        if !own.is_empty() {
            return if is_trait || inherent.is_empty() { own } else { inherent };
        }
        let traits = impls.iter().flat_map(|&scope| self.resolve(scope, self.trait_path(scope)));
        let declarations = traits.flat_map(|trait_path| self.impls_of(&trait_path)).copied();
        declarations.filter(|&scope| self.trait_path(scope).is_empty()).flat_map(members_in).collect()
    }

    fn is_trait(&self, item: ItemId) -> bool {
        let mut scopes = self[self[item].scope].children.iter();
        self[item].kind == ItemKind::Type && scopes.any(|&scope| self[scope].range == self[item].body)
    }

    fn impls_of(&self, ty: &Resolution) -> &[ScopeId] {
        let name = self.type_name(ty);
        let Some(impls) = self.impls.get(name) else { return &[] };
        let by_type = impls.by_type.get_or_init(|| {
            let mut by_type: HashMap<_, Vec<_>> = HashMap::new();
            for &scope in &impls.scopes {
                let paths = [self.self_type(scope), self.trait_path(scope)];
                for ty in paths.into_iter().flat_map(|path| self.resolve(scope, path)) {
                    if self.type_name(&ty) == name {
                        by_type.entry(ty.item()).or_default().push(scope);
                    }
                }
            }
            by_type
        });
        by_type.get(&ty.item()).map_or(&[], Vec::as_slice)
    }

    /// Returns the impl or trait that encloses `scope`.
    pub(crate) fn enclosing_impl(&self, scope: ScopeId) -> Option<ScopeId> {
        self.ancestors(scope).find(|&scope| matches!(self[scope].kind, ScopeKind::Impl { .. }))
    }

    /// Returns the path of an impl's self type, or a trait's name. Empty for any other scope.
    pub(crate) fn self_type(&self, scope: ScopeId) -> &[String] {
        if let ScopeKind::Impl { self_type, .. } = &self[scope].kind { self_type } else { &[] }
    }

    /// Returns the path of the trait that `scope` implements. Empty unless `scope` is a trait impl.
    pub(crate) fn trait_path(&self, scope: ScopeId) -> &[String] {
        if let ScopeKind::Impl { trait_path, .. } = &self[scope].kind { trait_path } else { &[] }
    }

    /// Returns the source text of an impl's attributes and of its header.
    pub(crate) fn impl_text(&self, scope: ScopeId) -> (&str, &str) {
        match &self[scope].kind {
            ScopeKind::Impl { attributes, header, .. } => (self.text(scope, attributes), self.text(scope, header)),
            _ => ("", ""),
        }
    }

    /// Whether `item` is declared in a trait or in an impl of one.
    pub(crate) fn is_trait_member(&self, item: ItemId) -> bool {
        let scope = self[item].scope;
        !self.trait_path(scope).is_empty() || self.resolve_self_type(scope).any(|ty| self.is_trait(ty))
    }

    /// Whether `item` is a member of a struct or an enum of the workspace.
    pub(crate) fn has_local_self_type(&self, item: ItemId) -> bool {
        self.resolve_self_type(self[item].scope).any(|ty| self[ty].kind == ItemKind::Type && !self.is_trait(ty))
    }

    fn resolve_self_type(&self, scope: ScopeId) -> impl Iterator<Item = ItemId> {
        self.resolve(scope, self.self_type(scope)).into_iter().filter_map(|resolution| resolution.item())
    }

    /// Returns the items that may assign the field `name` of `owner`. Returns none if a derive may assign it.
    pub(crate) fn find_field_users(&self, owner: ItemId, name: &str) -> Vec<ItemId> {
        let is_inert =
            |token| matches!(token, Punct(_) | Ident("Clone" | "Copy" | "Debug" | "Eq" | "Hash" | "PartialEq"));
        let may_assign = |attribute| match tokenize(attribute)[..] {
            [Ident("derive"), Parens(list)] => !tokenize(list).into_iter().all(is_inert),
            _ => attribute.starts_with("cfg_attr"),
        };
        if tokenize(self.prefix(owner)).into_iter().filter_map(|token| token.group()).any(may_assign) {
            return Vec::new();
        }
        let fields = tokenize(self.body(owner));
        let is_private = split_declarations(&fields)
            .into_iter()
            .map(split_type)
            .any(|(before, _)| before.last() == Some(&Ident(name)) && !before.contains(&Ident("pub")));
        // A private field is visible only in the struct's module and below it.
        let mut pending = if is_private { vec![self[owner].scope] } else { self.list_crate_roots().collect() };
        let mut users = Vec::new();
        while let Some(scope) = pending.pop() {
            pending.extend(&self[scope].children);
            users.extend(self[scope].items.iter().filter(|&&item| {
                matches!(self[item].kind, ItemKind::Function | ItemKind::Constant | ItemKind::Macro)
                    && self.body(item).contains(name)
            }));
        }
        users
    }

    fn list_crate_roots(&self) -> impl Iterator<Item = ScopeId> {
        (0..self.scopes.len()).map(ScopeId).filter(|&scope| self[scope].parent.is_none())
    }

    /// Whether `item` is declared inside a function body.
    pub(crate) fn is_local(&self, item: ItemId) -> bool {
        self.ancestors(self[item].scope).any(|scope| matches!(self[scope].kind, ScopeKind::Body))
    }
}
