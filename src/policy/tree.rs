//! A policy's groups, and an index from each name to the groups that list it.

use std::collections::HashMap;

use crate::standby::Kind;

pub(super) const WILDCARD: &str = "*";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    First,
    Any,
    All,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Member {
    Name(String),
    /// An index into [`Tree::groups`].
    Group(usize),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Group {
    pub(super) method: Method,
    /// The votes needed: at least one, and under `ALL` the number of members.
    pub(super) count: usize,
    pub(super) members: Vec<Member>,
}

impl Group {
    /// Whether this is a `FIRST` group that has enough votes before the one at `place` on its
    /// ballot.
    pub(super) fn outranks(&self, place: usize) -> bool {
        self.method == Method::First && place >= self.count
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.members.iter().filter_map(|member| match member {
            Member::Name(name) => Some(name.as_str()),
            Member::Group(_) => None,
        })
    }
}

/// One member of one group. In `ALL (a, ANY 1 (b, a))`, the name `a` is two members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct MemberId {
    pub(super) group: usize,
    pub(super) rank: u32,
}

/// The number of a listed name, from 0. It means nothing outside the tree that gave it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NameId(u32);

/// What a group takes votes from: a listed name or an inner group. The names are numbered first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct VoteSource(u32);

impl VoteSource {
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<NameId> for VoteSource {
    #[inline]
    fn from(name_id: NameId) -> Self {
        Self(name_id.0)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Tree {
    /// Every group comes after those that it holds, so the root is last.
    pub(super) groups: Vec<Group>,
    /// For each group but the root, where it is a member.
    pub(super) parents: Vec<Option<MemberId>>,
    /// For each group, its members in order, without repeated names.
    sources: Vec<Box<[VoteSource]>>,
    /// The keys are in ASCII lower case.
    name_ids: HashMap<String, NameId>,
    /// For each name, its first appearance in each group that lists it.
    member_ids: Vec<Vec<MemberId>>,
}

impl Tree {
    pub(super) fn new(mut groups: Vec<Group>) -> Self {
        // A server may have a policy for each of thousands of logs.
        groups.shrink_to_fit();
        let mut tree = Self { parents: vec![None; groups.len()], ..Self::default() };
        for (member, member_id) in groups.iter().enumerate().flat_map(members_with_ids) {
            tree.index(member, member_id);
        }
        let sources = |group| {
            let source = |(member, member_id): (&Member, MemberId)| match member {
                &Member::Group(inner) => Some(VoteSource((tree.name_count() + inner) as u32)),
                Member::Name(name) => tree.name_id_at(name, member_id).map(VoteSource::from),
            };
            members_with_ids(group).filter_map(source).collect()
        };
        Self { sources: groups.iter().enumerate().map(sources).collect(), groups, ..tree }
    }

    fn index(&mut self, member: &Member, member_id: MemberId) {
        match member {
            Member::Group(inner) => self.parents[*inner] = Some(member_id),
            // The wildcard has already matched this name, at a better rank.
            Member::Name(_) if self.name_ids.contains_key(WILDCARD) => {}
            Member::Name(name) => {
                let name_id = self.name_ids.entry(name.to_ascii_lowercase());
                let NameId(name_id) = *name_id.or_insert_with(|| {
                    self.member_ids.push(Vec::with_capacity(1));
                    NameId(self.member_ids.len() as u32 - 1)
                });
                let member_ids = &mut self.member_ids[name_id as usize];
                if member_ids.last().is_none_or(|last| last.group != member_id.group) {
                    member_ids.push(member_id);
                }
            }
        }
    }

    /// How many different names it lists.
    #[inline]
    pub(super) fn name_count(&self) -> usize {
        self.member_ids.len()
    }

    #[inline]
    pub(super) fn sources(&self, group: usize) -> &[VoteSource] {
        &self.sources[group]
    }

    pub(super) fn inner_group(&self, source: VoteSource) -> Option<usize> {
        source.index().checked_sub(self.name_count())
    }

    #[inline]
    pub(super) fn root(&self) -> Option<usize> {
        self.groups.len().checked_sub(1)
    }

    /// Whether it keeps to PostgreSQL's grammar.
    pub(super) fn is_flat(&self) -> bool {
        match &self.groups[..] {
            [] => true,
            [only] => only.method != Method::All,
            _ => false,
        }
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.groups.iter().flat_map(Group::names)
    }

    /// The listed name that matches a standby called `name`, which may be the wildcard.
    pub(crate) fn name_id(&self, name: &str) -> Option<NameId> {
        let named = self.name_ids.get(&name.to_ascii_lowercase());
        named.or_else(|| self.name_ids.get(WILDCARD)).copied()
    }

    /// The listed name under which a connection votes. The wildcard does not match a logical
    /// consumer, since a failover cannot promote one: it votes only if the policy names it.
    pub(crate) fn voter_name_id(&self, name: &str, kind: Kind) -> Option<NameId> {
        let is_named = || self.names().any(|it| it != WILDCARD && it.eq_ignore_ascii_case(name));
        self.name_id(name).filter(|_| kind == Kind::Physical || is_named())
    }

    #[inline]
    pub(super) fn member_ids(&self, name_id: NameId) -> &[MemberId] {
        &self.member_ids[name_id.0 as usize]
    }

    /// The number of `name`, unless this member only repeats an earlier one of its group.
    pub(super) fn name_id_at(&self, name: &str, member_id: MemberId) -> Option<NameId> {
        self.name_id(name)
            .filter(|&name_id| self.member_ids(name_id).binary_search(&member_id).is_ok())
    }

    /// A lower bound on how many connections must have a position for it to be confirmed. For `ALL
    /// (ANY 3 (a, b, c), d)` it is 3, though the true number is 4.
    pub(crate) fn fewest_connections(&self) -> usize {
        let mut fewest: Vec<usize> = Vec::with_capacity(self.groups.len());
        for group in &self.groups {
            let mut inner: Vec<usize> = (group.members.iter())
                .filter_map(|member| match member {
                    Member::Group(inner) => Some(fewest[*inner]),
                    Member::Name(_) => None,
                })
                .collect();
            inner.sort_unstable();
            // Try each way to split the needed votes between inner groups and names. One standby
            // may serve in all those parts, so a split needs only as many as its largest part.
            let least_groups = match group.method {
                Method::All => inner.len(),
                _ if inner.len() == group.members.len() => group.count,
                _ => 0,
            };
            let splits = (least_groups..=inner.len().min(group.count)).map(|groups| {
                inner[..groups].last().map_or(0, |&most| most).max(group.count - groups)
            });
            fewest.push(splits.min().unwrap_or(usize::MAX));
        }
        fewest.pop().unwrap_or(usize::MAX)
    }

    /// Whether leaving out a vote can only lower a decision. Under `FIRST` it can promote another.
    pub(crate) fn is_monotone(&self) -> bool {
        self.groups.iter().all(|group| group.method != Method::First)
    }
}

pub(super) fn members_with_ids(
    (index, group): (usize, &Group),
) -> impl Iterator<Item = (&Member, MemberId)> {
    group.members.iter().zip((0..).map(move |rank| MemberId { group: index, rank }))
}

#[cfg(test)]
mod tests {
    use crate::Policy;

    /// The bounds only let replies skip work, so no test of decisions would notice if they became loose.
    #[test]
    fn the_bounds_for_hints_are_tight() {
        for (text, fewest, is_monotone) in [
            ("ANY 3 (*)", 3, true),
            ("FIRST 2 (a, b, c)", 2, false),
            ("ALL (ANY 3 (a, b, c), d)", 3, true),
            ("ANY 1 (ANY 3 (a, b, c), ANY 2 (a, d))", 2, true),
            ("ALL (ANY 2 (a, b, c), ANY 1 (a, d))", 2, true),
            ("ANY 3 (a, b, ANY 1 (a), FIRST 4 (a, b, c, d))", 2, false),
        ] {
            let policy: Policy = text.parse().unwrap();
            let tree = policy.tree();
            assert_eq!(
                (tree.fewest_connections(), tree.is_monotone()),
                (fewest, is_monotone),
                "{text}"
            );
        }
    }
}
