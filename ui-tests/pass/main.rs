//! The corrected version of each case in `fail/`. They form one binary, so that trybuild compiles and links once.

#![deny(warnings)]

mod arguments;
mod backoff_options;
mod base_above_cap;
mod blocking;
mod error_types;
mod http;
mod nested_transactions;
mod non_idempotent_calls;
mod non_idempotent_options;
mod non_idempotent_traits;
mod opaque_operations;
mod option_types;
mod options;
mod outbox;
mod parameters;
mod signatures;
mod sql;
mod sql_in_helpers;
mod transaction_options;
mod transaction_writes;
mod transactions;
mod unseen;
mod user_errors;

fn main() {
    base_above_cap::main();
    options::main();
    user_errors::main();
}
