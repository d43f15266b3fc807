//! Resolves a call or a path to the items of the workspace that it may refer to.

use super::calls::{Call, is_distinctive};
use super::types::{self, Context, POINTERS, Type};
use crate::analysis::effect::Unseen;
use crate::analysis::source::lexer::is_type_name;
use crate::analysis::source::resolve::Resolution;
use crate::analysis::source::signature::Signature;
use crate::analysis::source::{ItemId, ItemKind};

pub(super) enum Callees {
    /// The definitions that the call may mean. Empty if there is only a declaration.
    Items(Vec<ItemId>),
    /// Definitions that are chosen by name, because the receiver's type does not identify the method.
    NameMatches(Vec<ItemId>),
    ThirdParty,
    Unseen(Unseen),
}

impl Context<'_> {
    /// Returns the callees of `path`, and `path` with imports resolved if it leads out of the workspace.
    pub(super) fn resolve_function(self, path: &[&str]) -> (Callees, Vec<String>) {
        let resolutions = self.resolve_path(path);
        let functions = self.filter_items(&resolutions, &[ItemKind::Function]);
        let written = || path.iter().map(|&segment| segment.to_owned()).collect();
        if !functions.is_empty() {
            return (Callees::Items(self.keep_definitions(functions)), written());
        }
        let is_constructor = is_type_name(path[path.len() - 1]);
        match resolutions.into_iter().find(|resolution| resolution.item().is_none()) {
            Some(Resolution::External(path)) => (Callees::ThirdParty, path),
            _ if is_constructor => (Callees::ThirdParty, written()),
            _ => (Callees::Unseen(Unseen::Unresolved), written()),
        }
    }

    /// Whether the function at `path`, with imports resolved, has no third-party crate or type as its owner.
    pub(super) fn is_workspace_path(self, path: &[String]) -> bool {
        let owner: Vec<_> = path[..path.len() - 1].iter().map(String::as_str).collect();
        match owner[..] {
            [] => true,
            [.., name] => is_type_name(name) && !POINTERS.contains(&name) && !self.is_third_party_type(&owner),
        }
    }

    /// Resolves a `path` that is used as a value to constants and functions.
    pub(super) fn resolve_values(self, path: &[&str]) -> Vec<ItemId> {
        if path.last().is_none_or(|name| self.source.items_named(name).is_empty()) {
            return Vec::new();
        }
        self.keep_definitions(self.filter_items(&self.resolve_path(path), &[ItemKind::Constant, ItemKind::Function]))
    }

    /// A macro's scope is textual, so the nearest definitions are used: those in the same file, or else all.
    pub(super) fn resolve_macros(self, path: &[&str]) -> Vec<ItemId> {
        let (source, name) = (self.source, path[path.len() - 1]);
        let mut macros = source.items_named(name).to_vec();
        macros.retain(|&item| source[item].kind == ItemKind::Macro);
        let is_in_this_file = |&item: &ItemId| source[source[item].scope].file == source[self.scope].file;
        let is_third_party =
            |resolution: &Resolution| matches!(resolution, Resolution::External(path) if path.len() > 1);
        if macros.is_empty() || source.resolve(self.scope, path).iter().all(is_third_party) {
            macros.clear();
        } else if macros.iter().any(is_in_this_file) {
            macros.retain(is_in_this_file);
        }
        macros
    }

    fn resolve_path(self, path: &[&str]) -> Vec<Resolution> {
        let [.., owner, name] = path else { return self.source.resolve(self.scope, path) };
        if !is_type_name(owner) {
            return self.source.resolve(self.scope, path);
        }
        let (owner_path, source) = (&path[..path.len() - 1], self.source);
        let types = self.resolve_type_path(owner_path);
        let members = self.find_members(&types, name);
        if !members.is_empty() {
            return members.into_iter().map(Resolution::Item).collect();
        }
        // Any other member is a third party's, or is derived, or comes from a third party's trait.
        let mut external = match types.first().and_then(Type::third_party_path) {
            Some(path) if types::is_third_party(&types) => path.to_vec(),
            _ => owner_path.iter().map(|&segment| segment.to_owned()).collect(),
        };
        external.push((*name).to_owned());
        let mut resolutions = vec![Resolution::External(external)];
        // Without a known owner, the member may be that of any trait.
        if types.iter().any(|ty| ty.resolution == Resolution::Unresolved) && is_distinctive(name) {
            let is_in_trait = |&&item: &&ItemId| source.is_trait_member(item);
            resolutions.extend(source.items_named(name).iter().filter(is_in_trait).copied().map(Resolution::Item));
        }
        resolutions
    }

    pub(super) fn resolve_method(self, call: &Call<'_, '_>) -> Callees {
        let (source, types) = (self.source, call.receiver_types());
        let matches_signature = |&method: &ItemId| {
            let header = source.header(method);
            let Signature { has_self, parameters, .. } = Signature::parse(header);
            source[method].kind == ItemKind::Function
                && (header.is_empty() || (has_self && parameters.len() + 1 == call.arguments.len()))
        };
        let mut members = self.find_members(types, call.name());
        members.retain(matches_signature);
        if !members.is_empty() {
            return Callees::Items(self.keep_definitions(members));
        }

        if call.is_unwrapping() && types::strip_pointers(types).is_some_and(|ty| ty.third_party_path().is_some()) {
            return Callees::ThirdParty;
        }

        // The type is unknown, or has the method through a supertrait or a blanket impl.
        let is_third_party = types::is_third_party(types);
        let is_candidate = |&method: &ItemId| {
            let is_reachable = match source.is_trait_member(method) {
                true => !is_third_party || !source.has_local_self_type(method),
                false => !is_third_party && source.may_depend_on(self.scope, source[method].scope),
            };
            // A common name is far more often a third party's, unless the call looks like I/O.
            let is_plausible = match source.is_async(method) {
                true => call.may_return_future(),
                false => call.is_awaited() || is_distinctive(call.name()) || call.passes_connection(),
            };
            is_reachable && is_plausible && !source.is_local(method) && matches_signature(&method)
        };
        let candidates: Vec<_> = source.items_named(call.name()).iter().copied().filter(is_candidate).collect();
        let is_local = types::strip_pointers(types).is_some_and(|ty| ty.resolution.item().is_some());
        let is_declared = !candidates.is_empty() && !is_third_party;
        match self.keep_definitions(candidates) {
            definitions if !definitions.is_empty() => Callees::NameMatches(definitions),
            _ if !call.is_awaited() || call.is_future_adapter() => Callees::ThirdParty,
            _ if is_declared || types::is_third_party_trait(types) => Callees::Unseen(Unseen::TraitMethod),
            _ if is_local || (!is_third_party && source.has_unreadable_file) => Callees::Unseen(Unseen::Unresolved),
            _ => Callees::ThirdParty,
        }
    }

    /// Returns the members called `name` of the outermost `types` that have any. An impl for a third-party type, such
    /// as `Arc<T>`, usually forwards to the inner type, so it hides nothing.
    fn find_members(self, types: &[Type], name: &str) -> Vec<ItemId> {
        let list_members = |ty: &Type| self.source.members(&ty.resolution, name);
        let owners = types.iter().filter(|ty| ty.resolution.item().is_some() && !list_members(ty).is_empty());
        match owners.map(|ty| ty.depth).min() {
            Some(depth) => types.iter().filter(|ty| ty.depth <= depth).flat_map(list_members).collect(),
            None if types.iter().any(|ty| ty.resolution == Resolution::Unresolved) => Vec::new(),
            None => types.iter().flat_map(list_members).collect(),
        }
    }

    fn filter_items(self, resolutions: &[Resolution], kinds: &[ItemKind]) -> Vec<ItemId> {
        resolutions
            .iter()
            .filter_map(Resolution::item)
            .filter(|&item| kinds.contains(&self.source[item].kind))
            .collect()
    }

    /// Removes declarations. A trait's declaration is represented by its impls, or by its own attribute.
    fn keep_definitions(self, mut items: Vec<ItemId>) -> Vec<ItemId> {
        items.retain(|&item| !self.source.is_declaration(item) || self.source.find_annotation(item).is_some());
        items
    }
}
