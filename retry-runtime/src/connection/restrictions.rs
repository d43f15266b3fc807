//! Remembers, for each pool and function, which parts of the commit protocol were refused.

use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use crate::core::failure::CallSite;
use crate::dialects::restrictions::Restrictions;
use crate::driver::WeakPool;

/// A server can be upgraded or a privilege granted, so the full protocol is tried again after this long.
const LIFETIME: Duration = Duration::from_mins(10);

/// Pools are other crates' types, and have no room for this state.
static ENTRIES: RwLock<Vec<Entry>> = RwLock::new(Vec::new());

struct Entry {
    pool: WeakPool,
    site: &'static CallSite,
    recalled: Recalled,
    expiry: Instant,
}

impl Entry {
    fn matches(&self, pool: &WeakPool, site: &CallSite) -> bool {
        self.pool.address == pool.address && self.site == site
    }
}

/// What earlier calls of a function on a pool found to be refused.
#[derive(Clone, Copy, Default)]
pub(crate) struct Recalled {
    restrictions: Restrictions,
    /// Restrictions that weaken the checks apply only once a later call has needed them too. The first refusal may
    /// have come from an unrelated error that has cleared.
    is_confirmed: bool,
}

impl Recalled {
    pub(crate) fn get_restrictions(self) -> Restrictions {
        if self.is_confirmed { self.restrictions } else { Restrictions::default() }
    }

    /// Returns what to remember after a commit with `restrictions`, if that has changed.
    pub(crate) fn update(self, restrictions: Restrictions) -> Option<Self> {
        let is_repeated = restrictions == self.restrictions;
        let is_unchanged = is_repeated && restrictions == self.get_restrictions();
        (!is_unchanged).then_some(Self { restrictions, is_confirmed: is_repeated || !restrictions.weakens_checks() })
    }
}

pub(crate) fn recall_restrictions(pool: &WeakPool, site: &CallSite) -> Recalled {
    let entries = ENTRIES.read().unwrap_or_else(PoisonError::into_inner);
    let entry = entries.iter().find(|entry| entry.matches(pool, site) && Instant::now() < entry.expiry);
    entry.map_or_default(|entry| entry.recalled)
}

pub(crate) fn remember_restrictions(pool: WeakPool, site: &'static CallSite, recalled: Recalled) {
    let (mut entries, now) = (ENTRIES.write().unwrap_or_else(PoisonError::into_inner), Instant::now());
    entries.retain(|entry| now < entry.expiry && !entry.matches(&pool, site));
    entries.push(Entry { pool, site, recalled, expiry: now + LIFETIME });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weaker_checks_apply_only_after_two_calls_in_a_row_needed_them() {
        let (none, weak) = (Restrictions::default(), Restrictions::NO_MARKERS);
        let once = Recalled::default().update(weak).unwrap();
        assert_eq!(once.get_restrictions(), none);
        assert_eq!(once.update(weak).unwrap().get_restrictions(), weak);
        assert_eq!(once.update(none).unwrap().update(weak).unwrap().get_restrictions(), none);

        let harmless = Recalled::default().update(Restrictions::NO_EARLY_QUERY).unwrap();
        assert_eq!(harmless.get_restrictions(), Restrictions::NO_EARLY_QUERY);
        assert!(harmless.update(Restrictions::NO_EARLY_QUERY).is_none() && Recalled::default().update(none).is_none());
    }
}
