//! Names and creates a table on PostgreSQL.

use super::transaction::Postgres;
use crate::dialects::table::{Script, TableDialect};

impl TableDialect for Postgres {
    /// Logical replication stops at a table that the subscriber lacks. Default privileges can expose the table to
    /// every role, or on Supabase to its web API.
    fn build_create(&self, name: &str, schema: &str) -> Script {
        let precautions = format!(
            "DO $$ DECLARE grantee name; BEGIN \
             IF EXISTS (SELECT FROM pg_publication_tables JOIN pg_namespace ON nspname = schemaname JOIN pg_class \
             ON relnamespace = pg_namespace.oid AND relname = tablename WHERE pg_class.oid = '{name}'::regclass) THEN \
             RAISE 'a publication would include the table, so it must be created on each subscriber first'; END IF; \
             REVOKE ALL ON {name} FROM PUBLIC; \
             FOR grantee IN SELECT rolname FROM pg_roles WHERE rolname IN ('anon', 'authenticated') AND rolname <> current_user \
             LOOP EXECUTE format('REVOKE ALL ON {name} FROM %I', grantee); END LOOP; END $$"
        );
        Script::new(format!("{schema} {precautions}"), "")
    }

    fn build_name_query(&self, name: &str) -> String {
        format!(
            "SELECT unnest(ARRAY[format('%s.%I', relnamespace::regnamespace, relname), quote_literal(current_user)]) \
             FROM pg_class WHERE oid = '{name}'::regclass"
        )
    }
}
