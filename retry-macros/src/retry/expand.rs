//! Wraps the function's body in the runtime's retry loop.
//!
//! `snapshots/` contains two complete expansions.

use proc_macro2::{Group, Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Expr, ExprPath};

use super::arguments::{Arguments, Binding, Mutability, takes_mutable_reference};
use super::options::{Options, Transaction};
use super::source_kind::{SourceKind, find_parameter_type};
use super::validate::{self, BUILT_IN_CLASSIFIERS, DEFAULT_BASE_MS, DEFAULT_CAP_MS};
use crate::body::{self, Body};
use crate::function::Function;
use crate::guard::{self, Callers};
use crate::tokens::{contains_ident, infer_impl_traits, rename_self};

/// Whether to generate the code that only `testing::fail_attempts` needs. The snapshots omit it.
const INJECTS_FAILURES: bool = cfg!(all(feature = "testing", not(test)));

/// Like `quote!`, but user code can neither see nor shadow the local variables. Diagnostics in the generated
/// tokens point at `$location`.
macro_rules! hygienic {
    ($location:expr => $($tokens:tt)*) => {{
        let span = Span::mixed_site().located_at($location);
        quote_spanned!(span=> $($tokens)*)
    }};
}

struct Expansion<'a> {
    options: &'a Options,
    /// The path of the runtime crate.
    runtime: TokenStream,
    /// The path of the runtime's hidden module.
    private: TokenStream,
    name: Ident,
    /// The return type, with `_` for each `impl Trait`.
    result: TokenStream,
    /// The span of the return type.
    span: Span,
    is_async_trait: bool,
    is_blocking: bool,
    has_mut_argument: bool,
    source_kind: SourceKind,
    /// The type of the parameter in the `tx =` expression, as text.
    source_type: Option<String>,
}

pub(super) fn expand_function(options: &Options, mut function: Function, mut body: Body) -> Function {
    let result = validate::return_type(&function);
    let source = options.transaction.as_ref().map(|transaction| &transaction.pool);
    let source_type = source.and_then(|source| find_parameter_type(source, &function.signature));
    let expansion = Expansion {
        options,
        runtime: options.runtime.as_ref().map_or_else(|| quote!(::retry_runtime), ToTokens::to_token_stream),
        private: guard::private_module_path(options.runtime.as_ref()),
        name: function.signature.ident.clone(),
        result: result.map_or_default(infer_impl_traits),
        span: result.span(),
        is_async_trait: function.is_async_trait(),
        is_blocking: function.is_blocking(),
        has_mut_argument: takes_mutable_reference(&function.signature),
        source_kind: source.map_or(SourceKind::Pool, |source| SourceKind::infer(source, &function.signature)),
        source_type: source_type.map(|ty| ty.to_token_stream().to_string()),
    };
    let arguments = Arguments::extract(&mut function.signature, &mut body, expansion.is_async_trait);
    let statements = expansion.build_body(arguments, &body.block);
    function.block = Some(body.replace(&statements));

    let commits = options.transaction.as_ref().is_some_and(|transaction| !transaction.read_only && !options.idempotent);
    let callers = match expansion.source_kind {
        _ if !commits => Callers::Any,
        SourceKind::Pool => Callers::None,
        SourceKind::Borrowed | SourceKind::Generic => Callers::Transactions,
    };
    guard::mark_retried(&mut function.signature, &expansion.private, options.transaction.is_some(), callers);
    function
}

