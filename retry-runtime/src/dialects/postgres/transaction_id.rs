//! Identifies a transaction, and queries its status. A status is trusted only if no failover could contradict it.
//!
//! The `txid_` functions are the older names of `pg_current_xact_id` and its relatives, which PostgreSQL 12 lacks.

use std::str::{FromStr, Split};

use crate::dialects::ledger::FOREIGN_COMMIT;

/// The fields of a [`Server`]. Aurora refuses to name its WAL file.
macro_rules! server_fields {
    () => {
        "(pg_control_system()).system_identifier, date_part('epoch', pg_postmaster_start_time()), \
         CASE WHEN to_regproc('aurora_version') IS NULL THEN pg_walfile_name(pg_current_wal_lsn()) ELSE '-' END, \
         current_setting('synchronous_standby_names') <> ''"
    };
}

/// Returns a [`TransactionId`]. It forces an ID, because `NOTIFY` gets none before COMMIT. It returns no row in a
/// read-only transaction, as on a standby, or on YugabyteDB, which lacks PostgreSQL's commit log.
pub(crate) const ID_QUERY: &str = concat!(
    "SELECT concat_ws(' ', txid_current(), pg_backend_pid(), date_part('epoch', now()), ",
    server_fields!(),
    ") WHERE current_setting('transaction_read_only') = 'off' AND strpos(version(), '-YB-') = 0"
);

/// Whether a transaction can write to another server. That server commits first, so a local abort proves nothing.
pub(super) const HAS_FOREIGN_SERVERS: &str =
    "(EXISTS (SELECT FROM pg_foreign_table) OR to_regproc('citus_version') IS NOT NULL)";

/// Makes the transaction's COMMIT wait for the synchronous standby, whatever the session's default is.
pub(super) const WAIT_FOR_STANDBY: &str = "set_config('synchronous_commit', \
     CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true)";

/// Writes a WAL record with no lasting effect. Once the synchronous standby has its commit, it has all earlier ones.
pub(crate) fn build_replication_wait() -> String {
    format!("SELECT lo_unlink(lo_create(0)), {WAIT_FOR_STANDBY}")
}

/// A transaction's ID, with the identity of the server that assigned it. All fields are numbers, so they are
/// safe to interpolate into SQL.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TransactionId {
    pub(crate) xid: u64,
    pub(crate) backend_pid: i32,
    /// In seconds since the Unix epoch, by the server's clock.
    begin_time: f64,
    pub(crate) server: Server,
}

/// One server, from one start to the next.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Server {
    /// Shared by a primary and all of its standbys.
    pub(crate) system_identifier: i64,
    start_time: f64,
    /// Increases with each promotion.
    timeline: Option<u32>,
    has_synchronous_standby: bool,
}

/// A server's report on a transaction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TransactionStatus {
    Committed,
    /// The synchronous standby may not have it, and a failover would then lose it.
    CommittedLocally,
    Aborted,
    InProgress,
    /// This server cannot know, but another connection may reach one that does.
    Inconclusive,
    Unknown(&'static str),
}

struct StatusRow<'a> {
    server: Server,
    is_writable: bool,
    status: &'a str,
    /// Any crash resets the statistics, even that of one backend, which does not change the server's start time.
    statistics_reset_time: f64,
    has_foreign_servers: bool,
}

impl TransactionId {
    /// Returns no row on a standby, which may not have replayed the transaction yet.
    ///
    /// A server that has not assigned the ID yet holds none of the transaction's work. The last field ends this
    /// query's own transaction if that is orphaned too.
    pub(crate) fn build_status_query(&self) -> String {
        format!(
            concat!(
                "SELECT concat_ws(' ', ",
                server_fields!(),
                ", current_setting('transaction_read_only'), \
                 CASE WHEN txid_current() <= {xid} THEN 'aborted' \
                 ELSE coalesce(replace(txid_status({xid}), ' ', '_'), 'forgotten') END, \
                 coalesce(date_part('epoch', pg_stat_get_bgwriter_stat_reset_time()), 0), \
                 {has_foreign_servers}, set_config('idle_in_transaction_session_timeout', '5000', true)) WHERE NOT pg_is_in_recovery()"
            ),
            xid = self.xid,
            has_foreign_servers = HAS_FOREIGN_SERVERS
        )
    }

    pub(crate) fn parse(row: &str) -> Option<Self> {
        let fields = &mut row.split(' ');
        Some(Self {
            xid: parse_next(fields)?,
            backend_pid: parse_next(fields)?,
            begin_time: parse_next(fields)?,
            server: Server::parse(fields)?,
        })
    }

