//! Makes COMMIT leave a random number in its own session, and later reads it there.

use std::sync::Arc;

use tokio::sync::SetOnce;

use crate::core::run_to_completion::run_to_completion;
use crate::dialects::session::{StatementError, StatementRunner};
use crate::dialects::sql::Sql;
use crate::driver::BoxFuture;
use crate::transaction::status::CommitStatus;

#[derive(Clone)]
pub(in crate::transaction) struct SessionMarker {
    pub(in crate::transaction) number: i32,
    query: &'static str,
    /// Whether a missing marker proves that COMMIT failed.
    pub(in crate::transaction) is_absence_conclusive: bool,
    /// Whether COMMIT succeeded, if the driver does not keep the session after it.
    commit_result: Option<Arc<SetOnce<bool>>>,
}

impl SessionMarker {
    pub(in crate::transaction) fn new(query: &'static str, is_absence_conclusive: bool) -> Self {
        Self { number: rand::random_range(1..=i32::MAX), query, is_absence_conclusive, commit_result: None }
    }

    /// Wraps `commit`, so that its result is recorded even if the future is dropped.
    pub(in crate::transaction) fn record_result<E: Send + 'static>(
        &mut self,
        commit: BoxFuture<'static, Result<(), E>>,
    ) -> BoxFuture<'static, Result<(), E>> {
        let commit_result = Arc::clone(self.commit_result.insert(Arc::default()));
        Box::pin(run_to_completion(async move {
            let result = commit.await;
            let _ = commit_result.set(result.is_ok());
            result
        }))
    }

    pub(super) async fn query_status(
        &self,
        mut runner: StatementRunner<'_>,
        attempt_number: u32,
    ) -> Result<CommitStatus, StatementError> {
        let has_committed = match &self.commit_result {
            Some(result) => runner.deadline.run_until(Box::pin(result.wait())).await.copied(),
            None if !runner.session.is_responsive(runner.deadline).await => None,
            None => Some(runner.fetch_row(Sql::query(self.query)).await? == self.number.to_string()),
        };
        Ok(match has_committed {
            Some(true) => CommitStatus::Committed { attempt_number },
            Some(false) if self.is_absence_conclusive => CommitStatus::Aborted,
            _ => CommitStatus::CANNOT_QUERY,
        })
    }
}
