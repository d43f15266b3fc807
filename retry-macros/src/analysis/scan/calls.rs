//! Evaluates a call: follows it into the workspace, applies what a driver does, or reports it as unseen.

use std::mem;

use super::Scanner;
use super::callees::Callees;
use super::drivers::{self, DriverCall};
use super::expressions::Cursor;
use super::types::{self, Type};
use super::value::Value;
use super::variables::Variable;
use crate::analysis::body::{Action, Initializer, Origin, Usage};
use crate::analysis::effect::{Effect, Unseen};
use crate::analysis::source::ItemId;
use crate::analysis::source::lexer::Token::{Ident, Punct};
use crate::analysis::source::lexer::{is_type_name, tokenize_expression};
use crate::sql;

/// Macros and methods whose string arguments are messages or data, never SQL.
#[rustfmt::skip]
pub(super) const MESSAGE_CALLEES: &[&str] = &[
    "anyhow", "assert", "assert_eq", "assert_ne", "bail", "bind", "contains", "context", "debug", "debug_span",
    "ends_with", "ensure", "eprint", "eprintln", "eq", "error", "error_span", "event", "expect", "eyre", "info",
    "info_span", "log", "matches", "panic", "print", "println", "push_bind", "span", "starts_with", "strip_prefix",
    "todo", "trace", "trace_span", "unreachable", "warn", "warn_span", "with_context", "wrap_err", "wrap_err_with",
];

/// Methods that return their receiver or the value that it wraps.
#[rustfmt::skip]
const UNWRAPPING_METHODS: &[&str] = &[
    "as_deref", "as_deref_mut", "as_mut", "as_ref", "borrow", "borrow_mut", "clone", "cloned", "context", "deref",
    "deref_mut", "expect", "get_ref", "inner", "inspect_err", "into_inner", "lock", "map_err", "ok", "ok_or",
    "ok_or_else", "read", "take", "to_owned", "unwrap", "with_context", "write",
];

/// Methods that are called on a future, and return one.
#[rustfmt::skip]
const FUTURE_ADAPTERS: &[&str] = &[
    "and_then", "boxed", "err_into", "fuse", "in_current_span", "instrument", "map", "map_err", "map_ok",
    "scope_boxed", "then",
];

/// Crates that never send SQL on a connection that they are given.
const NEUTRAL_CRATES: &[&str] = &["alloc", "core", "futures", "futures_util", "retry_runtime", "std", "tokio"];

pub(super) struct Call<'t, 'a> {
    /// The callee's name as written.
    pub(super) token: &'a str,
    /// The callee's path with imports resolved, or the name of a method.
    pub(super) path: Vec<String>,
    pub(super) is_method: bool,
    /// The receiver of a method is the first argument.
    pub(super) arguments: Vec<Value>,
    /// The tokens after the argument list.
    after: Cursor<'t, 'a>,
    is_in_let: bool,
}

impl Call<'_, '_> {
    pub(super) fn name(&self) -> &str {
        self.path.last().map_or(self.token, String::as_str)
    }

    pub(super) fn receiver_types(&self) -> &[Type] {
        if self.is_method { &self.arguments[0].types } else { &[] }
    }

    /// Returns the name of the method that is chained on the result, or `await`.
    pub(super) fn chained_method(&self) -> Option<&str> {
        if let [Punct("."), Ident(next), ..] = self.after { Some(next) } else { None }
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.chained_method() == Some("await")
    }

    pub(super) fn is_unwrapping(&self) -> bool {
        self.is_method && UNWRAPPING_METHODS.contains(&self.name())
    }

    pub(super) fn is_future_adapter(&self) -> bool {
        FUTURE_ADAPTERS.contains(&self.name())
    }

    /// Whether the result is used in a way in which a future can be.
    pub(super) fn may_return_future(&self) -> bool {
        match self.after {
            [] | [Punct(","), ..] => true,
            [Punct(";"), ..] => self.is_in_let,
            _ => self.is_awaited() || self.chained_method().is_some_and(|next| FUTURE_ADAPTERS.contains(&next)),
        }
    }

    /// Whether an argument other than the receiver is a pool or a connection.
    pub(super) fn passes_connection(&self) -> bool {
        self.arguments[usize::from(self.is_method)..].iter().any(|argument| drivers::is_connection(&argument.types))
    }
}

