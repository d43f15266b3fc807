//! Rejects a body that a retry could make write twice, based on what `analysis` finds in it.

use proc_macro2::Group;
use syn::{Error, Signature};

use super::function_text::FunctionText;
use super::options::Options;
use super::pool_use::TRANSACTION_END_HELP;
use crate::analysis::effect::{Effect, UnsafeRequest, Unseen};
use crate::analysis::{self, Finding};
use crate::tokens::contains_ident;

const WRITE_HELP: &str = "add `transaction(tx = <pool>)` to commit it exactly once,
      or `idempotent` if a repeat has no further effect and returns the same result";

const UNSEEN_HELP: &str = "add `read_only` if it only reads, or `transaction(tx = <pool>)` if it writes";

pub(super) fn check(options: &Options, signature: &Signature, block: &Group) -> syn::Result<()> {
    let tx = options.transaction.as_ref().map(|transaction| transaction.name.to_string());
    if tx.is_none() && options.idempotent {
        return Ok(());
    }
    let text = FunctionText::new(signature, block);
    let target = text.as_target(tx.as_deref());
    let findings = analysis::search(&target);
    let violation = match &tx {
        Some(tx) => findings.iter().find_map(|finding| Some((finding, check_in_transaction(options, tx, finding)?))),
        None => check_without_transaction(options, &findings),
    };
    let violation =
        violation.or_else(|| findings.iter().find_map(|found| Some((found, check_request(options, found)?))));
    violation.map_or(Ok(()), |(finding, message)| Err(Error::new(text.find_span(&target, finding), message)))
}

fn check_request(options: &Options, finding: &Finding<'_>) -> Option<String> {
    let (subject, location) = (format_subject(finding.token), format_location(finding));
    match finding.effect {
        _ if options.idempotent => None,
        Effect::Request(UnsafeRequest::Keyless(method)) => {
            let destination = if options.transaction.is_some() { "`after_commit`" } else { "the caller" };
            Some(format!(
                "{subject} makes a {method} request{location} with no idempotency key, so a retry could apply it twice\n\
                 help: add `.idempotency_key(key)` if the server applies each key once, or move the request to {destination},\n      \
                 or add `idempotent` if a repeat has no further effect"
            ))
        }
        Effect::Request(UnsafeRequest::GeneratedKey) => Some(format!(
            "{subject} generates a new idempotency key{location} in each attempt, so a retry could apply its request twice\n\
             help: create the key in the caller, and pass it as an argument"
        )),
        _ => None,
    }
}

fn check_in_transaction(options: &Options, tx: &str, finding: &Finding<'_>) -> Option<String> {
    let (subject, location) = (format_subject(finding.token), format_location(finding));
    Some(match (&finding.effect, finding.uses_tx?) {
        (Effect::Write(verb), false) if !options.idempotent => format!(
            "{subject} runs `{verb}`{location} outside `{tx}`, so a retry would repeat it\n\
             help: send it through `{tx}`, or move it to `after_commit`"
        ),
        (Effect::TransactionEnd, true) => {
            format!(
                "{subject} commits or rolls back `{tx}`{location}\nhelp: remove that statement; {TRANSACTION_END_HELP}"
            )
        }
        (Effect::Hook, true) => format!(
            "{subject} registers a hook{location} inside a savepoint, \
             and the hook would survive the savepoint's rollback\n\
             help: move it after the savepoint's commit, or replace the savepoint with a call to a \
             `transaction(tx = <the open transaction>)` function"
        ),
        _ => return None,
    })
}

fn check_without_transaction<'f, 'a>(
    options: &Options,
    findings: &'f [Finding<'a>],
) -> Option<(&'f Finding<'a>, String)> {
    let find =
        |predicate: fn(&Effect) -> bool| findings.iter().find(|found| !found.is_marked && predicate(&found.effect));
    let commit = find(|effect| *effect == Effect::Commit);
    if let Some(write) = find(|effect| matches!(effect, Effect::Write(_))) {
        // A commit is reported first, because its fix also covers the writes before it.
        let finding = commit.unwrap_or(write);
        return Some((finding, format_write_error(finding)));
    }
    if options.read_only {
        return None;
    }
    // A transaction that began elsewhere may hold writes.
    if let Some(commit) = commit.filter(|_| find(|effect| *effect == Effect::Begin).is_none()) {
        return Some((commit, format_write_error(commit)));
    }
    // Code that has nothing to do with a database may take callbacks and the like without a declaration.
    let uses_database =
        commit.is_some() || ["pg", "mysql", "sqlite"].iter().any(|name| contains_ident(&options.classify, name));
    findings.iter().find_map(|finding| match &finding.effect {
        Effect::Unseen(reason) if uses_database && !finding.is_marked => {
            Some((finding, format_unseen_error(finding, reason)))
        }
        _ => None,
    })
}

fn format_write_error(finding: &Finding<'_>) -> String {
    let (subject, location) = (format_subject(finding.token), format_location(finding));
    let problem = match (&finding.effect, &finding.source) {
        (Effect::Write(verb), None) => format!("this `{verb}` would run again if its reply were lost"),
        (Effect::Write(_), Some(_)) => {
            format!("{subject} writes{location}, and would write again if a reply were lost")
        }
        (_, None) => "this transaction would commit twice if the reply to its COMMIT were lost".to_owned(),
        (_, Some(_)) => format!("{subject} commits{location}, and would commit again if the reply were lost"),
    };
    let prerequisite =
        if finding.effect == Effect::Commit { "remove the explicit begin and commit, then " } else { "" };
    format!("{problem}\nhelp: {prerequisite}{WRITE_HELP}")
}

fn format_unseen_error(finding: &Finding<'_>, reason: &Unseen) -> String {
    let problem = match reason {
        Unseen::Statement => "has SQL whose statement kind is not known at compile time",
        Unseen::SqlFunction(name) => &format!("calls the SQL function `{name}`, which is not known to only read"),
        Unseen::Callback => "runs a callback",
        Unseen::TraitMethod => "is a trait method with no visible impl",
        Unseen::ThirdParty => "is a third-party function that receives a pool or a connection",
        Unseen::Unresolved => "has no source that can be read",
        Unseen::Ambiguous => "has a receiver of unknown type, and a method with that name writes",
    };
    let (subject, location) = (format_subject(finding.token), format_location(finding));
    let culprit = match &finding.source {
        Some(source) if is_identifier(&source.token) => format!("`{}`{location}", source.token),
        Some(_) => format!("the source{location}"),
        None => "it".to_owned(),
    };
    format!("{subject} may write: {culprit} {problem}\nhelp: {UNSEEN_HELP}")
}

fn format_subject(token: &str) -> String {
    match token {
        _ if is_identifier(token) => format!("`{token}`"),
        _ if token.ends_with(['"', '#']) => "this string".to_owned(),
        _ => "this call".to_owned(),
    }
}

fn format_location(finding: &Finding<'_>) -> String {
    finding.source.as_ref().map_or_default(|source| format!(" ({})", source.location))
}

fn is_identifier(token: &str) -> bool {
    !token.is_empty()
        && token.trim_prefix("r#").chars().all(|character| character.is_alphanumeric() || character == '_')
}
