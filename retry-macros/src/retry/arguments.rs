//! Collects what the expansion needs to know about the arguments. Closure capture analysis in the compiler
//! decides which of them the body moves and which it borrows.

use proc_macro2::{Group, Ident, TokenStream, TokenTree};
use quote::quote;
use syn::{Attribute, FnArg, Pat, PatIdent, ReceiverKind, Signature, Stmt, Type};

use crate::body::Body;
use crate::tokens::{
    contains_ident, is_ident, is_primitive, is_punct, rename_self, strip_parentheses, to_vec, with_stream,
};

#[derive(Default)]
pub(super) struct Arguments {
    /// Whether any argument is owned, in which case the attempt must be a cloneable closure.
    pub(super) has_owned: bool,
    /// Whether any argument, including `self`, is a `&mut`.
    pub(super) has_mutable_reference: bool,
    /// The `&mut` arguments, which every attempt reborrows.
    pub(super) reborrowed: Vec<Binding>,
    /// The `mut` and `ref mut` arguments. The keywords move from the signature into the attempt.
    pub(super) mutable: Vec<(Mutability, Binding)>,
    /// The arguments whose type may be a connection, a transaction or a collection: their `cfg` attributes,
    /// their type, and their name if the type contains `impl Trait`.
    pub(super) probed: Vec<(Vec<Attribute>, Type, Option<Ident>)>,
}

pub(super) struct Mutability {
    pub(super) keyword: TokenTree,
    pub(super) by_ref: bool,
}

#[derive(Clone)]
pub(super) struct Binding {
    pub(super) cfg: Vec<Attribute>,
    /// The name in the signature.
    pub(super) outer: Ident,
    /// The name inside the attempt. Differs from `outer` only for `self`, which `let` cannot bind.
    pub(super) inner: Ident,
}

impl Binding {
    pub(super) fn new(attributes: &[Attribute], name: &Ident) -> Self {
        let inner = if name == "self" { Ident::new("__self", name.span()) } else { name.clone() };
        Self { cfg: filter_cfg_attributes(attributes), outer: name.clone(), inner }
    }
}

impl Arguments {
    /// Removes the `mut` keywords from `signature`, and renames `self` in `body` if it must be rebound.
    pub(super) fn extract(signature: &mut Signature, body: &mut Body, is_async_trait: bool) -> Self {
        let mut arguments = Self::default();
        let mut mutable_self = None;
        for input in &mut signature.inputs {
            match input {
                FnArg::Receiver(receiver) => {
                    let name = Ident::new(if is_async_trait { "__self" } else { "self" }, receiver.self_token.span);
                    let binding = Binding::new(&receiver.attrs, &name);
                    match &receiver.kind {
                        ReceiverKind::Reference(_, _, mutable) => mutable_self = mutable.map(|_| binding.clone()),
                        ReceiverKind::Typed(_, ty) if is_mutable_reference(ty) => mutable_self = Some(binding.clone()),
                        _ => arguments.has_owned = true,
                    }
                    if let Some(keyword) = receiver.mutability.take() {
                        arguments.mutable.extend(
                            to_vec(keyword).pop().map(|keyword| (Mutability { keyword, by_ref: false }, binding)),
                        );
                    }
                }
                FnArg::Typed(input) => {
                    arguments.take_mutable(
                        &input.attrs,
                        &mut input.pat,
                        is_async_trait && !matches!(*input.ty, Type::Reference(_)),
                    );
                    arguments.add_argument(&input.attrs, &input.pat, &input.ty, &body.block);
                }
            }
        }
        for statement in &mut body.prelude {
            // `#[async_trait]` binds even a `&mut self` as `mut`.
            if let Stmt::Local(local) = statement
                && !(mutable_self.is_some() && contains_ident(&local.pat, "__self"))
            {
                arguments.take_mutable(&local.attrs, &mut local.pat, false);
            }
        }

        arguments.has_mutable_reference = mutable_self.is_some() || !arguments.reborrowed.is_empty();
        // Without owned arguments the attempt is an async block, which reborrows `self` implicitly.
        arguments.reborrowed.extend(
            mutable_self
                .filter(|binding| arguments.has_owned && contains_ident(&body.block, &binding.outer.to_string())),
        );
        if arguments
            .reborrowed
            .iter()
            .chain(arguments.mutable.iter().map(|(_, binding)| binding))
            .any(|binding| binding.outer == "self")
        {
            body.block = with_stream(&body.block, rename_self(body.block.stream()));
        }
        arguments
    }

