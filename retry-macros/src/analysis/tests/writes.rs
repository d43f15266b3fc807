//! Visible writes, and the resolution of the calls that lead to them.

use std::thread;
use std::time::Duration;

use super::super::effect::Effect;
use super::super::source::Workspace;
use super::super::source::root::Root;
use super::super::{Target, search};
use super::{Package, assert_effects, assert_writes};

#[test]
fn detects_write_in_every_string_form() {
    let writers = [
        r##"run(r#"delete from "T" where a = 1"#)"##,
        "run(\"DELETE\\n\\\n  FROM t\")",
        r#"run(concat!("DELETE ", "FROM ", table!()))"#,
        r#"let a = "delete from cart"; query(a)"#,
        r#"query(&format!("delete from {table}"))"#,
        "if a < b as u8 { run(WRITE); } done();",
        "let quote = '\"'; ensure!(query(WRITE).await?, \"none\")",
    ];
    let readers = [
        "info!(WRITE)",
        "sql.starts_with(WRITE)",
        "query(a).bind(WRITE)",
        "/* WRITE */",
        "#[doc = WRITE] let a = 1;",
        r#"title("delete from cart")"#,
    ];
    assert_writes("", &writers, &readers);
}

#[test]
fn constants_statics_macros_and_sync_helpers_are_followed() {
    let items = "const A: &str = WRITE; static B: LazyLock<String> = LazyLock::new(|| { A.into() });
        const READ: &str = \"SELECT 1\"; fn build() -> Query { query(A) }
        macro_rules! purge { () => { build() } } struct S; impl S { const C: [&str; 1] = [A]; }";
    let writers =
        ["run(A)", "run(&B)", "build().run()", "purge!()", "run(S::C[0])", r#"format!("{A} LIMIT 1")"#, "a.map(build)"];
    assert_writes(
        items,
        &writers,
        &["run(READ)", "let build = || 1; build()", "other::build()", "debug!(\"{}\", A)", "a.build"],
    );
}

#[test]
fn path_resolves_among_functions_with_same_name() {
    let items = "mod a { pub fn go() { WRITE } pub mod inner { pub fn up() { super::go() } } }
        mod b { pub fn go() {} pub use crate::a::inner::*; }
        mod save { pub fn save() { WRITE } } use save::save;
        use a::{self as c, go as renamed}; use b::*;";
    let writers = ["a::go()", "crate::a::go::<u8>()", "c::go()", "renamed()", "up()", "save()", "use a::go; go()"];
    assert_writes(items, &writers, &["go()", "self::b::go()", "use outside::save; save()", "fn save() {} save()"]);
}

#[test]
fn method_resolves_by_receiver_type() {
    let items = "struct Db; impl Db { fn new() -> Self { Db } async fn insert(&self, a: u8) { WRITE } }
        struct Memory; impl Memory { async fn insert(&self, a: u8) {} }
        type Shared = Arc<Db>; struct App { db: Shared, memory: Memory, all: Vec<Db>, http: reqwest::Client }
        impl App { fn db(&self) -> &Db { &self.db } async fn put(&self) { self.db.insert(1).await }
            async fn subject(&self, State(other): State<Db>) { BODY } }";
    let writers = [
        "self.put().await",
        "Self::put(self).await",
        "self.db().insert(1).await",
        "other.insert(1).await",
        "let a = self.db.clone(); a.insert(1).await",
        "join!(Db::new().insert(1))",
    ];
    let readers =
        ["self.memory.insert(1).await", "self.all.insert(1)", "self.http.put().await", "unknown().insert(1).await"];
    assert_writes(items, &writers, &readers);
}

#[test]
fn tuple_field_resolves_to_its_type() {
    let items = "struct Db; impl Db { async fn save(&self) { WRITE } }
        struct Pair(pub Db, File); impl Pair { async fn subject(&self) { BODY } }";
    assert_writes(items, &["self.0.save().await"], &["self.1.save().await"]);
}

#[test]
fn trait_method_writes_if_any_impl_writes() {
    let items = "trait Store { async fn both(&self); async fn one(&self); async fn given(&self) { self.both().await } }
        struct A; impl Store for A { async fn both(&self) { WRITE } async fn one(&self) { WRITE } }
        struct B; impl Store for B { async fn both(&self) { WRITE } async fn one(&self) {} }
        async fn subject<S>(any: &dyn Store, generic: S, a: A) where S: Store { BODY }";
    let writers =
        ["any.both()", "generic.both()", "a.one()", "a.given()", "<A as Store>::one(&a)", "S::both(&generic)"];
    assert_writes(items, &[&writers[..], &["any.one()", "generic.one()"]].concat(), &["B.one()"]);
}

#[test]
fn forwarding_impl_does_not_hide_the_inner_type() {
    let items = "trait Store { async fn put_row(&self); }
        impl Store for Arc<dyn Store> { async fn put_row(&self) { (**self).put_row().await } }
        struct Db; impl Store for Db { async fn put_row(&self) { WRITE } }
        async fn subject(store: Arc<dyn Store>) { BODY }";
    assert_writes(items, &["store.put_row().await"], &[]);
}

#[test]
fn function_writes_if_any_cfg_alternative_writes() {
    let items = "#[cfg(a)] fn go() {} #[cfg(not(a))] fn go() { WRITE }
        struct A; impl A { fn put(&self) {} } struct B; impl B { fn put(&self) { WRITE } }
        #[cfg(a)] type Store = A; #[cfg(not(a))] type Store = B;
        enum Either { B(B) } impl Either { async fn put(&self) {} }
        async fn subject(store: Store, a: A) { BODY }";
    assert_writes(items, &["go()", "store.put()"], &["a.put()"]);
}

#[test]
fn follows_macro_that_generates_exactly_one_method() {
    let items = "macro_rules! one { ($name:ident) => { async fn $name(&self) { WRITE } }; }
        macro_rules! two { ($get:ident, $put:ident) => { fn $get(&self) {} fn $put(&self) { WRITE } } }
        struct Db; impl Db { one!(link_user); two!(get, put); async fn subject(&self) { BODY } }";
    assert_writes(items, &["self.link_user().await"], &["self.get()"]);
}

#[test]
fn uncommon_method_name_resolves_on_unknown_receiver() {
    let items = "struct Db; impl Db { async fn create_build(&self, id: u8) { WRITE } }";
    assert_writes(items, &["a.create_build(1).await"], &["a.create_build(1, 2).await", "create_build(1)"]);
}

#[test]
fn annotated_callee_is_not_searched() {
    let items = "use retry_runtime::retry_transient as retried;
        #[retry_runtime::retry_transient(idempotent)] pub async fn a() { WRITE } #[retried(idempotent)] async fn b() { WRITE }
        #[inline] async fn c() { WRITE } async fn d() { #[retried(idempotent)] async fn inner() { WRITE } }
        struct S; #[non_idempotent(put)] impl S { fn put() { WRITE } fn other() { WRITE } }";
    assert_writes(items, &["c()", "S::other()"], &["a()", "b()", "d()", "S::put()"]);
}

#[test]
fn detects_commit_in_helper() {
    let items = r#"async fn a() { tx.commit().await } async fn b() { db.execute("COMMIT").await }
        fn c() { repo.commit(); url.query("commit"); }"#;
    assert_effects(items, |finding| finding.effect == Effect::Commit, &["a()", "b()"], &["c()"]);
}

#[test]
fn cycles_terminate_without_hiding_writes() {
    let items = "fn a() { b(); w() } fn b() { a() } fn w() { WRITE } fn c() { d() } fn d() { c() }
        mod m { pub use super::n::*; pub use super::n::x; } mod n { pub use super::m::*; pub use super::m::x; }
        type T = U; type U = T;";
    assert_writes(items, &["a()", "b()"], &["c()", "m::x()", "m::c()", "T::a()"]);
}

#[test]
fn long_call_chain_does_not_overflow_stack() {
    let chain: String = (0..5000).map(|n| format!("fn f{n}() {{ f{}() }}", n + 1)).collect();
    assert_writes(&format!("{chain} fn f5000() {{ WRITE }}"), &["f0()"], &[]);
}

#[test]
fn local_function_shadows_outer_function() {
    let items = "fn a() { WRITE } fn b() {} fn test() { fn a() {} fn b() { WRITE } async fn subject() { BODY } }";
    assert_writes(items, &["b()"], &["a()"]);
}

#[test]
fn modules_are_found_in_every_layout() {
    let package = Package::new(&[
        ("src/main.rs", "mod a; #[path = \"odd/renamed.rs\"] mod d;"),
        ("src/lib.rs", "pub mod d { pub mod e { pub fn go() {} } }"),
        ("src/a.rs", "mod inline { mod b; }"),
        ("src/a/inline/b/mod.rs", "mod c;"),
        ("src/a/inline/b/c.rs", "async fn subject() { crate::d::e::go() }"),
        ("src/odd/renamed.rs", "pub mod e;"),
        ("src/odd/e.rs", "pub fn go() {\n WRITE }"),
    ]);
    assert_eq!(package.describe_write("src/a/inline/b/c.rs").unwrap(), "go src/odd/e.rs:2");
}

#[test]
fn write_in_included_file_reports_its_line() {
    for body in [
        r#"include_str!("../q.sql")"#,
        r#"include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/q.sql"))"#,
        r#"sqlx::query_file_as!(Row, "q.sql", id)"#,
    ] {
        let lib = format!("fn sql() {{ {body} }} fn subject() {{ sql() }}");
        let package = Package::new(&[("src/lib.rs", &lib), ("q.sql", "-- why\nselect 1;\ntruncate t")]);
        assert_eq!(package.describe_write("src/lib.rs").unwrap(), "sql q.sql:3");
    }
}

#[test]
fn test_modules_are_read_only_in_a_test_build() {
    let package =
        Package::new(&[("lib.rs", "#[cfg(all(test, unix))] mod a { fn mock() {} } #[cfg(not(test))] fn real() {}")]);
    for with_tests in [false, true] {
        let source = Workspace::read(&Root { path: package.0.path().join("lib.rs"), with_tests }, package.0.path());
        assert_eq!((source.items_named("mock").len(), source.items_named("real").len()), (usize::from(with_tests), 1));
    }
}

#[test]
fn only_body_is_searched_without_position() {
    let body = "info!(\"TRUNCATE t\"); run(\"TRUNCATE t\")";
    let target = Target { name: "f", signature: "()", body, tx: None, position: None };
    let findings = search(&target);
    assert_eq!(findings.len(), 1);
    assert_eq!(findings[0].effect, Effect::Write("TRUNCATE".into()));
    assert_eq!(findings[0].count_earlier_occurrences(&target), 1);
}

#[test]
fn cache_is_invalidated_by_each_edit() {
    let package = Package::new(&[("src/lib.rs", "mod a; fn subject() { a::go() }")]);
    for (path, text, writes) in [
        ("src/other.rs", "", false),
        ("src/a.rs", "pub fn go() { WRITE }", true),
        ("src/a.rs", "pub fn go() { include_str!(\"q.sql\") }", false),
        ("src/q.sql", "DELETE FROM t", true),
        ("src/q.sql", "SELECT * FROM t", false),
    ] {
        package.write(path, text);
        thread::sleep(Duration::from_millis(5));
        assert_eq!(package.describe_write("src/lib.rs").is_some(), writes, "{text}");
    }
}

#[track_caller]
fn assert_orm_writes(is_enabled: bool, items: &str, writes: &[&str], others: &[&str]) {
    if is_enabled {
        assert_writes(items, writes, others)
    } else {
        assert_writes(items, &[], &[writes, others].concat())
    }
}

#[test]
fn detects_diesel_writes_only_with_feature() {
    let writes =
        ["diesel::insert_into(t)", "diesel::update(t)", "remove(t)", "update(t).set(a)", "row.save_changes(c)"];
    let others = ["t.for_update().load(c)", "routing::delete(handler)", "map.update(a)", "own::update(t).set(a)"];
    assert_orm_writes(
        cfg!(feature = "diesel"),
        "use diesel::delete as remove; mod own { pub fn update() {} }",
        &writes,
        &others,
    );
}

#[test]
fn detects_sea_orm_writes_only_with_feature() {
    let writes = [
        "user.save(link).await",
        "let user: user::ActiveModel = a.into(); run(async |b| user.update(b).await)",
        "user::Entity::update(user)",
        "User::insert(user).exec(c)",
        "User::delete_by_id(1)",
    ];
    let others =
        ["User::find().all(db).await", "cache.delete(db_key).await", "pools.insert(db)", "Vec::insert(a, 0, b)"];
    assert_orm_writes(
        cfg!(feature = "sea-orm"),
        "async fn subject(link: &impl sea_orm::ConnectionTrait) { BODY }",
        &writes,
        &others,
    );
}
