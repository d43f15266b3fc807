//! Parses the options of `#[retry_transient]`.

use proc_macro2::{Ident, Span, TokenStream};
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Error, Expr, Path, Token, parenthesized, token};

const OPTIONS: &[&str] = &[
    "classify",
    "when",
    "max",
    "base_ms",
    "cap_ms",
    "factor",
    "jitter",
    "deadline_ms",
    "timeout_ms",
    "policy",
    "on_retry",
    "on_give_up",
    "on_timeout",
    "idempotent",
    "read_only",
    "transaction",
    "crate",
];

#[derive(Default)]
pub(super) struct Options {
    pub(super) classify: Option<Expr>,
    pub(super) when: Option<Expr>,
    pub(super) numeric_options: Vec<(Ident, Expr)>,
    /// The option's key, and a variant of `Jitter`.
    pub(super) jitter: Option<(Ident, Ident)>,
    pub(super) policy: Option<Expr>,
    pub(super) on_retry: Option<Expr>,
    pub(super) on_give_up: Option<Expr>,
    pub(super) on_timeout: Option<Expr>,
    pub(super) idempotent: bool,
    pub(super) read_only: bool,
    pub(super) transaction: Option<Transaction>,
    pub(super) runtime: Option<Path>,
}

pub(super) struct Transaction {
    pub(super) keyword: Ident,
    pub(super) name: Ident,
    pub(super) pool: Expr,
    /// A variant of `Isolation`.
    pub(super) isolation: Option<Ident>,
    pub(super) read_only: bool,
    pub(super) queue: Option<Expr>,
    pub(super) key: Option<(Ident, Expr)>,
    pub(super) request: Option<(Ident, Expr)>,
}

impl Options {
    pub(super) fn parse(tokens: TokenStream) -> syn::Result<Self> {
        let mut options = Self::default();
        let parser = |input: ParseStream<'_>| parse_option_list(input, |key, input| options.set(key, input));
        parser.parse2(tokens)?;
        Ok(options)
    }

    pub(super) fn numeric_option(&self, name: &str) -> Option<&Expr> {
        self.numeric_options.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    fn set(&mut self, key: &Ident, input: ParseStream<'_>) -> syn::Result<()> {
        match key.to_string().as_str() {
            "classify" => self.classify = Some(parse_value(key, input)?),
            "when" => self.when = Some(parse_value(key, input)?),
            "max" | "base_ms" | "cap_ms" | "factor" | "deadline_ms" | "timeout_ms" => {
                self.numeric_options.push((key.clone(), parse_value(key, input)?))
            }
            "jitter" => self.jitter = Some((key.clone(), parse_jitter(&parse_value(key, input)?)?)),
            "policy" => self.policy = Some(parse_value(key, input)?),
            "on_retry" => self.on_retry = Some(parse_value(key, input)?),
            "on_give_up" => self.on_give_up = Some(parse_value(key, input)?),
            "on_timeout" => self.on_timeout = Some(parse_value(key, input)?),
            "idempotent" => self.idempotent = parse_flag(key, input)?,
            "read_only" => self.read_only = parse_flag(key, input)?,
            "transaction" => self.transaction = Some(Transaction::parse(key, input)?),
            "crate" => {
                expect_equals(key, input)?;
                let path = input.call(Path::parse_mod_style);
                self.runtime = Some(path.map_err(|error| {
                    Error::new(error.span(), "expected a path\nhelp: write `crate = my_retry`, without quotes")
                })?);
            }
            _ => return Err(unknown_option_error(key, OPTIONS)),
        }
        Ok(())
    }
}

impl Transaction {
    const KEYS: &[&str] = &["isolation", "read_only", "queue", "key", "request"];

