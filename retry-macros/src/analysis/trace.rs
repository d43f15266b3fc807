//! Traces text back to its literals, through variables, results, constants, fields and included files.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::body::{Action, Body, Origin, Part, Site, Text, embed_text};
use super::scan::scan_item;
use super::source::{ItemId, ItemKind, Workspace};

/// The maximum number of nested results and fields. Text from a deeper one is unknown.
const MAX_DEPTH: usize = 32;

/// The source, and a cache of what has been scanned and traced in it.
pub(super) struct Tracer {
    pub(super) source: Workspace,
    bodies: HashMap<ItemId, Arc<Body>>,
    /// The traced result of an item, or the traced value of a field of a struct or of a function's result.
    texts: HashMap<(ItemId, Option<String>), Text>,
    depth: usize,
}

impl Tracer {
    pub(super) fn new(source: Workspace) -> Self {
        Self { source, bodies: HashMap::new(), texts: HashMap::new(), depth: 0 }
    }

    pub(super) fn load_body(&mut self, item: ItemId) -> Arc<Body> {
        self.bodies.entry(item).or_insert_with(|| Arc::new(scan_item(&mut self.source, item))).clone()
    }

    /// Resolves `text`, which is from `body`, as far as the parameters of `body`.
    pub(super) fn trace(&mut self, body: &Body, text: &[Part]) -> Text {
        let (mut pending, mut seen, mut traced) = (text.to_vec(), HashSet::new(), Vec::new());
        while let Some(part) = pending.pop() {
            if !seen.insert(part.clone()) {
                continue;
            }
            let replacement = match &part.origin {
                Origin::File(path) => self.read_file(path).into_text(),
                Origin::Variable(index) => body.variables[*index].clone(),
                Origin::Result(index) => self.trace_call(&body.operations[*index].action, None),
                Origin::ResultField(index, name) => self.trace_call(&body.operations[*index].action, Some(name)),
                Origin::Field(owner, name) => self.trace_item(*owner, Some(name)),
                _ => {
                    traced.push(part);
                    continue;
                }
            };
            pending.extend(embed_text(&replacement, part.is_leading));
        }
        traced.reverse();
        traced
    }

    fn read_file(&mut self, path: &Path) -> Origin {
        self.source.files.read(path).map_or(Origin::Unknown, |file| {
            let text = self.source.files[file].text.clone();
            let range = (0..text.len()).into();
            Origin::Literal(text, Site { file: Some(file), range })
        })
    }

    /// Returns the results of the callees of `call`, or their `field`, with its arguments substituted for parameters.
    fn trace_call(&mut self, call: &Action, field: Option<&str>) -> Text {
        let Action::Call { callees, arguments, .. } = call else { return Origin::Unknown.into_text() };
        let mut text = Vec::new();
        for part in callees.iter().flat_map(|&callee| self.trace_item(callee, field)) {
            match part.origin {
                Origin::Parameter(index) => match arguments.get(index) {
                    Some(argument) => text.extend(embed_text(&argument.text, part.is_leading)),
                    None => text.push(Part { origin: Origin::Unknown, ..part }),
                },
                _ => text.push(part),
            }
        }
        text
    }

    fn trace_item(&mut self, item: ItemId, field: Option<&str>) -> Text {
        let key = (item, field.map(str::to_owned));
        if let Some(cached) = self.texts.get(&key) {
            return cached.clone();
        }
        if self.depth == MAX_DEPTH {
            return Origin::Unknown.into_text();
        }
        // A cycle finds this entry.
        self.texts.insert(key.clone(), Origin::Unknown.into_text());
        self.depth += 1;
        let is_called = matches!(self.source[item].kind, ItemKind::Function | ItemKind::Macro);
        let mut text = match field {
            Some(name) if !is_called => self.trace_field(item, name),
            _ => {
                let body = self.load_body(item);
                let field_text = field.map(|name| body.result_initializer.find_field_text(name));
                self.trace(&body, field_text.as_ref().unwrap_or(&body.result))
            }
        };
        // The value of a field or a static may have been generated before the first attempt, and a constructor may
        // generate a field only if its caller passes no value.
        let is_input = |part: &Part| matches!(part.origin, Origin::Parameter(_) | Origin::Unknown);
        if !is_called || (field.is_some() && text.iter().any(is_input)) {
            for part in text.iter_mut().filter(|part| matches!(part.origin, Origin::Generated(_))) {
                part.origin = Origin::Unknown;
            }
        }
        self.depth -= 1;
        self.texts.insert(key, text.clone());
        text
    }

    /// Returns everything that any item assigns to the field `name` of `owner`.
    fn trace_field(&mut self, owner: ItemId, name: &str) -> Text {
        let mut text = Vec::new();
        for item in self.source.find_field_users(owner, name) {
            let body = self.load_body(item);
            for (_, value) in body.fields.iter().filter(|(field, _)| field == name) {
                text.extend(self.trace(&body, value));
            }
        }
        // The callers of a constructor are not searched.
        for part in text.iter_mut().filter(|part| matches!(part.origin, Origin::Parameter(_))) {
            part.origin = Origin::Unknown;
        }
        if text.is_empty() { Origin::Unknown.into_text() } else { text }
    }
}
