//! The release rules, written as naively as they are worded, and random policies to try them on.

use std::collections::BTreeMap;
use std::fmt;
use std::str::SplitWhitespace;

use fastrand::Rng;

pub const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "pg-1"];

#[derive(Clone, Debug)]
pub enum Rule {
    Name(String),
    Any(usize, Vec<Rule>),
    First(usize, Vec<Rule>),
    All(Vec<Rule>),
}

/// A connection that is voting and streaming, and has reported a flush.
#[derive(Clone, Debug)]
pub struct Voter {
    pub name: String,
    pub identity: String,
    pub slot: usize,
    pub position: u64,
}

pub fn random_name(rng: &mut Rng) -> String {
    let name = rng.choice(NAMES).unwrap();
    if rng.u8(..5) == 0 { name.to_uppercase() } else { name.to_owned() }
}

impl Rule {
    /// Reads a group with upper-case keywords and unquoted names. The empty policy is `None`.
    pub fn parse(text: &str) -> Option<Self> {
        let spaced = text.replace(['(', ','], " ").replace(')', " ) ");
        Self::next_member(&mut spaced.split_whitespace())
    }

    fn next_member(words: &mut SplitWhitespace<'_>) -> Option<Self> {
        let word = words.next().filter(|&word| word != ")")?;
        let count = match word {
            "ANY" | "FIRST" => words.next().unwrap().parse().unwrap(),
            "ALL" => 0,
            name => return Some(Self::Name(name.to_owned())),
        };
        let members = std::iter::from_fn(|| Self::next_member(words)).collect();
        Some(match word {
            "ANY" => Self::Any(count, members),
            "FIRST" => Self::First(count, members),
            _ => Self::All(members),
        })
    }

    pub fn random(rng: &mut Rng) -> Self {
        let depth = rng.choice([0, 0, 1, 2]).unwrap();
        Self::random_group(rng, depth, depth == 0)
    }

    fn random_group(rng: &mut Rng, depth: usize, flat: bool) -> Self {
        let members: Vec<_> = (0..rng.usize(1..=4))
            .map(|_| match rng.u8(..10) {
                0..4 if depth > 0 => Self::random_group(rng, depth - 1, false),
                0 if flat => Self::Name("*".into()),
                _ => Self::Name(random_name(rng)),
            })
            .collect();
        let count = rng.usize(1..=members.len()) + usize::from(rng.u8(..10) == 0);
        match rng.u8(..if flat { 2 } else { 3 }) {
            0 => Self::Any(count, members),
            1 => Self::First(count, members),
            _ => Self::All(members),
        }
    }

    fn matches(&self, voter: &Voter) -> bool {
        matches!(self, Self::Name(name) if name == "*" || name.eq_ignore_ascii_case(&voter.name))
    }

    /// A group's decision at one level, or a name's best position.
    pub fn decide(&self, voters: &[Voter]) -> Option<u64> {
        let (count, members) = match self {
            Self::Name(_) => {
                return voters.iter().filter(|v| self.matches(v)).map(|v| v.position).max();
            }
            Self::Any(count, members) | Self::First(count, members) => (*count, members),
            Self::All(members) => (members.len(), members),
        };
        let mut by_identity = BTreeMap::new();
        for voter in voters {
            if let Some(rank) = members.iter().position(|member| member.matches(voter)) {
                let vote = by_identity.entry(&voter.identity).or_insert(((rank, voter.slot), 0));
                *vote = (vote.0.min((rank, voter.slot)), voter.position.max(vote.1));
            }
        }
        let mut votes: Vec<_> = by_identity.into_values().collect();
        for (rank, member) in members.iter().enumerate() {
            if !matches!(member, Self::Name(_)) {
                votes.extend(member.decide(voters).map(|position| ((rank, 0), position)));
            }
        }

        match self {
            Self::First(..) => votes.sort(),
            _ => votes.sort_by_key(|&(_, position)| std::cmp::Reverse(position)),
        }
        let decision = votes.get(..count)?.iter().map(|&(_, position)| position).min();
        match self {
            Self::All(_) => members.iter().map(|member| member.decide(voters)).min()?.min(decision),
            _ => decision,
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (keyword, members) = match self {
            Self::Name(name) => return write!(f, "\"{}\"", name.replace('"', "\"\"")),
            Self::Any(count, members) => (format!("any {count}"), members),
            Self::First(count, members) => (format!("first {count}"), members),
            Self::All(members) => ("all".to_owned(), members),
        };
        let members: Vec<_> = members.iter().map(Self::to_string).collect();
        write!(f, "{keyword}({})", members.join(","))
    }
}
