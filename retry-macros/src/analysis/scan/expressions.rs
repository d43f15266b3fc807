//! Parses statements and expressions. Each function consumes tokens from the front of `rest`.

use std::mem;

use super::value::Value;
use super::{Scanner, http};
use crate::analysis::body::{Action, Initializer, Origin, Parameters, Usage};
use crate::analysis::effect::Unseen;
use crate::analysis::source::lexer::Token::{self, Braces, Brackets, Ident, Literal, Parens, Punct, Str};
use crate::analysis::source::lexer::{is_type_name, position_outside_generics, split_declarations, split_type};
use crate::analysis::source::lexer::{tokenize_expression, unquote};

/// The maximum nesting depth of expressions. Deeper code is unseen.
const MAX_DEPTH: usize = 100;

pub(super) type Cursor<'t, 'a> = &'t [Token<'a>];

/// Where an expression is. In a condition, a `{` starts the block and not a struct literal.
#[derive(Clone, Copy, PartialEq)]
enum Position {
    Condition,
    Other,
}

impl<'a> Scanner<'a> {
    pub(super) fn scan_block(&mut self, source: &'a str) -> Value {
        let tokens = tokenize_expression(source);
        // A savepoint that is closed on the way out of the function or the loop stays open after the block.
        let exits = tokens.iter().any(|token| matches!(token, Ident("return" | "break" | "continue")));
        let is_open = |index: &usize| exits && self.variables[*index].value.is_open_transaction;
        let open_transactions: Vec<_> = (0..self.variables.len()).filter(is_open).collect();
        let (variable_count, was_in_let) = (self.variables.len(), mem::take(&mut self.is_in_let));

        let value = self.scan_sequence(&tokens).pop().filter(|_| tokens.last() != Some(&Punct(";")));

        self.variables.truncate(variable_count);
        self.is_in_let = was_in_let;
        open_transactions.into_iter().for_each(|index| self.variables[index].value.is_open_transaction = true);
        value.unwrap_or_default()
    }

    /// Scans statements, or expressions that are separated by commas.
    pub(super) fn scan_sequence(&mut self, mut rest: Cursor<'_, 'a>) -> Vec<Value> {
        let mut values = Vec::new();
        while !rest.is_empty() {
            values.extend(self.scan_element(&mut rest));
        }
        values
    }

    /// Consumes at least one token. Returns `None` for a separator.
    pub(super) fn scan_element(&mut self, rest: &mut Cursor<'_, 'a>) -> Option<Value> {
        let length = rest.len();
        let value = self.scan_expression(rest, Position::Other);
        if rest.len() < length {
            return Some(value);
        }
        rest.split_off_first();
        None
    }

    fn scan_expression(&mut self, rest: &mut Cursor<'_, 'a>, position: Position) -> Value {
        if self.depth == MAX_DEPTH {
            mem::take(rest).first().inspect(|token| self.push_unseen(token.source(), Unseen::Unresolved));
            return Value::unknown();
        }
        self.depth += 1;
        let mut value = self.scan_operand(rest, position);
        loop {
            match **rest {
                [Punct("="), ..] | [Punct("+"), Punct("="), ..] => {
                    let is_append = rest[0] == Punct("+");
                    *rest = &rest[1 + usize::from(is_append)..];
                    let assigned = self.scan_expression(rest, position);
                    self.assign(&value, &assigned, is_append);
                    value = Value::default();
                }
                [Punct("+"), ref after @ ..] => {
                    *rest = after;
                    value.append(&self.scan_operand(rest, position));
                }
                [Ident("as"), ref after @ ..] => {
                    *rest = after;
                    let ty =
                        take_until(rest, |token| !matches!(token, Ident(_) | Literal(_) | Punct("::" | "<" | "&")));
                    value.types = self.context.resolve_type(ty);
                }
                [Punct("," | ";" | ":" | "=>" | "#" | "$"), ..] => break,
                [Punct(operator), ref after @ ..] => {
                    // The lexer splits operators such as `||` and `<=`.
                    let suffix = after.iter().take_while(|token| matches!(token, Punct("|" | "<" | ">" | "=")));
                    *rest = &after[suffix.count()..];
                    if let ("==" | "!=", [Str(_), after @ ..]) = (operator, *rest) {
                        *rest = after;
                    } else if position == Position::Other || !matches!(rest, [Braces(_), ..]) {
                        self.scan_operand(rest, position);
                    }
                    value = Value::unknown();
                }
                _ => break,
            }
        }
        self.depth -= 1;
        value
    }

