use std::error::Error;

/// A client that [`Reconnecting`](crate::Reconnecting) can monitor, such as `lapin::Connection` or `PgSession`.
///
/// ```
/// use retry_runtime::Connection;
/// use std::error::Error;
///
/// struct Feed(tokio::sync::mpsc::Sender<String>);
///
/// impl Connection for Feed {
///     async fn lost(&self) -> Box<dyn Error + Send + Sync> {
///         self.0.closed().await;
///         "the feed channel is closed".into()
///     }
/// }
/// ```
pub trait Connection: Send + Sync + 'static {
    /// Waits until the connection is lost. It is called once per connection.
    ///
    /// # Errors
    /// The output is always an error: the cause of the disconnection.
    /// # Cancel safety
    /// Need not be cancel safe. The future is dropped early only when the `Reconnecting` is closed or dropped.
    fn lost(&self) -> impl Future<Output = Box<dyn Error + Send + Sync>> + Send;

    /// Whether the connection is usable. While this is `false`, [`Reconnecting::get`](crate::Reconnecting::get) waits
    /// for a new connection, so [`lost`](Self::lost) must then complete.
    fn is_open(&self) -> bool {
        true
    }

    /// Closes the connection gracefully when the `Reconnecting` is closed. The default does nothing.
    ///
    /// # Errors
    /// None. Ignore any failure, because the connection is discarded.
    /// # Cancel safety
    /// Need not be cancel safe. The future is dropped after 5 s, and is not called again.
    fn close(&self) -> impl Future<Output = ()> + Send {
        async {}
    }
}
