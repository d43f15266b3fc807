//! Binds, reads and assigns variables and fields.

use std::ops::Range;

use super::Scanner;
use super::value::Value;
use crate::analysis::body::{Initializer, Origin, Part, embed_text};
use crate::analysis::source::lexer::Token::{self, Braces, Brackets, Ident, Parens, Punct};
use crate::analysis::source::lexer::{is_type_name, split_path, tokenize};

pub(super) struct Variable<'a> {
    pub(super) name: &'a str,
    pub(super) value: Value,
    /// The operations of the `let` statement that declares it.
    pub(super) initializer: Range<usize>,
}

impl<'a> Scanner<'a> {
    /// Declares the variables of `pattern`, which is matched against `value`.
    pub(super) fn bind(&mut self, pattern: &[Token<'a>], value: &Value) {
        for (index, &token) in pattern.iter().enumerate() {
            match (token, pattern.get(index + 1)) {
                (Ident("mut" | "ref" | "_"), _) | (Ident(_), Some(Punct("::"))) => {}
                (Ident(name), _) if !is_type_name(name) => {
                    self.body.variables.push(value.text.clone());
                    let text = Origin::Variable(self.body.variables.len() - 1).into_text();
                    let mut value = Value { text, ..value.clone() };
                    if pattern[..index].ends_with(&[Ident("mut")]) {
                        value.initializer = Initializer::Unknown;
                    }
                    self.variables.push(Variable { name, value, initializer: 0..0 });
                }
                (Braces(fields), _) => {
                    for field in tokenize(fields).split(|&token| token == Punct(",")) {
                        let (name, pattern) = match field {
                            [Ident(name), Punct(":"), pattern @ ..] => (name, pattern),
                            [.., Ident(name)] => (name, field),
                            _ => continue,
                        };
                        self.bind(pattern, &self.read_field(value, name));
                    }
                }
                (Parens(inside) | Brackets(inside), _) => {
                    // `Some(x)` and `State(x)` leave the inner type, which `value.types` includes.
                    let (elements, path) = (tokenize(inside), split_path(&pattern[..index]).1);
                    let is_wrapper = self.context.is_third_party_type(&path) && !elements.contains(&Punct(","));
                    let types = if is_wrapper { value.types.clone() } else { Vec::new() };
                    self.bind(&elements, &Value { types, ..value.clone() });
                }
                _ => {}
            }
        }
    }

    pub(super) fn find_variable(&mut self, name: &str) -> Option<&mut Variable<'a>> {
        self.variables.iter_mut().rfind(|variable| variable.name == name)
    }

    /// Records `target = value`, or with `is_append`, `target += value`.
    pub(super) fn assign(&mut self, target: &Value, value: &Value, is_append: bool) {
        match &target.text[..] {
            &[Part { origin: Origin::Variable(index), .. }] => {
                let text = &mut self.body.variables[index];
                let is_leading = !is_append || text.is_empty();
                text.extend(embed_text(&value.text, is_leading));
                let variable = self.variables.iter_mut().rfind(|variable| variable.value.text == target.text);
                if let Some(variable) = variable.filter(|_| !is_append) {
                    variable.value = Value { text: target.text.clone(), ..variable.value.clone().merge(value.clone()) };
                }
            }
            [Part { origin: Origin::Field(_, name), .. }, ..] => {
                self.body.fields.push((name.clone(), embed_text(&value.text, !is_append).collect()));
            }
            _ => {}
        }
    }

    pub(super) fn read_field(&self, owner: &Value, name: &str) -> Value {
        let mut value = Value::derive_from([owner]);
        if let Some((item, types)) = self.context.infer_field(&owner.types, name) {
            (value.text, value.types) = (Origin::Field(item, name.to_owned()).into_text(), types);
        }
        value.include_text(&owner.initializer.find_field_text(name));
        value
    }
}
