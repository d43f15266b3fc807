//! Reduces the source text of one item to a [`Body`], by evaluating each expression to what it may hold.
//!
//! The parser accepts any tokens, because a body may be incomplete, and a macro's arguments need not be Rust.

mod callees;
mod calls;
mod drivers;
mod expressions;
mod http;
mod macros;
mod types;
mod value;
mod variables;

pub(super) use self::http::find_write_method;
use self::types::{Context, Type};
use self::value::Value;
use self::variables::Variable;
use super::Target;
use super::body::{Action, Body, Operation, Origin, Site};
use super::effect::{Effect, Unseen};
use super::source::annotations::Annotation;
use super::source::files::FileId;
use super::source::lexer::Token::Ident;
use super::source::lexer::offset_in;
use super::source::signature::Signature;
use super::source::{ItemId, ItemKind, ScopeId, Workspace};

/// The parameter index that stands for the target's `tx`.
pub(super) const TX_INDEX: usize = 63;

pub(super) fn scan_target(source: &Workspace, scope: ScopeId, target: &Target<'_>) -> Body {
    let mut scanner = Scanner::new(Context { source, scope, header: target.signature }, None, target.body);
    scanner.bind_parameters(target.signature);
    if let Some(tx) = target.tx {
        scanner.bind(&[Ident(tx)], &Value::from_parameter(TX_INDEX, vec![Type::from_driver("Transaction")]));
    }
    scanner.scan_body(target.body)
}

pub(super) fn scan_item(source: &mut Workspace, item: ItemId) -> Body {
    let scope = source.body_scope(item);
    let (header, body) = (source.header(item), source.body(item));
    let text = source.file_of(scope).map_or(body, |file| &file.text);
    let mut scanner = Scanner::new(Context { source, scope, header }, source[scope].file, text);
    match source[item].kind {
        ItemKind::Macro => return scanner.scan_rules(body),
        ItemKind::Function => scanner.bind_parameters(header),
        _ => {}
    }
    if let Some(Annotation::Nested { tx, parent }) = source.find_annotation(item) {
        let parameters = scanner.find_variable(parent).map_or_default(|parent| parent.value.as_connection());
        scanner.bind(
            &[Ident(tx)],
            &Value { parameters, types: vec![Type::from_driver("Transaction")], ..Value::unknown() },
        );
    }
    scanner.scan_body(body)
}

struct Scanner<'a> {
    context: Context<'a>,
    file: Option<FileId>,
    /// The text that every token is a subslice of.
    text: &'a str,
    body: Body,
    /// The variables in scope, innermost last.
    variables: Vec<Variable<'a>>,
    /// What the parameters of a closure at this point are derived from.
    closure_input: Value,
    /// Whether strings at this point are messages or data, as in the arguments of `info!`.
    is_in_message: bool,
    /// Whether the current statement is a `let`, whose value may be a future that is awaited later.
    is_in_let: bool,
    depth: usize,
}

impl<'a> Scanner<'a> {
    fn new(context: Context<'a>, file: Option<FileId>, text: &'a str) -> Self {
        let (body, variables, closure_input) = (Body::default(), Vec::new(), Value::unknown());
        Self { context, file, text, body, variables, closure_input, is_in_message: false, is_in_let: false, depth: 0 }
    }

    fn bind_parameters(&mut self, header: &'a str) {
        let Signature { has_self, parameters, .. } = Signature::parse(header);
        if has_self {
            let receiver = Value::from_parameter(0, self.context.resolve_type_path(&["Self"]));
            // `#[async_trait]` renames `self` to `__self`.
            self.bind(&[Ident("self"), Ident("__self")], &receiver);
        }
        for (parameter, index) in parameters.iter().zip(usize::from(has_self)..) {
            self.bind(&parameter.pattern, &Value::from_parameter(index, self.context.resolve_type(&parameter.ty)));
        }
    }

    fn scan_body(mut self, body: &'a str) -> Body {
        let result = self.scan_block(body);
        // A `return` expression may return a struct that has another initializer.
        if self.body.result.is_empty() {
            self.body.result_initializer = result.initializer;
        }
        self.body.result.extend(result.text);
        self.body
    }

    fn locate(&self, token: &str) -> Site {
        let start = offset_in(self.text, token);
        Site { file: self.file, range: (start..start + token.len()).into() }
    }

    /// Records `action`, and returns the origin that stands for its result.
    fn push(&mut self, token: &str, action: Action) -> Origin {
        let savepoint = self.variables.iter().rfind(|variable| variable.value.is_open_transaction);
        let savepoint = savepoint.map(|variable| variable.value.as_connection());
        self.body.operations.push(Operation { site: self.locate(token), action, savepoint, is_deferred: false });
        Origin::Result(self.body.operations.len() - 1)
    }

    fn push_effect(&mut self, token: &str, effect: Effect) {
        self.push(token, Action::Effect(effect, None));
    }

    fn push_unseen(&mut self, token: &str, reason: Unseen) {
        self.push_effect(token, Effect::Unseen(reason));
    }
}
