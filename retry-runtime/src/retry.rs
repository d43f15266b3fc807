use crate::adapters;
use crate::call::error_types::AsDyn;
use crate::call::rules::ConnectionLossPredicate;
use crate::call::{Call, retry_loop};
use crate::core::classify::Classifier;
use crate::core::create_timeout_error;
use crate::core::failure::CallSite;
use crate::core::policy::Policy;
use crate::error_conversion::{KnownErrorType, create_generic_rules};

static SITE: CallSite = CallSite::internal("Policy::retry");
static BLOCKING_SITE: CallSite = CallSite::internal("Policy::retry_blocking");

impl Policy {
    /// Runs `attempt` until it succeeds or this policy gives up, and returns its last result.
    ///
    /// Unlike the attribute, it detects a `#[non_idempotent]` call only at run time, and then does not retry.
    ///
    /// ```
    /// use retry_runtime::{Policy, classifiers::io};
    ///
    /// # async fn read_config() -> std::io::Result<u32> { Ok(7) }
    /// # #[tokio::main(flavor = "current_thread")] async fn main() -> std::io::Result<()> {
    /// let config = Policy::new().max(5).retry(io, || async { read_config().await }).await?;
    /// # assert_eq!(config, 7); Ok(()) }
    /// ```
    ///
    /// # Errors
    /// Returns the last attempt's error, or a [timeout](Self::timeout) error, when the policy gives up.
    /// # Cancel safety
    /// Dropping the future drops the running attempt and starts no other, so it is cancel safe if `attempt` is.
    // Not an async fn, which would store each argument twice.
    pub fn retry<T, E, Via, F>(
        self,
        classifier: impl Classifier,
        mut attempt: impl FnMut() -> F,
    ) -> impl Future<Output = Result<T, E>>
    where
        F: Future<Output = Result<T, E>>,
        E: AsDyn<Via>,
    {
        let timeout = || KnownErrorType::find().map(|known| Err((known.from_io)(create_timeout_error())));
        let describe = || (&SITE, (|_| false) as ConnectionLossPredicate);
        async move {
            retry_loop!(
                &self,
                call = Call::new(&self),
                {
                    // Creating the future can already execute a write.
                    let future = call.track_writes(&mut attempt);
                    call.attempt(future).timed(&self, (timeout, describe))
                }
                .await,
                |_| create_generic_rules(&SITE).diagnose(adapters::diagnose).classify(&classifier),
            )
        }
    }

    /// Like [`retry`](Self::retry), for a blocking `attempt`. It blocks the thread between attempts, and needs no runtime.
    ///
    /// A blocking attempt cannot be cancelled, so the policy's [`timeout`](Self::timeout) does not apply. Set a timeout
    /// on the socket or the client instead. Every other setting applies.
    ///
    /// ```
    /// use retry_runtime::{Policy, classifiers::io};
    ///
    /// # fn read_config() -> std::io::Result<u32> { Ok(7) }
    /// let config = Policy::new().max(5).retry_blocking(io, || read_config())?;
    /// # assert_eq!(config, 7); std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    /// Returns the last attempt's error when the policy gives up.
    #[doc(alias = "sync")]
    #[inline]
    pub fn retry_blocking<T, E: AsDyn<Via>, Via>(
        &self,
        classifier: impl Classifier,
        mut attempt: impl FnMut() -> Result<T, E>,
    ) -> Result<T, E> {
        retry_loop!(
            self,
            call = Call::new(self),
            call.attempt_blocking(&mut attempt),
            |_| create_generic_rules(&BLOCKING_SITE).diagnose(adapters::diagnose).classify(&classifier),
            block,
        )
    }
}
