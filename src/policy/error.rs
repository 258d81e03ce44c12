//! Says where a policy went wrong, and guesses why.

use std::error::Error;
use std::fmt;

use super::lex::{self, TYPOGRAPHIC_QUOTES, Token, TokenKind};
use crate::limits;
use crate::text::{excerpt, is_invisible};

/// The text is not a [`Policy`](crate::Policy).
///
/// ```
/// let error = "ANY 1 (pg-1)".parse::<syncrep::Policy>().unwrap_err();
/// assert_eq!(
///     error.to_string(),
///     "expected \",\" or \")\" at character 10, found \"-\" (hint: put a name in double quotes \
///      if it has punctuation or starts with a digit, as in \"pg-1\")",
/// );
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParsePolicyError {
    kind: Fault,
    offset: usize,
    /// Counted from 1, as people do.
    character: usize,
    found: String,
    expected: Option<&'static str>,
    hint: Option<&'static str>,
}

/// What is wrong with the text of a policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// It does not follow the grammar.
    Syntax,
    /// A count is 0 or above [`limits::POLICY_COUNT`].
    CountOutOfRange,
    /// It has `*` as well as `ALL` or an inner group.
    NestedWildcard,
    /// It is longer than [`limits::POLICY_BYTES`].
    TooLong,
    /// It has more than [`limits::POLICY_MEMBERS`].
    TooManyMembers,
    /// It nests deeper than [`limits::POLICY_DEPTH`].
    TooDeep,
}

impl ParsePolicyError {
    /// Where the error is, in bytes from the start of the text.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// For a syntax error, what the grammar allows there, in English.
    pub fn expected(&self) -> Option<&str> {
        self.expected
    }

    /// A suggested fix, in English, if the error looks like a common mistake.
    pub fn hint(&self) -> Option<&str> {
        self.hint
    }

    pub(super) fn new(kind: Fault, source: &str, at: Token<'_>) -> Self {
        Self {
            kind,
            offset: at.start,
            character: source[..at.start].chars().count() + 1,
            found: excerpt(at.text),
            expected: None,
            hint: None,
        }
    }

    pub(super) fn too_long() -> Self {
        Self { offset: limits::POLICY_BYTES, ..Self::new(Fault::TooLong, "", lex::token("", 0)) }
    }

    pub(super) fn unexpected(source: &str, found: Token<'_>, expected: &'static str) -> Self {
        Self {
            expected: Some(expected),
            hint: hint(source, found),
            ..Self::new(Fault::Syntax, source, found)
        }
    }
}

fn hint(source: &str, found: Token<'_>) -> Option<&'static str> {
    use TokenKind::{Any, Close, Comma, End, First, Number, Open, Star, Stray, Unterminated, Word};

    let mut previous = None;
    let mut token = lex::token(source, 0);
    loop {
        // All that is not ASCII reads as part of a word, so the error comes some tokens later.
        if token.kind == Word && token.text.contains(TYPOGRAPHIC_QUOTES) {
            return Some("replace the typographic quotes with plain double quotes");
        }
        if token.kind == Word && token.text.contains(is_invisible) {
            return Some(
                "remove the invisible character: a byte order mark or no-break space, say",
            );
        }
        if token.start >= found.start {
            break;
        }
        previous = Some(token);
        token = lex::token(source, token.end());
    }
    let touching = previous.is_some_and(|previous| previous.end() == found.start);
    let following = lex::token(source, found.end()).kind;

    Some(match (previous.map(|t| t.kind), found.kind, found.text) {
        (_, Unterminated, _) => "this double quote is never closed",
        (None, End, _) => "the empty policy has no spaces in it either",
        (None, Stray, "'") => {
            "leave out the single quotes that postgresql.conf puts around a value"
        }
        (_, Stray, "'") => "names take double quotes, not single ones",
        (_, Stray, ";") => "separate names with commas, and end without a semicolon",
        (_, Stray, "=") => "give the value alone, without the name of the setting",
        (_, Stray, "#") if !touching => "a policy cannot hold a comment",
        (_, Any | First, _) if following == Number => {
            "a group can only stand alone, or inside the parentheses of another"
        }
        (_, Any | First, _) | (Some(Any | First), Comma | Close | End, _) => {
            "ANY and FIRST are keywords: as names they need double quotes"
        }
        (Some(Any | First), Open, _) => "say how many standbys, as in ANY 1 (a, b)",
        (Some(Number), Open, _) => "an inner group needs its keyword, as in FIRST 2 (a, b)",
        (Some(Word), Star, _) | (Some(Star), Word, _) if touching => {
            "* matches every standby; it is not a pattern"
        }
        (Some(Word | Number | Any | First), Stray | Word, _) if touching => {
            "put a name in double quotes if it has punctuation or starts with a digit, as in \"pg-1\""
        }
        _ => return None,
    })
}

impl fmt::Display for ParsePolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (at, found) = (self.character, &self.found);
        match self.kind {
            Fault::Syntax => {
                let expected = self.expected.unwrap_or_default();
                write!(f, "expected {expected} at character {at}, found ")?;
                match found.as_str() {
                    "" => write!(f, "the end"),
                    _ => write!(f, "{found:?}"),
                }
            }
            Fault::CountOutOfRange => write!(
                f,
                "the count {found} at character {at} is not between 1 and {}",
                limits::POLICY_COUNT
            ),
            Fault::NestedWildcard => write!(
                f,
                "* at character {at} cannot be used with ALL or inner groups: name the standbys"
            ),
            Fault::TooLong => {
                write!(f, "the policy is longer than the limit of {} bytes", limits::POLICY_BYTES)
            }
            Fault::TooManyMembers => write!(
                f,
                "the policy passes the limit of {} members at character {at}",
                limits::POLICY_MEMBERS
            ),
            Fault::TooDeep => write!(
                f,
                "the group at character {at} passes the limit of {} levels of nesting",
                limits::POLICY_DEPTH
            ),
        }?;
        self.hint.map_or(Ok(()), |hint| write!(f, " (hint: {hint})"))
    }
}

impl Error for ParsePolicyError {}
