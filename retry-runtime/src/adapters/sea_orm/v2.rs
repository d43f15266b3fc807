//! What differs in SeaORM 2.

use super::sea_orm::{ConnectionTrait, DatabaseTransaction, DbErr, QueryResult, RuntimeErr, Statement, sqlx};

pub(super) async fn query(tx: &DatabaseTransaction, statement: Statement) -> Result<Vec<QueryResult>, DbErr> {
    tx.query_all_raw(statement).await
}

pub(super) fn wrap(error: sqlx::Error) -> DbErr {
    DbErr::Conn(RuntimeErr::SqlxError(error.into()))
}
