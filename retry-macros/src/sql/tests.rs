use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{ends_transaction, find_unknown_function, find_write, is_open_ended, is_read};

/// Writes that cannot be English text, so they are detected in any letter case.
const WRITES: &[&str] = &[
    "INSERT INTO t ( a , error ) VALUES ( $1 , $2 ) ON CONFLICT DO NOTHING",
    "INSERT INTO app . \"T\" AS t SELECT 1 WHERE NOT EXISTS ( SELECT FROM t )",
    "INSERT IGNORE INTO `t` SET a = ?",
    "INSERT OR REPLACE INTO t DEFAULT VALUES",
    "INSERT INTO {table} ( {columns} ) VALUES {rows}",
    "INSERT INTO t ( a ) ( SELECT 1 )",
    "REPLACE INTO t VALUES ( 1 )",
    "UPDATE t SET a = 1",
    "UPDATE ONLY app . t AS x SET ( a , b ) = ( 1 , 2 )",
    "UPDATE t JOIN u ON t . id = u . id SET u . n = 1",
    "UPDATE jobs SET owner = $1 WHERE id = ( SELECT id FROM jobs FOR UPDATE SKIP LOCKED )",
    "DELETE FROM t WHERE id = $1",
    "DELETE FROM t x USING u WHERE x . id = u . id",
    "DELETE FROM old_sessions",
    "DELETE t FROM t JOIN u ON t . id = u . id",
    "MERGE INTO t USING s ON t . id = s . id WHEN MATCHED THEN DELETE",
    "COPY t ( a , b ) FROM STDIN BINARY",
    "TRUNCATE TABLE t",
    "TRUNCATE a , b CASCADE",
    "CALL settle ( $1 )",
    "DO LANGUAGE plpgsql $$begin$$",
    "NOTIFY jobs , 'new'",
    "SELECT pg_notify ( $1 , $2 )",
    "CREATE TEMP TABLE t ( id int )",
    "CREATE UNIQUE INDEX CONCURRENTLY i ON t ( a )",
    "ALTER TABLE t ADD COLUMN a int",
    "DROP TABLE IF EXISTS t",
    "LOAD DATA LOCAL INFILE 'a' INTO TABLE t",
    "WITH gone AS ( DELETE FROM t RETURNING * ) SELECT * FROM gone",
    "WITH a AS ( SELECT 1 ) UPDATE t SET n = 1",
    "{prefix} DELETE FROM t WHERE id = 1",
    "SELECT 1 ; INSERT INTO t VALUES ( 1 )",
    "EXPLAIN ANALYZE UPDATE t SET n = 1",
];

/// Writes that could be English text when in lower case.
const AMBIGUOUS_WRITES: &[&str] = &[
    "DELETE FROM cart",
    "INSERT INTO users",
    "INSERT t VALUES (1)",
    "TRUNCATE logs",
    "CALL tidy()",
    "DO $$ BEGIN NULL; END $$",
    "NOTIFY users",
    "COPY orders FROM STDIN",
    "DROP TABLE t",
    "CREATE OR REPLACE FUNCTION f() RETURNS int",
    "REFRESH MATERIALIZED VIEW v",
    "GRANT SELECT ON t TO reader",
    "COMMENT ON TABLE t IS 'a'",
    "SELECT * INTO backup FROM t",
    "WITH a AS (SELECT 1) SELECT * INTO backup FROM a",
];

const READS: &[&str] = &[
    "SELECT * FROM t FOR UPDATE",
    "SELECT * FROM t FOR NO KEY UPDATE OF t SKIP LOCKED",
    "WITH a AS ( SELECT 1 FROM t WHERE ( b ) FOR UPDATE NOWAIT ) TABLE a",
    "WITH a AS ( SELECT ( replace ( b , c , d ) ) , ( truncate ( n , 2 ) ) , ( insert ( a , 1 , 2 , b ) ) ) TABLE a",
    "SELECT 'a;DELETE' , $$;TRUNCATE$$ , \"update\" FROM t",
    "SELECT n INTO @n FROM t",
    "COPY t TO STDOUT",
    "COPY ( SELECT a FROM t ) TO STDOUT",
    "EXPLAIN ( COSTS ) DELETE FROM t WHERE id = 1",
    "SHOW CREATE TABLE t",
];

