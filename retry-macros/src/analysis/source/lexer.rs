//! Splits Rust source into tokens, one level of brackets at a time.
//!
//! Procedural macros are built without optimization, so syn takes seconds on a large crate, and the compiler's lexer
//! aborts the build on invalid text. This lexer skips the contents of groups and accepts any input.

use self::Token::{Braces, Brackets, Ident, Literal, Parens, Punct, Str};

/// The maximum nesting depth of groups. Deeper text is treated as unparsable, which bounds every recursion.
const MAX_DEPTH: usize = 100;

/// A token and its source text. For a group, the text excludes the delimiters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Token<'a> {
    Ident(&'a str),
    Punct(&'a str),
    /// A string literal, including its quotes.
    Str(&'a str),
    /// A number, a character or a lifetime.
    Literal(&'a str),
    Parens(&'a str),
    Brackets(&'a str),
    Braces(&'a str),
}

impl<'a> Token<'a> {
    pub(crate) fn source(self) -> &'a str {
        let (Ident(text) | Punct(text) | Str(text) | Literal(text) | Parens(text) | Brackets(text) | Braces(text)) =
            self;
        text
    }

    pub(crate) fn ident(&self) -> Option<&'a str> {
        if let Ident(word) = *self { Some(word) } else { None }
    }

    pub(crate) fn group(self) -> Option<&'a str> {
        if let Parens(inside) | Brackets(inside) | Braces(inside) = self { Some(inside) } else { None }
    }
}

/// Tokenizes the top level of `source`, stopping after the opening delimiter of an unclosed group.
pub(crate) fn tokenize(source: &str) -> Vec<Token<'_>> {
    let (bytes, mut found, mut index) = (source.as_bytes(), Vec::new(), 0);
    while index < bytes.len() {
        let start = index;
        index += 1;
        let kind = match bytes[start] {
            b' ' | b'\n' | b'\t' | b'\r' => continue,
            b'/' if matches!(bytes.get(index), Some(b'/' | b'*')) => {
                index = find_comment_end(bytes, start);
                continue;
            }
            open @ (b'(' | b'[' | b'{') => {
                let Some(close) = find_group_end(bytes, start) else {
                    found.push(Punct(&source[start..index]));
                    break;
                };
                let inside = &source[index..close];
                found.push(match open {
                    b'(' => Parens(inside),
                    b'[' => Brackets(inside),
                    _ => Braces(inside),
                });
                index = close + 1;
                continue;
            }
            b'"' => {
                index = find_string_end(bytes, start);
                Str
            }
            b'\'' => {
                index = find_character_end(bytes, start).unwrap_or_else(|| find_ident_end(bytes, index));
                Literal
            }
            b'0'..=b'9' => {
                index = find_ident_end(bytes, index);
                Literal
            }
            b'a'..=b'z' | b'A'..=b'Z' | b'_' | 0x80.. => {
                index = find_ident_end(bytes, index);
                match find_raw_string_quote(bytes, start, index) {
                    Some(quote) => {
                        index = find_string_end(bytes, quote);
                        Str
                    }
                    None => Ident,
                }
            }
            first => {
                let is_pair = matches!((first, bytes.get(index)), (b':', Some(b':')) | (b'.', Some(b'.')))
                    || matches!((first, bytes.get(index)), (b'-' | b'=', Some(b'>')) | (b'=' | b'!', Some(b'=')));
                index += usize::from(is_pair);
                Punct
            }
        };
        found.push(kind(&source[start..index]));
    }
    found
}

/// Returns the end of the identifier that continues at `index`. The `#` of `r#type` is part of it.
fn find_ident_end(bytes: &[u8], mut index: usize) -> usize {
    while index < bytes.len() {
        match bytes[index] {
            b'a'..=b'z' | b'_' | b'A'..=b'Z' | b'0'..=b'9' | 0x80.. => index += 1,
            b'#' if bytes[index - 1] == b'r' && bytes.get(index + 1).is_some_and(u8::is_ascii_alphabetic) => index += 1,
            _ => break,
        }
    }
    index
}

fn find_raw_string_quote(bytes: &[u8], start: usize, end: usize) -> Option<usize> {
    if end - start > 2 || !matches!(bytes[start..end], [b'r'] | [b'b' | b'c', b'r']) {
        return None;
    }
    (end..bytes.len()).find(|&index| bytes[index] != b'#').filter(|&index| bytes[index] == b'"')
}

/// Returns the index of the delimiter that closes `bytes[open]`. This loop visits every byte of the crate, so
/// it makes no calls for ordinary bytes.
fn find_group_end(bytes: &[u8], open: usize) -> Option<usize> {
    let (mut depth, mut index, length) = (0, open, bytes.len());
    while index < length {
        match bytes[index] {
            b'(' | b'[' | b'{' if depth == MAX_DEPTH => return None,
            b'(' | b'[' | b'{' => depth += 1,
            b')' | b']' | b'}' if depth == 1 => return Some(index),
            b')' | b']' | b'}' => depth -= 1,
            b'"' => index = find_string_end(bytes, index) - 1,
            b'\'' => index = find_character_end(bytes, index).map_or(index, |end| end - 1),
            b'/' if matches!(bytes.get(index + 1), Some(b'/' | b'*')) => index = find_comment_end(bytes, index) - 1,
            _ => {}
        }
        index += 1;
    }
    None
}

fn find_string_end(bytes: &[u8], quote: usize) -> usize {
    let mut prefix = quote;
    while prefix > 0 && bytes[prefix - 1] == b'#' {
        prefix -= 1;
    }
    let is_raw = prefix > 0 && bytes[prefix - 1] == b'r';
    let hashes = &bytes[if is_raw { prefix } else { quote }..quote];
    let (mut index, length) = (quote + 1, bytes.len());
    while index < length {
        match bytes[index] {
            b'\\' if !is_raw => index += 1,
            b'"' if bytes[index + 1..].starts_with(hashes) => return index + 1 + hashes.len(),
            _ => {}
        }
        index += 1;
    }
    length
}

/// Returns the end of the character literal that starts at `quote`, or `None` for a lifetime.
fn find_character_end(bytes: &[u8], quote: usize) -> Option<usize> {
    let close = match *bytes.get(quote + 1)? {
        b'\\' => (quote + 3..bytes.len()).take(10).find(|&index| bytes[index] == b'\'')?,
        first => quote + 1 + first.leading_ones().max(1) as usize,
    };
    (bytes.get(close) == Some(&b'\'')).then_some(close + 1)
}

fn find_comment_end(bytes: &[u8], start: usize) -> usize {
    let (mut depth, mut index, length) = (1, start + 2, bytes.len());
    let is_line = bytes[start + 1] == b'/';
    while index < length && depth > 0 {
        match bytes[index] {
            b'\n' if is_line => break,
            b'/' if !is_line && bytes.get(index + 1) == Some(&b'*') => (depth, index) = (depth + 1, index + 2),
            b'*' if !is_line && bytes.get(index + 1) == Some(&b'/') => (depth, index) = (depth - 1, index + 2),
            _ => index += 1,
        }
    }
    index
}

/// Returns the value of a string literal. Numeric escapes are not decoded, since they do not affect SQL keywords.
pub(crate) fn unquote(literal: &str) -> String {
    let inside = literal.split_once('"').and_then(|(_, rest)| rest.rsplit_once('"')).map_or("", |(inside, _)| inside);
    if !literal.starts_with('"') {
        return inside.to_owned();
    }
    let (mut value, mut rest) = (String::new(), inside);
    while let Some((before, escape)) = rest.split_once('\\') {
        value.push_str(before);
        let mut after = escape.chars();
        let escaped = after.next();
        rest = after.as_str();
        match escaped {
            Some('\n' | '\r') | None => rest = rest.trim_ascii_start(),
            Some('n' | 'r') => value.push('\n'),
            Some('t') => value.push('\t'),
            Some(other) => value.push(other),
        }
    }
    value + rest
}

/// Returns the byte offset of `part`, which must be a subslice of `whole`.
pub(crate) fn offset_in(whole: &str, part: &str) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}

/// Whether the identifier `word` occurs in `tokens`, at any depth.
pub(crate) fn contains_ident(tokens: &[Token<'_>], word: &str) -> bool {
    tokens.iter().any(|&token| {
        token == Ident(word) || token.group().is_some_and(|inside| contains_ident(&tokenize(inside), word))
    })
}

/// Returns the index of the first token outside `<…>` that satisfies `predicate`.
pub(crate) fn position_outside_generics(tokens: &[Token<'_>], predicate: impl Fn(Token<'_>) -> bool) -> Option<usize> {
    let mut depth = 0_usize;
    tokens.iter().position(|&token| {
        let is_found = depth == 0 && predicate(token);
        match token {
            Punct("<") => depth += 1,
            Punct(">") => depth = depth.saturating_sub(1),
            _ => {}
        }
        is_found
    })
}

/// Splits parameters or fields at their commas.
pub(crate) fn split_declarations<'t, 'a>(mut tokens: &'t [Token<'a>]) -> Vec<&'t [Token<'a>]> {
    let mut list = Vec::new();
    while !tokens.is_empty() {
        let comma = position_outside_generics(tokens, |token| token == Punct(",")).unwrap_or(tokens.len());
        list.push(&tokens[..comma]);
        tokens = tokens.get(comma + 1..).unwrap_or_default();
    }
    list
}

