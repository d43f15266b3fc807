//! One test binary, with a module for each topic.
//!
//! A test that needs Oracle's MySQL has `oracle_mysql` in its name or module path. `./dev test-mysql` runs those
//! tests, and `./dev test` runs all others.

#![cfg(any(test, doctest))]

mod attribute;
mod classify;
mod conformance;
mod controls;
mod drivers;
mod fallback;
mod http;
mod ledger;
#[cfg(doctest)]
mod manual;
mod outbox;
mod reconnecting;
mod restart;
mod retry_pool;
mod support;
mod transaction;
