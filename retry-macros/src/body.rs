//! Finds the user's block inside the wrappers that `#[async_trait]` and `#[instrument]` generate.
//!
//! ```text
//! Box::pin(async move { let __self = self; let __ret: T = { USER }; __ret })
//! async move { if false { let __tracing_attr_fake_return … } { USER } }
//! ```

use std::mem;

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::{quote, quote_spanned};
use syn::parse::{ParseStream, Parser};
use syn::{Attribute, Block, Stmt};

use crate::tokens::{is_ident, is_punct, to_vec, with_stream};

pub(crate) struct Body {
    /// The user's block, without its inner attributes.
    pub(crate) block: Group,
    inner_attributes: Vec<Attribute>,
    /// The statements in which `#[async_trait]` rebinds the arguments.
    pub(crate) prelude: Vec<Stmt>,
    /// The groups around the block, innermost first.
    frames: Vec<Frame>,
}

struct Frame {
    group: Group,
    before: TokenStream,
    after: TokenStream,
}

impl Body {
    pub(crate) fn find(outermost: &Group, is_async_trait: bool) -> Self {
        let locate = if is_async_trait { locate_async_trait_block } else { locate_instrument_block };
        let mut frames = Vec::new();
        let block = find_block(outermost, locate, &mut frames).unwrap_or_else(|| outermost.clone());

        let mut prelude = Vec::new();
        if let Some(frame) = frames.first_mut().filter(|_| is_async_trait) {
            let mut before = to_vec(&frame.before);
            let ret_binding = before.split_off(find_ret_binding(&before).unwrap_or(0));
            if let Ok(statements) = Block::parse_within.parse2(before.into_iter().collect()) {
                (prelude, frame.before) = (statements, ret_binding.into_iter().collect());
            }
        }

        let split = |input: ParseStream<'_>| Ok((input.call(Attribute::parse_inner)?, input.parse()?));
        let (inner_attributes, statements) =
            split.parse2(block.stream()).unwrap_or_else(|_| (Vec::new(), block.stream()));
        // Rebuilding a group loses the separate spans of its two braces, which diagnostics point at.
        let block = if inner_attributes.is_empty() { block } else { with_stream(&block, statements) };
        Self { block, inner_attributes, prelude, frames }
    }

    /// Rebuilds the function's outermost block, with `statements` replacing the user's statements.
    pub(crate) fn replace(self, statements: &TokenStream) -> Group {
        let Self { block, inner_attributes, mut prelude, frames } = self;
        let innermost = with_stream(&block, quote!(#(#inner_attributes)* #statements));
        frames.into_iter().fold(innermost, |inner, Frame { group, before, after }| {
            let prelude = mem::take(&mut prelude);
            with_stream(&group, quote!(#(#prelude)* #before #inner #after))
        })
    }
}

/// Labels `block` for use as a tail expression. Without the label, a one-line body triggers `unused_braces`.
pub(crate) fn label_block(block: &Group) -> TokenStream {
    quote_spanned!(block.span()=> '_body: #block)
}

/// Searches `group` depth-first for the block whose index `locate` returns, and pushes its enclosing groups to `frames`.
fn find_block(group: &Group, locate: fn(&[TokenTree]) -> Option<usize>, frames: &mut Vec<Frame>) -> Option<Group> {
    let tokens = to_vec(group.stream());
    let (index, block) = match locate(&tokens).map(|index| (index, tokens.get(index))) {
        Some((index, Some(TokenTree::Group(block)))) if block.delimiter() == Delimiter::Brace => (index, block.clone()),
        _ => tokens.iter().enumerate().find_map(|(index, token)| match token {
            TokenTree::Group(inner) => Some((index, find_block(inner, locate, frames)?)),
            _ => None,
        })?,
    };
    let (before, after) = (tokens[..index].iter().cloned().collect(), tokens[index + 1..].iter().cloned().collect());
    frames.push(Frame { group: group.clone(), before, after });
    Some(block)
}

fn find_ret_binding(tokens: &[TokenTree]) -> Option<usize> {
    tokens.array_windows().position(|[keyword, name]| is_ident(Some(keyword), "let") && is_ident(Some(name), "__ret"))
}

fn locate_async_trait_block(tokens: &[TokenTree]) -> Option<usize> {
    (find_ret_binding(tokens)?..tokens.len()).find(|&index| is_punct(tokens.get(index + 1), ';'))
}

fn locate_instrument_block(tokens: &[TokenTree]) -> Option<usize> {
    tokens
        .array_windows()
        .position(|pair| match pair {
            [condition, TokenTree::Group(block)] => {
                is_ident(Some(condition), "false")
                    && is_ident(block.stream().into_iter().nth(1).as_ref(), "__tracing_attr_fake_return")
            }
            _ => false,
        })
        .map(|index| index + 2)
}
