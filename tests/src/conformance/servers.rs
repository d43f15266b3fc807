//! The database-specific parts of the conformance suite.

use testbed::Proxy;

use crate::support::database::Database;
use crate::support::mariadb::{Schema, SharedServer};

pub trait Server {
    /// Whether the commit status can be queried, without a ledger, after the reply to COMMIT is lost.
    const CAN_QUERY_COMMIT_STATUS: bool;
    /// A statement that fails with a conflict, except on every third execution.
    const CONFLICT: &str;
    /// A statement that makes its session read-only, as on a demoted primary.
    const DEMOTION: &str;
    /// Sequences of statements that commit the work before them.
    const COMMITTING_STATEMENTS: &[&[&str]];

    /// Creates a database with `tables` and the objects that [`CONFLICT`](Self::CONFLICT) needs.
    fn create_with(tables: &str) -> Self;
    fn proxy(&self) -> &Proxy;
    fn url(&self) -> String;
    /// A URL that bypasses the proxy.
    fn direct_url(&self) -> String;
    fn sql(&self, sql: &str) -> String;
    fn count_open_transactions(&self) -> usize;
    /// Terminates this database's other sessions.
    fn terminate_sessions(&self);
}

impl Server for Database {
    const CAN_QUERY_COMMIT_STATUS: bool = true;
    const CONFLICT: &str = "DO $$ BEGIN IF nextval('tries') % 3 > 0 THEN RAISE SQLSTATE '40001'; END IF; END $$";
    const DEMOTION: &str = "SET default_transaction_read_only = on";
    const COMMITTING_STATEMENTS: &[&[&str]] =
        &[&["COMMIT"], &["COMMIT", "BEGIN"], &["end; begin"], &["COMMIT AND CHAIN"]];

    fn create_with(tables: &str) -> Self {
        Self::new(&format!("CREATE SEQUENCE tries; {tables}"))
    }

    fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    fn url(&self) -> String {
        self.url()
    }

    fn direct_url(&self) -> String {
        self.url_at("postgres", self.server.port())
    }

    fn sql(&self, sql: &str) -> String {
        self.sql(sql)
    }

    fn count_open_transactions(&self) -> usize {
        self.count_sessions("xact_start IS NOT NULL AND backend_type = 'client backend'")
    }

    fn terminate_sessions(&self) {
        self.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE datname = current_database() AND pid <> pg_backend_pid()",
        );
    }
}

/// A PostgreSQL database whose default level is SERIALIZABLE, where no internal query may precede a body.
pub struct Serializable(Database);

impl Server for Serializable {
    const CAN_QUERY_COMMIT_STATUS: bool = true;
    const CONFLICT: &str = Database::CONFLICT;
    const DEMOTION: &str = Database::DEMOTION;
    const COMMITTING_STATEMENTS: &[&[&str]] = Database::COMMITTING_STATEMENTS;

    fn create_with(tables: &str) -> Self {
        let db = Database::create_with(tables);
        db.sql(&format!("ALTER DATABASE {} SET default_transaction_isolation = serializable", db.name));
        Self(db)
    }

    fn proxy(&self) -> &Proxy {
        &self.0.proxy
    }

    fn url(&self) -> String {
        self.0.url()
    }

    fn direct_url(&self) -> String {
        self.0.direct_url()
    }

    fn sql(&self, sql: &str) -> String {
        self.0.sql(sql)
    }

    fn count_open_transactions(&self) -> usize {
        self.0.count_open_transactions()
    }

    fn terminate_sessions(&self) {
        self.0.terminate_sessions();
    }
}

impl<S: SharedServer> Server for Schema<S> {
    const CAN_QUERY_COMMIT_STATUS: bool = false;
    const CONFLICT: &str = "CALL conflict()";
    const DEMOTION: &str = "SET SESSION TRANSACTION READ ONLY";
    const COMMITTING_STATEMENTS: &[&[&str]] =
        &[&["COMMIT"], &["COMMIT", "BEGIN"], &["CREATE TABLE IF NOT EXISTS scratch (id int)"]];

    fn create_with(tables: &str) -> Self {
        // A rollback does not reset an auto-increment counter, so `tries` counts every execution.
        Self::create(&format!(
            "{tables}; CREATE TABLE tries (id serial);
             CREATE PROCEDURE conflict() BEGIN
                 INSERT INTO tries VALUES ();
                 IF last_insert_id() % 3 > 0 THEN SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213; END IF;
             END"
        ))
    }

    fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    fn url(&self) -> String {
        self.url("root")
    }

    fn direct_url(&self) -> String {
        format!("mysql://root@127.0.0.1:{}/{}", S::port(), self.name)
    }

    fn sql(&self, sql: &str) -> String {
        self.sql(sql)
    }

    fn count_open_transactions(&self) -> usize {
        // The server refreshes `innodb_trx` only after 100 ms without a read, so tests must not read it concurrently.
        static READ_LOCK: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _guard = READ_LOCK.lock();
        std::thread::sleep(std::time::Duration::from_millis(110));
        let open = "information_schema.innodb_trx JOIN information_schema.processlist ON id = trx_mysql_thread_id";
        S::sql(&format!("SELECT count(*) FROM {open} WHERE db = '{}'", self.name)).parse().unwrap()
    }

    fn terminate_sessions(&self) {
        for id in S::sql(&format!("SELECT id FROM information_schema.processlist WHERE db = '{}'", self.name)).lines() {
            S::sql(&format!("KILL CONNECTION {id}"));
        }
    }
}
