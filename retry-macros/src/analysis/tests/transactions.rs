//! The connection that each effect uses, in a function whose transaction is `tx`.

use super::super::effect::Effect;
use super::{assert_effects, is_write};

#[test]
fn write_outside_transaction_is_detected() {
    let items = "use sqlx::{PgConnection, PgPool, query}; use retry_runtime::TransactionSource;
        async fn run(a: impl sqlx::PgExecutor, b: &str) { query(b).execute(a).await }
        async fn copy(a: &mut PgConnection, b: &mut PgConnection) { run(a, \"SELECT 1\").await; run(b, WRITE).await }
        #[non_idempotent(transactional)] async fn debit(a: impl sqlx::PgExecutor) { run(a, WRITE).await }
        #[retry_transient(transaction(b = a))] async fn credit(a: impl TransactionSource<PgPool>) { run(b, WRITE).await }
        struct Unit<'a> { inner: &'a mut PgConnection }
        impl Unit<'_> { async fn purge(&mut self) { self.inner.execute(WRITE).await } }
        struct S { pool: PgPool } impl S {
            async fn purge(&self) { self.pool.execute(WRITE).await }
            async fn subject(&self, other: &mut PgConnection) { BODY } }";
    let outside = [
        "self.purge().await",
        "let a = query(WRITE).bind(1); a.execute(&self.pool).await",
        "let mut a = self.pool.begin().await?; run(&mut *a, WRITE).await",
        "copy(&mut tx, other).await",
        "debit(&self.pool).await",
        "credit(&self.pool).await",
    ];
    let inside = [
        "query(WRITE).execute(&mut *tx).await",
        "copy(other, &mut tx).await",
        "debit(&mut *tx).await",
        "credit(&mut tx).await",
        "let mut a = tx.begin().await?; run(&mut *a, WRITE).await",
        "tx.transaction(|a| run(a, WRITE)).await",
        "Unit { inner: &mut tx }.purge().await",
        "retry_runtime::after_commit(async move { self.purge().await })",
        "let hook = self.purge(); retry_runtime::after_commit(hook)",
    ];
    assert_effects(items, |finding| is_write(finding) && finding.uses_tx == Some(false), &outside, &inside);
}

#[test]
fn helper_ends_transaction_only_if_it_receives_it() {
    let items = r#"fn outer(n: u8, connection: &mut C) { inner(&mut **connection, other()) }
        fn inner(a: &mut C, b: &mut C) { query("ROLLBACK").execute(a); b.execute("ROLLBACK TO s") }
        fn subject(other: &mut C) { BODY }"#;
    assert_effects(
        items,
        |finding| finding.effect == Effect::TransactionEnd && finding.uses_tx == Some(true),
        &["outer(1, &mut tx)"],
        &["inner(other, &mut tx)", "outer(1, other)"],
    );
}

#[test]
fn hook_is_in_savepoint_until_the_savepoint_is_moved_or_dropped() {
    let items = "use retry_runtime::after_commit; fn notify() { after_commit(a) }
        async fn nest(a: &mut sqlx::PgConnection) { let b = a.begin().await?; notify(); b.commit().await }
        async fn subject(pool: &sqlx::PgPool) { BODY }";
    let inside = [
        "let mut a = tx.begin().await?; after_commit(b); a.commit().await",
        "let mut a = tx.savepoint(\"a\").await?; read(&mut a); notify(); a.commit().await",
        "let a = tx.begin().await?; if b { a.rollback().await?; return b; } notify(); a.commit().await",
        "tx.transaction(|a| async { notify() }).await",
        "nest(&mut tx).await",
    ];
    let outside = [
        "notify(); let a = tx.begin().await?;",
        "let a = tx.begin().await?; a.commit().await?; notify()",
        "let a = tx.begin().await?; if b { a.commit().await?; notify() }",
        "let a = tx.begin().await?; finish(a).await?; notify()",
        "{ let a = tx.begin().await?; } notify()",
        "tx.transaction(|a| async {}).await?; notify()",
        "let a = pool.begin().await?; notify()",
    ];
    assert_effects(items, |finding| finding.effect == Effect::Hook && finding.uses_tx == Some(true), &inside, &outside);
}
