use std::error::Error;
use std::io;
use std::sync::Arc;

use retry_runtime::{Classifier, Marked, Policy, Verdict, classifiers, retry_transient};

use crate::support::{Count, assert_send};

#[derive(Debug)]
struct Adapter(anyhow::Error);

impl From<io::Error> for Adapter {
    fn from(error: io::Error) -> Self {
        Self(error.into())
    }
}

impl AsRef<dyn Error + Send + Sync> for Adapter {
    fn as_ref(&self) -> &(dyn Error + Send + Sync + 'static) {
        self.0.as_ref()
    }
}

#[tokio::test(start_paused = true)]
async fn every_readable_error_type_works_with_and_without_the_attribute() {
    macro_rules! retries {
        ($($error:ty),*) => {$({
            #[retry_transient(classify = io)]
            async fn read(calls: &Count) -> Result<(), $error> {
                Ok(calls.fail_twice()?)
            }
            assert_send(read(&Count::default())).await.unwrap();
            let calls = Count::default();
            assert_send(Policy::new().retry(classifiers::io, || async { calls.fail_twice().map_err(<$error>::from) })).await.unwrap();
        })*};
    }
    retries!(
        Box<io::Error>,
        Arc<io::Error>,
        Box<dyn Error>,
        Box<dyn Error + Send + Sync>,
        anyhow::Error,
        eyre::Report,
        Adapter
    );
}

#[tokio::test(start_paused = true)]
async fn generic_opaque_and_shared_errors_are_classified() {
    #[retry_transient(classify = io)]
    async fn generic<E: Error + From<io::Error> + 'static>(calls: &Count) -> Result<(), E> {
        Ok(calls.fail_twice()?)
    }
    #[retry_transient(classify = io)]
    async fn opaque(calls: &Count) -> Result<(), impl Error + 'static> {
        calls.fail_twice()
    }
    #[retry_transient(classify = io)]
    async fn shared(calls: &Count) -> Result<(), Arc<dyn Error + Send + Sync>> {
        calls.fail_twice().map_err(|error| Arc::new(error) as _)
    }
    generic::<sqlx::Error>(&Count::default()).await.unwrap();
    opaque(&Count::default()).await.unwrap();
    shared(&Count::default()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn when_accepts_any_error_type() {
    fn is_busy(error: &&str) -> bool {
        *error == "busy"
    }
    #[retry_transient(when = is_busy)]
    async fn read<'a>(calls: &Count, errors: &[&'a str]) -> Result<(), &'a str> {
        Err(errors[calls.increment() as usize - 1])
    }
    assert_eq!(read(&Count::default(), &["busy", "busy", "gone", "late"]).await, Err("gone"));
}

#[tokio::test(start_paused = true)]
async fn classify_or_when_can_retry_but_neither_overrides_marked() {
    #[retry_transient(max = 9, classify = io, when = |error| error.to_string() == "busy")]
    async fn read(calls: &Count) -> anyhow::Result<()> {
        match calls.increment() {
            1 => Err(crate::support::connection_reset())?,
            2 => anyhow::bail!("busy"),
            _ => Err(Marked::new(Verdict::USER, "busy"))?,
        }
    }
    let calls = Count::default();
    read(&calls).await.unwrap_err();
    assert_eq!(calls.get(), 3);
}

#[tokio::test(start_paused = true)]
async fn custom_classifiers_work_as_values_and_closures() {
    struct ByText(String);
    impl Classifier for ByText {
        fn classify(&self, node: &(dyn Error + 'static)) -> Option<Verdict> {
            (node.to_string() == self.0).then_some(Verdict::CONFLICT)
        }
    }
    #[retry_transient(classify = (cancelled, *own, |node| node.is::<std::fmt::Error>().then_some(Verdict::UNAVAILABLE)))]
    async fn read(calls: &Count, own: &ByText) -> anyhow::Result<u32> {
        match calls.increment() {
            1 => anyhow::bail!("busy"),
            2 => Err(std::fmt::Error)?,
            n => Ok(n),
        }
    }
    assert_eq!(read(&Count::default(), &ByText("busy".into())).await.unwrap(), 3);
}

#[tokio::test(start_paused = true)]
async fn error_stack_report_is_classified_by_its_cause() {
    use error_stack::{Report, ResultExt};

    #[derive(Debug, thiserror::Error)]
    #[error("loading failed")]
    struct LoadError;
    struct Wrapper(Report<LoadError>);
    impl AsRef<dyn Error + Send + Sync> for Wrapper {
        fn as_ref(&self) -> &(dyn Error + Send + Sync + 'static) {
            retry_runtime::find_report_cause(&self.0)
        }
    }
    #[retry_transient(classify = pg)]
    async fn load(calls: &Count, verdict: Option<Verdict>) -> Result<(), Report<LoadError>> {
        let result = calls.fail_twice().map_err(sqlx::Error::Io).attach("row 7");
        match verdict {
            Some(verdict) => result.change_context(Marked::new(verdict, "explicit")).change_context(LoadError),
            None => result.change_context(LoadError),
        }
    }
    load(&Count::default(), None).await.unwrap();
    assert!(load(&Count::default(), Some(Verdict::USER)).await.is_err());

    let calls = Count::default();
    let attempt = || async { calls.fail_twice().change_context(LoadError).map_err(Wrapper) };
    assert!(Policy::new().retry(classifiers::io, attempt).await.is_ok());
}
