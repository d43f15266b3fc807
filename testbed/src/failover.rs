use std::time::Duration;
use std::{mem, thread};

use crate::{Postgres, Proxy, Shutdown};

/// A PostgreSQL primary with a synchronous standby. Supports any number of failovers.
pub struct Replicated {
    primary: Postgres,
    standby: Postgres,
    /// The most recently demoted primary, kept here so that it stays running.
    demoted: Option<Postgres>,
}

impl Replicated {
    /// Starts both servers, and waits until commits wait for the standby.
    pub fn start() -> Self {
        let primary = Postgres::start();
        // Standbys inherit this setting, so a promoted standby needs a standby of its own.
        primary.set("synchronous_standby_names", "walreceiver");
        Self { standby: start_synchronous_standby(&primary), primary, demoted: None }
    }

    /// The current primary.
    pub fn primary(&self) -> &Postgres {
        &self.primary
    }

    /// The current standby.
    pub fn standby(&self) -> &Postgres {
        &self.standby
    }

    /// Makes the primary read-only and promotes the standby. The old primary stays up, and so do its
    /// idle connections.
    pub fn switch_over(&mut self, proxy: &Proxy) {
        self.primary.set("default_transaction_read_only", "on");
        let old = self.promote(proxy);
        // Transactions that began before the demotion can still write, and their COMMIT would block forever.
        old.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE backend_type = 'client backend' AND pid <> pg_backend_pid() AND xact_start IS NOT NULL",
        );
        self.demoted = Some(old);
    }

    /// Crashes the primary and promotes the standby.
    pub fn fail_over(&mut self, proxy: &Proxy) {
        self.primary.stop(Shutdown::Immediate);
        self.promote(proxy);
    }

    /// Promotes the standby regardless of the primary's state, redirects `proxy`, and returns the old primary.
    pub fn promote(&mut self, proxy: &Proxy) -> Postgres {
        self.standby.promote();
        proxy.redirect(self.standby.port());
        let standby = start_synchronous_standby(&self.standby);
        mem::replace(&mut self.primary, mem::replace(&mut self.standby, standby))
    }
}

fn start_synchronous_standby(primary: &Postgres) -> Postgres {
    let standby = primary.standby();
    while primary.sql("SELECT sync_state FROM pg_stat_replication WHERE state = 'streaming'") != "sync" {
        thread::sleep(Duration::from_millis(10));
    }
    standby
}
