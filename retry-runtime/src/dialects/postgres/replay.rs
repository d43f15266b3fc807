//! The statements around a `RetryPool`'s replay of a query whose reply was lost.

use crate::dialects::sql::Sql;

/// Makes the server refuse any write that the query's text does not show.
pub(crate) const BEGIN_REPLAY: Sql<'_> = Sql::commands("BEGIN READ ONLY");

/// Returns a row if a statement can reach a volatile function: by name (`$1`), through the views and row
/// policies among its names (`$2`), or through an operator among its symbols (`$3`).
///
/// Views are read as their stored parse trees, since `pg_depend` omits built-in functions. The casts to
/// `name` truncate as the parser does.
pub(crate) const REACHES_VOLATILE: &str = "
    WITH RECURSIVE
    definition (relation, tree) AS (
        SELECT ev_class, ev_action::text FROM pg_rewrite JOIN pg_class ON pg_class.oid = ev_class
        WHERE relkind = 'v' AND ev_type = '1'
        UNION ALL SELECT polrelid, polqual::text FROM pg_policy),
    reached (relation) AS (
        SELECT oid FROM pg_class WHERE relname = ANY ($2::text::name[])
        UNION SELECT found[1]::oid FROM reached JOIN definition USING (relation),
            regexp_matches(tree, ':relid ([0-9]+)', 'g') AS found),
    hidden (function) AS (
        SELECT found[1]::oid FROM reached JOIN definition USING (relation),
            regexp_matches(tree, ':(?:op)?funcid ([0-9]+)', 'g') AS found
        UNION SELECT oprcode::oid FROM pg_operator WHERE strpos($3::text, oprname) > 0)
    SELECT proname::text FROM pg_proc
    WHERE provolatile = 'v' AND (proname = ANY ($1::text::name[]) OR oid IN (TABLE hidden)) LIMIT 1";

/// Returns a row if the replay wrote, as it may to a temporary table. It is two statements, which both
/// drivers that have a `RetryPool` can send as one query.
pub(crate) const END_REPLAY: Sql<'_> =
    Sql::query("SELECT 'wrote' WHERE txid_current_if_assigned() IS NOT NULL; ROLLBACK");
