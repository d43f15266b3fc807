//! Runs a request in the retry loop, and tells the loop which failures allow another attempt.

use std::error::Error;
use std::future::poll_fn;
use std::mem;
use std::pin::pin;

use reqwest::{Method, Request, Response, StatusCode};

use super::key::has_key;
use super::redirects::RedirectDetector;
use super::retry_after::parse_retry_after;
use crate::adapters::reqwest::errors::{classify_status, diagnose, downcast_reqwest};
use crate::call::rules::{ConnectionLossPredicate, ErrorType, Rules};
use crate::call::{Call, retry_loop};
use crate::core::failure::CallSite;
use crate::core::policy::Policy;
use crate::core::verdict::Verdict;
use crate::core::{DynError, create_timeout_error, scope};
use crate::driver::FromIo;
use crate::{adapters, dialects};

/// Sends a request once.
pub(super) trait Transport: Send {
    type Error: Error + From<reqwest::Error> + FromIo + Send + Sync + 'static;

    fn send(&mut self, request: Request) -> impl Future<Output = Result<Response, Self::Error>> + Send;
}

// Not an async fn, which would store the request twice.
pub(super) fn send_with_retry<T: Transport>(
    mut transport: T,
    request: Request,
    policy: &Policy,
    site: &'static CallSite,
) -> impl Future<Output = Result<Response, T::Error>> {
    let has_key = !request.method().is_safe() && has_key(request.headers());
    let write_name = find_write_name(request.method()).filter(|_| !has_key);
    let (mut next_request, mut may_be_in_flight) = (Some(request), false);
    let timeout = || Some(Err(FailedAttempt::from_io(create_timeout_error())));
    let describe = move || (site, (|_| false) as ConnectionLossPredicate);
    async move {
        // An enclosing retried function must not send it again either.
        if let Some(name) = write_name {
            scope::record_write(name);
        }
        let result = retry_loop!(
            policy,
            call = Call::new(policy),
            {
                // The last response may hold what this attempt needs, such as a concurrency limiter's permit.
                call.drop_last_error();
                let mut response = pin!(call.track_writes(|| transport.send(take_request(&mut next_request))));
                let is_streaming = next_request.is_none();
                if write_name.is_some() || is_streaming {
                    // Uses up the replay of `testing::replayed`.
                    call.should_replay();
                }
                let mut detector = RedirectDetector::default();
                let attempt = poll_fn(|cx| {
                    let poll = match write_name {
                        Some(_) => detector.poll(response.as_mut(), cx),
                        None => response.as_mut().poll(cx),
                    };
                    poll.map(|result| check_status(result, has_key, may_be_in_flight))
                });
                call.attempt(attempt).timed(policy, (timeout, describe)).await.describe_failure(|failure, context| {
                    let mut verdict = failure.classify();
                    // A failure at another URL is of a redirect, or of a request that a later middleware made.
                    let is_elsewhere =
                        write_name.and(next_request.as_ref()).is_some_and(|request| !failure.is_for(request));
                    if detector.may_be_redirected || (is_elsewhere && verdict.is_retryable()) {
                        verdict = Verdict::all([verdict, Verdict::INTERRUPTED]);
                    }
                    may_be_in_flight |= verdict.may_have_applied();
                    context.verdict = Some(verdict);
                    context.write_name = (context.write_name)
                        .or(write_name.filter(|_| verdict.may_have_applied()))
                        .or(is_streaming.then_some("a streaming body"));
                })
            },
            |_| Rules::new(site, ErrorType::sendable(FailedAttempt::as_dyn))
                .diagnose(adapters::diagnose)
                .io_conversion(Some(FailedAttempt::from_io)),
        );
        result.or_else(|failure| failure.response.map(|response| *response).ok_or(failure.error))
    }
}

/// Leaves a clone for the next attempt, unless the body is a stream. A clone shares the body's bytes.
fn take_request(next_request: &mut Option<Request>) -> Request {
    let clone = next_request.as_ref().and_then(Request::try_clone);
    mem::replace(next_request, clone).expect("a request with a streaming body has one attempt")
}

/// Returns the name under which a method that is not idempotent is reported.
fn find_write_name(method: &Method) -> Option<&'static str> {
    match *method {
        Method::POST => Some("POST"),
        Method::PATCH => Some("PATCH"),
        _ => (!method.is_idempotent()).then_some("an HTTP request"),
    }
}

/// Converts a response with a transient status to a failure.
#[inline]
fn check_status<E: From<reqwest::Error>>(
    result: Result<Response, E>,
    has_key: bool,
    may_be_in_flight: bool,
) -> Result<Response, FailedAttempt<E>> {
    let response = result.map_err(|error| FailedAttempt { error, response: None })?;
    let is_transient = match response.status() {
        // Servers refuse a key that is in use with 409, but also requests that conflict with their data.
        StatusCode::CONFLICT => has_key && (may_be_in_flight || parse_retry_after(response.headers()).is_some()),
        status => classify_status(status).is_retryable(),
    };
    match is_transient.then(|| response.error_for_status_ref()) {
        Some(Err(error)) => Err(FailedAttempt { error: error.into(), response: Some(Box::new(response)) }),
        _ => Ok(response),
    }
}

/// Hooks receive `error`. The caller receives `response` if there is one.
struct FailedAttempt<E> {
    error: E,
    response: Option<Box<Response>>,
}

impl<E: Error + FromIo + 'static> FailedAttempt<E> {
    fn from_io(error: std::io::Error) -> Self {
        Self { error: E::from_io(error), response: None }
    }

    fn as_dyn(&self) -> Option<&DynError> {
        Some(&self.error)
    }

    fn is_for(&self, request: &Request) -> bool {
        let url = downcast_reqwest(&self.error).and_then(reqwest::Error::url);
        url.is_some_and(|url| url.as_str().split('#').next() == request.url().as_str().split('#').next())
    }

    fn classify(&self) -> Verdict {
        let Some(response) = &self.response else {
            // Another middleware's error says nothing about this request, even if its cause is a refused connection.
            let diagnosis = downcast_reqwest(&self.error).and_then(|error| dialects::diagnose(error, diagnose));
            return diagnosis.map_or(Verdict::UNKNOWN, |diagnosis| diagnosis.verdict);
        };
        let verdict = match response.status() {
            StatusCode::CONFLICT => Verdict::CONFLICT,
            status => classify_status(status),
        };
        parse_retry_after(response.headers()).map_or(verdict, |delay| verdict.after(delay))
    }
}
