//! Evaluates macro calls, and the rules of `macro_rules!`.

use std::path::PathBuf;

use super::calls::MESSAGE_CALLEES;
use super::value::Value;
use super::{Scanner, drivers};
use crate::analysis::body::{Body, Origin, Usage, embed_text};
use crate::analysis::effect::Unseen;
use crate::analysis::source::lexer::Token::{self, Ident, Parens, Punct, Str};
use crate::analysis::source::lexer::{tokenize, unquote};

impl<'a> Scanner<'a> {
    /// Scans each rule as a function whose parameters are its metavariables, in order.
    pub(super) fn scan_rules(mut self, rules: &'a str) -> Body {
        for rule in tokenize(rules).split(|&token| token == Punct(";")) {
            let [matcher, _, transcriber] = rule else { continue };
            self.variables.clear();
            self.bind_metavariables(matcher.source());
            let result = self.scan_block(transcriber.source());
            self.body.result.extend(result.text);
        }
        self.body
    }

    fn bind_metavariables(&mut self, matcher: &'a str) {
        for pair in tokenize(matcher).array_windows() {
            match *pair {
                [Punct("$"), name @ Ident(_)] => {
                    // The caller scans the tokens that it passes, so calling them hides nothing.
                    let value = Value::from_parameter(self.variables.len(), Vec::new());
                    self.bind(&[name], &Value { is_visible_function: true, ..value });
                }
                [_, group] if let Some(inside) = group.group() => self.bind_metavariables(inside),
                _ => {}
            }
        }
    }

    pub(super) fn scan_macro_call(&mut self, path: &[&'a str], inside: &'a str) -> Value {
        let name = path[path.len() - 1];
        if matches!(name, "cfg" | "stringify") {
            return Value::unknown();
        }
        let (variable_count, was_in_message) = (self.variables.len(), self.is_in_message);
        self.is_in_message |= MESSAGE_CALLEES.contains(&name);
        let mut arguments = self.scan_arguments(None, inside, 0);
        self.variables.truncate(variable_count);
        self.is_in_message = was_in_message;

        let callees = self.context.resolve_macros(path);
        if !callees.is_empty() {
            return self.push_call(name, callees, &arguments, false);
        }
        let tokens = tokenize(inside);
        match (name, &mut arguments[..]) {
            ("include_str", _) => {
                let file = self.context.source.file_of(self.context.scope);
                let directory = file.map_or_default(|file| file.path.with_file_name(""));
                let value = Value::from_origin(Origin::File(directory.join(self.concatenate(&tokens))));
                self.push_mention(name, &value);
                value
            }
            (name, _) if name.starts_with("query_file") => {
                let path = tokens.iter().find(|token| matches!(token, Str(_)));
                let path = self.find_package_directory().join(path.map_or_default(|path| unquote(path.source())));
                self.build_query(name, &Value::from_origin(Origin::File(path)), Usage::Statement)
            }
            ("query" | "query_scalar" | "query_unchecked" | "query_scalar_unchecked", [sql, ..])
            | ("query_as" | "query_as_unchecked", [_, sql, ..])
            | ("raw_sql", [_, sql]) => self.build_query(name, sql, Usage::Statement),
            ("concat" | "concatcp", _) => {
                // The literals are checked as one string, because a keyword may be split from its operands.
                let first_literal = tokens.iter().find(|token| matches!(token, Str(_)));
                let token = first_literal.map_or(name, |literal| literal.source());
                let string = self.concatenate(&tokens);
                let mut value = if string.starts_with("{}") { arguments[0].clone() } else { Value::default() };
                value.append(&self.scan_string(token, &string));
                let parts = arguments.iter().zip(tokens.split(|&token| token == Punct(",")));
                parts.filter(|(_, part)| !matches!(part, [Str(_)])).for_each(|(part, _)| value.append(part));
                value
            }
            ("format" | "format_args" | "formatcp" | "formatdoc", _) => self.scan_format(&tokens, &arguments),
            ("write" | "writeln", [target, rest @ ..]) => {
                let template = tokens.iter().position(|&token| token == Punct(",")).map_or(0, |comma| comma + 1);
                let text = self.scan_format(&tokens[template..], rest);
                self.assign(target, &text, true);
                Value::unknown()
            }
            ("indoc" | "dbg" | "pin", [value]) => value.clone(),
            ("vec", _) => Value { types: Vec::new(), ..arguments.into_iter().fold(Value::default(), Value::merge) },
            ("bail" | "panic" | "todo" | "unimplemented" | "unreachable", _) => Value::default(),
            ("include", _) => {
                self.push_unseen(name, Unseen::Unresolved);
                Value::unknown()
            }
            ("join" | "try_join" | "select" | "matches", _) => Value::unknown(),
            _ => {
                let passes_connection = arguments.iter().any(|argument| drivers::is_connection(&argument.types));
                if passes_connection && !MESSAGE_CALLEES.contains(&name) {
                    self.push_unseen(name, Unseen::ThirdParty);
                }
                Value::derive_from(&arguments)
            }
        }
    }

    /// Evaluates `format!`. `tokens` and `arguments` both start with the template.
    fn scan_format(&mut self, tokens: &[Token<'a>], arguments: &[Value]) -> Value {
        let [template, arguments @ ..] = arguments else { return Value::unknown() };
        let [Str(literal), ..] = tokens else {
            // The template is a macro call, such as `include_str!`.
            let mut value = template.clone();
            arguments.iter().for_each(|argument| value.append(argument));
            return value;
        };
        let string = unquote(literal).replace("{{", "(");
        let starts_with_placeholder = string.trim_ascii_start().starts_with('{');
        let mut text: Vec<_> = embed_text(&template.text, !starts_with_placeholder).collect();
        let mut positional = arguments.iter();
        for (index, placeholder) in string.split('{').skip(1).enumerate() {
            let name = placeholder.split(['}', ':']).next().unwrap_or_default();
            let named = tokens.array_windows().position(|pair| *pair == [Ident(name), Punct("=")]);
            let value = match (name, name.parse::<usize>(), named) {
                ("", ..) => positional.next().cloned(),
                (_, Ok(position), _) => arguments.get(position).cloned(),
                (.., Some(start)) => self.scan_element(&mut &tokens[start + 2..]),
                _ => Some(self.read_path(literal, &[name], false)),
            };
            let value = value.unwrap_or_else(Value::unknown);
            text.extend(embed_text(&value.text, starts_with_placeholder && index == 0));
        }
        Value { text, ..Value::default() }
    }

    /// Evaluates the `arguments` of `concat!`, substituting `{}` for each unknown part.
    fn concatenate(&self, arguments: &[Token<'_>]) -> String {
        let evaluate = |argument: &[Token<'_>]| match *argument {
            [] => String::new(),
            [Str(literal)] => unquote(literal),
            [.., Ident("concat"), Punct("!"), inside] => self.concatenate(&tokenize(inside.source())),
            [.., Ident("env"), Punct("!"), Parens("\"CARGO_MANIFEST_DIR\"")] => {
                self.find_package_directory().display().to_string()
            }
            _ => "{}".to_owned(),
        };
        arguments.split(|&token| token == Punct(",")).map(evaluate).collect()
    }

    fn find_package_directory(&self) -> PathBuf {
        self.context.source.crate_of(self.context.scope).package_directory.clone()
    }
}
