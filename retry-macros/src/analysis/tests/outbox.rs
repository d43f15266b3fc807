//! The methods of `Outbox`.

use super::super::effect::Effect;
use super::{assert_effects, assert_writes, is_write};

const ITEMS: &str = "use retry_runtime::Outbox; use sqlx::{PgConnection, PgPool};
    async fn notify<T>(outbox: &Outbox<PgPool>, a: &mut T) { outbox.enqueue(a, &1).await }
    struct S { outbox: std::sync::Arc<Outbox<PgPool>>, pool: PgPool, jobs: other::Queue }
    impl S { async fn subject(&self, other: &mut PgConnection) { BODY } }";

const THROUGH_TX: &[&str] = &[
    "self.outbox.enqueue(&mut tx, &message).await",
    "self.outbox.enqueue(&mut *tx, &message).await",
    "self.outbox.enqueue(tx, &message).await",
    "self.outbox.enqueue(&tx, &message).await",
    "Outbox::enqueue(&self.outbox, &mut tx, &message).await",
    "for outbox in outboxes { outbox.enqueue(&mut tx, &message).await }",
    "notify(&self.outbox, &mut tx).await",
];

const OUTSIDE_TX: &[&str] = &[
    "self.outbox.enqueue(other, &message).await",
    "let mut a = self.pool.begin().await?; self.outbox.enqueue(&mut a, &message).await",
    "notify(&self.outbox, other).await",
    "self.outbox.retry_dead_letter(id).await",
    "self.outbox.delete_dead_letter(id).await",
];

const READS: &[&str] = &["self.outbox.list_dead_letters(10).await", "self.jobs.enqueue(1, &message).await"];

#[test]
fn enqueue_and_changes_to_dead_letters_are_writes() {
    assert_writes(ITEMS, &[THROUGH_TX, OUTSIDE_TX].concat(), READS);
}

#[test]
fn enqueue_writes_through_its_first_argument() {
    assert_effects(ITEMS, |finding| is_write(finding) && finding.uses_tx == Some(true), THROUGH_TX, OUTSIDE_TX);
    assert_effects(ITEMS, |finding| is_write(finding) && finding.uses_tx == Some(false), OUTSIDE_TX, THROUGH_TX);
}

#[test]
fn listing_dead_letters_needs_no_declaration() {
    assert_effects(ITEMS, |finding| matches!(finding.effect, Effect::Unseen(_)), &["self.outbox.other().await"], READS);
}
