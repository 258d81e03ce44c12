//! A policy as data: to walk, to build and to change, with no text in between.

use std::collections::BTreeSet;
use std::error::Error;
use std::fmt;
use std::sync::Arc;

use super::tree::{self, Group, Tree, WILDCARD};
use super::{Policy, print};
use crate::limits;
use crate::text::excerpt;

/// How a group turns its members' votes into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// `FIRST n`.
    First(usize),
    /// `ANY n`.
    Any(usize),
    /// `ALL`.
    All,
}

/// One member of a group. Strings and policies convert into it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Member {
    /// A standby's name, exactly as it is: no quoting is needed.
    Name(String),
    /// `*`, which matches every standby.
    Wildcard,
    /// An inner group, which is a policy in its own right.
    Group(Policy),
}

impl From<&str> for Member {
    fn from(name: &str) -> Self {
        Self::Name(name.to_owned())
    }
}

impl From<String> for Member {
    fn from(name: String) -> Self {
        Self::Name(name)
    }
}

impl From<Policy> for Member {
    fn from(group: Policy) -> Self {
        Self::Group(group)
    }
}

/// A policy could not be built or changed as asked. Names in the error are truncated to 40 characters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InvalidPolicy {
    /// A group would need more votes than it has members, so commits would wait for ever.
    #[non_exhaustive]
    TooFewMembers {
        /// The votes that it needs.
        needs: usize,
        /// The members that it would have.
        has: usize,
    },
    /// This count is 0 or above [`limits::POLICY_COUNT`].
    CountOutOfRange(usize),
    /// The empty policy was given as an inner group.
    EmptyGroup,
    /// This name would be listed twice, so one standby would count as two members.
    AlreadyListed(String),
    /// The policy does not list this name.
    NotListed(String),
    /// `*` was given as a standby's name. In a policy it would match every standby.
    WildcardAsName,
    /// The policy would have the wildcard as well as `ALL` or an inner group.
    NestedWildcard,
    /// The policy's text would be longer than [`limits::POLICY_BYTES`].
    TooLong,
    /// The policy would have more than [`limits::POLICY_MEMBERS`].
    TooManyMembers,
    /// The policy would nest deeper than [`limits::POLICY_DEPTH`].
    TooDeep,
}

impl Policy {
    /// The policy that is one group of `members`.
    ///
    /// ```
    /// use syncrep::{Method, Policy};
    ///
    /// let zone_a = Policy::new(Method::Any(1), ["a-1", "a-2"])?;
    /// let zone_b = Policy::new(Method::Any(1), ["b1", "b2"])?;
    /// let policy = Policy::new(Method::All, [zone_a, zone_b])?;
    /// assert_eq!(policy.to_string(), r#"ALL (ANY 1 ("a-1", "a-2"), ANY 1 (b1, b2))"#);
    /// assert_eq!(policy.replace("b2", "b3")?.remove("a-1")?.names().collect::<Vec<_>>(), ["a-2", "b1", "b3"]);
    /// # Ok::<(), syncrep::InvalidPolicy>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If the policy's text would not parse. Also if the group lists a name twice, or has fewer
    /// members than the votes it needs, although PostgreSQL's grammar allows both.
    pub fn new(
        method: Method,
        members: impl IntoIterator<Item = impl Into<Member>>,
    ) -> Result<Self, InvalidPolicy> {
        let mut draft = Draft::default();
        let members = members.into_iter().map(|member| draft.add(member.into()));
        let members = members.collect::<Result<Vec<_>, _>>()?;
        let (method, count) = match method {
            Method::First(count) => (tree::Method::First, count),
            Method::Any(count) => (tree::Method::Any, count),
            Method::All => (tree::Method::All, members.len().max(1)),
        };
        if !(1..=limits::POLICY_COUNT).contains(&count) {
            return Err(InvalidPolicy::CountOutOfRange(count));
        }
        let root = Group { method, count, members };
        let mut seen = BTreeSet::new();
        if let Some(name) = root.names().find(|name| !seen.insert(name.to_ascii_lowercase())) {
            return Err(InvalidPolicy::AlreadyListed(excerpt(name)));
        }
        check_size(&root)?;
        draft.groups.push(root);
        Self::checked(draft.groups)
    }

