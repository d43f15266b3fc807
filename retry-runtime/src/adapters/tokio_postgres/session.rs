use std::error::Error;
use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{Mutex, SetOnce, mpsc};
use tokio::task::AbortHandle;
use tokio_postgres::{AsyncMessage, Client, Notification};

use crate::core::{BoxError, lock};
use crate::driver::long_lived::Connection;

/// A tokio-postgres [`Client`] with its connection task, for use with [`Reconnecting`](crate::Reconnecting).
///
/// ```no_run
/// use retry_runtime::{PgSession, Reconnecting, classifiers::pg};
///
/// async fn connect() -> Result<PgSession, tokio_postgres::Error> {
///     let session = PgSession::new(tokio_postgres::connect("host=localhost user=app", tokio_postgres::NoTls).await?);
///     session.batch_execute("LISTEN jobs").await?;
///     Ok(session)
/// }
///
/// # async fn listen() -> anyhow::Result<()> {
/// let listener = Reconnecting::connect(pg, connect).await?;
/// loop {
///     let session = listener.get().await?;
///     while let Some(job) = session.notification().await {
///         println!("{}", job.payload());
///     }
/// }
/// # }
/// ```
#[derive(Debug)]
pub struct PgSession {
    client: Client,
    notifications: Mutex<mpsc::UnboundedReceiver<Notification>>,
    /// The error that ended the connection, until [`Connection::lost`] takes it.
    exit: Arc<SetOnce<std::sync::Mutex<Option<tokio_postgres::Error>>>>,
    task: AbortHandle,
}

impl PgSession {
    /// Takes the result of `tokio_postgres::connect`, and polls the connection on a task until `self` is dropped.
    pub fn new<S, T>((client, mut connection): (Client, tokio_postgres::Connection<S, T>)) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        T: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let (sender, notifications) = mpsc::unbounded_channel();
        let exit = Arc::new(SetOnce::new());
        let task_exit = Arc::clone(&exit);
        let task = tokio::spawn(async move {
            let error = loop {
                match poll_fn(|cx| connection.poll_message(cx)).await {
                    Some(Ok(AsyncMessage::Notification(notification))) => drop(sender.send(notification)),
                    Some(Ok(_)) => {}
                    exit => break exit.and_then(Result::err),
                }
            };
            let _ = task_exit.set(error.into());
        });
        Self { client, notifications: notifications.into(), exit, task: task.abort_handle() }
    }

    /// Waits for the next notification.
    ///
    /// Notifications are buffered until they are read. PostgreSQL discards those sent while no connection listens.
    ///
    /// # Errors
    /// Returns `None` once the connection is lost and the buffer is empty.
    /// # Cancel safety
    /// Cancel safe. Dropping the future loses no notification.
    pub async fn notification(&self) -> Option<Notification> {
        self.notifications.lock().await.recv().await
    }
}

impl Deref for PgSession {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for PgSession {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Connection for PgSession {
    async fn lost(&self) -> Box<dyn Error + Send + Sync> {
        lock(self.exit.wait().await).take().map_or_else(|| "connection closed".into(), BoxError::from)
    }

    fn is_open(&self) -> bool {
        !self.client.is_closed()
    }

    async fn close(&self) {
        self.task.abort();
    }
}
