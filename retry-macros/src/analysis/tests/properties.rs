//! Seeded property tests of the Rust scanner.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::RngSeed;

use super::{Package, is_write};

/// Each evaluates the expression `_X_`.
#[rustfmt::skip]
const CONTEXTS: &[&str] = &[
    "{ let a = _X_; a }", "if a < b { 1 } else { _X_ }", "if _X_ || b { 1 }", "match a { 1 | 2 => {} _ => _X_ }",
    "match a { b if _X_ => 1 }", "for a in 0..b { _X_; }", "while let Some(a) = _X_ {}", "a.map(|b: u8| _X_)",
    "S { a: _X_, ..b }", "[a, _X_]", "a[_X_]", "&mut *(_X_)", "a as u8 + (_X_)", "async move { _X_ }.await",
    "'a: loop { break 'a _X_ }", "join!(a, _X_)", "select! { a = _X_ => {} }", "{ let Some(a) = b else { _X_ }; }",
    "{ return _X_; }", "<Vec<u8>>::from(_X_)", "a as usize <= (_X_)",
];

fn list_effects(text: &str) -> Vec<String> {
    let package = Package::new(&[("lib.rs", text)]);
    package.map_findings("lib.rs", |finding| Some(format!("{:?} {:?}", finding.effect, finding.uses_tx)))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 512, ..Default::default() })]

    #[test]
    fn arbitrary_module_text_causes_no_panic_or_write(fragments in prop::collection::vec(prop_oneof![
        "[-'\"#/*\\\\<>;,.:=!&|$?+rbé]{1,3}",
        "( fn a| fn | impl | for | trait A| struct A| mod a| use | const A:| type A| let a =| self| a| A|::| as |macro_rules! a)",
        "( if | else | match | in | return |=>| format!| concat!| write!| query|\\.execute|\\.push|\\.begin|\\.await)",
        "(\\(\\)|\\{\\}|\\[\\]|;|\\(a\\)|\\(,\\)|\\(\"\\{a\\}\\{\"\\)|\\{a\\.a\\(\\)\\})",
    ], 0..30)) {
        let text = fragments.concat();
        let module = format!("pub fn go() {{ {text} }} {text}");
        let package = Package::new(&[("lib.rs", "mod m; fn subject() { m::go(); m::a(); m::A::a() }"), ("m.rs", &module)]);
        prop_assert!(package.map_findings("lib.rs", |finding| is_write(finding).then_some(())).is_empty());
    }

    #[test]
    fn write_is_found_in_any_nesting_of_expressions(contexts in prop::collection::vec(select(CONTEXTS), 1..5)) {
        let body = contexts.iter().fold("purge()".to_owned(), |inner, context| context.replace("_X_", &inner));
        let effects = list_effects(&format!("fn purge() {{ WRITE }} fn subject() {{ {body} }}"));
        prop_assert!(effects.iter().any(|effect| effect.starts_with("Write")), "{}", body);
    }

    #[test]
    fn findings_do_not_depend_on_variable_names(
        names in subsequence(&["db", "pool", "conn", "sql", "query", "users", "purge", "x"][..], 3).prop_shuffle(),
    ) {
        let template = r#"struct Users; impl Users { async fn insert(&self) { WRITE } } fn purge() { WRITE }
            async fn subject(_1_: &sqlx::PgPool) {
                let _2_ = "delete from cart";
                for _3_ in other::list(_1_) { _3_.insert().await; other::show(_2_, _3_); other::new().save(_3_).await; }
            }"#;
        let rename = |names: &[&str]| template.replace("_1_", names[0]).replace("_2_", names[1]).replace("_3_", names[2]);
        prop_assert_eq!(list_effects(&rename(&names)), list_effects(&rename(&["a", "b", "c"])));
    }
}