    /// Scans an expression without binary operators.
    fn scan_operand(&mut self, rest: &mut Cursor<'_, 'a>, position: Position) -> Value {
        let mut is_borrowed = false;
        while let [Punct("#"), Brackets(_), after @ ..]
        | [Literal(_), Punct(":"), after @ ..]
        | [Punct("&" | "*" | "!" | "-" | "::" | "$" | "%" | "?"), after @ ..]
        | [Ident("mut" | "move" | "async" | "unsafe" | "pub" | "loop"), after @ ..] = *rest
        {
            (*rest, is_borrowed) = (after, true);
        }
        let [first, after @ ..] = *rest else { return Value::default() };
        let start = mem::replace(rest, after);
        let value = match (*first, after) {
            (Ident("let"), _) => return self.scan_let(rest, position),
            // The index has the items of a body, so they are scanned when they are used.
            (Ident("use" | "type"), [Ident(_) | Punct("::") | Braces(_), ..])
            | (Ident("const" | "static"), [Ident(_), Punct(":"), ..]) => {
                take_until(rest, |token| token == Punct(";"));
                return Value::default();
            }
            // The body of a function that a macro generates is scanned as the next statement.
            (Ident("fn"), [Punct("$"), ..]) => {
                take_until(rest, |token| matches!(token, Punct(";") | Braces(_)));
                return Value::default();
            }
            (Ident("fn" | "struct" | "enum" | "impl" | "trait" | "mod" | "macro_rules"), _) => {
                take_until(rest, |token| matches!(token, Punct(";") | Braces(_)));
                rest.split_off_first();
                return Value::default();
            }
            (Ident("return" | "break" | "continue"), _) => {
                // A `break` value is not traced: the loop then has no text, which is unknown.
                let value = self.scan_expression(rest, position);
                self.body.result.extend(value.text.into_iter().filter(|_| *first == Ident("return")));
                return Value::default();
            }
            (Punct("|"), _) => return self.scan_closure(rest, position),
            (Ident("if" | "while" | "for"), _) => {
                *rest = start;
                self.scan_branches(rest)
            }
            (Ident("match"), _) => self.scan_match(rest),
            (Braces(inside), _) => self.scan_block(inside),
            (Parens(inside) | Brackets(inside), _) => {
                let elements = self.scan_sequence(&tokenize_expression(inside));
                let is_single = elements.len() == 1 && matches!(first, Parens(_));
                let value = elements.into_iter().reduce(Value::merge).unwrap_or_default();
                let value = if is_single { value } else { Value { types: Vec::new(), ..value } };
                return self.scan_postfix(value, rest);
            }
            (Str(_), [Punct("==" | "!="), ..]) | (Literal(_), _) => Value::unknown(),
            (Str(literal), _) => self.scan_string(literal, &unquote(literal)),
            (Ident(_) | Punct("<"), _) => {
                *rest = start;
                let value = self.scan_path(rest, position, is_borrowed);
                return self.scan_postfix(value, rest);
            }
            (Punct(_), _) => {
                *rest = start;
                return Value::default();
            }
        };
        // After a block, a `(` or a `[` starts the next statement.
        if matches!(rest, [Punct("." | "?"), ..]) { self.scan_postfix(value, rest) } else { value }
    }

    fn scan_postfix(&mut self, mut value: Value, rest: &mut Cursor<'_, 'a>) -> Value {
        loop {
            (value, *rest) = match **rest {
                [Punct("?"), ref after @ ..] | [Punct("."), Ident("await"), ref after @ ..] => (value, after),
                [Punct("."), Ident(name), Parens(arguments), ref after @ ..]
                | [Punct("."), Punct("$"), Ident(name), Parens(arguments), ref after @ ..] => {
                    (self.scan_method_call(value, name, arguments, after), after)
                }
                [Punct("."), Ident(name) | Literal(name), ref after @ ..] => (self.read_field(&value, name), after),
                [Parens(arguments), ref after @ ..] => (self.scan_callback(&value, arguments, arguments), after),
                [Brackets(index), ref after @ ..] => {
                    self.scan_block(index);
                    (Value { types: Vec::new(), ..value }, after)
                }
                _ => return value,
            };
        }
    }

