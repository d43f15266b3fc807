//! What must be declared `read_only`, beside the ordinary reads that need no declaration.

use super::super::effect::{Effect, Unseen};
use super::{Package, assert_effects, assert_writes, is_write};

/// Asserts that each of `unseen` is unseen for `reason`, and that each of `reads` is neither unseen nor a write.
#[track_caller]
fn assert_unseen(items: &str, reason: Unseen, unseen: &[&str], reads: &[&str]) {
    let items = format!("use sqlx::{{PgPool, QueryBuilder, query}}; {items}");
    assert_effects(&items, |finding| finding.effect == Effect::Unseen(reason.clone()), unseen, &[]);
    assert_effects(&items, |finding| is_write(finding) || matches!(finding.effect, Effect::Unseen(_)), &[], reads);
}

#[test]
fn sql_is_traced_through_variables_and_formatting() {
    let items = r#"const BASE: &str = "SELECT a FROM t"; const CTE: &str = "WITH a AS (SELECT 1)";
        const JOINED: &str = concatcp!(BASE, " LIMIT 1");
        static LAZY: LazyLock<String> = LazyLock::new(|| format!("{BASE} LIMIT 1"));
        async fn subject(pool: &PgPool, input: &str) { BODY }"#;
    let unseen = [
        "query(input)",
        "pool.execute(input).await",
        r#"query(&format!("{input} LIMIT 1"))"#,
        r#"query(&format!("{} LIMIT 1", input))"#,
        r#"query(&format!("SELECT 1; {input}"))"#,
        r#"query(&format!("WITH a AS ({input}) SELECT 1"))"#,
        r#"query(&format!("{CTE} {input}"))"#,
        "query(if a { BASE } else { input })",
        "let mut a = BASE; loop { query(a); a = input; }",
        r#"query(&std::fs::read_to_string("select.sql")?)"#,
        r#"query(include_str!("missing.sql"))"#,
        r#"query("VACUUM")"#,
        "QueryBuilder::new(input).build().fetch_all(pool).await",
    ];
    let reads = [
        "query(JOINED).fetch_one(pool).await",
        "query(&LAZY)",
        r#"query(AssertSqlSafe(format!("{BASE} ORDER BY {input}")))"#,
        r#"query(&format!("{a} WHERE {}", input, a = BASE))"#,
        r#"query(&format!("{CTE} SELECT 1"))"#,
        r#"query(match a { 1 => BASE, 2 => { "TABLE t" } _ => return Err(a) })"#,
        r#"let mut a = String::new(); a.push_str(BASE); a += input; write!(a, "{input}")?; query(a.as_str())"#,
        r#"let mut a = QueryBuilder::new(BASE); a.push(input).push_bind(1); a.build().fetch_all(pool).await"#,
    ];
    assert_unseen(items, Unseen::Statement, &unseen, &reads);
}

