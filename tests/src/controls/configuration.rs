//! A `Policy` from configuration, and a hook that captures state.

use retry_runtime::{Failure, Jitter, Policy, Verdict, VerdictKind, classifiers};

use crate::support::{Count, ms};

#[test]
fn policy_is_deserialized_with_defaults_for_missing_fields() {
    let parse = |json| format!("{:?}", serde_json::from_str::<Policy>(json).unwrap());
    let expected = Policy::new().max(7).base(ms(250)).cap(ms(2000)).deadline(ms(90_000)).timeout(ms(1500));
    let json = r#"{"max": 7, "base": "250ms", "cap": "2s", "deadline": "1m 30s", "timeout": "1.5s"}"#;
    assert_eq!(parse(json), format!("{expected:?}"));
    assert_eq!([parse("{}"), parse(r#"{"timeout": null}"#)], [(); 2].map(|()| format!("{:?}", Policy::new())));
}

#[test]
fn factor_and_jitter_are_deserialized() {
    for (json, factor, jitter) in [
        (r#"{"factor": 3, "jitter": "none"}"#, 3.0, Jitter::None),
        (r#"{"factor": 1.5, "jitter": "full"}"#, 1.5, Jitter::Full),
        (r#"{"factor": null, "jitter": "proportional"}"#, 2.0, Jitter::Proportional),
    ] {
        let policy = serde_json::from_str::<Policy>(json).unwrap();
        assert_eq!(format!("{policy:?}"), format!("{:?}", Policy::new().factor(factor).jitter(jitter)));
    }
}

#[test]
fn invalid_configuration_is_an_error_that_names_the_field() {
    for (field, value) in [
        ("retries", "3"),
        ("max", "-1"),
        ("base", "250"),
        ("cap", r#""5""#),
        ("factor", "0.5"),
        ("factor", "101"),
        ("jitter", r#""equal""#),
        ("jitter", "true"),
        ("timeout", r#""0s""#),
        ("deadline", r#""é""#),
    ] {
        let error = serde_json::from_str::<Policy>(&format!(r#"{{"{field}": {value}}}"#)).unwrap_err();
        assert!(error.to_string().contains(&format!("`{field}`")), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn failure_hook_captures_state_and_sees_every_failed_attempt() {
    let (sender, receiver) = std::sync::mpsc::channel();
    let hook = Box::leak(Box::new(move |failure: &Failure| {
        sender.send((failure.verdict().kind(), failure.wait().is_some())).unwrap()
    }));
    let calls = Count::default();
    Policy::new().max(1).on_failure(hook).retry(classifiers::io, || async { calls.fail() }).await.unwrap_err();
    assert_eq!(
        receiver.try_iter().collect::<Vec<_>>(),
        [(VerdictKind::Interrupted, true), (VerdictKind::Interrupted, false)]
    );
    assert_eq!(Verdict::UNAVAILABLE.after(ms(1)).kind(), VerdictKind::Unavailable);
}