    fn add_argument(&mut self, attributes: &[Attribute], pattern: &Pat, ty: &Type, block: &Group) {
        let is_reference = matches!(strip_parentheses(ty), Type::Reference(_));
        self.has_owned |= !is_reference && !is_primitive(ty);

        // Generated code must not refer to an unused argument, which would suppress `unused_variables`.
        let mut used = collect_bindings(pattern);
        used.retain(|binding| contains_ident(block, &binding.ident.to_string()));
        if is_mutable_reference(ty) {
            // A `&mut` pattern copies what it binds, except with `ref mut`.
            let is_reborrowed = |binding: &&&PatIdent| {
                !matches!(pattern, Pat::Reference(_)) || (binding.by_ref.is_some() && binding.mutability.is_some())
            };
            self.reborrowed
                .extend(used.iter().filter(is_reborrowed).map(|binding| Binding::new(attributes, &binding.ident)));
        }
        if !contains_ident(ty, "impl") {
            self.probed.extend((!is_primitive(ty)).then(|| (filter_cfg_attributes(attributes), ty.clone(), None)));
        } else if let (Pat::Ident(_), Some(binding)) = (pattern, used.first()) {
            self.probed.push((filter_cfg_attributes(attributes), ty.clone(), Some(binding.ident.clone())));
        }
    }

    /// Rewrites `(mut a, ref mut b)` to `(a, b)`, and records both bindings. `is_generated` marks a pattern
    /// whose `mut` was added by `#[async_trait]`, which is left unchanged.
    fn take_mutable(&mut self, attributes: &[Attribute], pattern: &mut Pat, is_generated: bool) {
        fn strip_mut(stream: TokenStream, on_binding: &mut dyn FnMut(Mutability, &Ident)) -> TokenStream {
            let tokens = to_vec(stream);
            let mut kept = Vec::new();
            for (index, token) in tokens.iter().enumerate() {
                match (token, tokens.get(index + 1)) {
                    (_, Some(TokenTree::Ident(name)))
                        if is_ident(Some(token), "mut") && !is_punct(kept.last(), '&') =>
                    {
                        let by_ref = kept.pop_if(|before| is_ident(Some(before), "ref")).is_some();
                        on_binding(Mutability { keyword: token.clone(), by_ref }, name);
                    }
                    (TokenTree::Group(group), _) => {
                        kept.push(with_stream(group, strip_mut(group.stream(), on_binding)).into())
                    }
                    _ => kept.push(token.clone()),
                }
            }
            kept.into_iter().collect()
        }

        if is_generated || borrows_through_a_reference(pattern) || !contains_ident(&*pattern, "mut") {
            return;
        }
        let stripped = strip_mut(quote!(#pattern), &mut |mutability, name| {
            self.mutable.push((mutability, Binding::new(attributes, name)))
        });
        *pattern = syn::parse::Parser::parse2(Pat::parse_single, stripped.clone()).unwrap_or(Pat::Verbatim(stripped));
    }
}

fn filter_cfg_attributes(attributes: &[Attribute]) -> Vec<Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("cfg")).cloned().collect()
}

/// Whether `pattern` borrows the caller's data, as `&mut (ref mut a, _)` does. Such a binding is reborrowed
/// like a `&mut` argument.
fn borrows_through_a_reference(pattern: &Pat) -> bool {
    matches!(pattern, Pat::Reference(_)) && contains_ident(pattern, "ref")
}

pub(super) fn takes_mutable_reference(signature: &Signature) -> bool {
    signature.inputs.iter().any(|input| match input {
        FnArg::Receiver(receiver) => contains_ident(receiver, "mut"),
        FnArg::Typed(input) => contains_ident(&input.ty, "mut"),
    })
}

fn is_mutable_reference(ty: &Type) -> bool {
    matches!(strip_parentheses(ty), Type::Reference(reference) if reference.mutability.is_some())
}

fn collect_bindings(pattern: &Pat) -> Vec<&PatIdent> {
    match pattern {
        Pat::Ident(binding) => vec![binding],
        Pat::Paren(inner) => collect_bindings(&inner.pat),
        Pat::Reference(inner) => collect_bindings(&inner.pat),
        Pat::Slice(slice) => slice.elems.iter().flat_map(collect_bindings).collect(),
        Pat::Struct(record) => record.fields.iter().flat_map(|field| collect_bindings(&field.pat)).collect(),
        Pat::Tuple(tuple) => tuple.elems.iter().flat_map(collect_bindings).collect(),
        Pat::TupleStruct(tuple) => tuple.elems.iter().flat_map(collect_bindings).collect(),
        _ => Vec::new(),
    }
}
