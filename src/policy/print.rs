//! Writes a policy as text that parses back to it.

use std::fmt;

use super::lex::{self, TokenKind};
use super::tree::{Group, Member, Method, Tree};
use crate::limits;

/// Displays a name, in quotes unless it reads as one name without them.
pub(super) struct Name<'a>(pub(super) &'a str);

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let token = lex::token(self.0, 0);
        match token.kind {
            TokenKind::Word | TokenKind::Number | TokenKind::Star if token.text == self.0 => {
                f.write_str(self.0)
            }
            _ => write!(f, "\"{}\"", self.0.replace('"', "\"\"")),
        }
    }
}

pub(super) fn policy(tree: &Tree) -> String {
    let Some(root) = tree.groups.last() else {
        return String::new();
    };
    let spaced = group(tree, root, " ");
    if spaced.len() <= limits::POLICY_BYTES {
        return spaced;
    }
    // It was parsed from a text within the limit, and no text is shorter than these.
    match root.method {
        Method::First if root.count == 1 && tree.is_flat() => members(tree, root, ""),
        Method::First => format!("{}({})", root.count, members(tree, root, "")),
        Method::Any | Method::All => group(tree, root, ""),
    }
}

pub(super) fn group(tree: &Tree, group: &Group, space: &str) -> String {
    let (count, members) = (group.count, members(tree, group, space));
    match group.method {
        Method::First => format!("FIRST {count}{space}({members})"),
        Method::Any => format!("ANY {count}{space}({members})"),
        Method::All => format!("ALL{space}({members})"),
    }
}

pub(super) fn members(tree: &Tree, of: &Group, space: &str) -> String {
    let members = of.members.iter().map(|member| match member {
        Member::Name(name) => Name(name).to_string(),
        Member::Group(inner) => group(tree, &tree.groups[*inner], space),
    });
    members.collect::<Vec<_>>().join(&format!(",{space}"))
}
