//! Splits a policy into the tokens of PostgreSQL's `synchronous_standby_names`.

/// What word processors and chat programs put in place of `"` and `'`. To the lexer they are letters.
pub(super) const TYPOGRAPHIC_QUOTES: &[char] =
    &['“', '”', '„', '‟', '‘', '’', '‚', '‛', '«', '»', '‹', '›', '″', '＂', '「', '」'];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TokenKind {
    Any,
    First,
    Word,
    Number,
    Quoted,
    /// A quote that is never closed.
    Unterminated,
    Star,
    Comma,
    Open,
    Close,
    /// A character that starts no token.
    Stray,
    End,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Token<'a> {
    pub(super) kind: TokenKind,
    pub(super) text: &'a str,
    pub(super) start: usize,
}

impl Token<'_> {
    pub(super) fn end(&self) -> usize {
        self.start + self.text.len()
    }
}

/// The first token of `source` at or after the byte offset `from`.
pub(super) fn token(source: &str, from: usize) -> Token<'_> {
    let rest = source[from..].trim_start_matches([' ', '\t', '\n', '\r', '\x0b', '\x0c']);
    let run = |of: fn(u8) -> bool| rest.bytes().take_while(|&b| of(b)).count();
    let (kind, len) = match rest.bytes().next() {
        None => (TokenKind::End, 0),
        Some(b'*') => (TokenKind::Star, 1),
        Some(b',') => (TokenKind::Comma, 1),
        Some(b'(') => (TokenKind::Open, 1),
        Some(b')') => (TokenKind::Close, 1),
        Some(b'"') => quoted(rest),
        Some(b'0'..=b'9') => (TokenKind::Number, run(|b| b.is_ascii_digit())),
        Some(b) if starts_word(b) => word(&rest[..run(continues_word)]),
        Some(_) => (TokenKind::Stray, 1),
    };
    Token { kind, text: &rest[..len], start: source.len() - rest.len() }
}

fn starts_word(b: u8) -> bool {
    b.is_ascii_alphabetic() || b == b'_' || !b.is_ascii()
}

fn continues_word(b: u8) -> bool {
    starts_word(b) || b.is_ascii_digit() || b == b'$'
}

fn word(text: &str) -> (TokenKind, usize) {
    let kind = if text.eq_ignore_ascii_case("any") {
        TokenKind::Any
    } else if text.eq_ignore_ascii_case("first") {
        TokenKind::First
    } else {
        TokenKind::Word
    };
    (kind, text.len())
}

fn quoted(text: &str) -> (TokenKind, usize) {
    // A doubled quote reads as one quoted run straight after another.
    let mut rest = text;
    while let Some(inside) = rest.strip_prefix('"') {
        match inside.split_once('"') {
            Some((_, after)) => rest = after,
            None => return (TokenKind::Unterminated, text.len()),
        }
    }
    (TokenKind::Quoted, text.len() - rest.len())
}