const PROSE: &[&str] = &[
    "update failed",
    "UPDATE failed: {error}",
    "update the set of users",
    "Update available ",
    "delete the user",
    "Delete from the list where needed",
    "delete from cache failed",
    "DELETE FROM users failed: {error}",
    "DELETE /users/{id}",
    "DELETE",
    "insert into the table",
    "insert into users (batch) failed",
    "insert into users with retries",
    "INSERT failed",
    "failed to INSERT INTO t VALUES (1)",
    "replace a with b",
    "merge into main using rebase",
    "copy files from disk",
    "truncate long lines",
    "TRUNCATE failed",
    "call me",
    "CALL ME",
    "call support (weekdays)",
    "do not retry",
    "DO NOT EDIT",
    "notify admins, please",
    "create user {name} as admin",
    "create table failed",
    "CREATE TABLE failed: {error}",
    "drop table if exists",
    "grant access to users on request",
    "with luck (update later)",
];

fn is_write(text: &str) -> bool {
    find_write(text, false).is_some()
}

#[test]
fn detects_every_write_statement() {
    for sql in WRITES.iter().chain(AMBIGUOUS_WRITES) {
        assert!(is_write(sql), "{sql}");
    }
    assert_eq!(find_write("# add one\nselect 1; Insert into t values (1)", false), Some("Insert"));
    assert_eq!(find_write(r"SELECT 'it\'s'; DELETE FROM t", false), Some("DELETE"));
}

#[test]
fn detects_write_in_query_builder_fragment() {
    for sql in ["insert into t (a) ", "update users set ", "UPDATE users ", "delete from t where ", "DELETE FROM "] {
        assert!(is_write(sql), "{sql}");
    }
}

#[test]
fn prose_is_not_a_write() {
    for text in PROSE {
        assert!(!is_write(text), "{text}");
    }
}

#[test]
fn ambiguous_text_is_a_write_only_in_sql_context() {
    for sql in AMBIGUOUS_WRITES.iter().map(|sql| sql.to_lowercase()) {
        assert!(!is_write(&sql) && find_write(&sql, true).is_some(), "{sql}");
    }
}

#[test]
fn only_commit_or_full_rollback_ends_transaction() {
    assert!(["commit", "SELECT 1; Rollback and chain; "].into_iter().all(ends_transaction));
    assert!(!["ROLLBACK TO s", "SELECT 'commit'", "DO $$ BEGIN COMMIT; END $$"].into_iter().any(ends_transaction));
}

#[test]
fn only_known_statement_kinds_are_reads() {
    for sql in READS.iter().chain(&["SET LOCAL work_mem = 1", "BEGIN; (SELECT 1); COMMIT", "PRAGMA page_size"]) {
        assert!(is_read(sql), "{sql}");
    }
    for sql in ["VACUUM", "SELECT 1; EXECUTE a", "SELECT 1 INTO t", "SET GLOBAL a = 1", "PRAGMA user_version = 1"] {
        assert!(!is_read(sql), "{sql}");
    }
}

#[test]
fn function_is_unknown_unless_built_in_and_free_of_effects() {
    for (sql, expected) in [
        ("SELECT claim (1)", Some("claim")),
        ("SELECT max(nextval('a'))", Some("nextval")),
        ("SELECT * FROM app.count(1)", Some("count")),
        ("SELECT json_claim(1)", Some("json_claim")),
        ("SELECT pg_catalog.lower(a), JSONB_AGG(b)::varchar(3) FROM t WHERE a IN ('claim()')", None),
        ("WITH a(b) AS (VALUES (1)), c(d) AS (TABLE a) SELECT * FROM unnest($1) AS e(f), unnest($2) g(h)", None),
    ] {
        assert_eq!(find_unknown_function(sql), expected, "{sql}");
    }
}

