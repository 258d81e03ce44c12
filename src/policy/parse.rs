//! The grammar of a policy.
//!
//! ```text
//! policy = nothing | name ("," name)* | count list | group
//! group  = "ANY" count list | "FIRST" count list | "ALL" list
//! list   = "(" member ("," member)* ")"
//! member = name | group
//! name   = word | number | quoted | "*"
//! ```

use super::error::{Fault, ParsePolicyError};
use super::lex::{self, Token, TokenKind};
use super::tree::{Group, Member, Method, WILDCARD};
use crate::limits;

type Result<T> = std::result::Result<T, ParsePolicyError>;

/// Parses `source` into its groups, each after those that it holds.
pub(super) fn groups(source: &str) -> Result<Vec<Group>> {
    if source.len() > limits::POLICY_BYTES {
        return Err(ParsePolicyError::too_long());
    }
    let mut parser = Parser {
        source,
        next: lex::token(source, 0),
        groups: Vec::new(),
        members: 0,
        wildcard: None,
        extended: false,
    };
    if !source.is_empty() {
        parser.policy()?;
    }
    Ok(parser.groups)
}

struct Parser<'a> {
    source: &'a str,
    next: Token<'a>,
    groups: Vec<Group>,
    members: usize,
    /// The first `*`.
    wildcard: Option<Token<'a>>,
    /// Whether `ALL` or an inner group has been seen.
    extended: bool,
}

impl<'a> Parser<'a> {
    fn policy(&mut self) -> Result<()> {
        if let Some(method) = self.keyword() {
            self.advance();
            self.group(method, 1)?;
        } else if self.next.kind == TokenKind::Number && self.list_follows() {
            self.group(Method::First, 1)?;
        } else {
            let members = self.members(Self::name)?;
            self.groups.push(Group { method: Method::First, count: 1, members });
            self.expect(TokenKind::End, "\",\" or the end")?;
        }
        self.expect(TokenKind::End, "the end")?;
        match self.wildcard {
            Some(wildcard) if self.extended => Err(self.fault(Fault::NestedWildcard, wildcard)),
            _ => Ok(()),
        }
    }

    /// The method of the group that starts here, if one does.
    fn keyword(&self) -> Option<Method> {
        match self.next.kind {
            TokenKind::Any => Some(Method::Any),
            TokenKind::First => Some(Method::First),
            _ if self.next.text.eq_ignore_ascii_case("all") && self.list_follows() => {
                Some(Method::All)
            }
            _ => None,
        }
    }

    fn list_follows(&self) -> bool {
        lex::token(self.source, self.next.end()).kind == TokenKind::Open
    }

    /// Parses a group from after its keyword.
    fn group(&mut self, method: Method, depth: usize) -> Result<Member> {
        self.extended |= method == Method::All || depth > 1;
        let count = (method != Method::All).then(|| self.count()).transpose()?;
        self.expect(TokenKind::Open, "\"(\"")?;
        let members = self.members(|parser| parser.member(depth))?;
        self.expect(TokenKind::Close, "\",\" or \")\"")?;
        self.groups.push(Group { method, count: count.unwrap_or(members.len()), members });
        Ok(Member::Group(self.groups.len() - 1))
    }

    fn count(&mut self) -> Result<usize> {
        let digits = self.expect(TokenKind::Number, "a count")?;
        match digits.text.parse() {
            Ok(count @ 1..=limits::POLICY_COUNT) => Ok(count),
            _ => Err(self.fault(Fault::CountOutOfRange, digits)),
        }
    }

    fn members(&mut self, member: impl Fn(&mut Self) -> Result<Member>) -> Result<Vec<Member>> {
        let mut members = Vec::new();
        loop {
            self.members += 1;
            if self.members > limits::POLICY_MEMBERS {
                return Err(self.fault(Fault::TooManyMembers, self.next));
            }
            members.push(member(self)?);
            if self.next.kind != TokenKind::Comma {
                return Ok(members);
            }
            self.advance();
        }
    }

    fn member(&mut self, depth: usize) -> Result<Member> {
        let Some(method) = self.keyword() else {
            return self.name();
        };
        if depth == limits::POLICY_DEPTH {
            return Err(self.fault(Fault::TooDeep, self.next));
        }
        self.advance();
        self.group(method, depth + 1)
    }

    fn name(&mut self) -> Result<Member> {
        let Token { kind, text, .. } = self.next;
        let name = match kind {
            TokenKind::Word | TokenKind::Number | TokenKind::Star => text.to_owned(),
            TokenKind::Quoted => text[1..text.len() - 1].replace("\"\"", "\""),
            _ => return Err(self.unexpected("a standby name")),
        };
        if name == WILDCARD {
            self.wildcard.get_or_insert(self.next);
        }
        self.advance();
        Ok(Member::Name(name))
    }

    fn advance(&mut self) -> Token<'a> {
        let following = lex::token(self.source, self.next.end());
        std::mem::replace(&mut self.next, following)
    }

    fn expect(&mut self, kind: TokenKind, expected: &'static str) -> Result<Token<'a>> {
        if self.next.kind == kind { Ok(self.advance()) } else { Err(self.unexpected(expected)) }
    }

    fn unexpected(&self, expected: &'static str) -> ParsePolicyError {
        ParsePolicyError::unexpected(self.source, self.next, expected)
    }

    fn fault(&self, kind: Fault, at: Token<'_>) -> ParsePolicyError {
        ParsePolicyError::new(kind, self.source, at)
    }
}
