//! Matches the tokens after a verb against the grammar of that verb's statement, to rule out English text.

use retry_sql::Token::{self, Symbol, Value, Word};

type Tokens<'a> = &'a [Token<'a>];

/// Context that decides whether text that is valid as both SQL and English is treated as SQL.
#[derive(Clone, Copy)]
pub(super) struct Hints {
    /// The verb is in upper case, or the text is an argument of a query function.
    pub(super) is_sql: bool,
    /// The text ends in a space, so a query builder probably appends to it.
    pub(super) is_fragment: bool,
}

/// The maximum number of tokens examined after a verb. The limit keeps the scan linear.
const LOOKAHEAD: usize = 256;

/// English words that are not accepted as identifiers, as in "update failed".
#[rustfmt::skip]
const PROSE_WORDS: &[&str] = &[
    "an", "complete", "completed", "denied", "done", "error", "failed", "failure", "for", "is", "it", "me", "my",
    "not", "ok", "our", "succeeded", "successful", "that", "the", "this", "us", "was", "your",
];

#[rustfmt::skip]
const MODIFIERS: &[&str] = &[
    "abort", "concurrently", "constraint", "delayed", "fail", "foreign", "fulltext", "global", "high_priority",
    "ignore", "local", "low_priority", "materialized", "only", "or", "quick", "recursive", "replace", "rollback",
    "temp", "temporary", "unique", "unlogged", "virtual",
];

#[rustfmt::skip]
const OBJECTS: &[&str] = &[
    "aggregate", "collation", "column", "database", "domain", "event", "extension", "function", "index", "owned",
    "policy", "procedure", "publication", "role", "rule", "schema", "sequence", "server", "statistics",
    "subscription", "system", "table", "tablespace", "trigger", "type", "user", "view",
];

/// Whether `verb` followed by `rest` is a statement that writes.
pub(super) fn is_write(verb: &str, rest: Tokens<'_>, hints: Hints) -> bool {
    let rest = &rest[..rest.len().min(LOOKAHEAD)];
    let matches_grammar = match verb.to_ascii_lowercase().as_str() {
        "insert" | "replace" => is_insert,
        "update" => is_update,
        "delete" => is_delete,
        "merge" => is_merge,
        "copy" => is_copy,
        "truncate" => is_truncate,
        "call" => is_call,
        "do" => is_do_block,
        "notify" => is_notify,
        "create" | "alter" | "drop" => is_ddl,
        "grant" | "revoke" => is_grant_or_revoke,
        "refresh" => return strip_keyword(rest, &["materialized"]).is_some_and(|rest| is_ddl(rest, hints)),
        "comment" => return strip_keyword(rest, &["on"]).is_some_and(|rest| hints.is_sql && is_ddl(rest, hints)),
        "rename" | "reindex" => return hints.is_sql && is_ddl(rest, hints),
        "load" => return strip_keyword(rest, &["data"]).is_some_and(|rest| contains_keyword(rest, "infile")),
        _ => return false,
    };
    // A query builder appends the rest of the statement, as after `"DELETE FROM "`.
    let is_incomplete = hints.is_sql && hints.is_fragment && matches!(rest, [word] if word.is_any(&["into", "from"]));
    is_incomplete || matches_grammar(rest, hints)
}

/// `SELECT pg_notify(…)` is a NOTIFY, and `SELECT … INTO t FROM` creates a table.
pub(super) fn is_write_in_query(query: Tokens<'_>, index: usize, is_sql: impl Fn() -> bool) -> bool {
    match &query[index..] {
        [function, Symbol("("), ..] => function.is("pg_notify"),
        [into, rest @ ..] if into.is("into") && is_sql() => {
            strip_name(skip_keywords(skip_keywords(rest, MODIFIERS), &["table"]))
                .is_some_and(|rest| starts_with_keyword(rest, &["from"]))
        }
        _ => false,
    }
}

fn is_insert(rest: Tokens<'_>, hints: Hints) -> bool {
    let rest = skip_keywords(rest, MODIFIERS);
    let Some(table) = strip_keyword(rest, &["into"]) else {
        // MySQL needs no INTO.
        return hints.is_sql && strip_name(rest).is_some_and(|rest| !rest.is_empty() && has_rows(rest, hints));
    };
    let Some(rest) = strip_name(table) else { return false };
    let rest = strip_keyword(rest, &["as"]).and_then(strip_name).unwrap_or(rest);
    has_rows(rest, hints) || (hints.is_sql && starts_with_placeholder(rest))
}

fn has_rows(rest: Tokens<'_>, hints: Hints) -> bool {
    match rest {
        [] => hints.is_sql || hints.is_fragment,
        [Symbol("("), query, ..] if query.is_any(&["select", "with"]) => true,
        [Symbol("("), columns @ ..] => match strip_names(columns).unwrap_or(columns) {
            [] | [Symbol(")")] => hints.is_sql || hints.is_fragment || has_comma(columns),
            [Symbol(")"), rest @ ..] => {
                starts_with_keyword(rest, &["values", "value", "select", "with", "table", "overriding"])
                    || starts_with_placeholder(rest)
                    || rest.first() == Some(&Symbol("("))
            }
            _ => false,
        },
        [values, rows @ ..] if values.is_any(&["values", "value"]) => {
            matches!(rows, [] | [Symbol("("), ..])
                || starts_with_keyword(rows, &["row"])
                || starts_with_placeholder(rows)
        }
        [default, rest @ ..] if default.is("default") => starts_with_keyword(rest, &["values"]),
        [set, rest @ ..] if set.is("set") => is_assignment_list(rest, hints),
        [with, rest @ ..] if with.is("with") => contains_keyword(rest, "select"),
        _ => {
            starts_with_keyword(rest, &["select", "overriding"])
                || (hints.is_sql && starts_with_keyword(rest, &["table"]))
        }
    }
}

fn is_update(rest: Tokens<'_>, hints: Hints) -> bool {
    let Some(rest) = strip_name(skip_keywords(rest, MODIFIERS)) else { return false };
    let set = rest.iter().position(|word| word.is("set"));
    match set.map(|index| (&rest[..index], &rest[index + 1..])) {
        Some((tables, list)) => {
            let is_alias = skip_keywords(tables, &["as"]).len() <= 1;
            (is_alias || contains_keyword(tables, "join") || has_comma(tables)) && is_assignment_list(list, hints)
        }
        None => hints.is_sql && hints.is_fragment && rest.is_empty(),
    }
}

/// Whether `list` starts like the assignments after SET.
fn is_assignment_list(list: Tokens<'_>, hints: Hints) -> bool {
    match list {
        [] => hints.is_sql || hints.is_fragment,
        [Symbol("("), columns @ ..] => matches!(strip_names(columns), Some([Symbol(")"), Symbol("="), ..])),
        [_, Symbol("=" | "["), ..] | [_, Symbol("."), _, Symbol("=" | "."), ..] => true,
        _ => starts_with_placeholder(list) && (hints.is_sql || contains_keyword(list, "where")),
    }
}

fn is_delete(rest: Tokens<'_>, hints: Hints) -> bool {
    let rest = skip_keywords(rest, MODIFIERS);
    let Some(table) = strip_keyword(rest, &["from"]) else {
        // MySQL's `DELETE t FROM t JOIN u`.
        let tables = strip_names(rest).and_then(|rest| strip_keyword(rest, &["from"]));
        return tables.is_some_and(|tables| is_condition(tables) && (hints.is_sql || contains_keyword(tables, "join")));
    };
    let Some(rest) = strip_names(skip_keywords(table, &["only"])) else { return false };
    let has_clause = |rest: Tokens<'_>| {
        starts_with_keyword(rest, &["where", "using", "returning", "order", "limit"])
            && (hints.is_sql || hints.is_fragment || is_condition(rest))
    };
    if is_statement_end(rest) || starts_with_placeholder(rest) {
        return hints.is_sql || hints.is_fragment || is_identifier(table);
    }
    has_clause(rest) || strip_name(skip_keywords(rest, &["as"])).is_some_and(has_clause)
}

