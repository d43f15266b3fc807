use std::fmt;
use std::time::Duration;

/// The classification of an error. It describes the statement that failed, not the function that ran it.
///
/// ```
/// use retry_runtime::Verdict;
/// use std::time::Duration;
///
/// let throttled = Verdict::UNAVAILABLE.dependency().after(Duration::from_secs(2));
/// assert!(throttled.is_retryable() && !throttled.may_have_applied());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
#[doc(alias("transient", "retryable", "error class"))]
pub struct Verdict {
    kind: VerdictKind,
    may_have_applied: bool,
    dependency: bool,
    retry_after: Option<Duration>,
}

/// A [`Verdict`] without its flags, for use in a `match`. The variants are ordered by increasing severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum VerdictKind {
    /// See [`Verdict::CONFLICT`].
    Conflict,
    /// See [`Verdict::UNAVAILABLE`].
    Unavailable,
    /// See [`Verdict::INTERRUPTED`].
    Interrupted,
    /// See [`Verdict::USER`].
    User,
    /// See [`Verdict::UNKNOWN`].
    Unknown,
    /// See [`Verdict::PERMANENT`].
    Permanent,
}

impl Verdict {
    /// The work conflicted with another transaction and was rolled back. The connection is usable. Retried.
    pub const CONFLICT: Self = Self::from_kind(VerdictKind::Conflict);
    /// The request was refused or never sent, so nothing was applied. Retried.
    pub const UNAVAILABLE: Self = Self::from_kind(VerdictKind::Unavailable);
    /// The connection failed, so the work may have been applied. Retried if it is safe to repeat.
    pub const INTERRUPTED: Self = Self::from_kind(VerdictKind::Interrupted);
    /// The caller's input is invalid. No built-in classifier returns this. Not retried.
    pub const USER: Self = Self::from_kind(VerdictKind::User);
    /// The error was not recognized, and the work may have been applied. Not retried.
    pub const UNKNOWN: Self = Self::from_kind(VerdictKind::Unknown);
    /// Another attempt would fail in the same way. Not retried.
    pub const PERMANENT: Self = Self::from_kind(VerdictKind::Permanent);

    const fn from_kind(kind: VerdictKind) -> Self {
        let may_have_applied = matches!(kind, VerdictKind::Interrupted | VerdictKind::Unknown);
        Self { kind, may_have_applied, dependency: false, retry_after: None }
    }

    /// Attributes the error to a downstream service, for your own reporting. It does not affect retries.
    pub const fn dependency(mut self) -> Self {
        self.dependency = true;
        self
    }

    /// Sets a minimum retry delay, as from `Retry-After`. The call gives up if it exceeds the policy's deadline or,
    /// without a deadline, its cap.
    pub const fn after(mut self, wait: Duration) -> Self {
        self.retry_after = Some(wait);
        self
    }

    /// Combines the verdicts of several errors. The result is retryable only if all of them are.
    ///
    /// The result has the most severe kind (the constants are listed by increasing severity) and the longest
    /// `Retry-After`. Each flag is set if any input has it. An empty input returns [`UNKNOWN`](Self::UNKNOWN).
    ///
    /// ```
    /// # use retry_runtime::Verdict;
    /// let both = Verdict::all([Verdict::INTERRUPTED, Verdict::PERMANENT]);
    /// assert!(!both.is_retryable() && both.may_have_applied());
    /// ```
    pub fn all(verdicts: impl IntoIterator<Item = Self>) -> Self {
        let combine = |a: Self, b: Self| Self {
            kind: a.kind.max(b.kind),
            may_have_applied: a.may_have_applied || b.may_have_applied,
            dependency: a.dependency || b.dependency,
            retry_after: a.retry_after.max(b.retry_after),
        };
        verdicts.into_iter().reduce(combine).unwrap_or(Self::UNKNOWN)
    }

    /// The verdict's kind. Compare or match on this, since `==` on verdicts also compares their flags and delays.
    pub const fn kind(self) -> VerdictKind {
        self.kind
    }

    /// Whether another attempt could succeed.
    pub const fn is_retryable(self) -> bool {
        matches!(self.kind, VerdictKind::Conflict | VerdictKind::Unavailable | VerdictKind::Interrupted)
    }

    /// Whether this is [`USER`](Self::USER).
    pub const fn is_user(self) -> bool {
        matches!(self.kind, VerdictKind::User)
    }

    /// Whether [`dependency`](Self::dependency) attributed the error to a downstream service.
    pub const fn is_dependency(self) -> bool {
        self.dependency
    }

    /// Whether the work may have taken effect in spite of the error.
    pub const fn may_have_applied(self) -> bool {
        self.may_have_applied
    }

    /// The minimum delay that was set with [`after`](Self::after).
    pub const fn retry_after(self) -> Option<Duration> {
        self.retry_after
    }

    /// Whether `self` and `other` have the same kind, ignoring flags and `retry_after`.
    pub(crate) fn is(self, other: Self) -> bool {
        self.kind == other.kind
    }

    pub(crate) fn name(self) -> &'static str {
        match self.kind {
            VerdictKind::Conflict => "conflict",
            VerdictKind::Unavailable => "unavailable",
            VerdictKind::Interrupted => "interrupted",
            VerdictKind::User => "user",
            VerdictKind::Unknown => "unknown",
            VerdictKind::Permanent => "permanent",
        }
    }
}

/// The constant's name in lower case, as in events and metrics.
impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