#[test]
fn sql_is_traced_through_parameters_results_and_fields() {
    let items = r#"async fn outer(pool: &PgPool, a: &str) { inner(a, pool).await }
        async fn inner(a: &str, pool: &PgPool) { query(a).execute(pool).await }
        fn limit(a: &str) -> String { format!("{a} LIMIT 1") }
        #[derive(Deserialize)] struct Config { loaded: String }
        impl Config { fn new() -> Self { Self { loaded: "SELECT 1".into() } } }
        struct Store { fixed: &'static str, given: String, purge: &'static str }
        impl Store {
            fn new(given: String) -> Self { Self { fixed: "SELECT 1", given, purge: "delete from cart" } }
            async fn subject(&self, pool: &PgPool, input: &str, config: Config) { BODY } }"#;
    let unseen = ["outer(pool, input).await", "query(&limit(input))", "query(&self.given)", "query(&config.loaded)"];
    let reads = [r#"outer(pool, "SELECT 1").await"#, r#"query(&limit("SELECT 1"))"#, "outer(pool, self.fixed).await"];
    assert_unseen(items, Unseen::Statement, &unseen, &reads);
    let items = format!("use sqlx::query; {items}");
    assert_writes(&items, &["query(self.purge)", r#"outer(pool, "delete from cart").await"#], &[]);
}

#[test]
fn sql_function_is_unseen_in_any_part_of_a_query() {
    let items = r#"const COLUMNS: &str = "claim(1)"; fn add(a: &mut QueryBuilder) { a.push(" AND claim(1)"); }"#;
    let unseen = [r#"query("SELECT claim(1)")"#, r#"query(&format!("SELECT {COLUMNS}"))"#, "add(a)"];
    let reads = [r#"query("SELECT count(*) FROM t")"#, r#"println!("claim(1)")"#];
    assert_unseen(items, Unseen::SqlFunction("claim".into()), &unseen, &reads);
}

#[test]
fn callback_is_unseen_unless_its_body_is_reached() {
    let items = "async fn apply(a: impl AsyncFn()) { a().await } async fn read() {}
        struct S { stored: Box<dyn Fn()> }
        impl S { async fn subject<F: Fn()>(&self, given: F) { BODY } }";
    let unseen = ["given()", "apply(&given).await", "(self.stored)()", "a.map(given)"];
    let reads = ["apply(async || read().await).await", "apply(read).await", "let a = || 1; a()"];
    assert_unseen(items, Unseen::Callback, &unseen, &reads);
}

#[test]
fn trait_method_without_visible_impl_is_unseen() {
    let items = "trait Store { async fn load(&self); } trait Clock { async fn now(&self); }
        struct A; impl Clock for A { async fn now(&self) {} }
        async fn subject(a: &dyn Store, b: &dyn Clock, c: &impl other::Store, d: impl futures::Stream) { BODY }";
    let reads = ["b.now().await", "d.next().await"];
    assert_unseen(items, Unseen::TraitMethod, &["a.load().await", "c.put().await"], &reads);
}

#[test]
fn third_party_call_is_unseen_only_with_a_connection() {
    let items = "async fn subject(pool: &PgPool, http: &reqwest::Client) { BODY }";
    let unseen = [
        "sqlx::migrate!().run(pool).await",
        "jobs::enqueue(pool.clone(), 1).await",
        "let mut a = pool.acquire().await?; jobs::enqueue(&mut *a).await",
        "pool.run_migrations().await",
        "jobs::enqueue(&PgPool::connect(url).await?).await",
        "let a = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(url).await?; jobs::enqueue(&a).await",
    ];
    let reads = [
        "jobs::notify(http).await",
        "http.execute(request).await",
        "let a = std::sync::Arc::new(pool.clone()); drop(a)",
        r#"let mut a = pool.begin().await?; query("SELECT 1").execute(&mut *a).await?; a.commit().await"#,
    ];
    assert_unseen(items, Unseen::ThirdParty, &unseen, &reads);
}

#[test]
fn query_from_third_party_builder_is_unseen() {
    let items = "async fn subject(a: &mut diesel_async::AsyncPgConnection) { BODY }";
    let reads = ["users::table.filter(users::id.eq(1)).get_result(a).await"];
    assert_unseen(items, Unseen::Statement, &["other::upsert(users::table).get_result(a).await"], &reads);
}

#[cfg(feature = "sea-orm")]
#[test]
fn sea_orm_write_method_with_argument_of_unknown_type_is_unseen() {
    let unseen = ["other::run(async |a| user.delete(a).await)"];
    assert_unseen("async fn subject(key: &str) { BODY }", Unseen::Statement, &unseen, &["cache.delete(key).await"]);
}

#[test]
fn common_method_name_on_unknown_receiver_is_unseen_if_a_match_writes() {
    let items = "struct Db; impl Db { async fn insert(&self, a: u8) { WRITE } async fn get(&self) {} }";
    let reads = ["a.get().await", "a.insert(1);"];
    assert_unseen(items, Unseen::Ambiguous, &["for db in a { db.insert(1).await }"], &reads);
}

#[test]
fn generated_function_is_unseen() {
    let items = "mod a { generate!(); } #[derive(Default, Crud)] struct S;
        define_sql_function!(fn lower(a: Text) -> Text); define_sql_function!(fn claim() -> Text);
        async fn subject(s: S) { BODY }";
    let unseen = ["a::go()", "go()", "s.create().await", "S::create().await", "claim()"];
    assert_unseen(items, Unseen::Unresolved, &unseen, &["S::default()", "s.clone()", "lower(a)"]);
}

#[test]
fn missing_or_malformed_source_is_unseen() {
    let deep = format!("pub fn go() {{ {}{} }}", "(".repeat(100_000), ")".repeat(100_000));
    let chained = format!("pub fn go() {{ {} }}", "|a| ".repeat(10_000));
    for body in ["gone::go()", "open::go()", "deep::go()", "chained::go()", "a.go().await"] {
        let lib = format!("mod gone; mod open; mod deep; mod chained; fn subject() {{ {body} }}");
        let files = [("lib.rs", &*lib), ("open.rs", "pub fn go() {"), ("deep.rs", &deep), ("chained.rs", &chained)];
        let effects = Package::new(&files).map_findings("lib.rs", |finding| Some(finding.effect.clone()));
        assert_eq!(effects, [Effect::Unseen(Unseen::Unresolved)], "{body}");
    }
}