    /// Scans an expression that starts with a path: a variable, an item, a call, a macro or a struct literal.
    fn scan_path(&mut self, rest: &mut Cursor<'_, 'a>, position: Position, is_borrowed: bool) -> Value {
        let mut path = Vec::new();
        // `<T as Trait>::f` → `T::f`
        if let [Punct("<"), after @ ..] = *rest {
            *rest = after;
            path.extend(take_until(rest, |token| token == Punct(">")).iter().find_map(Token::ident));
            *rest = rest.get(2..).unwrap_or_default();
        }
        while let [Ident(segment), after @ ..] = *rest {
            path.push(*segment);
            *rest = after;
            let ([Punct("::"), Punct("$"), after @ ..] | [Punct("::"), after @ ..]) = after else { break };
            *rest = after;
        }
        let Some(&name) = path.last() else { return Value::unknown() };

        let value;
        (value, *rest) = match **rest {
            [Punct("!"), Parens(inside) | Brackets(inside) | Braces(inside), ref after @ ..] => {
                (self.scan_macro_call(&path, inside), after)
            }
            [Parens(arguments), ref after @ ..] => (self.scan_function_call(&path, arguments, after), after),
            [Braces(fields), ref after @ ..] if position == Position::Other && is_type_name(name) => {
                (self.scan_struct_literal(&path, fields), after)
            }
            // A key in a macro's arguments.
            [Punct(":"), ..] => return Value::unknown(),
            _ => {
                let is_moved = match **rest {
                    [Punct("."), method, ..] => matches!(method, Ident("commit" | "rollback")),
                    _ => !is_borrowed,
                };
                return self.read_path(name, &path, is_moved);
            }
        };
        value
    }

    /// Evaluates a variable, a constant, a unit struct or a function that is not called here.
    pub(super) fn read_path(&mut self, token: &str, path: &[&str], is_moved: bool) -> Value {
        if let [name] = path
            && let Some(variable) = self.find_variable(name)
        {
            let is_open_transaction = is_moved && mem::take(&mut variable.value.is_open_transaction);
            return Value { is_open_transaction, ..variable.value.clone() };
        }
        let callees = self.context.resolve_values(path);
        let Some(&first) = callees.first() else {
            return match path {
                ["None"] => Value::default(),
                [.., "Method", name] if let Some(method) = http::find_write_method(name) => {
                    Value::from_origin(Origin::HttpWrite(method, self.locate(token)))
                }
                [.., name] if is_type_name(name) => {
                    Value { types: self.context.resolve_type_path(path), is_visible_function: true, ..Value::unknown() }
                }
                // A variable that a macro declares may be anything.
                [_] => Value { parameters: Parameters::ALL, ..Value::unknown() },
                _ => Value { is_visible_function: true, ..Value::unknown() },
            };
        };
        let types = self.context.infer_constant(first);
        if self.is_in_message && !types.is_empty() {
            return Value { types, ..Value::unknown() };
        }
        // The caller of a function that is passed by name supplies its arguments.
        let arguments = vec![self.closure_input.to_argument()];
        let origin = self.push(token, Action::Call { callees, arguments, is_ambiguous: false });
        Value { types, is_visible_function: true, ..Value::from_origin(origin) }
    }

    /// Evaluates a string, whose source text is `token`.
    pub(super) fn scan_string(&mut self, token: &str, string: &str) -> Value {
        if string.trim_ascii().is_empty() {
            return Value::default();
        }
        let value = Value::from_origin(Origin::Literal(string.into(), self.locate(token)));
        self.push_mention(token, &value);
        value
    }

    /// Records that the body contains `value`, so that a write is found even if its path to the driver is not.
    pub(super) fn push_mention(&mut self, token: &str, value: &Value) {
        if !self.is_in_message {
            self.push(token, Action::Use(value.to_argument(), Usage::Mention, None));
        }
    }

    fn scan_struct_literal(&mut self, path: &[&str], fields: &'a str) -> Value {
        let (tokens, mut values, mut texts) = (tokenize_expression(fields), Vec::new(), Vec::new());
        let mut rest = tokens.as_slice();
        while let Some(first) = rest.first() {
            if let [_, Punct(":"), after @ ..] = rest {
                rest = after;
            }
            if let Some(value) = self.scan_element(&mut rest) {
                texts.push((first.source().to_owned(), value.text.clone()));
                values.push(value);
            }
        }
        self.body.fields.extend_from_slice(&texts);
        let types = self.context.resolve_type_path(path);
        Value { types, initializer: Initializer::Literal(texts), ..Value::derive_from(&values) }
    }

