//! Queries PostgreSQL for the status of a transaction's ID.

use crate::core::diagnosis::Condition;
use crate::dialects::postgres::transaction_id::{TransactionId, TransactionStatus, build_replication_wait};
use crate::dialects::session::{StatementError, StatementRunner};
use crate::dialects::sql::Sql;
use crate::transaction::status::CommitStatus;

pub(super) async fn query_status(
    mut runner: StatementRunner<'_>,
    id: &TransactionId,
    attempt_number: u32,
) -> Result<CommitStatus, StatementError> {
    let status = async {
        Ok(match id.parse_status(&runner.fetch_row(Sql::query(&id.build_status_query())).await?) {
            TransactionStatus::Committed => CommitStatus::Committed { attempt_number },
            TransactionStatus::CommittedLocally => {
                runner.run(Sql::commands(&build_replication_wait())).await?;
                CommitStatus::Committed { attempt_number }
            }
            TransactionStatus::Aborted => CommitStatus::Aborted,
            TransactionStatus::InProgress => CommitStatus::InProgress,
            TransactionStatus::Inconclusive => CommitStatus::Inconclusive,
            TransactionStatus::Unknown(reason) => CommitStatus::Unknown(reason),
        })
    };
    status.await.or_else(|error: StatementError| match error.condition() {
        Condition::Unsupported => Ok(CommitStatus::CANNOT_QUERY),
        _ => Err(error),
    })
}