fn is_merge(rest: Tokens<'_>, hints: Hints) -> bool {
    let rest = strip_keyword(rest, &["into"]).and_then(|table| strip_name(skip_keywords(table, &["only"])));
    rest.is_some_and(|rest| {
        contains_keyword(rest, "matched") || (hints.is_sql && (rest.is_empty() || contains_keyword(rest, "using")))
    })
}

fn is_copy(rest: Tokens<'_>, hints: Hints) -> bool {
    let (source, is_sql) = match strip_name(rest) {
        Some([Symbol("("), columns @ ..]) => (strip_names(columns).and_then(|rest| rest.get(1..)), true),
        source => (source, hints.is_sql || is_identifier(rest)),
    };
    let source = source.and_then(|rest| strip_keyword(rest, &["from"]));
    is_sql
        && source
            .is_some_and(|source| starts_with_keyword(source, &["stdin", "program"]) || source.first() == Some(&Value))
}

fn is_truncate(rest: Tokens<'_>, hints: Hints) -> bool {
    let tables = skip_keywords(rest, &["table", "only"]);
    strip_names(tables).is_some_and(|options| {
        starts_with_keyword(options, &["cascade", "restart", "restrict"])
            || (options.is_empty() && (hints.is_sql || starts_with_keyword(rest, &["table"])))
    })
}

fn is_call(rest: Tokens<'_>, hints: Hints) -> bool {
    matches!(strip_name(rest), Some([Symbol("("), arguments @ .., Symbol(")")]) if hints.is_sql || arguments.contains(&Value))
}

