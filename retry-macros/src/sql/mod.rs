//! Distinguishes SQL writes from reads and from English text. A full parser would increase every user's build
//! time, and would reject the fragments that a query builder concatenates.

mod grammar;
mod reads;

use std::borrow::Cow;

use retry_sql::{Token, tokens};

use self::grammar::{Hints, is_placeholder};
pub(crate) use self::reads::{find_unknown_function, is_built_in_function, is_open_ended, is_read};

const ANALYZE: &[&str] = &["analyze", "analyse"];

/// Returns the verb of the first statement that writes, as a subslice of `text`.
///
/// Text such as "delete from cart" is valid as both SQL and English. It is treated as SQL if `is_sql` is set
/// or if its verb is in upper case.
pub(crate) fn find_write(text: &str, is_sql: bool) -> Option<&str> {
    scan_statements(text, is_sql).or_else(|| {
        // MySQL treats `\'` as an escaped quote. Its replacement has the same length, so offsets are preserved.
        let mysql = Some(expose_executable_comments(text).replace("\\'", "''")).filter(|mysql| mysql != text)?;
        let verb = scan_statements(&mysql, is_sql)?;
        text.get(mysql.substr_range(verb)?)
    })
}

/// Removes the markers of MySQL's `/*!50000 … */` and MariaDB's `/*M! … */`, whose contents are executed. The result
/// has the same length.
fn expose_executable_comments(text: &str) -> Cow<'_, str> {
    if !text.contains("/*!") && !text.contains("/*M!") {
        return text.into();
    }
    let parts = text.split_inclusive("*/").map(|part| {
        match ["/*!", "/*M!"].iter().find_map(|marker| part.split_once(marker)) {
            Some((before, inside)) => {
                let code = inside.trim_start_matches(|character: char| character.is_ascii_digit());
                let padding = " ".repeat(part.len() - before.len() - code.len());
                format!("{before}{padding}{}", code.replace("*/", "  "))
            }
            None => part.to_owned(),
        }
    });
    parts.collect::<String>().into()
}

fn scan_statements(text: &str, is_sql: bool) -> Option<&str> {
    let tokens: Vec<_> = tokens(strip_hash_comments(text)).collect();
    let is_fragment = text.ends_with(' ');
    tokens.split(|&token| token == Token::Symbol(";")).find_map(|statement| {
        let first = *statement.first()?;
        // A write can start later in a WITH or EXPLAIN statement, or in a fragment of a dynamically built query.
        let is_prefix = first.is_any(&["with", "explain"]) || is_placeholder(first) || first.name().is_none();
        if first.is("explain") && !statement.iter().take(8).any(|word| word.is_any(ANALYZE)) {
            return None;
        }
        (0..statement.len()).find_map(|index| {
            let Token::Word(verb) = statement[index] else { return None };
            let starts_statement = index == 0 || (is_prefix && may_precede_statement(statement[index - 1]));
            let is_sql = || is_sql || !verb.contains(char::is_lowercase);
            let is_write = if starts_statement {
                grammar::is_write(verb, &statement[index + 1..], Hints { is_sql: is_sql(), is_fragment })
            } else {
                first.is_any(&["select", "with"]) && grammar::is_write_in_query(statement, index, is_sql)
            };
            is_write.then_some(verb)
        })
    })
}

fn may_precede_statement(token: Token<'_>) -> bool {
    matches!(token, Token::Symbol("(" | ")")) || token.is_any(ANALYZE) || token.is("verbose") || is_placeholder(token)
}

/// Strips leading MySQL `#` comments. Elsewhere in a statement, `#` may be a PostgreSQL operator.
fn strip_hash_comments(mut sql: &str) -> &str {
    while let Some(comment) = sql.trim_ascii_start().strip_prefix('#') {
        sql = comment.split_once('\n').map_or("", |(_, rest)| rest);
    }
    sql
}

/// Whether a function or macro called `name` is assumed to take SQL as an argument.
pub(crate) fn is_query_function(name: &str) -> bool {
    name.contains("query") || name.contains("execute") || name == "raw_sql"
}

/// Returns the verb that `sql` starts with if only a write can follow it, as when a query builder appends the rest.
pub(crate) fn find_leading_write_verb(sql: &str) -> Option<&str> {
    tokens(sql)
        .next()
        .filter(|verb| verb.is_any(&["insert", "update", "delete", "merge", "replace", "truncate"]))?
        .name()
}

/// Whether the first statement opens a transaction.
pub(crate) fn begins_transaction(sql: &str) -> bool {
    let mut tokens = tokens(sql);
    let (verb, next) = (tokens.next(), tokens.next().filter(|&next| next != Token::Symbol(";")));
    match (verb, next) {
        (Some(verb), Some(next)) => {
            verb.is_any(&["begin", "start"]) && next.is_any(&["transaction", "isolation", "work"])
        }
        (verb, _) => verb.is_some_and(|verb| verb.is("begin")),
    }
}

/// Whether any statement is a COMMIT.
pub(crate) fn contains_commit(sql: &str) -> bool {
    has_statement(sql, &["commit"])
}

/// Whether any statement is a COMMIT, or a ROLLBACK that is not to a savepoint.
pub(crate) fn ends_transaction(sql: &str) -> bool {
    has_statement(sql, &["commit", "rollback"])
}

fn has_statement(sql: &str, verbs: &[&str]) -> bool {
    let tokens: Vec<_> = tokens(sql).collect();
    tokens.split(|&token| token == Token::Symbol(";")).any(|statement| match statement {
        [verb, rest @ ..] if verb.is_any(verbs) => {
            rest.iter().all(|word| word.is_any(&["work", "transaction", "and", "no", "chain"]))
        }
        _ => false,
    })
}

#[cfg(test)]
mod tests;
