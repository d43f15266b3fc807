//! Recognizes this crate's attributes on indexed items.

use super::lexer::Token::{self, Brackets, Ident, Parens, Punct};
use super::lexer::{contains_ident, tokenize};
use super::{ItemId, ScopeId, Workspace};

const ATTRIBUTES: &[&str] = &["retry_transient", "non_idempotent"];

pub(crate) enum Annotation<'a> {
    /// The item's own attribute checks it, so the search does not enter it.
    Opaque,
    /// `#[non_idempotent(transactional)]`, which is safe only on the caller's transaction.
    Transactional,
    /// `transaction(tx = parent)`, where the parameter `parent` may be the caller's transaction.
    Nested { tx: &'a str, parent: &'a str },
}

impl Workspace {
    /// Returns the attribute that applies to `item`, directly or through its impl.
    pub(crate) fn find_annotation(&self, item: ItemId) -> Option<Annotation<'_>> {
        let scope = self[item].scope;
        let mut impl_attributes = tokenize(self.impl_text(scope).0);
        impl_attributes.retain(|&token| contains_ident(&[token], &self[item].name));
        let mut attributes = tokenize(self.prefix(item)).into_iter().chain(impl_attributes);
        let attribute = attributes.find(|&token| self.is_retry_attribute(scope, token))?;
        if contains_ident(&[attribute], "transactional") {
            return Some(Annotation::Transactional);
        }
        // A pool is passed by shared reference, and a second commit of the other two kinds is harmless.
        let may_nest = ["mut ", "Transaction"].iter().any(|text| self.header(item).contains(text))
            && !["read_only", "idempotent"].iter().any(|option| contains_ident(&[attribute], option));
        Some(parse_nested(attribute).filter(|_| may_nest).unwrap_or(Annotation::Opaque))
    }

    fn is_retry_attribute(&self, scope: ScopeId, token: Token<'_>) -> bool {
        let Brackets(inside) = token else { return false };
        let inside = tokenize(inside);
        let imported = inside.first().and_then(Token::ident).map_or_default(|name| self.resolve(scope, &[name]));
        ATTRIBUTES.iter().any(|&attribute| {
            contains_ident(&inside, attribute) || imported.iter().any(|name| self.type_name(name) == attribute)
        })
    }
}

fn parse_nested(attribute: Token<'_>) -> Option<Annotation<'_>> {
    let options = tokenize(tokenize(attribute.group()?).last()?.group()?);
    let transaction = options.array_windows().find_map(|pair| match pair {
        [Ident("transaction"), Parens(inside)] => Some(tokenize(inside)),
        _ => None,
    })?;
    match transaction.split(|&token| token == Punct(",")).next()? {
        [Ident(tx), source @ .., Ident(parent)] if !source.contains(&Punct(".")) => {
            Some(Annotation::Nested { tx, parent })
        }
        _ => None,
    }
}
