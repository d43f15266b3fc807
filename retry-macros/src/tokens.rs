//! Helpers for raw token streams. Bodies are never parsed, so that editor completion works in incomplete code.

use proc_macro2::{Group, Ident, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::{ParseStream, Parser};
use syn::{Lit, LitStr, Token, Type, TypeImplTrait};

pub(crate) fn is_ident(token: Option<&TokenTree>, name: &str) -> bool {
    matches!(token, Some(TokenTree::Ident(ident)) if ident == name)
}

pub(crate) fn is_punct(token: Option<&TokenTree>, symbol: char) -> bool {
    matches!(token, Some(TokenTree::Punct(punct)) if punct.as_char() == symbol)
}

pub(crate) fn parse_string_literal(token: &TokenTree) -> Option<LitStr> {
    match token {
        TokenTree::Literal(literal) if let Lit::Str(literal) = Lit::new(literal.clone()) => Some(literal),
        _ => None,
    }
}

/// Returns the name of the function or macro whose argument list follows `before`.
pub(crate) fn find_callee(before: &[TokenTree]) -> Option<&TokenTree> {
    before.iter().nth_back(usize::from(is_punct(before.last(), '!')))
}

pub(crate) fn to_vec(tokens: impl ToTokens) -> Vec<TokenTree> {
    tokens.into_token_stream().into_iter().collect()
}

/// Returns a group with the delimiter and span of `group` and the contents `stream`.
pub(crate) fn with_stream(group: &Group, stream: TokenStream) -> Group {
    let mut rebuilt = Group::new(group.delimiter(), stream);
    rebuilt.set_span(group.span());
    rebuilt
}

/// Whether the identifier `name` occurs in `tokens`, at any depth.
pub(crate) fn contains_ident(tokens: impl ToTokens, name: &str) -> bool {
    tokens.into_token_stream().into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == name,
        TokenTree::Group(group) => contains_ident(group.stream(), name),
        _ => false,
    })
}

/// `self.pool` → `__self.pool`, but not in `self::path`, in a `use`, or in a nested function.
pub(crate) fn rename_self(stream: TokenStream) -> TokenStream {
    let tokens = to_vec(stream);
    let (mut in_use, mut in_function) = (false, false);
    let mut renamed = TokenStream::new();
    for (index, token) in tokens.iter().enumerate() {
        let is_path = is_punct(tokens.get(index + 1), ':') && is_punct(tokens.get(index + 2), ':');
        renamed.extend([match token {
            _ if in_use || in_function => token.clone(),
            TokenTree::Ident(ident) if ident == "self" && !is_path => Ident::new("__self", ident.span()).into(),
            TokenTree::Group(group) => with_stream(group, rename_self(group.stream())).into(),
            _ => token.clone(),
        }]);
        match token {
            TokenTree::Ident(ident) if ident == "use" => in_use = true,
            TokenTree::Ident(ident) if ident == "fn" => {
                in_function |= matches!(tokens.get(index + 1), Some(TokenTree::Ident(_)))
            }
            TokenTree::Group(group) if group.delimiter() == proc_macro2::Delimiter::Brace => in_function = false,
            _ if is_punct(Some(token), ';') => (in_use, in_function) = (false, false),
            _ => {}
        }
    }
    renamed
}

/// `Result<impl Display, E>` → `Result<_, E>`
pub(crate) fn infer_impl_traits(ty: &Type) -> TokenStream {
    fn erase_impl_traits(input: ParseStream<'_>) -> syn::Result<TokenStream> {
        let mut erased = TokenStream::new();
        while !input.is_empty() {
            if input.peek(Token![impl]) {
                input.parse::<TypeImplTrait>()?;
                erased.extend(quote!(_));
            } else {
                erased.extend([match input.parse()? {
                    TokenTree::Group(group) => with_stream(&group, erase_impl_traits.parse2(group.stream())?).into(),
                    token => token,
                }]);
            }
        }
        Ok(erased)
    }
    erase_impl_traits.parse2(ty.to_token_stream()).unwrap_or_else(|_| ty.to_token_stream())
}

/// Strips parentheses from `ty`, and the invisible delimiters of a `macro_rules!` fragment.
pub(crate) fn strip_parentheses(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => strip_parentheses(&group.elem),
        Type::Paren(paren) => strip_parentheses(&paren.elem),
        ty => ty,
    }
}

/// Whether `ty` is a number, a `bool` or a `char`.
pub(crate) fn is_primitive(ty: &Type) -> bool {
    const NAMES: &[&str] = &[
        "bool", "char", "f32", "f64", "i8", "i16", "i32", "i64", "i128", "isize", "u8", "u16", "u32", "u64", "u128",
        "usize",
    ];
    matches!(strip_parentheses(ty), Type::Path(ty) if NAMES.iter().any(|name| ty.path.is_ident(name)))
}