    fn parse(keyword: &Ident, input: ParseStream<'_>) -> syn::Result<Self> {
        let missing_pool_error = |span: Span| {
            Error::new(
                span,
                "`transaction` needs a variable name and a pool as its first argument\nhelp: write `transaction(tx = <pool>)`",
            )
        };
        if !input.peek(token::Paren) {
            return Err(missing_pool_error(keyword.span()));
        }
        let content;
        parenthesized!(content in input);

        let mut parsed = None::<Self>;
        parse_option_list(&content, |key, input| {
            let Some(transaction) = &mut parsed else {
                if Self::KEYS.iter().any(|known| key == known) || !input.peek(Token![=]) {
                    return Err(missing_pool_error(key.span()));
                }
                parsed = Some(Self {
                    keyword: keyword.clone(),
                    name: key.clone(),
                    pool: parse_value(key, input)?,
                    isolation: None,
                    read_only: false,
                    queue: None,
                    key: None,
                    request: None,
                });
                return Ok(());
            };
            match key.to_string().as_str() {
                "isolation" => transaction.isolation = Some(parse_isolation(&parse_value(key, input)?)?),
                "read_only" => transaction.read_only = parse_flag(key, input)?,
                "queue" => transaction.queue = Some(parse_value(key, input)?),
                "key" => transaction.key = Some((key.clone(), parse_value(key, input)?)),
                "request" => transaction.request = Some((key.clone(), parse_value(key, input)?)),
                _ => return Err(unknown_option_error(key, Self::KEYS)),
            }
            Ok(())
        })?;
        parsed.ok_or_else(|| missing_pool_error(keyword.span()))
    }
}

/// Parses a comma-separated list of options, calling `parse_option` after each key. Rejects duplicate keys.
fn parse_option_list(
    input: ParseStream<'_>,
    mut parse_option: impl FnMut(&Ident, ParseStream<'_>) -> syn::Result<()>,
) -> syn::Result<()> {
    let mut seen = Vec::new();
    while !input.is_empty() {
        let key = Ident::parse_any(input)
            .map_err(|error| Error::new(error.span(), "expected an option, such as `max = 3`"))?;
        if seen.contains(&key) {
            return Err(Error::new(key.span(), format!("`{key}` is specified twice\nhelp: remove one")));
        }
        parse_option(&key, input)?;
        seen.push(key);
        if !input.is_empty() {
            input.parse::<Token![,]>()?;
        }
    }
    Ok(())
}

fn expect_equals(key: &Ident, input: ParseStream<'_>) -> syn::Result<()> {
    if input.parse::<Option<Token![=]>>()?.is_none() || input.is_empty() || input.peek(Token![,]) {
        return Err(Error::new(key.span(), format!("`{key}` needs a value\nhelp: write `{key} = ...`")));
    }
    Ok(())
}

fn parse_value(key: &Ident, input: ParseStream<'_>) -> syn::Result<Expr> {
    expect_equals(key, input)?;
    let mut value = input.parse()?;
    // A `macro_rules!` fragment is wrapped in invisible delimiters.
    while let Expr::Group(group) = value {
        value = *group.expr;
    }
    Ok(value)
}

fn parse_flag(key: &Ident, input: ParseStream<'_>) -> syn::Result<bool> {
    if input.is_empty() || input.peek(Token![,]) {
        return Ok(true);
    }
    Err(input.error(format!("`{key}` takes no value\nhelp: write `{key}` alone, or leave it out")))
}

fn parse_isolation(level: &Expr) -> syn::Result<Ident> {
    let levels =
        [("read_committed", "ReadCommitted"), ("repeatable_read", "RepeatableRead"), ("serializable", "Serializable")];
    parse_variant(level, "isolation level", levels)
}

fn parse_jitter(jitter: &Expr) -> syn::Result<Ident> {
    parse_variant(jitter, "jitter", [("none", "None"), ("proportional", "Proportional"), ("full", "Full")])
}

/// Returns the variant whose keyword is `value`. `variants` holds pairs of a keyword and a variant's name.
fn parse_variant(value: &Expr, description: &str, variants: [(&str, &str); 3]) -> syn::Result<Ident> {
    let found = variants.iter().find(|(keyword, _)| matches!(value, Expr::Path(value) if value.path.is_ident(keyword)));
    found.map(|(_, variant)| Ident::new(variant, Span::call_site())).ok_or_else(|| {
        let [first, second, third] = variants.map(|(keyword, _)| keyword);
        Error::new_spanned(value, format!("unknown {description}\nhelp: write `{first}`, `{second}` or `{third}`"))
    })
}

fn unknown_option_error(key: &Ident, known: &[&str]) -> Error {
    let lowercase_key = key.to_string().to_lowercase();
    let common_prefix_length =
        |name: &&&str| name.bytes().zip(lowercase_key.bytes()).take_while(|(a, b)| a == b).count();
    let help = match known.iter().max_by_key(common_prefix_length).filter(|closest| common_prefix_length(closest) >= 3)
    {
        Some(closest) => format!("did you mean `{closest}`?"),
        None => format!("the options are `{}`", known.join("`, `")),
    };
    Error::new(key.span(), format!("unknown option `{key}`\nhelp: {help}"))
}
