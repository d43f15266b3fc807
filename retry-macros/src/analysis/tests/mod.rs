//! Each test writes a small crate to a temporary directory, and searches its function `subject`.

mod crates;
mod http;
mod outbox;
mod properties;
mod transactions;
mod unseen;
mod writes;

use std::fs;

use tempfile::TempDir;

use super::effect::Effect;
use super::source::lexer::{Token, offset_in, tokenize};
use super::{Finding, Position, Target, search};

struct Package(TempDir);

impl Package {
    fn new(files: &[(&str, &str)]) -> Self {
        let package = Self(TempDir::new().unwrap());
        files.iter().for_each(|(path, text)| package.write(path, text));
        package
    }

    /// Writes `text` to `path`, replacing `WRITE` with a string literal that contains a DELETE.
    fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text.replace("WRITE", "\"DELETE FROM t\"")).unwrap();
    }

    /// Searches the function `subject` in `path`, in which `tx` is the transaction.
    fn map_findings<T>(&self, path: &str, callback: impl FnMut(&Finding<'_>) -> Option<T>) -> Vec<T> {
        let file = self.0.path().join(path);
        let text = fs::read_to_string(&file).unwrap();
        let (before, rest) = text.split_at(text.find("fn subject").unwrap() + 3);
        let body = tokenize(rest).into_iter().find(|token| matches!(token, Token::Braces(_))).unwrap().source();
        let (line, column) = (before.lines().count(), before.lines().last().unwrap().len() + 1);
        let package_directory = file.ancestors().find(|directory| directory.join("Cargo.toml").is_file());
        let package_directory = package_directory.unwrap_or(self.0.path()).to_owned();
        let position = Some(Position { file, line, column, package_directory });
        let signature = &rest[..offset_in(rest, body) - 1];
        let target = Target { name: "subject", signature, body, tx: Some("tx"), position };
        search(&target).iter().filter_map(callback).collect()
    }

    /// Returns the reported token and the location of the first write.
    fn describe_write(&self, path: &str) -> Option<String> {
        let directory = format!("{}/", self.0.path().canonicalize().unwrap().display());
        let writes = self.map_findings(path, |finding| {
            let location = finding.source.as_ref().map_or("", |source| &source.location);
            is_write(finding).then(|| format!("{} {}", finding.token, location.replace(&directory, "")))
        });
        writes.into_iter().next()
    }
}

fn is_write(finding: &Finding<'_>) -> bool {
    matches!(finding.effect, Effect::Write(_))
}

/// Asserts that each of `matching` has a finding that satisfies `predicate`, and that none of `others` does. Each
/// body replaces `BODY` in `items`, or becomes the body of an appended function `subject`.
#[track_caller]
fn assert_effects(items: &str, predicate: impl Fn(&Finding<'_>) -> bool, matching: &[&str], others: &[&str]) {
    let items =
        if items.contains("BODY") { items.to_owned() } else { format!("{items} async fn subject() {{ BODY }}") };
    let mismatches: Vec<_> = (matching.iter().chain(others))
        .map(|body| {
            let package = Package::new(&[("src/lib.rs", &items.replace("BODY", body))]);
            (body, package.map_findings("src/lib.rs", |finding| predicate(finding).then(|| finding.effect.clone())))
        })
        .filter(|(body, effects)| effects.is_empty() == matching.contains(body))
        .collect();
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[track_caller]
fn assert_writes(items: &str, writers: &[&str], readers: &[&str]) {
    assert_effects(items, is_write, writers, readers);
}
