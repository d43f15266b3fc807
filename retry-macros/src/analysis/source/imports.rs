//! Flattens a `use` tree into a list of imports.

use super::lexer::Token::{self, Braces, Ident, Punct};
use super::lexer::tokenize;

pub(super) enum Import<'a> {
    Named { name: &'a str, path: Vec<String> },
    Glob(Vec<String>),
}

/// `a::{self, b as c, d::*}` → `a`, `c` for `a::b`, and the glob `a::d`
pub(super) fn flatten<'a>(prefix: &[&'a str], trees: &[Token<'a>], imports: &mut Vec<Import<'a>>) {
    for tree in trees.split(|token| matches!(token, Punct(","))) {
        let (tree, rename) = match tree {
            [tree @ .., Ident("as"), Ident(name)] => (tree, Some(*name)),
            tree => (tree, None),
        };
        let mut path = prefix.to_vec();
        path.extend(tree.iter().filter_map(Token::ident).filter(|&segment| prefix.is_empty() || segment != "self"));
        let owned = || path.iter().map(|&segment| segment.to_owned()).collect();
        match (tree.last(), rename.or(path.last().copied())) {
            (Some(Braces(inside)), _) => flatten(&path, &tokenize(inside), imports),
            (Some(Punct("*")), _) => imports.push(Import::Glob(owned())),
            (Some(_), Some(name)) => imports.push(Import::Named { name, path: owned() }),
            _ => {}
        }
    }
}
