//! Recognizes SQL that certainly does not write. Whatever is not listed here is unseen.

use retry_sql::Token::{self, Symbol, Word};
use retry_sql::tokens;

use super::grammar::is_placeholder;
use super::{ANALYZE, expose_executable_comments, strip_hash_comments};

/// The verbs of statements that read, or that change only the state of the session or the transaction.
#[rustfmt::skip]
const READ_VERBS: &[&str] = &[
    "begin", "close", "commit", "declare", "desc", "describe", "end", "explain", "fetch", "listen", "lock", "release",
    "reset", "rollback", "savepoint", "select", "show", "signal", "start", "table", "unlisten", "use", "values",
    "with",
];

/// Keywords and type names that a `(` may follow.
const KEYWORDS: &str = "against all and any array as between binary bit by case char character conflict cube cursor \
    decimal distinct else escape except exists explain filter first for from group grouping having ilike in index \
    intersect interval is join key lateral like limit match materialized next not numeric offset on only operator or \
    over partition precision recursive regexp returning rollup row rows select sets similar some table then time \
    timestamp timestamptz to union using values varchar varying when where with within xor zone";

/// The built-in functions of PostgreSQL, MySQL and SQLite that have no effect beyond the session's settings.
const FUNCTIONS: &str = "abbrev abs acos adddate age any_value ascii asin atan atan2 avg bernoulli bin bin_to_uuid \
    bit_and bit_count bit_length bit_or bit_xor bm25 bool_and bool_or broadcast btrim cardinality cast cbrt ceil \
    ceiling changes char_length character_length chr clock_timestamp coalesce col_description concat concat_ws \
    connection_id conv convert convert_from convert_to convert_tz corr cos count covar_pop covar_samp crc32 cume_dist \
    curdate currval curtime database date datediff daterange datetime day dayname dayofmonth dayofweek dayofyear \
    decode degrees dense_rank div elt encode enum_range every exp extract family field find_in_set first_value floor \
    format format_type found_rows from_base64 from_days from_unixtime gcd gen_random_uuid generate_series \
    generate_subscripts get_bit get_byte glob greatest group_concat hashtext hashtextextended hex highlight host hour \
    if ifnull iif inet_aton inet_ntoa inet_server_addr inet_server_port initcap instr int4range int8range isempty \
    isfinite isnull json jsonb julianday lag last_day last_insert_id last_insert_rowid last_value lastval lcase lead \
    least left length likely ln localtime localtimestamp locate log log10 log2 lower lower_inc lower_inf lpad ltrim \
    masklen max md5 mid min minute mod mode month monthname network normalize now nth_value ntile nullif num_nonnulls \
    num_nulls numrange obj_description octet_length overlay percent_rank percentile_cont percentile_disc \
    pg_advisory_xact_lock pg_advisory_xact_lock_shared pg_backend_pid pg_column_size pg_current_wal_lsn \
    pg_database_size pg_indexes_size pg_is_in_recovery pg_last_wal_replay_lsn pg_last_xact_replay_timestamp \
    pg_postmaster_start_time pg_relation_size pg_size_pretty pg_sleep pg_table_size pg_total_relation_size \
    pg_try_advisory_xact_lock pg_typeof pg_wal_lsn_diff phraseto_tsquery pi plainto_tsquery position pow power printf \
    quarter quote quote_ident quote_literal quote_nullable radians rand random randomblob range_agg rank repeat \
    replace reverse right round row_number row_to_json rpad rtrim second set_config setweight sha1 sha2 sha224 sha256 \
    sha384 sha512 sign sin sleep snippet soundex split_part sqlite_version sqrt starts_with statement_timestamp std \
    stddev stddev_pop stddev_samp str_to_date strcmp strftime string_agg string_to_array string_to_table strpos \
    subdate substr substring substring_index sum sysdate system tan time_to_sec timediff timeofday timestampadd \
    timestampdiff timezone total transaction_timestamp translate trim trunc truncate ts_headline ts_rank ts_rank_cd \
    tsrange tstzrange typeof ucase unhex unicode unix_timestamp unixepoch unlikely unnest upper upper_inc upper_inf \
    user utc_date utc_timestamp uuid uuid_to_bin uuidv4 uuidv7 var_pop var_samp variance version websearch_to_tsquery \
    week weekday width_bucket year yearweek zeroblob";

