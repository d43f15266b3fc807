//! Determines from a statement's text whether it is safe to send again.

use retry_sql::{Token, tokens};

/// The kinds of statement, from the safest to resend to the least safe.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum StatementKind {
    /// A query that calls only well-known functions that do not write.
    Read,
    /// A query that may write, for example through a function. Only the server can determine that.
    Query,
    /// An atomic write.
    Write,
    /// SQL that can commit partway through, so an error never proves that nothing was applied.
    Script,
}

impl StatementKind {
    pub(crate) fn from_sql(sql: &str) -> Self {
        let mut tokens = tokens(sql).skip_while(|token| matches!(token, Token::Symbol("(" | ";")));
        let Some(mut previous) = tokens.next() else { return Self::Read };
        let mut kind = if previous.is_any(&["select", "with", "values", "table", "show"]) {
            Self::Read
        } else if previous.is_any(&["insert", "update", "delete", "merge"]) {
            Self::Write
        } else {
            return Self::Script;
        };
        // A server setting decides whether a backslash escapes a quote, so the lexer could miss a `;`.
        if sql.contains("\\'") && sql.trim_end_matches([';', ' ', '\n']).contains(';') {
            return Self::Script;
        }
        for token in tokens {
            if previous == Token::Symbol(";") && token != previous {
                return Self::Script;
            }
            if kind == Self::Read && may_write(previous, token) {
                kind = Self::Query;
            }
            previous = token;
        }
        kind
    }
}

fn may_write(previous: Token<'_>, token: Token<'_>) -> bool {
    match token {
        Token::Symbol("(") => previous.name().is_some() && !previous.is_any(READ_ONLY_CALL_NAMES),
        _ => token.is_any(&["into", "update", "delete"]),
    }
}

/// Keywords and common built-in functions that do not write. Omitting a name can only prevent a retry.
#[rustfmt::skip]
const READ_ONLY_CALL_NAMES: &[&str] = &[
    "all", "and", "any", "array", "as", "between", "by", "case", "cast", "distinct", "else", "except", "exists", "filter",
    "from", "group", "having", "ilike", "in", "intersect", "join", "lateral", "like", "limit", "materialized", "not",
    "offset", "on", "or", "over", "row", "select", "some", "then", "union", "using", "values", "when", "where",
    "abs", "array_agg", "array_length", "avg", "bool_and", "bool_or", "cardinality", "coalesce", "concat", "count",
    "date_trunc", "extract", "generate_series", "greatest", "json_agg", "json_build_object", "jsonb_agg",
    "jsonb_build_object", "least", "length", "lower", "max", "min", "now", "nullif", "numeric", "rank", "round",
    "row_number", "row_to_json", "string_agg", "substring", "sum", "to_char", "to_json", "to_jsonb", "trim", "unnest",
    "upper", "varchar",
];

/// Returns the parameters of the query that checks `sql` for volatile functions: the called names, all names and all
/// symbols. Returns `None` if a name uses Unicode escapes.
pub(crate) fn extract_names(sql: &str) -> Option<[String; 3]> {
    let (mut called, mut names, mut symbols) = (Vec::new(), Vec::new(), String::new());
    let mut previous = Token::Value;
    for token in tokens(sql) {
        match token {
            Token::Word(word) => names.push(quote_array_element(&word.to_ascii_lowercase())),
            Token::QuotedName(name) => names.push(quote_array_element(&name.replace("\"\"", "\""))),
            Token::Symbol("&") if previous.is("u") => return None,
            Token::Symbol("(") if previous.name().is_some() => called.extend(names.last().cloned()),
            Token::Symbol(symbol) => symbols.push_str(symbol),
            // The lexer treats the `?` operator as a MySQL placeholder.
            Token::Value if sql.contains('?') => symbols.push('?'),
            Token::Value => {}
        }
        previous = token;
    }
    let array = |elements: Vec<String>| format!("{{{}}}", elements.join(","));
    Some([array(called), array(names), symbols])
}

fn quote_array_element(name: &str) -> String {
    format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classifies_statements() {
        for (sql, kind) in [
            ("/* a; b */ SeLeCt COUNT(*) FROM t WHERE id IN (1, 2); -- done", StatementKind::Read),
            ("(SELECT 'insert into t; claim()') UNION (SELECT $$;$$)", StatementKind::Read),
            ("WITH a AS (SELECT 1) TABLE a", StatementKind::Read),
            ("", StatementKind::Read),
            ("SELECT claim /* now */ (1)", StatementKind::Query),
            ("SELECT \"count\"(1)", StatementKind::Query),
            ("WITH a AS (DELETE FROM t RETURNING *) TABLE a", StatementKind::Query),
            ("SELECT * INTO copy FROM t", StatementKind::Query),
            ("insert into t values (1);", StatementKind::Write),
            ("SELECT 1; COMMIT", StatementKind::Script),
            (r"SELECT 'a\''; DELETE FROM t; --'", StatementKind::Script),
            ("CALL p()", StatementKind::Script),
            ("CREATE INDEX CONCURRENTLY i ON t (a)", StatementKind::Script),
        ] {
            assert_eq!(StatementKind::from_sql(sql), kind, "{sql}");
        }
    }

    #[test]
    fn finds_calls_with_any_quoting_or_case() {
        let [called, names, symbols] = extract_names("SELECT app.Claim -- why\n(1) <+> \"My \"\"f\"(), 'g()'").unwrap();
        assert_eq!((&*called, &*symbols), (r#"{"claim","My \"f"}"#, ".)<+>),"));
        assert_eq!(names, r#"{"select","app","claim","My \"f"}"#);
        assert_eq!(extract_names(r#"SELECT U&"cl\0061im"()"#), None);
    }
}