    /// Interprets the row of [`build_status_query`](Self::build_status_query).
    pub(crate) fn parse_status(&self, row: &str) -> TransactionStatus {
        let Some(StatusRow { server, is_writable, status, statistics_reset_time, has_foreign_servers }) =
            StatusRow::parse(row)
        else {
            return TransactionStatus::Inconclusive;
        };
        if server.system_identifier != self.server.system_identifier {
            return TransactionStatus::Inconclusive;
        }

        let is_same_run = server.start_time == self.server.start_time;
        if !is_same_run {
            // A demoted primary never saw what its successor committed.
            if !is_writable {
                return TransactionStatus::Inconclusive;
            }
            match server.timeline.zip(self.server.timeline) {
                Some((now, then)) if now == then && server.start_time > self.begin_time => {}
                Some((now, then)) if now <= then => return TransactionStatus::Inconclusive,
                // Another standby may have the commit, and be promoted next.
                _ => return TransactionStatus::Unknown("a standby was promoted, and cannot know the status"),
            }
        }

        match status {
            "committed" if !is_same_run || statistics_reset_time >= self.begin_time => {
                TransactionStatus::Unknown("the server restarted, so the transaction ID may have been reused")
            }
            "committed" if server.has_synchronous_standby || self.server.has_synchronous_standby => {
                // A read-only server cannot commit the confirmation.
                if is_writable { TransactionStatus::CommittedLocally } else { TransactionStatus::Inconclusive }
            }
            "committed" => TransactionStatus::Committed,
            "aborted" if has_foreign_servers => TransactionStatus::Unknown(FOREIGN_COMMIT),
            "aborted" => TransactionStatus::Aborted,
            "in_progress" => TransactionStatus::InProgress,
            _ => TransactionStatus::Unknown("the server no longer knows the transaction"),
        }
    }
}

impl Server {
    fn parse(fields: &mut Split<'_, char>) -> Option<Self> {
        Some(Self {
            system_identifier: parse_next(fields)?,
            start_time: parse_next(fields)?,
            // The name of a WAL file starts with the timeline.
            timeline: fields.next()?.get(..8).and_then(|digits| u32::from_str_radix(digits, 16).ok()),
            has_synchronous_standby: fields.next()? == "t",
        })
    }
}

impl<'a> StatusRow<'a> {
    fn parse(row: &'a str) -> Option<Self> {
        let fields = &mut row.split(' ');
        Some(Self {
            server: Server::parse(fields)?,
            is_writable: fields.next()? == "off",
            status: fields.next()?,
            statistics_reset_time: parse_next(fields)?,
            has_foreign_servers: fields.next() == Some("t"),
        })
    }
}

fn parse_next<T: FromStr>(fields: &mut Split<'_, char>) -> Option<T> {
    fields.next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of cluster -7, which started at 10 on timeline 2, for a transaction that began at 20.
    const TRANSACTION_ID: &str = "731 4242 20 -7 10 000000020000000000000003 f";

    #[test]
    fn only_the_server_that_assigned_the_id_is_trusted() {
        use TransactionStatus::*;
        const UNKNOWN: TransactionStatus = Unknown("");
        for (server, committed, aborted) in [
            ("-7 10 000000020000000000000009 f off", Committed, Aborted),
            ("-7 10 000000020000000000000009 t off", CommittedLocally, Aborted),
            ("-7 10 000000020000000000000009 f on", Committed, Aborted),
            // It restarted, and takes writes or does not.
            ("-7 30 000000020000000000000009 f off", UNKNOWN, Aborted),
            ("-7 30 000000020000000000000009 f on", Inconclusive, Inconclusive),
            // Its predecessor, restarted or not, and another standby that was promoted to the same timeline.
            ("-7 5 000000010000000000000009 f off", Inconclusive, Inconclusive),
            ("-7 30 000000010000000000000009 f off", Inconclusive, Inconclusive),
            ("-7 15 000000020000000000000009 f off", Inconclusive, Inconclusive),
            // Its successor, a server that hides its timeline, and another cluster.
            ("-7 15 0000000A0000000000000009 f off", UNKNOWN, UNKNOWN),
            ("-7 30 - f off", UNKNOWN, UNKNOWN),
            ("-8 10 000000020000000000000009 f off", Inconclusive, Inconclusive),
        ] {
            let status_of = |status| match TransactionId::parse(TRANSACTION_ID)
                .unwrap()
                .parse_status(&format!("{server} {status} 1"))
            {
                Unknown(_) => UNKNOWN,
                status_of => status_of,
            };
            assert_eq!((status_of("committed"), status_of("aborted")), (committed, aborted), "{server}");
        }
    }

    #[test]
    fn an_id_may_be_reused_after_a_crash() {
        let status_of =
            |status| TransactionId::parse(TRANSACTION_ID).unwrap().parse_status(&format!("-7 10 - f off {status} 25"));
        assert!(matches!(
            [status_of("committed"), status_of("forgotten")],
            [TransactionStatus::Unknown(_), TransactionStatus::Unknown(_)]
        ));
        assert_eq!(
            [status_of("aborted"), status_of("in_progress")],
            [TransactionStatus::Aborted, TransactionStatus::InProgress]
        );
    }

    #[test]
    fn a_standby_removed_after_the_commit_still_requires_confirmation() {
        let transaction_id = TransactionId::parse("731 4242 20 -7 10 - t").unwrap();
        assert_eq!(transaction_id.parse_status("-7 10 - f off committed 1"), TransactionStatus::CommittedLocally);
        assert_eq!(transaction_id.parse_status("-7 10 - f on committed 1"), TransactionStatus::Inconclusive);
    }

    #[test]
    fn only_numbers_are_parsed() {
        assert_eq!(TransactionId::parse("731');DROP 4242 20 -7 10 - f"), None);
        assert_eq!(TransactionId::parse("731 4242 20 -7 10"), None);
    }
}