/// Families of built-in functions. Each is listed in full, because a user's function may share its prefix.
#[rustfmt::skip]
const FAMILIES: &[(&[&str], &str)] = &[
    (&["array_"], "agg append cat dims fill length lower ndims position positions prepend remove replace to_json \
        to_string upper"),
    (&["current_"], "database date schema schemas setting time timestamp user"),
    (&["date_"], "add bin format part sub subtract trunc"),
    (&["json_", "jsonb_"], "agg array array_elements array_elements_text array_length arrayagg build_array \
        build_object contains contains_path each each_text exists extract extract_path extract_path_text group_array \
        group_object insert keys length merge_patch object object_agg object_keys objectagg overlaps patch \
        path_exists path_match path_query path_query_array path_query_first populate_record populate_recordset \
        pretty query quote remove replace search set strip_nulls table to_record to_recordset tree type typeof \
        unquote valid value"),
    (&["justify_"], "days hours interval"),
    (&["make_"], "date interval time timestamp timestamptz"),
    (&["pg_get_"], "constraintdef expr functiondef indexdef serial_sequence viewdef"),
    (&["pragma_"], "foreign_key_list index_list page_count page_size table_info"),
    (&["regexp_"], "count instr like match matches replace split_to_array split_to_table substr"),
    (&["to_"], "base64 char date days hex json jsonb number regclass regtype timestamp tsquery tsvector"),
];

/// Whether every statement in `sql` is of a kind that does not write. Its functions are not examined.
pub(crate) fn is_read(sql: &str) -> bool {
    let sql = expose_executable_comments(sql);
    let tokens: Vec<_> = tokens(strip_hash_comments(&sql)).collect();
    tokens.split(|&token| token == Symbol(";")).enumerate().all(|(index, statement)| {
        let start = statement.iter().take_while(|&&token| token == Symbol("(")).count();
        let contains_any = |keywords| statement.iter().any(|token| token.is_any(keywords));
        match statement[start..] {
            [] => true,
            // After a `;`, `is_open_ended` is true, so what fills the placeholder is checked separately.
            [verb, ..] if is_placeholder(verb) => index > 0,
            [verb, ..] if verb.is("set") => {
                !contains_any(&["global", "persist", "persist_only", "password", "statement"])
            }
            // MariaDB's `BEGIN NOT ATOMIC` starts a block of statements.
            [verb, next, ..] if verb.is("begin") && next.is("not") => false,
            [verb, next, ..] if verb.is_any(&["commit", "rollback"]) && next.is("prepared") => false,
            [verb, next, ..] if verb.is("start") => next.is("transaction"),
            [verb, ..] if verb.is("pragma") => !statement.contains(&Symbol("=")),
            [verb, ..] if verb.is("copy") => contains_any(&["stdout"]) && !has_write_keyword(statement),
            [verb, ..] if verb.is("show") || (verb.is("explain") && !contains_any(ANALYZE)) => true,
            [verb, ..] => verb.is_any(READ_VERBS) && !has_write_keyword(statement),
        }
    })
}

