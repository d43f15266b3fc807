//! Parses a function signature from source text.

use super::lexer::Token::{self, Ident, Parens};
use super::lexer::{position_outside_generics, split_declarations, split_type, tokenize};

pub(crate) struct Signature<'a> {
    pub(crate) has_self: bool,
    /// The parameters other than `self`.
    pub(crate) parameters: Vec<Parameter<'a>>,
    pub(crate) output: Vec<Token<'a>>,
}

pub(crate) struct Parameter<'a> {
    pub(crate) pattern: Vec<Token<'a>>,
    pub(crate) ty: Vec<Token<'a>>,
}

impl<'a> Signature<'a> {
    pub(crate) fn parse(header: &'a str) -> Self {
        let header = tokenize(header);
        let list = position_outside_generics(&header, |token| matches!(token, Parens(_)));
        let (list, rest) =
            list.map_or((Vec::new(), &[][..]), |index| (tokenize(header[index].source()), &header[index + 1..]));
        let output = rest.iter().copied().take_while(|&token| token != Ident("where")).collect();
        let mut signature = Self { has_self: false, parameters: Vec::new(), output };
        for parameter in split_declarations(&list) {
            let (pattern, ty) = split_type(parameter);
            if pattern.last() == Some(&Ident("self")) {
                signature.has_self = true;
            } else {
                signature.parameters.push(Parameter { pattern: pattern.to_vec(), ty: ty.to_vec() });
            }
        }
        signature
    }
}
