//! The attributes of `retry-runtime`, which re-exports them. Depend on that crate.

#![forbid(unsafe_code)]

mod analysis;
mod body;
mod function;
mod guard;
mod non_idempotent;
mod retry;
mod sql;
mod tokens;

use proc_macro::TokenStream;

/// Retries an async or blocking function when it fails with a transient error.
///
/// `?` and `return` end one attempt, and each attempt starts with the caller's original arguments. The
/// signature is unchanged, and the caller receives the last attempt's error.
///
/// ```
/// # async fn fetch(_: &str) -> std::io::Result<u64> { Ok(7) }
/// #[retry_runtime::retry_transient(max = 5, base_ms = 50, classify = io)]
/// async fn price(symbol: &str) -> std::io::Result<u64> {
///     fetch(symbol).await
/// }
/// ```
///
/// | Option | Meaning | Default |
/// |---|---|---|
/// | `classify` | `pg`, `mysql`, `amqp`, `grpc`, `redis`, `io`, `cancelled`, any `Classifier`, or a tuple of them | this or `when` is required |
/// | `when` | `Fn(&E) -> bool` on the function's own error type | |
/// | `max` | retries after the first attempt | 3 |
/// | `base_ms`, `factor`, `cap_ms` | delay `n`, counted from 0, is `min(base · factorⁿ, cap)` with jitter | 100, 2, 5000 |
/// | `jitter` | `none`, `proportional` (± 25 %, never above the cap) or `full` (from zero to the delay) | `proportional` |
/// | `deadline_ms` | no retry starts later than this after the call began | none |
/// | `timeout_ms` | time limit for each attempt | none |
/// | `policy` | a `Policy`, evaluated once, instead of the options from `max` to `timeout_ms` | |
/// | `on_retry`, `on_give_up` | `Fn(&Failure)` | |
/// | `idempotent` | declares that a repeat has no further effect and returns the same result | |
/// | `read_only` | declares that the code and SQL that the attribute cannot see only read | |
/// | `transaction(tx = <pool>, …)` | runs the body in a transaction that commits once; also takes `isolation`, `read_only` and `queue` | |
/// | `crate` | the path of a renamed `retry_runtime` | |
///
/// With `grpc` or `redis`, the function must be `read_only` or `idempotent`.
///
/// A blocking function sleeps on its thread between attempts, and needs no runtime. It cannot have `timeout_ms`,
/// `on_timeout` or `transaction`, and the timeout of its `policy` does not apply.
///
/// Without `transaction` or `idempotent`, a write is a compile error, whether it is in the body or in a
/// helper, a constant or an included file, in this crate or in a path dependency. With `pg`, `mysql` or `sqlite`,
/// so is anything that may write unseen, such as a callback or SQL that is built at run time, unless the function
/// is `read_only`. With `transaction`, a write that does not go through the transaction is a compile error. A call
/// to a `#[non_idempotent]` function is a compile error with any options.
#[proc_macro_attribute]
pub fn retry_transient(options: TokenStream, item: TokenStream) -> TokenStream {
    retry::expand(options.into(), item.into()).into()
}

/// Marks a function that must not run twice, such as one that charges a card or sends an email.
///
/// Calling it from a retried function is a compile error. If the call is made through an unmarked helper, it
/// is detected at run time, and the attempt is not retried.
///
/// ```
/// #[retry_runtime::non_idempotent]
/// fn mail_receipt(address: &str) {
///     println!("mail to {address}");
/// }
/// ```
///
/// | Form | Meaning |
/// |---|---|
/// | `#[non_idempotent]` | never retried |
/// | `#[non_idempotent(transactional)]` | writes only through the transaction that it is given, so a `transaction(…)` function may call it |
/// | `#[non_idempotent(put, delete)]` | on a trait or an impl: marks those methods |
/// | `#[non_idempotent(crate = path)]` | for a renamed `retry_runtime` |
///
/// For a trait method, mark both the declaration, which guards direct calls, and the impl, which
/// guards the body and stops retries at run time.
#[proc_macro_attribute]
pub fn non_idempotent(options: TokenStream, item: TokenStream) -> TokenStream {
    non_idempotent::expand(options.into(), item.into()).into()
}