/// Splits `pattern: Type` at the colon. The type is empty if there is none.
pub(crate) fn split_type<'t, 'a>(tokens: &'t [Token<'a>]) -> (&'t [Token<'a>], &'t [Token<'a>]) {
    tokens.split_at(tokens.iter().position(|&token| token == Punct(":")).unwrap_or(tokens.len()))
}

/// Whether `name` is in the case of a type, a variant or a constant.
pub(crate) fn is_type_name(name: &str) -> bool {
    name.starts_with(char::is_uppercase)
}

/// Splits `… a::b::c` into the tokens before the trailing path, and the path's segments.
pub(crate) fn split_path<'t, 'a>(mut tokens: &'t [Token<'a>]) -> (&'t [Token<'a>], Vec<&'a str>) {
    let mut path = Vec::new();
    while let [before @ .., Ident(segment)] = tokens {
        path.push(*segment);
        tokens = before;
        let [before @ .., Punct("::")] = tokens else { break };
        tokens = before;
    }
    path.reverse();
    (tokens, path)
}

/// Tokenizes `source` and removes the generic arguments of paths: `a::<B>::c` → `a::c`.
pub(crate) fn tokenize_expression(source: &str) -> Vec<Token<'_>> {
    let (all, mut simplified) = (tokenize(source), Vec::new());
    let mut rest = all.as_slice();
    while let [first, after @ ..] = rest {
        if let [Punct("::"), Punct("<"), generics @ ..] = rest
            && let Some(close) = position_outside_generics(generics, |token| token == Punct(">"))
        {
            rest = &generics[close + 1..];
        } else {
            simplified.push(*first);
            rest = after;
        }
    }
    simplified
}