    fn scan_let(&mut self, rest: &mut Cursor<'_, 'a>, position: Position) -> Value {
        let (pattern, ty) = split_type(take_until(rest, |token| matches!(token, Punct("=" | ";"))));
        let (first_operation, mut value) = (self.body.operations.len(), Value::default());
        if let [Punct("="), after @ ..] = *rest {
            *rest = after;
            let was_in_let = mem::replace(&mut self.is_in_let, pattern != [Ident("_")]);
            value = match position {
                // An `&&` after the operand continues the condition.
                Position::Condition => self.scan_operand(rest, position),
                Position::Other => self.scan_expression(rest, position),
            };
            self.is_in_let = was_in_let;
        }
        if let [Ident("else"), Braces(block), after @ ..] = *rest {
            *rest = after;
            self.scan_block(block);
        }
        let variable_count = self.variables.len();
        self.bind_with_type(pattern, ty, value);
        for variable in &mut self.variables[variable_count..] {
            variable.initializer = first_operation..self.body.operations.len();
        }
        Value::default()
    }

    fn bind_with_type(&mut self, pattern: &[Token<'a>], ty: &[Token<'a>], mut value: Value) {
        if !ty.is_empty() {
            value.types = self.context.resolve_type(ty);
        }
        self.bind(pattern, &value);
    }

    fn scan_closure(&mut self, rest: &mut Cursor<'_, 'a>, position: Position) -> Value {
        let variable_count = self.variables.len();
        for parameter in split_declarations(take_until(rest, |token| token == Punct("|"))) {
            let (pattern, ty) = split_type(parameter);
            self.bind_with_type(pattern, ty, self.closure_input.clone());
        }
        rest.split_off_first();
        if let [Punct("->"), ..] = rest {
            take_until(rest, |token| matches!(token, Braces(_)));
        }
        let text = self.scan_expression(rest, position).text;
        self.variables.truncate(variable_count);
        Value { text, is_visible_function: true, ..Value::default() }
    }

    /// Scans a `while`, a `for`, or an `if` with its `else` branches.
    fn scan_branches(&mut self, rest: &mut Cursor<'_, 'a>) -> Value {
        let (variable_count, mut value) = (self.variables.len(), Value::default());
        loop {
            match **rest {
                [Ident("for"), ref after @ ..] => {
                    *rest = after;
                    let pattern = take_until(rest, |token| token == Ident("in"));
                    rest.split_off_first();
                    let collection = self.scan_expression(rest, Position::Condition);
                    self.bind(pattern, &Value { types: Vec::new(), ..collection });
                }
                [Ident("if" | "while"), ref after @ ..] => {
                    *rest = after;
                    self.scan_expression(rest, Position::Condition);
                }
                _ => {}
            }
            if let [Braces(block), after @ ..] = *rest {
                *rest = after;
                value = value.merge(self.scan_block(block));
            }
            self.variables.truncate(variable_count);
            let [Ident("else"), after @ ..] = *rest else { return value };
            *rest = after;
        }
    }

    fn scan_match(&mut self, rest: &mut Cursor<'_, 'a>) -> Value {
        let scrutinee = self.scan_expression(rest, Position::Condition);
        let [Braces(arms), after @ ..] = *rest else { return Value::unknown() };
        *rest = after;
        let (arms, variable_count, mut value) = (tokenize_expression(arms), self.variables.len(), Value::default());
        let mut arms = arms.as_slice();
        while !arms.is_empty() {
            self.bind(take_until(&mut arms, |token| matches!(token, Ident("if") | Punct("=>"))), &scrutinee);
            if arms.split_off_first() == Some(&Ident("if")) {
                self.scan_expression(&mut arms, Position::Other);
                arms.split_off_first();
            }
            value = value.merge(match arms {
                // Without a comma, the next pattern could be taken for an operator and its operand.
                [Braces(block), after @ ..] if !matches!(after, [Punct("." | "?"), ..]) => {
                    arms = after;
                    self.scan_block(block)
                }
                _ => self.scan_expression(&mut arms, Position::Other),
            });
            arms = arms.strip_prefix(&[Punct(",")]).unwrap_or(arms);
            self.variables.truncate(variable_count);
        }
        value
    }
}

/// Consumes and returns the tokens before the first one outside `<…>` that satisfies `is_end`.
fn take_until<'t, 'a>(rest: &mut Cursor<'t, 'a>, is_end: impl Fn(Token<'_>) -> bool) -> Cursor<'t, 'a> {
    // An unmatched `<` is a comparison, and must not hide the tokens after it.
    let end = position_outside_generics(rest, &is_end).or_else(|| rest.iter().position(|&token| is_end(token)));
    let taken;
    (taken, *rest) = rest.split_at(end.unwrap_or(rest.len()));
    taken
}
