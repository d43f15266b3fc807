//! Validates the options and the signature. Expansion cannot fail on input that passes these checks.

use proc_macro2::{Group, Span};
use syn::spanned::Spanned;
use syn::{Error, Expr, FnArg, Lit, Pat, ReturnType, Signature, Type};

use super::options::{Options, Transaction};
use crate::function::Function;
use crate::guard;
use crate::tokens::{contains_ident, is_primitive, strip_parentheses};

pub(super) const DEFAULT_BASE_MS: u64 = 100;
pub(super) const DEFAULT_CAP_MS: u64 = 5000;

/// The built-in classifiers. The second field lists the features that enable one, if it is disabled.
pub(super) const BUILT_IN_CLASSIFIERS: &[(&str, Option<&str>)] = &[
    ("io", None),
    ("cancelled", None),
    ("grpc", if cfg!(feature = "grpc") { None } else { Some("`tonic`") }),
    ("redis", if cfg!(feature = "redis") { None } else { Some("`redis`") }),
    ("pg", if cfg!(feature = "pg") { None } else { Some(PG_FEATURES) }),
    ("mysql", if cfg!(feature = "mysql") { None } else { Some("`sqlx-mysql` or `sqlx-0_8-mysql`") }),
    ("sqlite", if cfg!(feature = "sqlite") { None } else { Some("`sqlx-sqlite` or `sqlx-0_8-sqlite`") }),
    ("amqp", if cfg!(feature = "amqp") { None } else { Some("`lapin`") }),
    ("http", if cfg!(feature = "http") { None } else { Some("`reqwest`") }),
];

const PG_FEATURES: &str = "`sqlx-postgres`, `sqlx-0_8-postgres`, `diesel-async-postgres`, `deadpool-postgres`, \
    `deadpool-postgres-0_14`, `bb8-postgres` or `tokio-postgres`";

/// Validates `options` and `function`, and returns the function's block.
pub(super) fn check<'f>(options: &Options, function: &'f Function) -> syn::Result<&'f Group> {
    let signature = &function.signature;
    guard::reject_if_non_idempotent(signature)?;
    guard::reject_if_retried(
        signature,
        "this function is already retried\nhelp: merge the two attributes; `classify` takes a tuple",
    )?;

    match (&options.classify, &options.when) {
        (Some(classify), _) => check_classifier(classify, options)?,
        (None, Some(_)) => {}
        (None, None) => {
            let message = "missing `classify` or `when`, which selects the errors to retry\n\
                help: add `classify = pg` (or `mysql`, `amqp`, `io`), or `when = |error| ...`";
            return Err(Error::new(Span::call_site(), message));
        }
    }
    if function.is_blocking() {
        check_blocking(options, signature)?;
    }
    check_policy(options)?;
    check_numeric_options(options, signature)?;
    check_read_only(options)?;
    check_on_timeout(options)?;
    options.transaction.as_ref().map(check_key).transpose()?;

    check_return_type(function)?;
    function.block.as_ref().ok_or_else(|| {
        Error::new(
            signature.ident.span(),
            "a retried function must have a body\nhelp: put the attribute on the method's impl",
        )
    })
}

/// Rejects what only an async function can do.
fn check_blocking(options: &Options, signature: &Signature) -> syn::Result<()> {
    let timeout = options.numeric_options.iter().find(|(key, _)| key == "timeout_ms");
    let (span, message) = if returns_future(signature) {
        (
            signature.fn_token.span,
            "a function that returns a future cannot be retried\n\
             help: write `async fn`, and put this attribute above any attribute that desugars `async fn`",
        )
    } else if let Some(keyword) = signature.constness {
        (keyword.span, "a `const fn` cannot sleep between attempts\nhelp: remove `const`")
    } else if let Some(transaction) = &options.transaction {
        (transaction.keyword.span(), "`transaction` needs an async driver\nhelp: write `async fn`")
    } else if let Some(span) = timeout.map(|(key, _)| key.span()).or(options.on_timeout.as_ref().map(Spanned::span)) {
        (
            span,
            "a blocking attempt cannot be cancelled, so it cannot have a timeout\n\
             help: remove this option, and set a timeout on the socket or the client; `deadline_ms` limits the retries",
        )
    } else {
        return Ok(());
    };
    Err(Error::new(span, message))
}

fn returns_future(signature: &Signature) -> bool {
    let ReturnType::Type(_, ty) = &signature.output else { return false };
    match strip_parentheses(ty) {
        Type::Path(ty) => ty
            .path
            .segments
            .last()
            .is_some_and(|last| last.ident == "Pin" || last.ident.to_string().ends_with("Future")),
        ty => contains_ident(ty, "Future"),
    }
}