impl Expansion<'_> {
    fn build_body(&self, mut arguments: Arguments, block: &Group) -> TokenStream {
        let Self { options, private, result, .. } = self;
        let probes = self.probe_parameters(&arguments);
        let (declare_policy, policy) = self.build_policy();
        let rules = self.build_rules(&arguments);
        let has_timeout = options.policy.is_some() || options.numeric_option("timeout_ms").is_some();

        let (declare_executor, call) = match &options.transaction {
            Some(transaction) => {
                // An argument that the `tx =` expression uses stays borrowed by the executor for the whole call.
                arguments.reborrowed.retain(|Binding { outer, .. }| {
                    outer == "self" || outer == "__self" || !contains_ident(&transaction.pool, &outer.to_string())
                });
                (self.build_executor(transaction, &policy), hygienic!(self.span=> executor.call()))
            }
            None => (TokenStream::new(), quote!(#private::Call::new(#policy))),
        };

        let (declare_attempt, attempt) = self.build_attempt(&arguments, block);
        let outcome = if options.transaction.is_some() {
            hygienic!(self.span=> #attempt.await)
        } else if self.is_blocking {
            hygienic!(self.span=> call.attempt_blocking(|| #attempt))
        } else if has_timeout {
            let (method, timeout_span) = options
                .numeric_option("timeout_ms")
                .map_or(("optional", self.span), |timeout| ("required", timeout.span()));
            let method = Ident::new(method, Span::mixed_site().located_at(timeout_span));
            let timeout = match options.on_timeout.as_ref().map(|error| self.rename_self_in(error)) {
                Some(error) => {
                    hygienic!(error.span()=> || #private::Some::<#result>(::core::result::Result::Err(#error)))
                }
                None => {
                    hygienic!(timeout_span=> || { let timeout = #private::timeout_for::<#result>(); timeout.#method() })
                }
            };
            let call_site = self.build_call_site();
            let describe = hygienic!(self.span=> move || (#call_site, connections.connection_loss_predicate()));
            hygienic!(self.span=> call.attempt(#attempt).timed(#policy, (#timeout, #describe)).await)
        } else {
            hygienic!(self.span=> call.attempt(#attempt).await)
        };

        let outcome = match INJECTS_FAILURES {
            true => hygienic!(self.span=> if !call.skips_attempt() { #outcome } else { call.skip() }),
            false => outcome,
        };
        let block = self.is_blocking.then(|| quote!(, block));
        let mut retry_loop =
            hygienic!(self.span=> #private::retry_loop!(@ #policy, call = #call, #outcome, |error_type| #rules #block));
        if options.transaction.is_some() {
            retry_loop = hygienic!(self.span=> let result = #retry_loop; executor.finish(result));
        }
        hygienic! {self.span=>
            use #private::probes::*;
            #probes
            #declare_policy
            #declare_executor
            #declare_attempt
            #retry_loop
        }
    }

    /// Returns the statements that precede the loop, and the expression for one attempt: its future, or for a blocking
    /// function its result.
    ///
    /// If any argument is owned, the attempt is a closure that is cloned for each run. The closure is not
    /// `move`, so it owns, and clones, only the arguments that the body moves.
    fn build_attempt(&self, arguments: &Arguments, block: &Group) -> (TokenStream, TokenStream) {
        let Self { private, result, .. } = self;
        let is_reborrowed = |binding: &Binding| arguments.reborrowed.iter().any(|other| other.outer == binding.outer);
        let rebind = arguments.mutable.iter().map(|(Mutability { keyword, by_ref }, binding)| {
            let Binding { cfg, outer, inner } = binding;
            let source = if is_reborrowed(binding) { inner } else { outer };
            // The braces move the value, so that the attempt mutates its own copy.
            match by_ref {
                true => quote!(#(#cfg)* let #inner = &#keyword { #source };),
                false => quote!(#(#cfg)* let #keyword #inner = #source;),
            }
        });
        let block = body::label_block(block);
        // The first `return` fixes the type, so that `?` infers and the body's tail coerces.
        let mut statements = hygienic! {Span::call_site()=>
            if let #private::Some(result) = #private::None::<#result> {
                return result;
            }
            #(#rebind)*
            #block
        };

        let async_keyword = |location| (!self.is_blocking).then(|| hygienic!(location=> async));
        let mut reborrowed = arguments.reborrowed.clone();
        if let Some(transaction) = &self.options.transaction {
            statements = self.wrap_in_transaction(&transaction.name, &statements);
        }
        if !arguments.has_owned {
            let reborrow =
                reborrowed.iter().map(|Binding { cfg, outer, inner }| quote!(#(#cfg)* let #inner = &mut *#outer;));
            let asyncness = async_keyword(self.span);
            return (TokenStream::new(), hygienic!(self.span=> #asyncness { #(#reborrow)* #statements }));
        }

        let clone_expression = hygienic!(self.name.span()=> #private::clone_attempt(&attempt));
        let asyncness = async_keyword(self.name.span());
        let executor = Ident::new("executor", Span::mixed_site());
        reborrowed.extend(self.options.transaction.as_ref().map(|_| Binding::new(&[], &executor)));
        if reborrowed.is_empty() {
            return (
                hygienic!(self.name.span()=> let attempt = || #asyncness { #statements };),
                quote!(#clone_expression()),
            );
        }

        // A closure that captures a `&mut` is not `Clone`, so each `&mut` is passed as a parameter.
        let [mut witnesses, mut parameters, mut reborrows, mut call_arguments] = [const { Vec::new() }; 4];
        for (index, Binding { cfg, outer, inner }) in reborrowed.iter().enumerate() {
            let witness = format_ident!("type_{index}", span = Span::mixed_site());
            let place = if *outer == executor { quote!(#outer) } else { quote!(*#outer) };
            witnesses.push(quote!(#(#cfg)* let #witness = #private::TypeOf::new(&#place);));
            parameters.push(quote!(#(#cfg)* #inner: &mut _));
            reborrows.push(quote!(#(#cfg)* let #inner = #witness.reborrow(#inner);));
            call_arguments.push(quote!(#(#cfg)* &mut #place));
        }
        if self.options.transaction.is_some() {
            parameters.push(hygienic!(self.span=> call: #private::Call));
            call_arguments.push(hygienic!(self.span=> call));
        }
        let declare = hygienic! {self.name.span()=>
            #(#witnesses)*
            let attempt = #asyncness |#(#parameters),*| { #(#reborrows)* #statements };
        };
        (declare, quote!(#clone_expression(#(#call_arguments),*)))
    }

    fn wrap_in_transaction(&self, tx: &Ident, statements: &TokenStream) -> TokenStream {
        let error_type = self.build_error_type_probe();
        let private = &self.private;
        // `on_unimplemented` cannot customize a lifetime error, but rustc prints this variable's name in it.
        let parameter = Ident::new(
            "a_transaction_that_helpers_must_take_with_any_lifetime_and_not_static",
            Span::mixed_site().located_at(tx.span()),
        );
        hygienic! {self.span=>
            executor.attempt(
                call,
                async |#parameter| {
                    let mut #tx = #parameter.0;
                    // Suppresses `unused_mut` for a body that does not mutate the transaction.
                    let _ = &mut #tx;
                    let result = async { #statements }.await;
                    (#private::BodyTransaction(#tx), result)
                },
                |error_type| #private::ErrorConversions::new(
                    #error_type,
                    (&&error_type).commit_unknown_conversion(),
                    (&&error_type).key_reused_conversion(),
                ),
            ).await
        }
    }

    fn build_executor(&self, transaction: &Transaction, policy: &TokenStream) -> TokenStream {
        let Self { runtime, private, .. } = self;
        let Transaction { pool, isolation, read_only, queue, .. } = transaction;
        let optional = |value: Option<TokenStream>| {
            value.map_or_else(|| quote!(#private::None), |value| quote!(#private::Some(#value)))
        };
        let isolation = optional(isolation.as_ref().map(|level| quote!(#runtime::Isolation::#level)));
        let queue = optional(queue.as_ref().map(|queue| self.borrow_value(queue)));
        let (idempotent, call_site, source) =
            (self.options.idempotent, self.build_call_site(), self.rename_self_in(pool));
        // Autoref in a method call borrows a connection mutably and a pool immutably, but only a function call reports
        // the `on_unimplemented` message. So the method is used only if the source may be a `&mut`.
        let mut declare_source = TokenStream::new();
        let connection_source = match self.source_kind {
            _ if transaction.key.is_some() => hygienic!(pool.span()=> #private::create_ledger_source(&(#source))),
            SourceKind::Generic => {
                declare_source = hygienic!(pool.span()=> let mut source = #source;);
                hygienic!(pool.span()=> source.as_connection_source())
            }
            SourceKind::Pool if !self.has_mut_argument => {
                hygienic!(pool.span()=> #private::create_pool_source(&(#source)))
            }
            SourceKind::Pool | SourceKind::Borrowed => hygienic!(pool.span()=> (#source).into_connection_source()),
        };
        let key = match (&transaction.key, &transaction.request) {
            (Some((_, key)), Some((_, request))) => {
                let (key, request) = (self.borrow_tuple_fields(key), self.borrow_tuple_fields(request));
                hygienic!(self.span=> #runtime::__key(#key, #request))
            }
            _ => quote!(#private::None),
        };
        hygienic! {self.span=>
            #declare_source
            let mut executor = #private::TransactionExecutor::new(
                #connection_source,
                #private::policy(#policy),
                #call_site,
                #private::TransactionOptions { isolation: #isolation, read_only: #read_only, idempotent: #idempotent, queue: #queue },
                #key,
            );
        }
    }

    /// Returns the statements that precede the loop, and an expression of type `&Policy`. A constant policy
    /// is repeated at each use, so that the future does not store it.
    fn build_policy(&self) -> (TokenStream, TokenStream) {
        let Self { options, runtime, private, .. } = self;
        if let Some(policy) = &options.policy {
            let borrowed = self.borrow_value(policy);
            if let Expr::Path(ExprPath { path, .. }) = policy
                && path.segments.last().is_some_and(|last| !last.ident.to_string().contains(char::is_lowercase))
            {
                return (TokenStream::new(), borrowed);
            }
            return (hygienic!(self.span=> let policy = #private::policy(#borrowed);), hygienic!(self.span=> &policy));
        }

        let mut policy = quote!(#runtime::Policy::new());
        for (key, value) in &options.numeric_options {
            policy = match key.to_string().strip_suffix("_ms") {
                Some(setter) => {
                    let setter = Ident::new(setter, key.span());
                    quote!(#policy.#setter(#private::millis(#value)))
                }
                None if key == "factor" => match validate::parse_float_literal(value) {
                    Some(factor) => quote!(#policy.factor(#factor)),
                    None => quote!(#policy.factor(#value)),
                },
                // With method syntax, a type error in `value` makes rustc suggest `Ord::max`.
                None => quote!(#runtime::Policy::max(#policy, #value)),
            };
        }
        policy.extend(options.jitter.as_ref().map(|(_, variant)| quote!(.jitter(#runtime::Jitter::#variant))));
        (self.assert_base_within_cap(), quote!(&const { #policy }))
    }

    /// Generates a const assertion that `base_ms <= cap_ms`, unless both are literals, which `validate` checks.
    fn assert_base_within_cap(&self) -> TokenStream {
        let (base, cap) = (self.options.numeric_option("base_ms"), self.options.numeric_option("cap_ms"));
        let Some(constant) = base.into_iter().chain(cap).find(|value| validate::parse_integer_literal(value).is_none())
        else {
            return TokenStream::new();
        };
        let or_default =
            |value: Option<&Expr>, default: u64| value.map_or_else(|| quote!(#default), ToTokens::to_token_stream);
        let (base, cap) = (or_default(base, DEFAULT_BASE_MS), or_default(cap, DEFAULT_CAP_MS));
        hygienic! {constant.span()=>
            const { ::core::assert!((#base) <= (#cap), "`base_ms` is above `cap_ms`: lower `base_ms` or raise `cap_ms`") };
        }
    }

    /// Generates the classification rules, which the loop evaluates only after an attempt fails.
    fn build_rules(&self, arguments: &Arguments) -> TokenStream {
        let Self { options, private, .. } = self;
        let (call_site, error_type) = (self.build_call_site(), self.build_error_type_probe());
        let mut rules = quote!(#private::rules(#call_site, #error_type));
        if INJECTS_FAILURES {
            rules.extend(
                hygienic!(self.span=> .io_conversion(#private::probe_conversions(&error_type).io_conversion())),
            );
        }
        if let Some(classify) = &options.classify {
            let classifier = self.build_classifier(classify);
            rules.extend(hygienic!(classify.span()=> .classify(&#classifier)));
        }
        for (method, value) in
            [("when", &options.when), ("on_retry", &options.on_retry), ("on_give_up", &options.on_give_up)]
        {
            let method = format_ident!("{method}");
            rules.extend(value.as_ref().map(|value| self.borrow_value(value)).map(|value| quote!(.#method(#value))));
        }
        if arguments.has_mutable_reference && options.transaction.is_none() {
            rules.extend(quote!(.borrows_mutably()));
        }
        if !arguments.probed.is_empty() && options.transaction.is_none() {
            rules.extend(hygienic!(self.span=> .connections(connections.connection_loss_predicate())));
        }
        rules
    }

    fn build_classifier(&self, classify: &Expr) -> TokenStream {
        let Self { runtime, private, .. } = self;
        match classify {
            Expr::Tuple(tuple) => {
                let members = tuple.elems.iter().map(|member| self.build_classifier(member));
                hygienic!(classify.span()=> (#(#private::ByRef(&#members),)*))
            }
            Expr::Paren(paren) => self.build_classifier(&paren.expr),
            Expr::Path(name) if BUILT_IN_CLASSIFIERS.iter().any(|(built_in, _)| name.path.is_ident(built_in)) => {
                quote!(#runtime::classifiers::#name)
            }
            Expr::Closure(_) => {
                let closure = self.rename_self_in(classify);
                quote!(#private::classifier(#closure))
            }
            _ => {
                let classifier = self.rename_self_in(classify);
                hygienic!(classify.span()=> (#classifier))
            }
        }
    }

    fn build_error_type_probe(&self) -> TokenStream {
        let method =
            Ident::new(if self.options.when.is_some() { "allow_any_error" } else { "require_dyn_error" }, self.span);
        hygienic!(self.span=> (&&&&&error_type).#method())
    }

    /// Generates the type check of each parameter, and collects the connections among them in `connections`.
    fn probe_parameters(&self, arguments: &Arguments) -> TokenStream {
        let private = &self.private;
        let probes = arguments.probed.iter().map(|(cfg, ty, name)| {
            let kind = match &self.source_type {
                Some(source_type) if *source_type == ty.to_token_stream().to_string() => quote!(kind_if_source),
                _ if self.options.idempotent => quote!(kind_if_idempotent),
                _ => quote!(kind),
            };
            let probe = name.as_ref().map_or_else(|| quote!(<#ty>::TYPE), |name| quote!(of(&#name)));
            hygienic!(ty.span()=> #(#cfg)* let connections = (&&&&#private::Probe::#probe).#kind().check_parameter(connections);)
        });
        hygienic!(self.span=> let connections = #private::NoConnection; #(#probes)* let _ = connections;)
    }

    fn build_call_site(&self) -> TokenStream {
        let (private, function) = (&self.private, self.name.unraw().to_string());
        quote!(&#private::CallSite { module: ::core::module_path!(), function: #function })
    }

    /// Rewrites an option's `value` for use inside the body, where `#[async_trait]` has renamed `self`.
    fn rename_self_in(&self, value: &Expr) -> TokenStream {
        if self.is_async_trait { rename_self(value.to_token_stream()) } else { value.to_token_stream() }
    }

    /// `("pay", user)` → `&(&"pay", &user)`, so that the body can still use `user`.
    fn borrow_tuple_fields(&self, value: &Expr) -> TokenStream {
        let Expr::Tuple(tuple) = value else { return self.borrow_value(value) };
        let parts = tuple.elems.iter().map(|part| self.borrow_tuple_fields(part));
        hygienic!(value.span()=> &(#(#parts,)*))
    }

    fn borrow_value(&self, value: &Expr) -> TokenStream {
        let renamed = self.rename_self_in(value);
        hygienic!(value.span()=> &(#renamed))
    }
}
