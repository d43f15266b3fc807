//! What differs in sqlx 0.9.

#![allow(dead_code, unused_imports, reason = "what is used depends on the databases that are enabled")]

pub(super) use super::sqlx::AssertSqlSafe as trusted;
use super::sqlx::Database;

pub(super) const DROPS_STALE_STATEMENTS: bool = true;

pub(super) const HONOURS_DISABLED_CACHE: bool = true;

/// No transaction can leak, since a `Transaction` exists before its BEGIN is sent.
pub(super) fn roll_back_leaked_transaction<DB: Database>(_: &mut DB::Connection) {}
