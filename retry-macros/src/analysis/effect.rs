//! The effects that the search reports.

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Effect {
    /// A write. Holds the statement's verb in upper case, or the name of the ORM function.
    Write(String),
    /// An HTTP request that a retry would apply again.
    Request(UnsafeRequest),
    /// Code or SQL that may write, and that the search cannot read.
    Unseen(Unseen),
    Begin,
    Commit,
    /// A COMMIT or a ROLLBACK that is sent as SQL text.
    TransactionEnd,
    /// A call of `after_commit`.
    Hook,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum UnsafeRequest {
    /// A request without an idempotency key. Holds its method.
    Keyless(&'static str),
    /// An idempotency key that is different in each attempt.
    GeneratedKey,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Unseen {
    /// SQL whose statement kind is not known at compile time.
    Statement,
    /// A SQL function that is not built in, or that has effects.
    SqlFunction(String),
    Callback,
    /// A trait method with no visible impl.
    TraitMethod,
    /// A third-party function that receives a pool or a connection.
    ThirdParty,
    /// A function whose source is missing, unparsable or generated.
    Unresolved,
    /// A method that writes, and that matches a call on a receiver of unknown type.
    Ambiguous,
}
