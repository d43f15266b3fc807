//! Rejects a `transaction` body that uses the pool directly, or that commits or rolls back the transaction.

use proc_macro2::{Group, Ident, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Error, Expr};

use super::options::Transaction;
use crate::function::Function;
use crate::sql;
use crate::tokens::{find_callee, is_ident, is_punct, parse_string_literal, rename_self, to_vec};

pub(super) const TRANSACTION_END_HELP: &str = "returning `Ok` commits, and returning `Err` rolls back";

pub(super) fn check(transaction: &Transaction, function: &Function, block: &Group) -> syn::Result<()> {
    let pool = strip_borrows(&transaction.pool).to_token_stream();
    let pool = if function.is_async_trait() { rename_self(pool) } else { pool };
    let pool: Vec<_> = pool.into_iter().map(|token| token.to_string()).collect();
    check_tokens(transaction, &pool, block.stream())
}

/// `&self.pool.clone()` → `self.pool`
fn strip_borrows(pool: &Expr) -> &Expr {
    match pool {
        Expr::Reference(reference) => strip_borrows(&reference.expr),
        Expr::Paren(paren) => strip_borrows(&paren.expr),
        Expr::Unary(deref) => strip_borrows(&deref.expr),
        Expr::MethodCall(call) if call.method == "clone" || call.method == "inner" || call.method == "as_ref" => {
            strip_borrows(&call.receiver)
        }
        pool => pool,
    }
}

fn check_tokens(transaction: &Transaction, pool: &[String], stream: TokenStream) -> syn::Result<()> {
    let (tokens, name) = (to_vec(stream), &transaction.name);
    for (index, token) in tokens.iter().enumerate() {
        let before = |distance: usize| index.checked_sub(distance).map(|index| &tokens[index]);
        if let TokenTree::Group(group) = token {
            let callee = find_callee(&tokens[..index]);
            let is_query = matches!(callee, Some(TokenTree::Ident(name)) if sql::is_query_function(&name.to_string()));
            let sql = group.stream().into_iter().next().filter(|_| is_query).as_ref().and_then(parse_string_literal);
            if let Some(sql) = sql.filter(|sql| sql::ends_transaction(&sql.value())) {
                return Err(Error::new(sql.span(), format_manual_end_error(name, "statement")));
            }
            // A hook runs after the transaction, so it may use the pool.
            if !is_ident(callee, "after_commit") {
                check_tokens(transaction, pool, group.stream())?;
            }
        }
        // A field or a path segment with the same name is not the variable.
        if is_punct(before(1), '.') || (is_punct(before(1), ':') && is_punct(before(2), ':')) {
            continue;
        }

        let method = tokens.get(index + 2).filter(|_| {
            matches!(token, TokenTree::Ident(ident) if ident == name) && is_punct(tokens.get(index + 1), '.')
        });
        if is_ident(method, "commit") || is_ident(method, "rollback") {
            return Err(Error::new_spanned(method, format_manual_end_error(name, "call")));
        }

        let pool_tokens = tokens.get(index..index + pool.len()).filter(|pool_tokens| {
            matches!(token, TokenTree::Ident(_))
                && pool_tokens.iter().zip(pool).all(|(token, text)| token.to_string() == *text)
        });
        // `let pool = pool.clone();` prepares a hook. The search for writes still follows the clone.
        let after = |distance: usize| tokens.get(index + pool.len() + distance);
        if is_ident(before(1), "let") || (is_ident(after(1), "clone") && is_punct(after(3), ';')) {
            continue;
        }
        // `tx = tx` shadows the pool, and `pool:` or `pool::` is a field or a module.
        if let Some(pool_tokens) =
            pool_tokens.filter(|_| *pool != [name.to_string()] && !is_punct(tokens.get(index + pool.len()), ':'))
        {
            let message = format!(
                "a query on the pool would run outside the transaction\nhelp: use `{name}` here, or move the query to the caller"
            );
            return Err(Error::new_spanned(pool_tokens.iter().cloned().collect::<TokenStream>(), message));
        }
    }
    Ok(())
}

fn format_manual_end_error(tx: &Ident, construct: &str) -> String {
    format!("the body must not commit or roll back `{tx}`\nhelp: remove this {construct}; {TRANSACTION_END_HELP}")
}
