//! Computes what each item does, directly or transitively, in terms of its parameters.
//!
//! `fn run(connection, sql)` has the fact "parameter 1 is sent as SQL on parameter 0". Each call substitutes its
//! arguments, which gives a write, something unseen, nothing, or a fact about the caller's own parameters.

use std::collections::HashMap;
use std::mem::discriminant;

use super::body::{Action, Argument, Body, Operation, Origin, Parameters, Site, Usage};
use super::effect::{Effect, UnsafeRequest, Unseen};
use super::scan::find_write_method;
use super::source::annotations::Annotation;
use super::source::lexer::offset_in;
use super::source::{ItemId, Workspace};
use super::trace::Tracer;
use crate::sql;

#[derive(Clone)]
pub(super) struct Fact {
    pub(super) kind: FactKind,
    pub(super) site: Site,
    /// The parameters that the connection may come from, if the fact has a known connection.
    pub(super) connection: Option<Parameters>,
    /// Whether it is inside a `#[non_idempotent(transactional)]` function or a nested transaction, which has its own checks.
    pub(super) is_marked: bool,
}

#[derive(Clone, PartialEq)]
pub(super) enum FactKind {
    Effect(Effect),
    /// A use of the parameter with this index.
    Use(usize, Usage),
}

impl Fact {
    /// Whether both lead to the same verdicts, so that a summary needs only one. This bounds a summary's size.
    fn is_equivalent(&self, other: &Self) -> bool {
        (self.connection, self.is_marked) == (other.connection, other.is_marked)
            && match (&self.kind, &other.kind) {
                (FactKind::Effect(left), FactKind::Effect(right)) => discriminant(left) == discriminant(right),
                (left, right) => left == right,
            }
    }
}

pub(super) struct Reachability {
    pub(super) tracer: Tracer,
    summaries: HashMap<ItemId, Vec<Fact>>,
}

impl Reachability {
    pub(super) fn new(source: Workspace) -> Self {
        Self { tracer: Tracer::new(source), summaries: HashMap::new() }
    }

    /// Returns the facts of `body`, each with the site of the operation in `body` that leads to it.
    pub(super) fn collect_facts(&mut self, body: &Body) -> Vec<(Site, Fact)> {
        self.summarize(body.operations.iter().flat_map(Operation::callees).copied().collect());
        let mut facts = Vec::new();
        for operation in &body.operations {
            facts.extend(self.evaluate(body, operation).into_iter().map(|fact| (operation.site, fact)));
        }
        facts
    }

    /// Visits everything reachable from `unvisited`, then propagates each fact to its callers. Both phases are
    /// iterative, so a long call chain cannot overflow the stack, and a cycle has the same result from any entry.
    fn summarize(&mut self, mut unvisited: Vec<ItemId>) {
        let mut callers: HashMap<ItemId, Vec<_>> = HashMap::new();
        let mut pending = Vec::new();
        while let Some(item) = unvisited.pop() {
            if self.summaries.contains_key(&item) {
                continue;
            }
            self.summaries.insert(item, Vec::new());
            let is_marked = match self.tracer.source.find_annotation(item) {
                Some(Annotation::Opaque) => continue,
                annotation => annotation.is_some(),
            };
            for (index, operation) in self.tracer.load_body(item).operations.iter().enumerate().rev() {
                pending.push((item, index, is_marked));
                for &callee in operation.callees() {
                    callers.entry(callee).or_default().push((item, index, is_marked));
                    unvisited.push(callee);
                }
            }
        }

        while let Some((item, index, is_marked)) = pending.pop() {
            let body = self.tracer.load_body(item);
            let facts = self.evaluate(&body, &body.operations[index]);
            let summary = self.summaries.entry(item).or_default();
            let known_count = summary.len();
            for mut fact in facts {
                fact.is_marked |= is_marked;
                if !summary.iter().any(|known| known.is_equivalent(&fact)) {
                    summary.push(fact);
                }
            }
            if summary.len() > known_count {
                pending.extend(callers.get(&item).into_iter().flatten());
            }
        }
    }

    /// Returns the facts of `operation`, given the current summaries of its callees.
    fn evaluate(&mut self, body: &Body, operation: &Operation) -> Vec<Fact> {
        let create_fact = |kind, site, connection| Fact { kind, site, connection, is_marked: false };
        let mut facts = match &operation.action {
            _ if operation.is_deferred => Vec::new(),
            Action::Effect(effect, connection) => {
                vec![create_fact(FactKind::Effect(effect.clone()), operation.site, *connection)]
            }
            Action::Use(argument, usage, connection) => {
                let uses = self.evaluate_use(body, argument, *usage, operation.site);
                uses.into_iter().map(|(kind, site)| create_fact(kind, site, *connection)).collect()
            }
            Action::Call { callees, arguments, is_ambiguous } => {
                let facts: Vec<_> = callees.iter().flat_map(|callee| &self.summaries[callee]).cloned().collect();
                let mut facts: Vec<_> =
                    facts.into_iter().flat_map(|fact| self.substitute(body, fact, arguments)).collect();
                for fact in facts.iter_mut().filter(|_| *is_ambiguous) {
                    if matches!(fact.kind, FactKind::Effect(Effect::Write(_) | Effect::Request(_))) {
                        (fact.kind, fact.site) = (FactKind::Effect(Effect::Unseen(Unseen::Ambiguous)), operation.site);
                    }
                }
                facts
            }
        };
        for fact in &mut facts {
            match fact.kind {
                FactKind::Effect(Effect::Hook) => fact.connection = fact.connection.or(operation.savepoint),
                FactKind::Effect(Effect::Write(_) | Effect::TransactionEnd) | FactKind::Use(..) => {}
                // No verdict depends on the connection, so dropping it keeps summaries small.
                FactKind::Effect(_) => fact.connection = None,
            }
        }
        facts
    }

