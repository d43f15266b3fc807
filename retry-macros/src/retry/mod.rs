//! `#[retry_transient]`: parse the options, validate the function, expand it.

mod arguments;
mod expand;
mod function_text;
mod options;
mod pool_use;
mod source_kind;
mod validate;
mod write_check;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::Error;

use self::options::Options;
use crate::body::Body;
use crate::function::Function;
use crate::tokens::{contains_ident, with_stream};

pub(crate) fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let Ok(function) = syn::parse2::<Function>(item.clone()) else {
        let message =
            "`#[retry_transient]` applies only to functions\nhelp: move it to a function that returns a `Result`";
        let error = Error::new(proc_macro2::Span::call_site(), message).into_compile_error();
        return quote!(#error #item);
    };
    match try_expand(options.clone(), &function) {
        Ok(retried) => retried.emit_with_doc_copy(&function),
        // The function is still emitted, so that its callers raise no second error.
        Err(error) => {
            let error = error.into_compile_error();
            let function = if contains_ident(options, "transaction") { stub_body(function) } else { item };
            quote!(#error #function)
        }
    }
}

fn try_expand(options: TokenStream, function: &Function) -> syn::Result<Function> {
    let options = Options::parse(options)?;
    let block = validate::check(&options, function)?;
    let body = Body::find(block, function.is_async_trait());
    if let Some(transaction) = &options.transaction {
        pool_use::check(transaction, function, &body.block)?;
    }
    write_check::check(&options, &function.signature, &body.block)?;
    Ok(expand::expand_function(&options, function.clone(), body))
}

/// Replaces the body with `unreachable!()`. A `transaction` body uses a variable that only a successful
/// expansion declares, so emitting it would cause a second error.
fn stub_body(mut function: Function) -> TokenStream {
    function.block = function.block.map(|block| with_stream(&block, quote!(::core::unreachable!())));
    let function = function.into_token_stream();
    quote!(#[allow(unused)] #function)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pretty-prints the expansion, without the `#[cfg(doc)]` copy of the function.
    fn format_expansion(options: TokenStream, item: TokenStream) -> String {
        let retried = try_expand(options, &syn::parse2(item).unwrap()).unwrap();
        prettyplease::unparse(&syn::parse_quote!(#retried)).replace("::retry_runtime::__private::", "")
    }

    #[test]
    fn borrowed_arguments_expand_to_an_inline_block() {
        let item = quote!(
            async fn user(&self, id: i64) -> Result<User> {
                self.load(id).await
            }
        );
        snapbox::assert_data_eq!(
            format_expansion(quote!(max = 5, classify = io), item),
            snapbox::file!["snapshots/borrowed.txt"]
        );
    }

    #[test]
    fn transaction_with_owned_arguments_expands_to_closure() {
        let options = quote!(classify = io, transaction(tx = self.pool, read_only));
        let item = quote!(
            async fn tag(&mut self, mut tags: Vec<Tag>) -> Result<()> {
                self.load(&mut tx, &mut tags).await
            }
        );
        snapbox::assert_data_eq!(format_expansion(options, item), snapbox::file!["snapshots/owned.txt"]);
    }
}
