use std::collections::HashMap;
use std::io::Result;

use retry_runtime::retry_transient;
use tokio::sync::mpsc;

#[retry_transient(classify = io, idempotent)]
pub async fn vector(_rows: &mut Vec<u8>) -> Result<()> { Ok(()) }

#[retry_transient(classify = io)]
pub async fn map(_rows: &HashMap<u8, u8>) -> Result<()> { Ok(()) }

#[retry_transient(classify = io)]
pub async fn string(_text: String) -> Result<()> { Ok(()) }

#[retry_transient(classify = io)]
pub async fn receiver(_jobs: &mut mpsc::Sender<u8>) -> Result<()> { Ok(()) }

#[retry_transient(classify = io)]
pub async fn iterator(mut ids: impl Iterator<Item = u8> + Clone) -> Result<Option<u8>> { Ok(ids.next()) }

#[retry_transient(classify = io, idempotent)]
pub async fn stream(_rows: &mut futures_util::stream::BoxStream<'_, u8>) -> Result<()> { Ok(()) }

#[retry_transient(classify = io, idempotent)]
pub async fn reader(_source: &mut dyn std::io::Read) -> Result<()> { Ok(()) }

#[retry_transient(classify = io, idempotent)]
pub async fn writer<W: tokio::io::AsyncWrite>(_sink: &mut W) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg, idempotent)]
pub async fn sqlx_transaction(_db: &mut sqlx::PgConnection) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg)]
pub async fn tokio_transaction(_db: &tokio_postgres::Client) -> Result<()> { Ok(()) }

#[retry_transient(classify = mysql)]
pub async fn mysql_connection(_db: &sqlx::MySqlPool) -> Result<()> { Ok(()) }

#[retry_transient(classify = pg)]
pub async fn inside_mutex(_db: &tokio::sync::Mutex<sqlx::PgConnection>) -> Result<()> { Ok(()) }

// The check uses the resolved type, not the name `Transaction`.
pub struct Transaction<'a>(pub &'a str);

#[retry_transient(classify = pg)]
pub async fn type_alias(_db: &Transaction<'_>) -> Result<()> { Ok(()) }
