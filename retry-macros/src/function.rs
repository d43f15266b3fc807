//! A function or a method, with or without a body.

use proc_macro2::{Group, TokenStream};
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream};
use syn::{Attribute, Signature, Token, Visibility, token};

#[derive(Clone)]
pub(crate) struct Function {
    attributes: Vec<Attribute>,
    visibility: Visibility,
    pub(crate) signature: Signature,
    /// `None` for a declaration in a trait.
    pub(crate) block: Option<Group>,
}

impl Parse for Function {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        let attributes = input.call(Attribute::parse_outer)?;
        let visibility = input.parse()?;
        let signature = input.parse()?;
        // A `$body:block` fragment has invisible delimiters, which `peek` ignores.
        let block = if input.peek(token::Brace) {
            Some(input.step(|cursor| {
                let (content, span, rest) =
                    cursor.group(proc_macro2::Delimiter::Brace).ok_or_else(|| cursor.error("expected a body"))?;
                let mut block = Group::new(proc_macro2::Delimiter::Brace, content.token_stream());
                block.set_span(span.join());
                Ok((block, rest))
            })?)
        } else {
            input.parse::<Token![;]>()?;
            None
        };
        Ok(Self { attributes, visibility, signature, block })
    }
}

impl Function {
    /// Whether `#[async_trait]` has already expanded this function.
    pub(crate) fn is_async_trait(&self) -> bool {
        self.signature.generics.lifetimes().any(|parameter| parameter.lifetime.ident == "async_trait")
    }

    pub(crate) fn is_blocking(&self) -> bool {
        self.signature.asyncness.is_none() && !self.is_async_trait()
    }

    /// Emits `self` for the compiler and `original` for rustdoc, which hides the generated where-clauses.
    pub(crate) fn emit_with_doc_copy(&self, original: &Self) -> TokenStream {
        quote! {
            #[cfg(doc)] #original
            #[cfg(not(doc))] #self
        }
    }
}

impl ToTokens for Function {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let Self { attributes, visibility, signature, block } = self;
        let end = block.as_ref().map_or_else(|| quote!(;), ToTokens::to_token_stream);
        tokens.extend(quote!(#(#attributes)* #visibility #signature #end));
    }
}