    /// The method of its outermost group, or `None` if it is empty.
    pub fn method(&self) -> Option<Method> {
        self.0.groups.last().map(|root| match root.method {
            tree::Method::First => Method::First(root.count),
            tree::Method::Any => Method::Any(root.count),
            tree::Method::All => Method::All,
        })
    }

    /// The members of its outermost group, in order.
    pub fn members(&self) -> impl ExactSizeIterator<Item = Member> {
        let members = self.0.groups.last().map_or(&[][..], |root| &root.members);
        members.iter().map(|member| match member {
            tree::Member::Name(name) if name == WILDCARD => Member::Wildcard,
            tree::Member::Name(name) => Member::Name(name.clone()),
            &tree::Member::Group(inner) => {
                let mut groups = Vec::new();
                copy_group(&self.0, inner, &mut groups);
                Member::Group(Self(Arc::new(Tree::new(groups))))
            }
        })
    }

    /// The standbys that the policy names at any depth, in the order of its text. Each name appears
    /// once, with its first spelling. The wildcard is not a name.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let (mut names, mut seen) = (Vec::new(), BTreeSet::from([WILDCARD.to_owned()]));
        if let Some(root) = self.0.root() {
            collect_names(&self.0, root, &mut names);
        }
        names.into_iter().filter(move |name| seen.insert(name.to_ascii_lowercase()))
    }

    /// This policy with every occurrence of `old` replaced by `new`. After a failover, the new
    /// primary replaces its own name with the old primary's. Names match with ASCII case ignored.
    ///
    /// # Errors
    ///
    /// If the policy does not name `old`, or already names `new`: one standby would then count as
    /// two members, perhaps in two zones. Also if `new` is `*`, or too long.
    pub fn replace(&self, old: &str, new: &str) -> Result<Self, InvalidPolicy> {
        check_name(new)?;
        let mut groups = self.groups_naming(old)?;
        if self.lists(new) && !new.eq_ignore_ascii_case(old) {
            return Err(InvalidPolicy::AlreadyListed(excerpt(new)));
        }
        let places = groups.iter_mut().flat_map(|group| &mut group.members);
        let places: Vec<_> = places.filter(|member| is_named(member, old)).collect();
        if places.len() * new.len() > limits::POLICY_BYTES {
            return Err(InvalidPolicy::TooLong);
        }
        places.into_iter().for_each(|member| *member = tree::Member::Name(new.to_owned()));
        Self::checked(groups)
    }

    /// This policy without `name`, which matches with ASCII case ignored.
    ///
    /// Counts stay as they are, so `ANY 2 (a, b, c)` without `a` is `ANY 2 (b, c)`. `ALL` needs all
    /// the remaining members. A wildcard still matches every standby, including `name`.
    ///
    /// # Errors
    ///
    /// If the policy does not list `name`, or a group would be left with too few members.
    pub fn remove(&self, name: &str) -> Result<Self, InvalidPolicy> {
        let mut groups = self.groups_naming(name)?;
        for group in &mut groups {
            let before = group.members.len();
            group.members.retain(|member| !is_named(member, name));
            if group.method == tree::Method::All {
                group.count = group.members.len().max(1);
            }
            if group.members.len() < before {
                check_size(group)?;
            }
        }
        Self::checked(groups)
    }

    pub(crate) fn lists(&self, name: &str) -> bool {
        name != WILDCARD && self.0.names().any(|listed| listed.eq_ignore_ascii_case(name))
    }

    /// A copy of the groups to change, if any of them has `name`.
    fn groups_naming(&self, name: &str) -> Result<Vec<Group>, InvalidPolicy> {
        let groups = self.lists(name).then(|| self.0.groups.clone());
        groups.ok_or_else(|| InvalidPolicy::NotListed(excerpt(name)))
    }

    /// Keeps the promise that every policy prints as text that parses.
    fn checked(groups: Vec<Group>) -> Result<Self, InvalidPolicy> {
        let tree = Tree::new(groups);
        if !tree.is_flat() && tree.names().any(|name| name == WILDCARD) {
            Err(InvalidPolicy::NestedWildcard)
        } else if print::policy(&tree).len() > limits::POLICY_BYTES {
            Err(InvalidPolicy::TooLong)
        } else {
            Ok(Self(Arc::new(tree)))
        }
    }
}

/// The inner groups of a policy that is being built. It stops at the limits, so that even an
/// endless list of members is refused quickly.
#[derive(Default)]
struct Draft {
    groups: Vec<Group>,
    members: usize,
    name_bytes: usize,
}

