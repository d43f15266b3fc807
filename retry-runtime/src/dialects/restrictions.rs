use std::ops::BitOr;

/// The parts of the commit protocol that a server, a pooler or a body has refused.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Restrictions(u8);

impl Restrictions {
    /// A pooler does not support named prepared statements.
    pub(crate) const NO_PREPARED_STATEMENTS: Self = Self(1);
    /// The server's own timeouts and keepalives cannot be set.
    pub(crate) const NO_TIMEOUTS: Self = Self(1 << 1);
    /// PostgreSQL's transaction ID or MySQL's counters cannot be read.
    pub(crate) const NO_INTROSPECTION: Self = Self(1 << 2);
    /// The transaction and its session cannot be marked as this call's.
    pub(crate) const NO_MARKERS: Self = Self(1 << 3);
    /// No query may precede the body, because the first one fixes PostgreSQL's snapshot.
    pub(crate) const NO_EARLY_QUERY: Self = Self(1 << 4);

    /// The body writes to a foreign table, whose server commits before this one checks for a serialization failure.
    pub(crate) const NO_LATE_ROLLBACK: Self = Self(1 << 5);

    /// What to try in turn when a transaction's set-up is refused, mildest first.
    pub(crate) const FALLBACKS: [Self; 6] = [
        Self::NO_PREPARED_STATEMENTS,
        Self::NO_TIMEOUTS,
        Self::NO_INTROSPECTION,
        Self::NO_MARKERS,
        Self(Self::NO_TIMEOUTS.0 | Self::NO_MARKERS.0),
        Self(Self::NO_TIMEOUTS.0 | Self::NO_MARKERS.0 | Self::NO_INTROSPECTION.0 | Self::NO_PREPARED_STATEMENTS.0),
    ];

    /// Whether the protocol has less evidence with these restrictions.
    pub(crate) fn weakens_checks(self) -> bool {
        self.contains(Self::NO_MARKERS) || self.contains(Self::NO_INTROSPECTION)
    }

    pub(crate) fn contains(self, other: Self) -> bool {
        self | other == self
    }
}

impl BitOr for Restrictions {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
