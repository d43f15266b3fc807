//! `#[non_idempotent]`, on a function or on the named methods of a trait or an impl.
//!
//! ```text
//! async fn charge() { BODY }
//! async fn charge() where Caller: NotRetried { record_write("charge"); { BODY } }
//! ```

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::parse::Parser;
use syn::{Error, ImplItem, Item, Path, TraitItem};

use crate::body::{self, Body};
use crate::function::Function;
use crate::guard;

#[derive(Default)]
struct Options {
    transactional: bool,
    runtime: Option<Path>,
    methods: Vec<Ident>,
}

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    try_expand(options, item.clone()).unwrap_or_else(|error| {
        let error = error.into_compile_error();
        quote!(#error #item)
    })
}

fn try_expand(options: TokenStream, item: TokenStream) -> syn::Result<TokenStream> {
    let options = parse_options(options)?;
    let Ok(function) = syn::parse2::<Function>(item.clone()) else {
        return mark_methods(&options, syn::parse2(item)?);
    };
    if let Some(unknown) = options.methods.first() {
        let message =
            format!("unknown option `{unknown}`\nhelp: on a function, the options are `transactional` and `crate`");
        return Err(Error::new(unknown.span(), message));
    }
    Ok(mark_function(&options, function.clone())?.emit_with_doc_copy(&function))
}

fn parse_options(tokens: TokenStream) -> syn::Result<Options> {
    let mut options = Options::default();
    let parser = syn::meta::parser(|meta| {
        let name = meta.path.require_ident()?;
        let is_duplicate = if name == "crate" {
            options.runtime.replace(meta.value()?.call(Path::parse_mod_style)?).is_some()
        } else if name == "transactional" {
            std::mem::replace(&mut options.transactional, true)
        } else {
            let is_duplicate = options.methods.contains(name);
            options.methods.push(name.clone());
            is_duplicate
        };
        if is_duplicate { Err(meta.error(format!("`{name}` is specified twice\nhelp: remove one"))) } else { Ok(()) }
    });
    parser.parse2(tokens)?;
    Ok(options)
}

fn mark_function(options: &Options, mut function: Function) -> syn::Result<Function> {
    guard::reject_if_retried(&function.signature, guard::CONFLICTING_ATTRIBUTES_MESSAGE)?;
    let private = guard::private_module_path(options.runtime.as_ref());
    guard::mark_non_idempotent(&mut function.signature, &private, options.transactional);

    // A `const fn` does no I/O, and cannot call the runtime to record the write.
    if let (Some(block), None) = (&function.block, function.signature.constness) {
        let body = Body::find(block, function.is_async_trait());
        let record = if options.transactional { quote!(record_transactional_write) } else { quote!(record_write) };
        let (name, block) = (function.signature.ident.unraw().to_string(), body::label_block(&body.block));
        let statements = quote!(#private::#record(#name); #block);
        function.block = Some(body.replace(&statements));
    }
    Ok(function)
}

fn mark_methods(options: &Options, mut item: Item) -> syn::Result<TokenStream> {
    if options.methods.is_empty() || !matches!(item, Item::Trait(_) | Item::Impl(_)) {
        let message = "`#[non_idempotent]` must be applied to a function\nhelp: on a trait or an impl, name the methods: `#[non_idempotent(put, delete)]`";
        return Err(Error::new(proc_macro2::Span::call_site(), message));
    }
    for name in &options.methods {
        let mark_method = |method: &dyn ToTokens| {
            Ok::<_, Error>(mark_function(options, syn::parse2(method.to_token_stream())?)?.into_token_stream())
        };
        let mut found = false;
        match &mut item {
            Item::Trait(item) => {
                for member in &mut item.items {
                    if matches!(member, TraitItem::Fn(method) if method.sig.ident == *name) {
                        (*member, found) = (TraitItem::Verbatim(mark_method(member)?), true);
                    }
                }
            }
            Item::Impl(item) => {
                for member in &mut item.items {
                    if matches!(member, ImplItem::Fn(method) if method.sig.ident == *name) {
                        (*member, found) = (ImplItem::Verbatim(mark_method(member)?), true);
                    }
                }
            }
            _ => {}
        }
        if !found {
            let message = format!(
                "no method named `{name}` in this item\nhelp: list only its methods, `transactional` or `crate`"
            );
            return Err(Error::new(name.span(), message));
        }
    }
    Ok(item.into_token_stream())
}
