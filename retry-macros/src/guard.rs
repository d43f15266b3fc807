//! Generates the where-clauses that make a call from a retried function to a non-idempotent one a type error.
//! The traits are defined and explained in the runtime's `__private::guard` module.

use std::hash::{DefaultHasher, Hash, Hasher};

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{Error, Signature, parse_quote};

use crate::tokens::contains_ident;

/// Returns the path of the runtime's hidden module. `runtime` is the value of the `crate` option.
pub(crate) fn private_module_path(runtime: Option<&syn::Path>) -> TokenStream {
    runtime.map_or_else(|| quote!(::retry_runtime::__private), |path| quote!(#path::__private))
}

pub(crate) fn mark_non_idempotent(signature: &mut Signature, private: &TokenStream, transactional: bool) {
    let name = if transactional { "NotRetriedWithoutTransaction" } else { "NotRetried" };
    let name = format_ident!("{name}");
    add_caller_bounds(signature, private, &quote!(#private::guard::#name));
}

/// Which retried functions may call a retried function.
pub(crate) enum Callers {
    Any,
    /// Those that have a transaction, in which it can run as a savepoint.
    Transactions,
    None,
}

pub(crate) fn mark_retried(signature: &mut Signature, private: &TokenStream, has_transaction: bool, callers: Callers) {
    let mut bounds = quote!(#private::guard::Retried);
    if !has_transaction {
        bounds.extend(quote!(+ #private::guard::RetriedWithoutTransaction));
    }
    match callers {
        Callers::Any => {}
        Callers::Transactions => bounds.extend(quote!(+ #private::guard::Composes)),
        Callers::None => {
            let id = hash_function(signature);
            bounds.extend(quote!(+ #private::guard::CommitsOnce<#id>));
        }
    }
    add_caller_bounds(signature, private, &bounds);
}

fn add_caller_bounds(signature: &mut Signature, private: &TokenStream, bounds: &TokenStream) {
    let clause = quote_spanned!(Span::call_site()=> #private::guard::Caller: #bounds);
    signature.generics.make_where_clause().predicates.push(parse_quote!(#clause));
}

/// Hashes the function's name and line. A collision disables only the compile-time check between the two
/// functions; the run-time check still applies.
fn hash_function(signature: &Signature) -> u32 {
    let mut hasher = DefaultHasher::new();
    signature.ident.to_string().hash(&mut hasher);
    if proc_macro::is_available() {
        signature.ident.span().unwrap().line().hash(&mut hasher);
    }
    hasher.finish() as u32
}

/// Fails with `message` if `signature` has the where-clause of `#[retry_transient]`. Unlike the attribute's
/// name, the clause does not depend on how the attribute was imported.
pub(crate) fn reject_if_retried(signature: &Signature, message: &str) -> syn::Result<()> {
    reject_if_bounded_by(signature, &["Retried"], message)
}

pub(crate) fn reject_if_non_idempotent(signature: &Signature) -> syn::Result<()> {
    reject_if_bounded_by(signature, &["NotRetried", "NotRetriedWithoutTransaction"], CONFLICTING_ATTRIBUTES_MESSAGE)
}

pub(crate) const CONFLICTING_ATTRIBUTES_MESSAGE: &str = "a `#[non_idempotent]` function cannot be retried\n\
    help: remove one of the two attributes; to commit a database write exactly once, use only \
    `#[retry_transient(transaction(tx = <pool>))]`";

fn reject_if_bounded_by(signature: &Signature, traits: &[&str], message: &str) -> syn::Result<()> {
    let clause = &signature.generics.where_clause;
    if contains_ident(clause, "__private") && traits.iter().any(|name| contains_ident(clause, name)) {
        return Err(Error::new(Span::call_site(), message));
    }
    Ok(())
}