fn is_do_block(rest: Tokens<'_>, hints: Hints) -> bool {
    match rest {
        [Value] => hints.is_sql,
        [language, _, Value] | [Value, language, _] => language.is("language"),
        _ => false,
    }
}

fn is_notify(rest: Tokens<'_>, hints: Hints) -> bool {
    match strip_name(rest) {
        Some([]) => hints.is_sql,
        Some([Symbol(","), payload]) => *payload == Value || (hints.is_sql && is_placeholder(*payload)),
        _ => false,
    }
}

fn is_ddl(rest: Tokens<'_>, hints: Hints) -> bool {
    let Some(name) =
        strip_keyword(skip_keywords(rest, MODIFIERS), OBJECTS).map(|rest| skip_keywords(rest, &["concurrently"]))
    else {
        return false;
    };
    if strip_keyword(name, &["if"]).is_some_and(|rest| starts_with_keyword(skip_keywords(rest, &["not"]), &["exists"]))
    {
        return hints.is_sql || !name.last().is_some_and(|last| last.is("exists"));
    }
    match strip_name(name) {
        None => hints.is_sql && (name.first() == Some(&Value) || (name.is_empty() && hints.is_fragment)),
        Some(rest) if hints.is_sql => !starts_with_keyword(rest, &["failed"]),
        // A column and its type, or an index's columns.
        Some([Symbol("("), _, Word(_), ..]) => starts_with_keyword(skip_keywords(rest, MODIFIERS), &["table"]),
        Some([on, _, Symbol("("), ..]) if on.is("on") => true,
        Some([first, second, ..]) => {
            (first.is("as") && second.is_any(&["select", "enum"])) || second.is_any(&["column", "constraint"])
        }
        Some(_) => false,
    }
}

fn is_grant_or_revoke(rest: Tokens<'_>, hints: Hints) -> bool {
    hints.is_sql
        && (contains_keyword(rest, "to") || contains_keyword(rest, "from"))
        && (contains_keyword(rest, "on") || rest.len() == 3)
}

/// Whether `token` is a `format!` placeholder.
pub(super) fn is_placeholder(token: Token<'_>) -> bool {
    matches!(token, Word(word) if word.starts_with('{'))
}

fn starts_with_placeholder(tokens: Tokens<'_>) -> bool {
    tokens.first().copied().is_some_and(is_placeholder)
}

/// Whether the first name is qualified or contains `_`, so that it cannot be an English word.
fn is_identifier(tokens: Tokens<'_>) -> bool {
    matches!(tokens, [_, Symbol("."), Word(_), ..]) || matches!(tokens, [Word(name), ..] if name.contains('_'))
}

/// Whether `tokens` contains an operator, a value or a keyword that English text would not.
fn is_condition(tokens: Tokens<'_>) -> bool {
    tokens.iter().any(|&token| {
        matches!(token, Value | Symbol("=" | "<" | ">" | "<>" | "!=" | "*"))
            || token.is_any(&["null", "select", "returning"])
            || is_placeholder(token)
    })
}

fn is_statement_end(tokens: Tokens<'_>) -> bool {
    matches!(tokens, [] | [Symbol(")"), ..])
}

fn starts_with_keyword(tokens: Tokens<'_>, keywords: &[&str]) -> bool {
    tokens.first().is_some_and(|first| first.is_any(keywords))
}

fn contains_keyword(tokens: Tokens<'_>, keyword: &str) -> bool {
    tokens.iter().any(|token| token.is(keyword))
}

fn has_comma(tokens: Tokens<'_>) -> bool {
    tokens.contains(&Symbol(","))
}

fn strip_keyword<'a>(tokens: Tokens<'a>, keywords: &[&str]) -> Option<Tokens<'a>> {
    starts_with_keyword(tokens, keywords).then(|| &tokens[1..])
}

fn skip_keywords<'a>(tokens: Tokens<'a>, keywords: &[&str]) -> Tokens<'a> {
    &tokens[tokens.iter().take_while(|token| token.is_any(keywords)).count()..]
}

/// Returns the tokens after a leading `name` or `schema.name`.
fn strip_name(tokens: Tokens<'_>) -> Option<Tokens<'_>> {
    let (name, mut rest) = tokens.split_first().filter(|(name, _)| name.name().is_some())?;
    while let [Symbol("."), part, after @ ..] = rest
        && part.name().is_some()
    {
        rest = after;
    }
    // In a column list such as `(id, error)`, `PROSE_WORDS` are identifiers too.
    (!name.is_any(PROSE_WORDS) || matches!(rest, [Symbol("," | ")"), ..])).then_some(rest)
}

/// Returns the tokens after a leading list of names, such as `a, b, c`.
fn strip_names(tokens: Tokens<'_>) -> Option<Tokens<'_>> {
    let mut rest = strip_name(tokens)?;
    while let [Symbol(","), next @ ..] = rest {
        rest = strip_name(next).unwrap_or(next);
    }
    Some(rest)
}
