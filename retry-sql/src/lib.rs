//! The SQL lexer that `retry-runtime` and its macros share. Depend on that crate: this one may change in any release.

#![forbid(unsafe_code)]

/// A token of a SQL statement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token<'a> {
    /// A keyword, a bare name, or a `{placeholder}` of `format!`.
    Word(&'a str),
    /// An identifier in double quotes or backticks, without the quotes.
    QuotedName(&'a str),
    /// A string, a number or a parameter.
    Value,
    /// An operator or a punctuation mark.
    Symbol(&'a str),
}

impl<'a> Token<'a> {
    /// Whether this is `keyword`, in any letter case.
    pub fn is(self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword))
    }

    /// Whether this is one of `keywords`, in any letter case.
    pub fn is_any(self, keywords: &[&str]) -> bool {
        keywords.iter().any(|keyword| self.is(keyword))
    }

    /// Returns the text of a `Word` or a `QuotedName`.
    pub fn name(self) -> Option<&'a str> {
        match self {
            Self::Word(name) | Self::QuotedName(name) => Some(name),
            Self::Value | Self::Symbol(_) => None,
        }
    }
}

/// Splits `sql` into tokens in one pass, skipping comments. Accepts any input.
pub fn tokens(mut sql: &str) -> impl Iterator<Item = Token<'_>> {
    std::iter::from_fn(move || {
        loop {
            sql = sql.trim_ascii_start();
            let (length, token) = scan_token(sql)?;
            sql = &sql[length..];
            if token.is_some() {
                return token;
            }
        }
    })
}

/// Returns the byte length of the first token or comment in `sql`, and the token (`None` for a comment). Both
/// end next to an ASCII byte or at the end of `sql`, so the length is a `char` boundary.
fn scan_token(sql: &str) -> Option<(usize, Option<Token<'_>>)> {
    let bytes = sql.as_bytes();
    let scan_while = |start: usize, predicate: fn(u8) -> bool| {
        start + bytes[start..].iter().take_while(|&&byte| predicate(byte)).count()
    };
    let value = |length| (length, Some(Token::Value));
    let word = |length| (length, Some(Token::Word(&sql[..length])));
    let symbol = |length| (length, Some(Token::Symbol(&sql[..length])));
    Some(match bytes {
        [] => return None,
        [b'-', b'-', ..] => (scan_while(2, |byte| byte != b'\n' && byte != b'\r'), None),
        [b'/', b'*', ..] => (scan_block_comment(bytes), None),
        [b'\'', ..] => value(scan_quoted(bytes, false)),
        [b'e' | b'E', b'\'', ..] => value(1 + scan_quoted(&bytes[1..], true)),
        [quote @ (b'"' | b'`'), ..] => {
            let length = scan_quoted(bytes, false);
            let name = &sql[1..length];
            (length, Some(Token::QuotedName(name.trim_suffix(char::from(*quote)))))
        }
        [b'$', b'0'..=b'9', ..] | [b'0'..=b'9', ..] => {
            value(scan_while(1, |byte| byte.is_ascii_digit() || byte == b'.'))
        }
        [b'$', ..] => match scan_while(1, |byte| is_word_byte(byte) && byte != b'$') {
            end if bytes.get(end) == Some(&b'$') => {
                let (tag, rest) = sql.split_at(end + 1);
                value(rest.find(tag).map_or(sql.len(), |index| index + 2 * tag.len()))
            }
            end => value(end),
        },
        [b'?', ..] => value(1),
        [b'{', ..] => match scan_while(1, |byte| is_word_byte(byte) || byte == b':' || byte == b'?') {
            end if bytes.get(end) == Some(&b'}') => word(scan_while(end + 1, is_word_byte)),
            _ => symbol(1),
        },
        [byte, ..] if is_word_byte(*byte) => {
            word(scan_while(1, |byte| is_word_byte(byte) || byte == b'{' || byte == b'}'))
        }
        [b'-' | b'#', b'>', b'>', ..] => symbol(3),
        [b'-' | b'#' | b'>' | b'<', b'>', ..]
        | [b'|', b'|', ..]
        | [b':', b':', ..]
        | [b'<', b'<', ..]
        | [b'!', b'=', ..] => symbol(2),
        _ => symbol(1),
    })
}

fn is_word_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$' || !byte.is_ascii()
}

/// Returns the length of the quoted text that starts at `bytes[0]`, including both quotes. A doubled quote is
/// an escape.
fn scan_quoted(bytes: &[u8], backslash_escapes: bool) -> usize {
    let (quote, mut index) = (bytes[0], 1);
    while let Some(&byte) = bytes.get(index) {
        if byte == quote && bytes.get(index + 1) != Some(&quote) {
            return index + 1;
        }
        index += if byte == quote || (backslash_escapes && byte == b'\\') { 2 } else { 1 };
    }
    bytes.len()
}

/// Returns the length of the block comment that starts at `bytes[0]`. Comments nest, as in PostgreSQL.
fn scan_block_comment(bytes: &[u8]) -> usize {
    let (mut depth, mut index) = (1_usize, 2);
    while depth > 0 && index < bytes.len() {
        (depth, index) = match bytes[index..] {
            [b'/', b'*', ..] => (depth + 1, index + 2),
            [b'*', b'/', ..] => (depth - 1, index + 2),
            _ => (depth, index + 1),
        };
    }
    index
}