impl Draft {
    fn add(&mut self, member: Member) -> Result<tree::Member, InvalidPolicy> {
        self.members += 1;
        let member = match member {
            Member::Wildcard => tree::Member::Name(WILDCARD.to_owned()),
            Member::Name(name) => {
                check_name(&name)?;
                self.name_bytes += name.len();
                tree::Member::Name(name)
            }
            Member::Group(Policy(inner)) => {
                let root = inner.root().ok_or(InvalidPolicy::EmptyGroup)?;
                if depth(&inner, root) >= limits::POLICY_DEPTH {
                    return Err(InvalidPolicy::TooDeep);
                }
                self.members += inner.groups.iter().map(|group| group.members.len()).sum::<usize>();
                self.name_bytes += inner.names().map(str::len).sum::<usize>();
                tree::Member::Group(copy_group(&inner, root, &mut self.groups))
            }
        };
        if self.members > limits::POLICY_MEMBERS {
            Err(InvalidPolicy::TooManyMembers)
        } else if self.name_bytes > limits::POLICY_BYTES {
            Err(InvalidPolicy::TooLong)
        } else {
            Ok(member)
        }
    }
}

fn check_name(name: &str) -> Result<(), InvalidPolicy> {
    if name == WILDCARD { Err(InvalidPolicy::WildcardAsName) } else { Ok(()) }
}

/// A name that is listed twice counts once, and the wildcard can give any number of votes.
fn check_size(group: &Group) -> Result<(), InvalidPolicy> {
    let names: BTreeSet<_> = group.names().map(str::to_ascii_lowercase).collect();
    let has = group.members.len() - group.names().count() + names.len();
    if has < group.count && !names.contains(WILDCARD) {
        return Err(InvalidPolicy::TooFewMembers { needs: group.count, has });
    }
    Ok(())
}

fn is_named(member: &tree::Member, name: &str) -> bool {
    matches!(member, tree::Member::Name(listed) if listed.eq_ignore_ascii_case(name))
}

/// Appends a group after those that it holds, as the parser would, and returns its new index.
fn copy_group(tree: &Tree, index: usize, into: &mut Vec<Group>) -> usize {
    let group = &tree.groups[index];
    let members = group.members.iter().map(|member| match member {
        &tree::Member::Group(inner) => tree::Member::Group(copy_group(tree, inner, into)),
        name => name.clone(),
    });
    let members = members.collect();
    into.push(Group { members, ..*group });
    into.len() - 1
}

fn collect_names<'a>(tree: &'a Tree, group: usize, into: &mut Vec<&'a str>) {
    for member in &tree.groups[group].members {
        match member {
            tree::Member::Name(name) => into.push(name),
            &tree::Member::Group(inner) => collect_names(tree, inner, into),
        }
    }
}

fn depth(tree: &Tree, group: usize) -> usize {
    let below = tree.groups[group].members.iter().map(|member| match member {
        tree::Member::Name(_) => 0,
        &tree::Member::Group(inner) => depth(tree, inner),
    });
    1 + below.max().unwrap_or(0)
}

impl fmt::Display for InvalidPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use limits::{POLICY_BYTES, POLICY_COUNT, POLICY_DEPTH, POLICY_MEMBERS};

        match self {
            Self::TooFewMembers { needs, has } => {
                write!(f, "a group would need {needs} of its members, and have only {has}")
            }
            Self::CountOutOfRange(count) => {
                write!(f, "the count {count} is not between 1 and {POLICY_COUNT}")
            }
            Self::EmptyGroup => write!(f, "the empty policy cannot be a member of a group"),
            Self::AlreadyListed(name) => write!(f, "the policy already lists {name:?}"),
            Self::NotListed(name) => write!(f, "the policy does not list {name:?}"),
            Self::WildcardAsName => write!(f, "* cannot name a standby: it would match them all"),
            Self::NestedWildcard => write!(f, "* cannot be used with ALL or inner groups"),
            Self::TooLong => write!(f, "the policy would pass the limit of {POLICY_BYTES} bytes"),
            Self::TooManyMembers => {
                write!(f, "the policy would pass the limit of {POLICY_MEMBERS} members")
            }
            Self::TooDeep => {
                write!(f, "the policy would pass the limit of {POLICY_DEPTH} levels of nesting")
            }
        }
    }
}

impl Error for InvalidPolicy {}