fn check_classifier(classify: &Expr, options: &Options) -> syn::Result<()> {
    let message = match classify {
        Expr::Tuple(tuple) => return tuple.elems.iter().try_for_each(|member| check_classifier(member, options)),
        Expr::Paren(paren) => return check_classifier(&paren.expr, options),
        Expr::Lit(_) => "expected a classifier\nhelp: write `classify = pg`, without quotes".to_owned(),
        Expr::Array(_) => {
            "expected a classifier\nhelp: combine classifiers in a tuple: `classify = (pg, io)`".to_owned()
        }
        Expr::Path(path)
            if let Some((name, Some(features))) =
                BUILT_IN_CLASSIFIERS.iter().find(|(name, _)| path.path.is_ident(name)) =>
        {
            format!("`{name}` needs a driver\nhelp: enable retry-runtime's feature {features}")
        }
        Expr::Path(path) if let Some(message) = check_opaque_operations(&path.path, options) => message,
        _ => return Ok(()),
    };
    Err(Error::new_spanned(classify, message))
}

/// The write search cannot tell what an RPC or a Redis command does, so the function has to declare it.
fn check_opaque_operations(classifier: &syn::Path, options: &Options) -> Option<String> {
    let mut segments = classifier.segments.iter().rev().map(|segment| segment.ident.to_string());
    let (name, module) = (segments.next()?, segments.next());
    let operation = match (module.as_deref(), name.as_str()) {
        (None | Some("classifiers"), "grpc") => "an RPC",
        (None | Some("classifiers"), "redis") => "a Redis command",
        _ => return None,
    };
    let help = match &options.transaction {
        _ if options.idempotent || options.read_only => return None,
        Some(transaction) if transaction.read_only => return None,
        Some(_) => "move it before the transaction or to `after_commit`, in a retried function of its own",
        None => "add `read_only` if it only reads, or `idempotent` if a repeat has no further effect",
    };
    Some(format!(
        "`{name}` retries {operation} that may have been applied, and cannot see whether it writes\nhelp: {help}"
    ))
}

fn check_read_only(options: &Options) -> syn::Result<()> {
    let message = match options {
        Options { read_only: true, transaction: Some(_), .. } => {
            "`read_only` is for a function without `transaction`\nhelp: write `transaction(tx = <pool>, read_only)`"
        }
        Options { read_only: true, idempotent: true, .. } => {
            "`idempotent` allows writes, and `read_only` refuses them\nhelp: remove one"
        }
        _ => return Ok(()),
    };
    Err(Error::new(Span::call_site(), message))
}

fn check_on_timeout(options: &Options) -> syn::Result<()> {
    let message = match options {
        Options { on_timeout: None, .. } => return Ok(()),
        Options { transaction: Some(_), .. } => {
            "a transaction returns a timeout in the driver's error\nhelp: remove `on_timeout`"
        }
        Options { policy: None, .. } if options.numeric_option("timeout_ms").is_none() => {
            "`on_timeout` needs a timeout\nhelp: add `timeout_ms`, or a `policy` that has one"
        }
        _ => return Ok(()),
    };
    Err(Error::new_spanned(&options.on_timeout, message))
}

fn check_key(transaction: &Transaction) -> syn::Result<()> {
    let (option, message) = match (&transaction.key, &transaction.request) {
        (Some((key, _)), None) => (
            key,
            "`key` needs `request`, to detect a key that is reused for a different request\n\
             help: add `request = <request parameters>`, or `request = ()` to skip the comparison",
        ),
        (None, Some((request, _))) => {
            (request, "`request` needs `key`\nhelp: add `key = (<operation>, <tenant>, <id>)`")
        }
        (Some((key, _)), _) if transaction.read_only => {
            (key, "a `read_only` transaction cannot store a key\nhelp: remove `key` and `request`, or `read_only`")
        }
        (Some((key, _)), _) if !cfg!(feature = "ledger") => (
            key,
            "`key` needs a `Ledger`\nhelp: enable retry-runtime's feature `ledger`, and pass a `Ledger` as the pool",
        ),
        _ => return Ok(()),
    };
    Err(Error::new(option.span(), message))
}

fn check_policy(options: &Options) -> syn::Result<()> {
    let key = options.numeric_options.first().map(|(key, _)| key).or(options.jitter.as_ref().map(|(key, _)| key));
    let Some(key) = key.filter(|_| options.policy.is_some()) else { return Ok(()) };
    Err(Error::new(
        key.span(),
        format!("`policy` already sets `{key}`\nhelp: set it on the `Policy`, or remove `policy`"),
    ))
}

