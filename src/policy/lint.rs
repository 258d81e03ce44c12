//! Finds policies that are valid but probably not what was meant.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::lex::TYPOGRAPHIC_QUOTES;
use super::tree::{Member, MemberId, NameId, Tree, WILDCARD};
use super::{Policy, print, typos};
use crate::snapshot::Snapshots;
use crate::text::{Inert, is_invisible};

/// PostgreSQL cuts an `application_name` to this.
const POSTGRES_NAME_BYTES: usize = 63;

/// The members that the search for the fewest copies may visit in all.
const SEARCH_BUDGET: usize = 1 << 20;

/// A warning about a policy. It displays as one line.
///
/// ```
/// let lints = "ANY 1 (a, b, A)".parse::<syncrep::Policy>()?.lint();
/// assert_eq!(lints[0].to_string(), r#""A" is listed twice, but counts once"#);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lint {
    /// A group needs more votes than it has members, so commits would wait for ever.
    #[non_exhaustive]
    UnreachableCount {
        /// The group's text.
        group: String,
        /// How many members it has, counting a repeated name once.
        members: usize,
    },
    /// This name is listed twice in a group, where it counts once.
    RepeatedName(String),
    /// This name comes after `*`, which has already matched any physical standby.
    AfterWildcard(String),
    /// A name is `""`, as when a variable that should have given it was not set.
    EmptyName,
    /// This name has quotes such as `“` and `”`. They are read as part of the name, not as quotes.
    TypographicQuotes(String),
    /// This name has a comma or an opening parenthesis, as when a list or a whole policy is put in
    /// double quotes.
    QuotedList(String),
    /// This name has an invisible character, or a space at either end.
    InvisibleCharacter(String),
    /// This name is not ASCII, so PostgreSQL would never match it.
    NotAscii(String),
    /// This name is over 63 bytes, so PostgreSQL would never match it.
    LongName(String),
    /// A listed standby is absent, and an unlisted one with almost its name is connected.
    #[non_exhaustive]
    Typo {
        /// The name in the policy.
        listed: String,
        /// The standby's name.
        connected: String,
    },
    /// These two listed connections have the same identity, so they count as one copy of the data.
    SharedIdentity(String, String),
    /// Groups overlap, so fewer standbys satisfy the policy than its counts add up to.
    #[non_exhaustive]
    FewerCopies {
        /// The standbys that the policy would need if none counted in two groups.
        apparent: usize,
        /// A number of standbys that can satisfy the policy. The search is bounded, so with very
        /// many shared names the true minimum may be lower.
        enough: usize,
    },
}

impl Policy {
    /// Warnings about the policy by itself.
    pub fn lint(&self) -> Vec<Lint> {
        let tree = self.tree();
        let has_wildcard = tree.name_id(WILDCARD).is_some();
        let mut lints = Vec::new();
        for (index, group) in tree.groups.iter().enumerate() {
            let members = tree.sources(index).len();
            if group.count > members && !has_wildcard {
                lints.push(Lint::UnreachableCount {
                    group: print::group(tree, group, " "),
                    members,
                });
            }
            let mut seen = BTreeSet::new();
            for name in group.names() {
                let after_wildcard = seen.contains(WILDCARD);
                if !seen.insert(name.to_ascii_lowercase()) {
                    lints.push(Lint::RepeatedName(name.to_owned()));
                } else if after_wildcard {
                    lints.push(Lint::AfterWildcard(name.to_owned()));
                }
            }
        }
        for name in tree.names().collect::<BTreeSet<_>>() {
            if name.is_empty() {
                lints.push(Lint::EmptyName);
            } else if name.contains(TYPOGRAPHIC_QUOTES) {
                lints.push(Lint::TypographicQuotes(name.to_owned()));
            } else if name.contains([',', '(']) {
                lints.push(Lint::QuotedList(name.to_owned()));
            } else if name.contains(is_invisible) || name.trim() != name {
                lints.push(Lint::InvisibleCharacter(name.to_owned()));
            } else if !name.is_ascii() {
                lints.push(Lint::NotAscii(name.to_owned()));
            }
            if name.len() > POSTGRES_NAME_BYTES {
                lints.push(Lint::LongName(name.to_owned()));
            }
        }
        lints.extend(fewer_copies(tree));
        lints
    }

