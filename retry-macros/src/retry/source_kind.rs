//! Infers from a function's signature what its `tx =` expression may be. The compiler then checks the actual type.

use quote::ToTokens;
use syn::{Expr, FnArg, Pat, PatType, Signature, Type};

use crate::tokens::contains_ident;

#[derive(Clone, Copy)]
pub(super) enum SourceKind {
    Pool,
    /// A connection or an open transaction.
    Borrowed,
    /// A parameter whose type is bounded by `TransactionSource`.
    Generic,
}

impl SourceKind {
    pub(super) fn infer(source: &Expr, signature: &Signature) -> Self {
        let generics = &signature.generics;
        let has_bound =
            contains_ident(&generics.params, GENERIC_BOUND) || contains_ident(&generics.where_clause, GENERIC_BOUND);
        match find_parameter_type(source, signature) {
            Some(ty) if contains_ident(ty, GENERIC_BOUND) => Self::Generic,
            Some(ty)
                if has_bound
                    && generics.type_params().any(|parameter| parameter.ident == ty.to_token_stream().to_string()) =>
            {
                Self::Generic
            }
            Some(ty) if contains_ident(ty, "mut") || contains_ident(ty, SHARED_TRANSACTION) => Self::Borrowed,
            _ if contains_ident(source, "mut") => Self::Borrowed,
            _ => Self::Pool,
        }
    }
}

/// Returns the type of the first parameter that `source` uses.
pub(super) fn find_parameter_type<'a>(source: &Expr, signature: &'a Signature) -> Option<&'a Type> {
    signature.inputs.iter().find_map(|input| match input {
        FnArg::Typed(PatType { pat, ty, .. }) if let Pat::Ident(name) = &**pat => {
            contains_ident(source, &name.ident.to_string()).then_some(&**ty)
        }
        _ => None,
    })
}

const GENERIC_BOUND: &str = "TransactionSource";

/// SeaORM's transaction is passed by shared reference, as a pool is.
const SHARED_TRANSACTION: &str = "DatabaseTransaction";
