//! Finds what a function can do to a database or an HTTP server, in its body and in the items that it uses, across its
//! crate and that crate's path dependencies.
//!
//! [`search`] is the entry point. It works on source text, and does not depend on `proc_macro` or on expansion.
//! `source` indexes the items, `scan` reduces one item to a `body`, `trace` follows SQL back to its literals, and
//! `reachability` combines the bodies along the call graph.

mod body;
pub(crate) mod effect;
mod reachability;
mod scan;
mod source;
mod trace;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{LazyLock, Mutex};

use self::body::{Site, Usage};
use self::effect::{Effect, Unseen};
use self::reachability::{Fact, FactKind, Reachability};
use self::scan::{TX_INDEX, scan_target};
use self::source::lexer::{offset_in, tokenize};
use self::source::root::Root;
use self::source::{ScopeId, Workspace};

/// The function to search.
pub(crate) struct Target<'a> {
    pub(crate) name: &'a str,
    pub(crate) signature: &'a str,
    pub(crate) body: &'a str,
    /// The variable that holds the transaction, in a `transaction` function.
    pub(crate) tx: Option<&'a str>,
    /// With `None`, only `body` is searched.
    pub(crate) position: Option<Position>,
}

/// The position of a function's name. `line` and `column` are 1-based.
pub(crate) struct Position {
    pub(crate) file: PathBuf,
    pub(crate) line: usize,
    pub(crate) column: usize,
    /// The directory that contains the package's `Cargo.toml`.
    pub(crate) package_directory: PathBuf,
}

pub(crate) struct Finding<'a> {
    /// The token that leads to `effect`, as a subslice of the target's body.
    pub(crate) token: &'a str,
    pub(crate) effect: Effect,
    /// Where `effect` is, unless that is in the target's body.
    pub(crate) source: Option<Source>,
    /// Whether a write or a `TransactionEnd` uses the target's `tx`, or a hook is in a savepoint of it. `None`
    /// if the connection is not known.
    pub(crate) uses_tx: Option<bool>,
    /// Whether `effect` is inside a `#[non_idempotent(transactional)]` function or a nested transaction.
    pub(crate) is_marked: bool,
}

pub(crate) struct Source {
    pub(crate) token: String,
    /// `file:line`
    pub(crate) location: String,
}

impl Finding<'_> {
    /// Counts the earlier tokens in the body of `target` that have the same text as `token`.
    pub(crate) fn count_earlier_occurrences(&self, target: &Target<'_>) -> usize {
        count_earlier_occurrences(target.body, target.body, self.token)
    }
}

/// Returns the effects that `target` can reach, in the order of its body.
pub(crate) fn search<'a>(target: &Target<'a>) -> Vec<Finding<'a>> {
    /// Shared by all annotated functions, so that each item is indexed and scanned once.
    static CACHE: LazyLock<Mutex<HashMap<Root, Reachability>>> = LazyLock::new(Mutex::default);

    if let Some(position) = &target.position
        && let Ok(mut cache) = CACHE.lock()
    {
        for root in Root::find_candidates(&position.file, &position.package_directory) {
            let load = || Reachability::new(Workspace::read(&root, &position.package_directory));
            let reachability = cache.entry(root.clone()).or_insert_with(load);
            if reachability.tracer.source.files.have_changed() {
                *reachability = load();
            }
            let source = &mut reachability.tracer.source;
            if let Some(module) = source.module_in(&position.file) {
                let scope = source.scope_at(module, target.name, position.line, position.column);
                return search_in_scope(reachability, scope, target);
            }
        }
    }
    let (source, scope) = Workspace::create_empty();
    let mut findings = search_in_scope(&mut Reachability::new(source), scope, target);
    // An editor that gives no position would show every helper as unseen. The build still reports what is.
    if Root::from_compiler_arguments().is_none() {
        findings.retain(|finding| !matches!(finding.effect, Effect::Unseen(_)));
    }
    findings
}

fn search_in_scope<'a>(reachability: &mut Reachability, scope: ScopeId, target: &Target<'a>) -> Vec<Finding<'a>> {
    let body = scan_target(&reachability.tracer.source, scope, target);
    let facts = reachability.collect_facts(&body);
    let create_finding = |(entry, Fact { kind, site, connection, is_marked }): (Site, Fact)| {
        let effect = match kind {
            FactKind::Effect(effect) => effect,
            // The target's own arguments are known only at run time.
            FactKind::Use(_, Usage::Statement) => Effect::Unseen(Unseen::Statement),
            FactKind::Use(_, Usage::Callback) => Effect::Unseen(Unseen::Callback),
            FactKind::Use(..) => return None,
        };
        let source = site.file.map(|file| {
            let file = &reachability.tracer.source.files[file];
            Source { token: file.text[site.range].to_owned(), location: file.format_location(site.range.start) }
        });
        let token = &target.body[if source.is_some() { entry.range } else { site.range }];
        Some(Finding { token, effect, source, uses_tx: connection.map(|used| used.contains(TX_INDEX)), is_marked })
    };
    facts.into_iter().filter_map(create_finding).collect()
}

/// Counts the tokens in `code` that equal `token` and precede it. Both are subslices of `body`.
fn count_earlier_occurrences(body: &str, code: &str, token: &str) -> usize {
    tokenize(code)
        .into_iter()
        .filter(|other| offset_in(body, other.source()) < offset_in(body, token))
        .map(|other| match other.group() {
            Some(inside) => count_earlier_occurrences(body, inside, token),
            None => usize::from(other.source() == token),
        })
        .sum()
}

#[cfg(test)]
mod tests;
