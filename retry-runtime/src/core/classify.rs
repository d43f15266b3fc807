use std::error::Error;
use std::fmt;

use super::marked::Mark;
use super::verdict::Verdict;
use super::{DynError, chain};

/// Maps the errors that it recognizes to a [`Verdict`]. Implemented for functions and for tuples of classifiers.
///
/// ```
/// use retry_runtime::{Verdict, classifiers::io, classify};
/// use std::{error::Error, fmt};
///
/// fn formatting(node: &(dyn Error + 'static)) -> Option<Verdict> {
///     node.is::<fmt::Error>().then_some(Verdict::PERMANENT)
/// }
///
/// assert_eq!(classify(&fmt::Error, (io, formatting)), Verdict::PERMANENT);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a classifier",
    note = "use `pg`, `mysql`, `amqp`, `io`, `cancelled`, a `fn(&(dyn Error + 'static)) -> Option<Verdict>`, or a tuple of them",
    note = "for a test on the function's own error type, use `when`"
)]
pub trait Classifier {
    /// Classifies `node` alone, or returns `None` if it is not recognized. [`classify`] visits its sources.
    fn classify(&self, node: &(dyn Error + 'static)) -> Option<Verdict>;
}

#[diagnostic::do_not_recommend]
impl<F: Fn(&(dyn Error + 'static)) -> Option<Verdict>> Classifier for F {
    fn classify(&self, node: &(dyn Error + 'static)) -> Option<Verdict> {
        self(node)
    }
}

macro_rules! impl_for_tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<$first: Classifier, $($rest: Classifier),*> Classifier for ($first, $($rest,)*) {
            #[allow(non_snake_case)]
            fn classify(&self, node: &(dyn Error + 'static)) -> Option<Verdict> {
                let ($first, $($rest,)*) = self;
                $first.classify(node)$(.or_else(|| $rest.classify(node)))*
            }
        }
        impl_for_tuples!($($rest)*);
    };
}
impl_for_tuples!(A B C D E F G H);

/// Classifies `error` by its source chain.
///
/// 1. A [`Marked`](crate::Marked) or a `CommitUnknown` anywhere in the chain takes precedence.
/// 2. Otherwise `with` is called on each error in the chain, outermost first, until it returns a verdict.
/// 3. Otherwise the built-in classifiers match messages, to recognize errors that were converted to text. A driver's
///    message must match from its first word, so data quoted in a message is never matched.
///
/// The verdict is [`UNKNOWN`](Verdict::UNKNOWN) if nothing matches, or the chain is cyclic or has 1,000+ errors.
///
/// ```
/// use retry_runtime::{Verdict, classifiers::io, classify};
/// use std::io::{Error, ErrorKind};
///
/// let error = anyhow::Error::new(Error::from(ErrorKind::ConnectionReset)).context("loading");
/// assert_eq!(classify(error.as_ref(), io), Verdict::INTERRUPTED);
/// ```
pub fn classify(error: &(dyn Error + 'static), with: impl Classifier) -> Verdict {
    find_mark(error).unwrap_or_else(|| run_classifier(error, &with))
}

/// Returns the verdict of a `Mark` in `error`'s chain, which overrides every classifier.
pub(crate) fn find_mark(error: &DynError) -> Option<Verdict> {
    let mut node_count = 0;
    let mark = chain::iter_sources(error).inspect(|_| node_count += 1).find_map(|node| node.downcast_ref::<Mark>());
    // The rest of a truncated chain could contain a `Mark`.
    mark.map(|mark| mark.verdict).or((node_count == chain::MAX_NODES).then_some(Verdict::UNKNOWN))
}

pub(crate) fn run_classifier(error: &DynError, with: &dyn Classifier) -> Verdict {
    chain::iter_sources(error)
        .find_map(|node| with.classify(node))
        .or_else(|| chain::iter_sources(error).find_map(|node| with.classify(&Message(chain::format_prefix(node)))))
        .unwrap_or(Verdict::UNKNOWN)
}

/// Replaces a node in the message-matching pass. It is an `Error`, so that it reaches the built-in classifiers through
/// tuples and through user functions that delegate to them.
#[derive(Debug)]
struct Message(String);

/// Returns the text to match during the message-matching pass, and `None` during the first pass.
pub(crate) fn as_message(node: &DynError) -> Option<&str> {
    node.downcast_ref::<Message>().map(|message| message.0.as_str())
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Message {}
