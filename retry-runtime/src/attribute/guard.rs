//! Where-clauses that reject calls to `#[non_idempotent]` functions from retried functions at compile time.
//!
//! A `#[non_idempotent]` function requires `Caller: NotRetried`, which holds wherever the compiler can normalize
//! `<Caller as Hides>::Witness` to `()`. A retried function declares `Caller: Retried`, which implies `for<'a> Caller:
//! Hides<'a>`. That clause shadows the impl, so `Witness` stays opaque and the bound fails.
//!
//! The `for<'a>` is on the supertrait, so that every function has the same clause and rustc solves it once per crate.

pub struct Caller;

pub trait Unit {}
impl Unit for () {}

/// Declared by every retried function.
pub trait Retried: for<'a> Hides<'a, ANY_RETRY> {}
impl Retried for Caller {}

/// Also declared by retried functions that have no transaction.
pub trait RetriedWithoutTransaction: for<'a> Hides<'a, PLAIN_RETRY> {}
impl RetriedWithoutTransaction for Caller {}

const ANY_RETRY: u8 = 0;
const PLAIN_RETRY: u8 = 1;

pub trait Hides<'a, const WHICH: u8> {
    type Witness;
}
impl<const WHICH: u8> Hides<'_, WHICH> for Caller {
    type Witness = ();
}

#[diagnostic::on_unimplemented(
    message = "a `#[non_idempotent]` function cannot be called from a retried function",
    label = "a retry would do this twice",
    note = "call it before or after the retried function",
    note = "for `after_commit`, call it from an unmarked `async fn`, and pass that as the hook",
    note = "if it only writes through a transaction, mark it `#[non_idempotent(transactional)]` and call it from a `transaction(...)` function"
)]
pub trait NotRetried {}
#[diagnostic::do_not_recommend]
impl NotRetried for Caller where for<'a> <Caller as Hides<'a, ANY_RETRY>>::Witness: Unit {}

#[diagnostic::on_unimplemented(
    message = "a `#[non_idempotent(transactional)]` function can only be retried inside a transaction",
    label = "a retry would do this twice",
    note = "add `transaction(tx = <pool>)` to the retried function and pass `tx` on, or call this outside it"
)]
pub trait NotRetriedWithoutTransaction {}
#[diagnostic::do_not_recommend]
impl NotRetriedWithoutTransaction for Caller where for<'a> <Caller as Hides<'a, PLAIN_RETRY>>::Witness: Unit {}

/// Required by a `transaction` function that can run in a savepoint.
#[diagnostic::on_unimplemented(
    message = "a `transaction(...)` function can only be retried inside another transaction",
    label = "a retry would commit this twice",
    note = "add `transaction(tx = <pool>)` to the retried function and pass `&mut tx` on, or call this outside it"
)]
pub trait Composes {}
#[diagnostic::do_not_recommend]
impl Composes for Caller where for<'a> <Caller as Hides<'a, PLAIN_RETRY>>::Witness: Unit {}

/// A function's own where-clause is assumed true in its body, so each transaction function has a distinct `ID`.
#[diagnostic::on_unimplemented(
    message = "a `transaction(...)` function cannot be called from a retried function",
    label = "a retry would commit this twice",
    note = "it retries by itself, so call it outside; to run it inside a transaction, make it take `impl TransactionSource<Pool>`, and pass it `&mut tx`",
    note = "if a second commit is harmless, give it `read_only` or `idempotent`"
)]
pub trait CommitsOnce<const ID: u32> {}
#[diagnostic::do_not_recommend]
impl<const ID: u32> CommitsOnce<ID> for Caller where for<'a> <Caller as Hides<'a, ANY_RETRY>>::Witness: Unit {}
