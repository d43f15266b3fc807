use std::collections::HashMap;
use std::io::Result;

use retry_runtime::retry_transient;
use tokio::sync::mpsc;

#[retry_transient(classify = io)]
pub async fn vector(_rows: &mut Vec<u8>) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = io)]
pub async fn map(_rows: &mut HashMap<u8, u8>) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = io)]
pub async fn string(_text: &mut String) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = io)]
pub async fn receiver(_jobs: &mut mpsc::Receiver<u8>) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = io)]
pub async fn iterator(ids: &mut impl Iterator<Item = u8>) -> Result<Option<u8>> { Ok(ids.next()) } // error

#[retry_transient(classify = io)]
pub async fn stream(_rows: &mut futures_util::stream::BoxStream<'_, u8>) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = io)]
pub async fn reader(_source: &mut dyn std::io::Read) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = io)]
pub async fn writer<W: tokio::io::AsyncWrite>(_sink: &mut W) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = pg, idempotent)]
pub async fn sqlx_transaction(_db: &mut sqlx::Transaction<'_, sqlx::Postgres>) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = pg)]
pub async fn tokio_transaction(_db: &tokio_postgres::Transaction<'_>) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = mysql)]
pub async fn mysql_connection(_db: &mut sqlx::MySqlConnection) -> Result<()> { Ok(()) } // error

#[retry_transient(classify = pg)]
pub async fn inside_mutex(_db: &tokio::sync::Mutex<sqlx::PgTransaction<'_>>) -> Result<()> { Ok(()) } // error

// The check uses the resolved type, not the name `Transaction`.
pub type Transaction<'a> = deadpool_postgres::Transaction<'a>;

#[retry_transient(classify = pg)]
pub async fn type_alias(_db: &Transaction<'_>) -> Result<()> { Ok(()) } // error

fn main() {}
