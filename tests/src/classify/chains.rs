use std::error::Error;
use std::{fmt, io};

use anyhow::anyhow;
use retry_runtime::classifiers::{amqp, cancelled, mysql, pg};
use retry_runtime::{Marked, Verdict, classifiers, classify};

use super::{Outer, Transparent, assert_verdict_even_as_text};
use crate::support::{connection_reset, ms};

#[test]
fn marked_verdict_takes_precedence_anywhere_in_the_chain() {
    let marked = || Marked::new(Verdict::USER, connection_reset());
    let errors: [Box<dyn Error>; 4] = [
        Box::new(marked()),
        Box::new(Transparent(marked())),
        Box::new(io::Error::new(io::ErrorKind::BrokenPipe, marked())),
        anyhow::Error::new(Outer(marked())).context("serving").into(),
    ];
    for error in errors {
        assert_eq!(classify(&*error, pg), Verdict::USER, "{error:?}");
    }
    assert_eq!(classify(&Marked::new(Verdict::CONFLICT, marked()), pg), Verdict::CONFLICT);
}

#[test]
fn outermost_error_and_then_first_classifier_take_precedence() {
    let outer = |node: &(dyn Error + 'static)| node.is::<Outer<io::Error>>().then_some(Verdict::PERMANENT.dependency());
    let any_io = |node: &(dyn Error + 'static)| node.is::<io::Error>().then_some(Verdict::CONFLICT);
    assert!(classify(&Outer(connection_reset()), (classifiers::io, outer)).is_dependency());
    assert_eq!(classify(&connection_reset(), (any_io, classifiers::io)), Verdict::CONFLICT);
    assert_eq!(classify(&connection_reset(), (cancelled, (classifiers::io, any_io))), Verdict::INTERRUPTED);
}

#[test]
fn error_type_takes_precedence_over_message() {
    let error = anyhow::Error::new(sqlx::Error::RowNotFound).context("connection closed");
    assert_eq!(classify(error.as_ref(), pg), Verdict::PERMANENT);
}

#[test]
fn user_data_in_a_message_never_causes_a_retry() {
    for phrase in [
        "connection closed",
        "connection reset",
        "Connection reset by peer (os error 104)",
        "pool timed out while waiting for an open connection",
        "error returned from database: deadlock detected",
        "task 7 was cancelled",
    ] {
        let all = (pg, mysql, amqp, cancelled);
        assert!(classify(anyhow!("{phrase}").as_ref(), all).is_retryable(), "{phrase}");
        for text in [
            format!("no such user: {phrase}"),
            format!("\"{phrase}\" is taken"),
            format!("error returned from database: bad input: {phrase}"),
        ] {
            assert!(!classify(anyhow!(text.clone()).as_ref(), all).is_retryable(), "{text}");
        }
    }
    assert_eq!(classify(anyhow!("connection closed is taken").as_ref(), pg), Verdict::UNKNOWN);
}

#[test]
fn classification_terminates_on_cyclic_chains_and_unbounded_messages() {
    #[derive(Debug)]
    struct Unbounded(bool);
    impl fmt::Display for Unbounded {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            loop {
                f.write_str("né")?;
            }
        }
    }
    impl Error for Unbounded {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            self.0.then_some(self)
        }
    }
    assert_eq!(classify(&Unbounded(true), pg), Verdict::UNKNOWN);
    assert_eq!(classify(&Unbounded(false), pg), Verdict::UNKNOWN);

    let deep = |depth| (0..depth).fold(anyhow::Error::new(connection_reset()), anyhow::Error::context);
    assert_eq!(classify(deep(900).as_ref(), pg), Verdict::INTERRUPTED);
    assert_eq!(classify(deep(1100).as_ref(), pg), Verdict::UNKNOWN);
}

#[test]
fn several_errors_are_retryable_only_if_each_is() {
    let slow = Verdict::UNAVAILABLE.dependency().after(ms(9));
    let all = Verdict::all([Verdict::CONFLICT.after(ms(3)), slow, Verdict::INTERRUPTED]);
    assert_eq!(all, Verdict::INTERRUPTED.dependency().after(ms(9)));
    assert_eq!(Verdict::all([Verdict::CONFLICT, Verdict::USER]), Verdict::USER);
    assert_eq!(Verdict::all([Verdict::USER, Verdict::PERMANENT]), Verdict::PERMANENT);
    assert_eq!(Verdict::all([Verdict::UNKNOWN, Verdict::CONFLICT]), Verdict::UNKNOWN);
    assert_eq!(Verdict::all([]), Verdict::UNKNOWN);
}

#[tokio::test]
async fn cancelled_task_is_interrupted_and_a_panicked_one_permanent() {
    let task = tokio::spawn(std::future::pending::<()>());
    task.abort();
    assert_verdict_even_as_text(task.await.unwrap_err(), cancelled, Verdict::INTERRUPTED);
    let panicked: tokio::task::JoinHandle<()> =
        tokio::spawn(async { std::panic::resume_unwind(Box::new("task 1 was cancelled")) });
    assert_verdict_even_as_text(panicked.await.unwrap_err(), cancelled, Verdict::PERMANENT);
}