impl<'a> Scanner<'a> {
    pub(super) fn scan_function_call(&mut self, path: &[&'a str], arguments: &'a str, after: Cursor<'_, 'a>) -> Value {
        let token = path[path.len() - 1];
        if let [name] = path
            && let Some(variable) = self.find_variable(name)
        {
            let callback = variable.value.clone();
            return self.scan_callback(&callback, token, arguments);
        }
        let (callees, path) = self.context.resolve_function(path);
        let first_operation = self.body.operations.len();
        let values = self.scan_arguments(None, arguments, 0);
        let call = Call { token, path, is_method: false, arguments: values, after, is_in_let: self.is_in_let };
        if call.name() == "after_commit" && !matches!(callees, Callees::Items(_)) {
            let mut hook = first_operation..self.body.operations.len();
            if let [Ident(name)] = tokenize_expression(arguments)[..] {
                hook = self.find_variable(name).map_or(hook, |variable| variable.initializer.clone());
            }
            self.body.operations[hook].iter_mut().for_each(|operation| operation.is_deferred = true);
            self.push_effect(token, Effect::Hook);
            return Value::default();
        }
        // A derive, a glob import or a third-party trait may supply a function that the workspace seems to own.
        let is_generated = call.is_awaited() && self.context.is_workspace_path(&call.path);
        match callees {
            Callees::ThirdParty if is_generated => self.scan_call(&call, Callees::Unseen(Unseen::Unresolved)),
            callees => self.scan_call(&call, callees),
        }
    }

    pub(super) fn scan_method_call(
        &mut self,
        receiver: Value,
        name: &'a str,
        arguments: &'a str,
        after: Cursor<'_, 'a>,
    ) -> Value {
        let (variable_count, was_in_message) = (self.variables.len(), self.is_in_message);
        self.is_in_message |= MESSAGE_CALLEES.contains(&name);
        // The closure of `connection.transaction(|…| …)` runs in a transaction or a savepoint.
        if drivers::BEGIN_METHODS.contains(&name) {
            let value = Value { is_open_transaction: true, ..receiver.clone() };
            self.variables.push(Variable { name: "", value, initializer: 0..0 });
        }
        let input_count = if matches!(name, "fold" | "try_fold") { 2 } else { 1 };
        let arguments = self.scan_arguments(Some(receiver), arguments, input_count);
        self.variables.truncate(variable_count);
        self.is_in_message = was_in_message;

        let path = vec![name.to_owned()];
        let call = Call { token: name, path, is_method: true, arguments, after, is_in_let: self.is_in_let };
        self.scan_call(&call, self.context.resolve_method(&call))
    }

    pub(super) fn scan_callback(&mut self, callback: &Value, token: &'a str, arguments: &'a str) -> Value {
        let arguments = self.scan_arguments(None, arguments, 0);
        self.push(token, Action::Use(callback.to_argument(), Usage::Callback, None));
        let result = Value::derive_from(&arguments);
        if callback.is_visible_function { Value { text: callback.text.clone(), ..result } } else { result }
    }

    /// Returns `receiver` and the values of the arguments. A closure's parameters derive from the values before it,
    /// and may contain the text of the first `input_count` of them.
    pub(super) fn scan_arguments(
        &mut self,
        receiver: Option<Value>,
        source: &'a str,
        input_count: usize,
    ) -> Vec<Value> {
        let (tokens, mut values) = (tokenize_expression(source), Vec::from_iter(receiver));
        let (mut rest, outer_input) = (tokens.as_slice(), mem::take(&mut self.closure_input));
        while !rest.is_empty() {
            let connection = values.iter().find(|value| drivers::is_connection(&value.types));
            let types = connection.map_or_default(|connection| connection.types.clone());
            self.closure_input = Value { types, ..Value::derive_from(&values) };
            values.iter().take(input_count).for_each(|input| self.closure_input.include_text(&input.text));
            values.extend(self.scan_element(&mut rest));
        }
        self.closure_input = outer_input;
        values
    }

    fn scan_call(&mut self, call: &Call<'_, 'a>, callees: Callees) -> Value {
        let (token, arguments) = (call.token, &call.arguments);
        if !matches!(callees, Callees::Items(_)) {
            self.push_request_use(call);
        }
        match (callees, drivers::classify_call(call)) {
            (Callees::Items(items), _) if items.is_empty() => {
                // Diesel declares a SQL function as a Rust function without a body.
                if call.is_method || call.is_awaited() || !sql::is_built_in_function(call.name()) {
                    self.push_unseen(token, if call.is_method { Unseen::TraitMethod } else { Unseen::Unresolved });
                }
                Value::derive_from(arguments)
            }
            (Callees::Items(items), _) => self.push_call(token, items, arguments, false),
            (Callees::NameMatches(items), driver_call) => {
                let is_driver_method = !matches!(driver_call, None | Some(DriverCall::Outbox { .. }));
                let is_certain = is_distinctive(call.name()) || (call.passes_connection() && !is_driver_method);
                // An extension trait's method may be the one that sets the key, so only its own result counts.
                let is_extension = items.iter().any(|&item| !self.context.source.has_local_self_type(item));
                let mut value = self.push_call(token, items, arguments, !is_certain);
                // The receiver may be a request builder that has a method with the same name.
                if !is_extension && !call.is_awaited() {
                    value.include_text(self.scan_request_part(call).as_ref().unwrap_or(&arguments[0].text));
                }
                driver_call.map_or(value, |driver_call| self.scan_driver_call(call, driver_call))
            }
            (_, Some(driver_call)) => self.scan_driver_call(call, driver_call),
            (Callees::Unseen(reason), None) => {
                self.push_unseen(token, reason);
                Value::derive_from(arguments)
            }
            (Callees::ThirdParty, None) => {
                let value = self.scan_third_party_call(call);
                Value { text: self.scan_request_part(call).unwrap_or(value.text), ..value }
            }
        }
    }

    pub(super) fn push_call(
        &mut self,
        token: &str,
        callees: Vec<ItemId>,
        values: &[Value],
        is_ambiguous: bool,
    ) -> Value {
        let types = if is_ambiguous { Vec::new() } else { self.context.infer_result(&callees) };
        let arguments = values.iter().map(Value::to_argument).collect();
        let initializer = Initializer::Call(self.body.operations.len());
        let text = self.push(token, Action::Call { callees, arguments, is_ambiguous }).into_text();
        Value { types, text, initializer, ..Value::derive_from(values) }
    }

    fn scan_driver_call(&mut self, call: &Call<'_, 'a>, driver_call: DriverCall) -> Value {
        let (token, arguments) = (call.token, &call.arguments);
        match driver_call {
            DriverCall::BuildQuery { sql, usage } => self.build_query(token, &arguments[sql], usage),
            DriverCall::BuildWrite { connection } => {
                let connection = connection.map(|index| arguments[index].as_connection());
                self.push(token, Action::Effect(Effect::Write(call.name().to_owned()), connection));
                Value::from_origin(Origin::OrmWrite(call.name().to_owned(), self.locate(token)))
            }
            DriverCall::Execute { query, connection, usage } => {
                let connection = Some(arguments[connection].as_connection());
                self.push(token, Action::Use(arguments[query].to_argument(), usage, connection));
                Value::unknown()
            }
            DriverCall::Outbox { connection } => {
                if let Some(index) = connection {
                    let write = Effect::Write(call.name().to_owned());
                    self.push(token, Action::Effect(write, Some(arguments[index].as_connection())));
                }
                Value::unknown()
            }
            DriverCall::Begin => {
                self.push_effect(token, Effect::Begin);
                if arguments[1..].iter().any(|argument| argument.is_visible_function) {
                    self.push_effect(token, Effect::Commit);
                    return Value::unknown();
                }
                self.push_callbacks(call);
                let types = vec![Type::from_driver("Transaction")];
                Value { types, is_open_transaction: true, ..Value::derive_from(&arguments[..1]) }
            }
            DriverCall::Commit => {
                self.push_effect(token, Effect::Commit);
                Value::unknown()
            }
            DriverCall::Connect => Value { types: vec![Type::from_driver("Connection")], ..Value::unknown() },
            DriverCall::Acquire => Value { text: Origin::Unknown.into_text(), ..arguments[0].clone() },
        }
    }

    /// Checks `sql` where the query is built, in case the search cannot follow the query to its execution.
    pub(super) fn build_query(&mut self, token: &str, sql: &Value, usage: Usage) -> Value {
        self.push(token, Action::Use(sql.to_argument(), usage, None));
        Value { types: vec![Type::from_driver("Query")], text: sql.text.clone(), ..Value::default() }
    }

    /// Assumes that a third-party function calls each callback that it is given.
    fn push_callbacks(&mut self, call: &Call<'_, 'a>) {
        for argument in &call.arguments[usize::from(call.is_method)..] {
            if types::is_callback(&argument.types) {
                self.push(call.token, Action::Use(argument.to_argument(), Usage::Callback, None));
            }
        }
    }

    fn scan_third_party_call(&mut self, call: &Call<'_, 'a>) -> Value {
        let name = call.name();
        let owner = call.path.iter().nth_back(1).map_or("", String::as_str);
        let is_wrapper = is_type_name(name) || types::POINTERS.contains(&owner);
        let is_neutral = is_wrapper || name == "drop" || NEUTRAL_CRATES.contains(&call.path[0].as_str());
        let is_unwrapping = call.is_unwrapping();
        let is_sent_to_connection =
            drivers::is_connection(call.receiver_types()) && call.is_awaited() && !is_unwrapping;
        if !is_neutral && (is_sent_to_connection || call.passes_connection()) {
            self.push_unseen(call.token, Unseen::ThirdParty);
        }
        if !is_wrapper {
            self.push_callbacks(call);
        }

        let mut derived = Value::derive_from(&call.arguments);
        // `Type::method(receiver)` keeps the receiver's text, as `receiver.method()` does.
        if let Some(first) = call.arguments.first().filter(|_| is_type_name(owner)) {
            derived.include_text(&first.text);
        }
        match &call.arguments[..] {
            [receiver, ..] if is_unwrapping => receiver.clone(),
            [receiver, rest @ ..] if call.is_method => self.apply_method(call, receiver, rest),
            [inner] if is_wrapper && (name == "Some" || name == "Ok" || !is_type_name(name)) => inner.clone(),
            _ if name == "Err" => Value::default(),
            // A constructor, as in `AssertSqlSafe(sql)`, `String::from(sql)` or `QueryBuilder::new(sql)`.
            arguments if is_type_name(name) || matches!(name, "new" | "from" | "default" | "with_arguments") => {
                let types = self.context.infer_constructed_type(&call.path);
                Value { types, text: arguments.first().map_or_default(|first| first.text.clone()), ..derived }
            }
            _ if name == "with_capacity" => {
                Value { types: self.context.infer_constructed_type(&call.path), ..Value::default() }
            }
            _ if is_neutral || is_type_name(owner) || call.path.len() == 1 || drivers::is_driver(&call.path) => derived,
            _ => Value { text: Origin::ThirdParty(self.locate(call.token)).into_text(), ..derived },
        }
    }

    /// Returns the result of a third-party method. It keeps the receiver's text, as `as_str` and `bind` do.
    fn apply_method(&mut self, call: &Call<'_, 'a>, receiver: &Value, arguments: &[Value]) -> Value {
        let is_query = drivers::is_query(&receiver.types);
        let types = if drivers::is_builder(&receiver.types) { receiver.types.clone() } else { Vec::new() };
        let mut result = Value { types, text: receiver.text.clone(), ..Value::derive_from(&call.arguments) };
        match (call.name(), arguments) {
            ("push" | "push_str", [fragment]) => {
                self.assign(receiver, fragment, true);
                // The builder may be a parameter, whose caller does not see what is appended here.
                if is_query {
                    self.push(call.token, Action::Use(fragment.to_argument(), Usage::Fragment, None));
                }
            }
            ("insert_str" | "replace_range" | "clone_from", [.., text]) => self.assign(receiver, text, false),
            ("replace" | "replacen", [_, fragment, ..]) => result.append(fragment),
            ("map" | "and_then" | "then" | "then_some", [mapped]) if !is_query => result.text.clone_from(&mapped.text),
            ("fold" | "try_fold" | "filter_map" | "find_map" | "flat_map", [.., closure]) => {
                result.include_text(&closure.text);
            }
            ("or" | "or_else" | "unwrap_or" | "unwrap_or_else" | "map_or" | "map_or_else" | "get_or_init", _) => {
                result.text.extend(arguments.iter().flat_map(|argument| argument.text.clone()));
            }
            _ => {}
        }
        result
    }
}

/// Whether a method name is unlikely to belong to a third-party type as well.
pub(super) fn is_distinctive(name: &str) -> bool {
    #[rustfmt::skip]
    const COMMON_NAMES: &[&str] = &[
        "and_then", "batch_execute", "delete_many", "fetch_all", "fetch_one", "fetch_optional", "filter_map",
        "for_each", "get_mut", "get_result", "get_results", "insert_many", "insert_one", "into_iter", "is_empty",
        "push_str", "query_one", "query_opt", "update_many", "write_all",
    ];
    name.contains('_')
        && !name.starts_with("as_")
        && !name.starts_with("to_")
        && !COMMON_NAMES.contains(&name)
        && !UNWRAPPING_METHODS.contains(&name)
}
