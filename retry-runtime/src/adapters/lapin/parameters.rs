//! Detects the loss of a lapin channel or connection that was passed to a retried function. Only lapin's errors count,
//! because the function may also use a database.

use super::errors;
use crate::core::diagnosis::Condition;
use crate::core::verdict::Verdict;
use crate::core::{DynError, chain, classify};
use crate::driver::kinds::{Direct, IsConnection};

impl IsConnection<Direct> for lapin::Channel {
    fn is_lost(error: &DynError) -> bool {
        let classifier = |node: &DynError| errors::diagnose(node).map(|diagnosis| diagnosis.verdict);
        !classify::run_classifier(error, &classifier).is(Verdict::UNKNOWN)
    }
}

impl IsConnection<Direct> for lapin::Connection {
    /// `Condition::Refused` closes only the channel, and the next attempt can open another.
    fn is_lost(error: &DynError) -> bool {
        let diagnosis = chain::iter_sources(error).find_map(errors::diagnose);
        lapin::Channel::is_lost(error) && Condition::from_diagnosis(&diagnosis) != Condition::Refused
    }
}
