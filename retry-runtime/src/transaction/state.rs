//! The commit protocol's state machine. Its transitions do no I/O.

use std::mem;

use super::hooks::CommitHooks;
use crate::core::shutdown::WorkGuard;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum TransactionState {
    /// Before an attempt, or between two.
    #[default]
    Idle,
    /// BEGIN has been sent, and COMMIT has not been sent or was refused.
    Active,
    /// COMMIT has been sent, and its reply has not arrived.
    Committing,
    /// COMMIT's reply was lost or proves nothing.
    InDoubt,
    /// A concurrent request has the same idempotency key.
    AwaitingDuplicate,
    Finished,
}

/// What a task must do when a call's future is dropped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cleanup {
    None,
    /// Make sure that the open transaction ends.
    EndTransaction,
    /// Learn the status of the latest COMMIT.
    ResolveCommit,
    /// Check the ledger for an earlier attempt, which a stale server may have reported as absent.
    RecheckLedger,
}

/// An attempt that sent COMMIT, and may have committed.
struct PendingCommit {
    attempt_number: u32,
    hooks: CommitHooks,
    _work: Option<WorkGuard>,
}

/// One call's progress through the protocol.
#[derive(Default)]
pub(super) struct CommitState {
    state: TransactionState,
    /// Counts every BEGIN, from 1.
    attempt_number: u32,
    pending_commits: Vec<PendingCommit>,
}

impl CommitState {
    pub(super) fn attempt_number(&self) -> u32 {
        self.attempt_number
    }

    /// Whether the call's connection may have a transaction open.
    pub(super) fn is_open(&self) -> bool {
        matches!(self.state, TransactionState::Active | TransactionState::Committing)
    }

    pub(super) fn has_pending_commits(&self) -> bool {
        !self.pending_commits.is_empty()
    }

    pub(super) fn has_pending_hooks(&self) -> bool {
        self.pending_commits.iter().any(|commit| !commit.hooks.is_empty())
    }

    pub(super) fn is_pending(&self, attempt_number: u32) -> bool {
        self.pending_commits.iter().any(|commit| commit.attempt_number == attempt_number)
    }

    pub(super) fn begin_attempt(&mut self) -> u32 {
        debug_assert!(matches!(self.state, TransactionState::Idle | TransactionState::AwaitingDuplicate));
        self.state = TransactionState::Active;
        self.attempt_number += 1;
        self.attempt_number
    }

    pub(super) fn start_commit(&mut self, hooks: CommitHooks, work: Option<WorkGuard>) {
        debug_assert_eq!(self.state, TransactionState::Active);
        self.state = TransactionState::Committing;
        self.pending_commits.push(PendingCommit { attempt_number: self.attempt_number, hooks, _work: work });
    }

    /// The latest COMMIT did not take effect. An earlier attempt's still may have.
    pub(super) fn refuse_commit(&mut self) {
        debug_assert_eq!(self.state, TransactionState::Committing);
        self.state = TransactionState::Active;
        self.pending_commits.pop();
    }

    pub(super) fn lose_reply(&mut self) {
        debug_assert_eq!(self.state, TransactionState::Committing);
        self.state = TransactionState::InDoubt;
    }

    pub(super) fn await_duplicate(&mut self) {
        self.state = TransactionState::AwaitingDuplicate;
    }

    pub(super) fn end_attempt(&mut self) {
        if self.state != TransactionState::Finished {
            self.state = TransactionState::Idle;
        }
    }

    /// That attempt is known to have aborted.
    pub(super) fn discard_pending_commit(&mut self, attempt_number: u32) {
        self.pending_commits.retain(|commit| commit.attempt_number != attempt_number);
    }

    /// Returns the hooks of the attempt that committed, if one did, and drops all others.
    pub(super) fn finish(&mut self, committed_attempt_number: Option<u32>) -> CommitHooks {
        self.state = TransactionState::Finished;
        let mut commits = mem::take(&mut self.pending_commits).into_iter();
        commits
            .find(|commit| Some(commit.attempt_number) == committed_attempt_number)
            .map_or_default(|commit| commit.hooks)
    }

    pub(super) fn get_cleanup(&self) -> Cleanup {
        match self.state {
            TransactionState::Committing | TransactionState::InDoubt => Cleanup::ResolveCommit,
            TransactionState::Active if self.has_pending_commits() => Cleanup::RecheckLedger,
            TransactionState::Active => Cleanup::EndTransaction,
            _ if self.has_pending_hooks() => Cleanup::RecheckLedger,
            _ => Cleanup::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::hooks::after_commit;
    use super::*;

    fn create_hooks() -> CommitHooks {
        let mut hooks = CommitHooks::default();
        hooks.collect_during(|| after_commit(async {}));
        hooks
    }

    /// Returns a call whose first attempt lost its reply, and was then reported absent.
    fn create_state_after_lost_reply(hooks: CommitHooks) -> CommitState {
        let mut state = CommitState::default();
        state.begin_attempt();
        state.start_commit(hooks, None);
        state.lose_reply();
        state.end_attempt();
        state
    }

    #[test]
    fn each_state_has_its_cleanup() {
        let mut state = CommitState::default();
        assert_eq!((state.get_cleanup(), state.is_open()), (Cleanup::None, false));
        assert_eq!(state.begin_attempt(), 1);
        assert_eq!((state.get_cleanup(), state.is_open()), (Cleanup::EndTransaction, true));
        state.start_commit(create_hooks(), None);
        assert_eq!((state.get_cleanup(), state.is_open()), (Cleanup::ResolveCommit, true));
        state.lose_reply();
        assert_eq!((state.get_cleanup(), state.is_open()), (Cleanup::ResolveCommit, false));
        assert!(!state.finish(Some(1)).is_empty());
        state.end_attempt();
        assert_eq!((state.get_cleanup(), state.state), (Cleanup::None, TransactionState::Finished));
    }

    #[test]
    fn a_refused_commit_drops_only_its_own_hooks() {
        let mut state = create_state_after_lost_reply(create_hooks());
        assert_eq!(state.begin_attempt(), 2);
        state.start_commit(create_hooks(), None);
        state.refuse_commit();
        assert_eq!((state.state, state.pending_commits.len()), (TransactionState::Active, 1));
        assert!(!state.finish(Some(1)).is_empty());
    }

    #[test]
    fn only_the_attempt_that_committed_runs_its_hooks() {
        for committed_attempt_number in [None, Some(2)] {
            let mut state = create_state_after_lost_reply(create_hooks());
            state.begin_attempt();
            state.start_commit(CommitHooks::default(), None);
            assert!(state.finish(committed_attempt_number).is_empty() && !state.has_pending_commits());
        }
    }

    #[test]
    fn the_ledger_is_rechecked_while_an_earlier_attempt_has_hooks_to_run() {
        assert_eq!(create_state_after_lost_reply(CommitHooks::default()).get_cleanup(), Cleanup::None);
        let mut state = create_state_after_lost_reply(create_hooks());
        assert_eq!(state.get_cleanup(), Cleanup::RecheckLedger);
        state.begin_attempt();
        state.await_duplicate();
        assert_eq!(state.get_cleanup(), Cleanup::RecheckLedger);
        state.discard_pending_commit(1);
        assert_eq!((state.get_cleanup(), state.begin_attempt()), (Cleanup::None, 3));
    }
}