/// A quadratic scan would not finish on these inputs.
#[test]
fn scan_is_linear_on_repetitive_input() {
    for fragment in ["(", "/*", "$a", "{a", "(update t ", "(delete a, ", "into a.", "'", "#\n"] {
        assert!(!is_write(&format!("with {}", fragment.repeat(20_000))), "{fragment}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2048, ..Default::default() })]

    #[test]
    fn detection_ignores_case_whitespace_and_comments(
        sql in prop::sample::select([WRITES, READS].concat()),
        upper in prop::collection::vec(any::<bool>(), 16),
        separators in prop::collection::vec(prop::sample::select(&[" ", "\r\n\t", " /* ; DROP /* ; */ ' */ ", " -- ; TRUNCATE t '\n"][..]), 16),
    ) {
        let mut text = String::new();
        for (index, word) in sql.split(' ').enumerate() {
            text += separators[index % 16];
            text += &if upper[index % 16] { word.to_uppercase() } else { word.to_lowercase() };
        }
        prop_assert_eq!(is_write(&text), WRITES.contains(&sql), "{}", text);
        prop_assert_eq!(find_write(&text, true).is_some(), WRITES.contains(&sql), "{}", text);
        // The check for reads rejects each write by itself.
        let is_known_read = is_read(&text) && !is_open_ended(&text) && find_unknown_function(&text).is_none();
        prop_assert!(!is_known_read || READS.contains(&sql), "{}", text);
    }

    #[test]
    fn returned_verb_is_a_subslice_of_the_input(fragments in prop::collection::vec(prop_oneof![
        "\\PC{0,3}",
        "[-'\"`$/*\\\\(){}\\[\\];,.=+eEé#]{1,4}",
        "( INSERT | into | UPDATE | set | DELETE | from | COPY | CREATE | table | with | n )",
    ], 0..40)) {
        let text = fragments.concat();
        let verb = find_write(&text, true);
        prop_assert!(find_unknown_function(&text).is_none_or(|name| text.contains(name)));
        // These only have to terminate without a panic.
        let _ = (is_read(&text), is_open_ended(&text));
        prop_assert!(verb.is_none_or(|verb| text.substr_range(verb).is_some() && verb.is_ascii()));
    }
}

#[test]
fn statement_with_a_disguised_effect_is_not_a_known_read() {
    let is_known_read = |sql| is_read(sql) && find_unknown_function(sql).is_none();
    for sql in [
        "SELECT DISTINCT ON (n) take_job() FROM t",
        "SELECT * FROM take_job() AS (n int)",
        "SELECT * FROM f(), take_job() AS (n int)",
        "EXPLAIN ANALYSE UPDATE t SET n = 1",
        "SET STATEMENT max_statement_time = 1 FOR UPDATE t SET n = 1",
        "BEGIN NOT ATOMIC UPDATE t SET n = 1; END",
        "/*!50000 UPDATE t SET n = 1 */",
        "SELECT 1; /*M! DELETE FROM t */",
        "COMMIT PREPARED 'a'",
        "START REPLICA",
        "SELECT NEXT VALUE FOR s",
    ] {
        assert!(!is_known_read(sql), "{sql}");
    }
    for sql in [
        "SELECT /*!40001 SQL_NO_CACHE */ * FROM t",
        "WITH a AS (SELECT 1), b(n) AS (SELECT 2) TABLE b",
        "SELECT * FROM (SELECT 1) a(n)",
    ] {
        assert!(is_known_read(sql), "{sql}");
    }
    assert_eq!(
        (find_write("/*!50000 UPDATE t SET n = 1 */", true), super::find_leading_write_verb("update ")),
        (Some("UPDATE"), Some("update"))
    );
}