fn check_numeric_options(options: &Options, signature: &Signature) -> syn::Result<()> {
    for (key, value) in &options.numeric_options {
        if is_argument(value, signature) {
            let message = format!(
                "`{key}` must be a constant\nhelp: for a value that is computed at run time, use `policy = ...`"
            );
            return Err(Error::new_spanned(value, message));
        }
        if !matches!(value, Expr::Lit(_) | Expr::Unary(syn::ExprUnary { op: syn::UnOp::Neg(_), .. })) {
            continue;
        }
        let maximum = if key == "max" { u32::MAX.into() } else { u64::MAX };
        if key == "factor" {
            let message = "`factor` must be a number from 1 to 100\nhelp: write, for example, `factor = 1.5`";
            let factor = parse_float_literal(value).filter(|factor| (1.0..=100.0).contains(factor));
            factor.ok_or_else(|| Error::new_spanned(value, message))?;
        } else if parse_integer_literal(value).is_none_or(|number| number > maximum) {
            let (unit, example) = if key == "max" { ("retries", 3) } else { ("milliseconds", 250) };
            let message = format!(
                "`{key}` must be a non-negative integer ({unit})\nhelp: write, for example, `{key} = {example}`"
            );
            return Err(Error::new_spanned(value, message));
        }
    }

    let (base, cap) = (options.numeric_option("base_ms"), options.numeric_option("cap_ms"));
    match (
        base.map_or(Some(DEFAULT_BASE_MS), parse_integer_literal),
        cap.map_or(Some(DEFAULT_CAP_MS), parse_integer_literal),
    ) {
        (Some(base_ms), Some(cap_ms)) if base_ms > cap_ms => {
            let message =
                format!("`base_ms` ({base_ms}) is above `cap_ms` ({cap_ms})\nhelp: lower `base_ms` or raise `cap_ms`");
            Err(Error::new_spanned(base.or(cap), message))
        }
        _ => Ok(()),
    }
}

/// Whether `value` is an argument, or a field or a method of one.
fn is_argument(value: &Expr, signature: &Signature) -> bool {
    match value {
        Expr::Field(field) => is_argument(&field.base, signature),
        Expr::MethodCall(call) => is_argument(&call.receiver, signature),
        Expr::Path(value) => signature.inputs.iter().any(|input| match input {
            FnArg::Receiver(_) => value.path.is_ident("self"),
            FnArg::Typed(input) => matches!(&*input.pat, Pat::Ident(name) if value.path.is_ident(&name.ident)),
        }),
        _ => false,
    }
}

pub(super) fn parse_integer_literal(value: &Expr) -> Option<u64> {
    match value {
        Expr::Lit(syn::ExprLit { lit: Lit::Int(number), .. }) if matches!(number.suffix(), "" | "u32" | "u64") => {
            number.base10_parse().ok()
        }
        _ => None,
    }
}

/// Also accepts an integer literal.
pub(super) fn parse_float_literal(value: &Expr) -> Option<f64> {
    match value {
        Expr::Lit(syn::ExprLit { lit: Lit::Float(number), .. }) => number.base10_parse().ok(),
        Expr::Lit(syn::ExprLit { lit: Lit::Int(number), .. }) => number.base10_parse().ok(),
        _ => None,
    }
}

/// Rejects a return type that is certainly not a `Result`. Any other name may be an alias, and is checked by
/// a trait bound in the expansion.
fn check_return_type(function: &Function) -> syn::Result<()> {
    const MESSAGE: &str =
        "a retried function must return a `Result`\nhelp: return `Result<_, E>`, so that there is an error to classify";
    let Some(ty) = return_type(function) else { return Err(Error::new(function.signature.ident.span(), MESSAGE)) };
    let may_be_result = match strip_parentheses(ty) {
        Type::Path(path) => {
            !is_primitive(ty)
                && path
                    .path
                    .segments
                    .last()
                    .is_none_or(|last| !["Option", "String", "Vec"].iter().any(|name| last.ident == name))
        }
        ty => matches!(ty, Type::Macro(_)),
    };
    if may_be_result { Ok(()) } else { Err(Error::new_spanned(ty, MESSAGE)) }
}

/// Returns the return type that the user wrote, unwrapping `#[async_trait]`'s `Pin<Box<dyn Future<Output = T>>>`.
pub(super) fn return_type(function: &Function) -> Option<&Type> {
    fn first_argument(path: &syn::Path) -> Option<&Type> {
        let syn::PathArguments::AngleBracketed(arguments) = &path.segments.last()?.arguments else { return None };
        match arguments.args.first()? {
            syn::GenericArgument::Type(ty) | syn::GenericArgument::AssocType(syn::AssocType { ty, .. }) => Some(ty),
            _ => None,
        }
    }
    fn future_output(ty: &Type) -> Option<&Type> {
        match ty {
            Type::Path(pointer) => future_output(first_argument(&pointer.path)?),
            Type::TraitObject(future) => match future.bounds.first()? {
                syn::TypeParamBound::Trait(bound) => first_argument(&bound.path),
                _ => None,
            },
            _ => None,
        }
    }

    let ReturnType::Type(_, ty) = &function.signature.output else { return None };
    if function.is_async_trait() { future_output(ty) } else { Some(ty) }
}