    /// The warnings of [`lint`](Self::lint), plus those that depend on which standbys are connected.
    pub fn lint_against(&self, snapshots: &Snapshots) -> Vec<Lint> {
        let mut lints = self.lint();
        let listed: BTreeMap<_, _> =
            self.tree().names().map(|name| (name.to_ascii_lowercase(), name)).collect();
        let connected: BTreeMap<_, _> =
            snapshots.iter().map(|(name, _)| (name.to_ascii_lowercase(), name)).collect();
        let absent = listed.keys().filter(|&it| it != WILDCARD && !connected.contains_key(it));
        let strangers = connected.keys().filter(|&it| !listed.contains_key(it));
        for (absent, stranger) in typos::one_edit_apart(absent, strangers) {
            let (listed, connected) = (listed[absent].into(), connected[stranger].into());
            lints.push(Lint::Typo { listed, connected });
        }

        let mut names = BTreeMap::new();
        for (label, standby) in &snapshots.0 {
            let name = label.name.as_str();
            if standby.voting && self.tree().voter_name_id(name, standby.kind).is_some() {
                let other = names.insert(&label.identity, name);
                lints.extend(other.map(|other| Lint::SharedIdentity(other.into(), name.into())));
            }
        }
        lints
    }
}

/// Looks for fewer standbys that satisfy the policy than its counts add up to. Finding the minimum
/// is NP-hard, so this tries sets of the shared names within a budget.
fn fewer_copies(tree: &Tree) -> Option<Lint> {
    let name_ids = tree.names().filter_map(|name| tree.name_id(name));
    let shared: BTreeSet<_> =
        name_ids.filter(|&name_id| tree.member_ids(name_id).len() > 1).collect();
    let shared: Vec<_> = shared.into_iter().collect();
    let apparent = copies(tree, &[])?;

    let tries = SEARCH_BUDGET / tree.names().count().max(1);
    let singles = shared.iter().map(|&name_id| vec![name_id]).take(tries);
    let bits = shared.len().min(tries.ilog2() as usize);
    let subsets = (1..1_usize << bits)
        .map(|set| (0..bits).filter(|bit| set >> bit & 1 == 1).map(|bit| shared[bit]).collect());
    let sets = singles.chain(subsets).chain([shared.clone()]);
    let enough = sets.filter_map(|set| Some(set.len() + copies(tree, &set)?)).min()?;
    (enough < apparent).then_some(Lint::FewerCopies { apparent, enough })
}

/// How many standbys are needed besides the sorted `given`, if none of the others serves in two
/// groups.
fn copies(tree: &Tree, given: &[NameId]) -> Option<usize> {
    let mut needed: Vec<Option<usize>> = Vec::new();
    for (index, group) in tree.groups.iter().enumerate() {
        let costs = (0..).zip(&group.members).filter_map(|(rank, member)| match member {
            Member::Group(inner) => needed[*inner],
            Member::Name(name)
                if tree.name_id_at(name, MemberId { group: index, rank }).is_some() =>
            {
                Some(usize::from(given.binary_search(&tree.name_id(name)?).is_err()))
            }
            Member::Name(_) => None,
        });
        let mut costs: Vec<_> = costs.collect();
        costs.sort_unstable();
        needed.push(costs.get(..group.count).map(|cheapest| cheapest.iter().sum()));
    }
    needed.pop()?
}

impl fmt::Display for Lint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NEVER: &str = "PostgreSQL would never match it";
        match self {
            Self::UnreachableCount { group, members } => write!(
                f,
                "{} needs more votes than the {members} that its members can give",
                Inert(group)
            ),
            Self::RepeatedName(name) => write!(f, "{name:?} is listed twice, but counts once"),
            Self::AfterWildcard(name) => write!(
                f,
                "{name:?} comes after *, and so has no effect unless it is a logical consumer"
            ),
            Self::EmptyName => write!(f, "a name is empty, so only a standby with none matches it"),
            Self::TypographicQuotes(name) => {
                write!(f, "{name:?} has typographic quotes: replace them with plain double quotes")
            }
            Self::QuotedList(name) => write!(
                f,
                "{name:?} is one name: double quotes go round each name, and not round a list or a policy"
            ),
            Self::InvisibleCharacter(name) => write!(f, "{name:?} has an invisible character"),
            Self::NotAscii(name) => write!(f, "{name:?} is not ASCII: {NEVER}"),
            Self::LongName(name) => {
                write!(f, "{name:?} is over {POSTGRES_NAME_BYTES} bytes: {NEVER}")
            }
            Self::Typo { listed, connected } => {
                write!(f, "{listed:?} is not connected, but {connected:?} is: a typo?")
            }
            Self::SharedIdentity(first, second) => {
                write!(f, "{first:?} and {second:?} are connected under one identity: one copy")
            }
            Self::FewerCopies { apparent, enough } => write!(
                f,
                "the counts add up to {apparent} copies, but the groups overlap and {enough} can \
                 satisfy them"
            ),
        }
    }
}
