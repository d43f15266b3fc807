//! What the search knows about HTTP clients whose API has the form of reqwest's or ureq's.
//!
//! A request is traced like SQL text. It starts at `post` or `Method::POST`, and counts if it reaches `send` before
//! it gets an idempotency key.

use super::Scanner;
use super::calls::Call;
use super::value::Value;
use crate::analysis::body::{Action, Origin, Part, Text, Usage};

const KEY_HEADER: &str = "idempotency-key";

/// Methods that send their receiver.
const SEND_METHODS: &[&str] =
    &["send", "send_bytes", "send_empty", "send_form", "send_json", "send_string", "send_with_retry"];

/// Returns the non-idempotent method that is called `name`, in upper or lower case.
pub(in crate::analysis) fn find_write_method(name: &str) -> Option<&'static str> {
    ["POST", "PATCH"].into_iter().find(|method| method.eq_ignore_ascii_case(name))
}

impl Scanner<'_> {
    /// Records the request that `call` sends, or the key that it sets.
    pub(super) fn push_request_use(&mut self, call: &Call<'_, '_>) {
        let (value, usage) = match (call.name(), &call.arguments[..]) {
            (name, [request] | [request, _]) if SEND_METHODS.contains(&name) => (request, Usage::Request),
            ("execute", [_, request]) | ("execute_with_extensions", [_, request, _]) => (request, Usage::Request),
            _ if let Some(key) = self.find_key(call) => (key, Usage::IdempotencyKey),
            _ => return,
        };
        self.push(call.token, Action::Use(value.to_argument(), usage, None));
    }

    /// Returns the text of the result, if the third-party `call` creates a request or a part of one.
    pub(super) fn scan_request_part(&self, call: &Call<'_, '_>) -> Option<Text> {
        let owner = call.path.iter().nth_back(1).map_or("", String::as_str);
        let origin = match (owner, call.name(), &call.arguments[..]) {
            // A method without a URL argument may be called after the key is set.
            (_, "post" | "patch", [_]) if call.is_method => return None,
            (_, name, [_, _] | [_]) if let Some(method) = find_write_method(name) => {
                Origin::HttpWrite(method, self.locate(call.token))
            }
            (_, "request", [_, method, _]) | ("ureq", "request", [method, _]) => return Some(method.text.clone()),
            // A builder has no text until it gets a method or a key, and may get the key first.
            ("Request", "builder", []) => return Some(Text::new()),
            (_, "method", [builder, method]) if self.is_empty_text(&builder.text) => return Some(method.text.clone()),
            ("HeaderName" | "HeaderValue" | "Method", _, [text]) => return Some(text.text.clone()),
            (_, "new_v4" | "new_v7" | "now_v7" | "random" | "fetch_add" | "fetch_sub", _)
            | (_, "now", [])
            | (_, "elapsed", [_])
            | ("Ulid", "new" | "generate", _) => Origin::Generated(self.locate(call.token)),
            _ => self.find_key(call).map(|_| Origin::Unknown)?,
        };
        Some(origin.into_text())
    }

    /// Whether `text` has no parts, or only variables that have none.
    fn is_empty_text(&self, text: &[Part]) -> bool {
        text.iter().all(|part| matches!(part.origin, Origin::Variable(index) if self.body.variables[index].is_empty()))
    }

    fn find_key<'c>(&self, call: &'c Call<'_, '_>) -> Option<&'c Value> {
        match (call.name(), &call.arguments[..]) {
            ("idempotency_key", [_, key]) => Some(key),
            ("header" | "set", [_, name, key]) if self.is_key_header(&name.text) => Some(key),
            _ => None,
        }
    }

    /// Whether `name` is the key's header, as a literal or a constant.
    fn is_key_header(&self, name: &[Part]) -> bool {
        let [Part { origin, .. }] = name else { return false };
        let quotes_header = |&item| self.context.source.body(item).split('"').any(is_key_header_name);
        match origin {
            Origin::Literal(text, _) => is_key_header_name(text),
            Origin::Result(index) => self.body.operations[*index].callees().iter().any(quotes_header),
            _ => false,
        }
    }
}

fn is_key_header_name(text: &str) -> bool {
    text.eq_ignore_ascii_case(KEY_HEADER)
}