/// Whether `statement` has a keyword of a write, in a form that the grammar of writes may not know.
fn has_write_keyword(statement: &[Token<'_>]) -> bool {
    statement.array_windows().any(|&[before, token, after]| match token {
        // `NEXT VALUE FOR` advances a sequence.
        _ if token.is("value") => before.is("next") && after.is("for"),
        // `INTO @variable` sets a variable of a MySQL session.
        _ if token.is("into") => after != Symbol("@"),
        _ => {
            token.is_any(&["insert", "update", "delete", "merge", "execute"])
                && matches!(after, Word(_) | Token::QuotedName(_))
                && (matches!(before, Symbol("(" | ")")) || before.is_any(ANALYZE) || before.is("verbose"))
        }
    })
}

/// Whether text that is inserted into `sql`, or appended to it, could be a statement of its own.
pub(crate) fn is_open_ended(sql: &str) -> bool {
    let tokens: Vec<_> = tokens(sql).collect();
    let has_prefix = tokens.first().is_some_and(|first| first.is_any(&["with", "explain"]));
    let mut depth = 0;
    let has_main_query = tokens.iter().any(|&token| {
        depth += i32::from(token == Symbol("(")) - i32::from(token == Symbol(")"));
        depth == 0 && token.is_any(&["select", "table", "values"])
    });
    let has_statement_placeholder = tokens.array_windows().any(|&[first, second, third]| {
        let starts_subquery = has_prefix && first.is_any(&["as", "materialized"]) && second == Symbol("(");
        is_placeholder(third) && (starts_subquery || second == Symbol(";"))
    });
    (has_prefix && !has_main_query) || has_statement_placeholder || sql.ends_with("; ")
}

/// Returns the first function in `sql` that is not known to be free of effects.
pub(crate) fn find_unknown_function(sql: &str) -> Option<&str> {
    let tokens: Vec<_> = tokens(sql).collect();
    if tokens.first().is_some_and(|verb| verb.is("pragma")) {
        return None;
    }
    (0..tokens.len()).find_map(|index| {
        let (before, [token, Symbol("("), after @ ..]) = tokens.split_at(index) else { return None };
        let name = token.name().filter(|name| !contains_word(KEYWORDS, name) || matches!(before, [.., Symbol(".")]))?;
        let is_known = match before {
            [.., schema, Symbol(".")] => schema.is("pg_catalog") && is_built_in_function(name),
            // A type's modifiers, or the column names of an alias or a table.
            [.., Symbol("::")] => true,
            [.., Symbol(")")] if !follows_distinct_on(before) => true,
            [.., keyword] if keyword.is_any(&["as", "with", "recursive", "copy", "ordinality"]) => true,
            _ => {
                is_built_in_function(name)
                    || (matches!(before, [.., Symbol(")"), Symbol(",")]) && is_cte_column_list(after))
            }
        };
        (!is_known).then_some(name)
    })
}

/// Whether `tokens` ends with `DISTINCT ON (…)`.
fn follows_distinct_on(tokens: &[Token<'_>]) -> bool {
    let mut depth = 0;
    let start = tokens.iter().rposition(|&token| {
        depth += i32::from(token == Symbol(")")) - i32::from(token == Symbol("("));
        depth == 0
    });
    matches!(tokens[..start.unwrap_or(0)], [.., first, second] if first.is("distinct") && second.is("on"))
}

/// Whether `tokens` starts with `a, b) AS (`, and then a query.
fn is_cte_column_list(tokens: &[Token<'_>]) -> bool {
    let length = tokens.iter().take_while(|token| token.name().is_some() || **token == Symbol(",")).count();
    matches!(tokens[length..], [Symbol(")"), keyword, Symbol("("), first, ..]
        if keyword.is("as") && (first == Symbol("(") || is_placeholder(first) || first.is_any(&["select", "values", "table", "with"])))
}

pub(crate) fn is_built_in_function(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let is_in_family = |&(prefixes, suffixes): &(&[&str], &str)| {
        prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix)).any(|suffix| contains_word(suffixes, suffix))
    };
    contains_word(FUNCTIONS, &name) || contains_word(KEYWORDS, &name) || FAMILIES.iter().any(is_in_family)
}

fn contains_word(list: &str, word: &str) -> bool {
    list.split(' ').any(|entry| entry.eq_ignore_ascii_case(word))
}