    /// Converts a callee's `fact` to facts about `body`, which passes `arguments`.
    fn substitute(&mut self, body: &Body, mut fact: Fact, arguments: &[Argument]) -> Vec<Fact> {
        fact.connection = fact.connection.map(|connection| {
            let passed = arguments.iter().enumerate().filter(|&(index, _)| connection.contains(index));
            passed.map(|(_, argument)| argument.parameters).fold(Parameters::default(), Parameters::union)
        });
        let FactKind::Use(index, usage) = fact.kind else { return vec![fact] };
        let missing = Argument { text: Origin::Unknown.into_text(), ..Argument::default() };
        let uses = self.evaluate_use(body, arguments.get(index).unwrap_or(&missing), usage, fact.site);
        uses.into_iter().map(|(kind, site)| Fact { kind, site, ..fact }).collect()
    }

    /// Returns what follows from using `argument`, a value in `body`, at `site`.
    fn evaluate_use(&mut self, body: &Body, argument: &Argument, usage: Usage, site: Site) -> Vec<(FactKind, Site)> {
        if usage == Usage::Callback && argument.is_visible_function {
            return Vec::new();
        }
        let mut text = self.tracer.trace(body, &argument.text);
        if !text.iter().any(|part| part.is_leading) {
            text.extend(Origin::Unknown.into_text());
        }
        let is_open = usage == Usage::Statement
            && text.iter().any(|part| matches!(&part.origin, Origin::Literal(sql, _) if sql::is_open_ended(sql)));

        let report_unseen = |reason, site| vec![(FactKind::Effect(Effect::Unseen(reason)), site)];
        let report_request = |request, site| vec![(FactKind::Effect(Effect::Request(request)), site)];
        let mut facts = Vec::new();
        for part in text {
            let is_literal = matches!(part.origin, Origin::Literal(..));
            let is_leading = part.is_leading || (is_open && !is_literal);
            let is_position_dependent = !matches!(usage, Usage::Mention | Usage::Request | Usage::IdempotencyKey);
            let usage = if is_position_dependent && !is_leading { Usage::Fragment } else { usage };
            facts.extend(match (part.origin, usage) {
                (Origin::Parameter(index), _) => vec![(FactKind::Use(index, usage), site)],
                (Origin::HttpWrite(method, site), Usage::Request) => {
                    report_request(UnsafeRequest::Keyless(method), site)
                }
                // A method that is given as a string. `"post"` is a different method, because case matters.
                (Origin::Literal(text, site), Usage::Request)
                    if let Some(method) = find_write_method(&text).filter(|&method| method == &*text) =>
                {
                    report_request(UnsafeRequest::Keyless(method), site)
                }
                (Origin::Generated(site), Usage::IdempotencyKey) => report_request(UnsafeRequest::GeneratedKey, site),
                (_, Usage::Request | Usage::IdempotencyKey) => Vec::new(),
                (_, Usage::Callback) => report_unseen(Unseen::Callback, site),
                (Origin::Literal(sql, site), _) => self.evaluate_literal(&sql, usage, site),
                (Origin::OrmWrite(name, site), _) => vec![(FactKind::Effect(Effect::Write(name)), site)],
                (Origin::ThirdParty(site), Usage::OrmQuery) => report_unseen(Unseen::Statement, site),
                (_, Usage::Statement) => report_unseen(Unseen::Statement, site),
                _ => Vec::new(),
            });
        }
        facts
    }

    fn evaluate_literal(&self, text: &str, usage: Usage, mut site: Site) -> Vec<(FactKind, Site)> {
        let file = site.file.map(|file| &self.tracer.source.files[file]);
        let is_sql_file = file.is_some_and(|file| file.path.extension().is_some_and(|extension| extension == "sql"));
        let is_sql = matches!(usage, Usage::Statement | Usage::Fragment);
        let mut effects = Vec::new();
        let find_leading_verb = || sql::find_leading_write_verb(text).filter(|_| usage == Usage::Statement);
        if let Some(verb) = sql::find_write(text, is_sql || is_sql_file).or_else(find_leading_verb) {
            // In an included file, report the line of the statement.
            if file.is_some_and(|file| file.text.len() == text.len()) {
                let start = offset_in(text, verb);
                site.range = (start..start + verb.len()).into();
            }
            effects.push(Effect::Write(verb.to_uppercase()));
        } else if usage == Usage::Statement && !sql::is_read(text) {
            effects.push(Effect::Unseen(Unseen::Statement));
        } else if is_sql && let Some(name) = sql::find_unknown_function(text) {
            effects.push(Effect::Unseen(Unseen::SqlFunction(name.to_owned())));
        }
        if usage == Usage::Statement {
            effects.extend(sql::begins_transaction(text).then_some(Effect::Begin));
            effects.extend(sql::contains_commit(text).then_some(Effect::Commit));
            effects.extend(sql::ends_transaction(text).then_some(Effect::TransactionEnd));
        }
        effects.into_iter().map(|effect| (FactKind::Effect(effect), site)).collect()
    }
}
