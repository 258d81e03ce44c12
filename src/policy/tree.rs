//! A policy's groups, and an index from names to their places in them.

use std::collections::HashMap;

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
    /// Whether `FIRST` has enough votes without the one at `place` on its ballot.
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

/// A member's place: its group, and its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Seat {
    pub(super) group: usize,
    pub(super) rank: u32,
}

/// Stands for a listed name, in the one tree that gave it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Listing(u32);

/// What a group takes votes from: a listed name or an inner group. The names are numbered first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Source(u32);

impl Source {
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

impl From<Listing> for Source {
    #[inline]
    fn from(listing: Listing) -> Self {
        Self(listing.0)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Tree {
    /// Every group comes after those that it holds, so the root is last.
    pub(super) groups: Vec<Group>,
    /// For each group but the root, where it is a member.
    pub(super) parents: Vec<Option<Seat>>,
    /// For each group, its members in order, less repeated names.
    sources: Vec<Box<[Source]>>,
    /// By name in ASCII lower case.
    listings: HashMap<String, Listing>,
    /// For each listing, its best seat in each group that names it.
    seats: Vec<Vec<Seat>>,
}

impl Tree {
    pub(super) fn new(mut groups: Vec<Group>) -> Self {
        // A server may have a policy for each of thousands of logs.
        groups.shrink_to_fit();
        let mut tree = Self { parents: vec![None; groups.len()], ..Self::default() };
        for (member, seat) in groups.iter().enumerate().flat_map(seated_members) {
            tree.index(member, seat);
        }
        let sources = |group| {
            let source = |(member, seat): (&Member, Seat)| match member {
                &Member::Group(inner) => Some(Source((tree.listings() + inner) as u32)),
                Member::Name(name) => tree.listing_at(name, seat).map(Source::from),
            };
            seated_members(group).filter_map(source).collect()
        };
        Self { sources: groups.iter().enumerate().map(sources).collect(), groups, ..tree }
    }

    fn index(&mut self, member: &Member, seat: Seat) {
        match member {
            Member::Group(inner) => self.parents[*inner] = Some(seat),
            // The wildcard has already matched this name, at a better rank.
            Member::Name(_) if self.listings.contains_key(WILDCARD) => {}
            Member::Name(name) => {
                let listing = self.listings.entry(name.to_ascii_lowercase());
                let Listing(listing) = *listing.or_insert_with(|| {
                    self.seats.push(Vec::with_capacity(1));
                    Listing(self.seats.len() as u32 - 1)
                });
                let seats = &mut self.seats[listing as usize];
                if seats.last().is_none_or(|last| last.group != seat.group) {
                    seats.push(seat);
                }
            }
        }
    }

    /// How many different names it lists.
    #[inline]
    pub(super) fn listings(&self) -> usize {
        self.seats.len()
    }

    #[inline]
    pub(super) fn sources(&self, group: usize) -> &[Source] {
        &self.sources[group]
    }

    pub(super) fn inner_group(&self, source: Source) -> Option<usize> {
        source.index().checked_sub(self.listings())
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

    /// What a standby called `name` is listed as, if it is.
    pub(crate) fn listing(&self, name: &str) -> Option<Listing> {
        let named = self.listings.get(&name.to_ascii_lowercase());
        named.or_else(|| self.listings.get(WILDCARD)).copied()
    }

    #[inline]
    pub(super) fn seats(&self, listing: Listing) -> &[Seat] {
        &self.seats[listing.0 as usize]
    }

    /// The listing of `name`, if it takes `seat` rather than an earlier one in that group.
    pub(super) fn listing_at(&self, name: &str, seat: Seat) -> Option<Listing> {
        self.listing(name).filter(|&listing| self.seats(listing).binary_search(&seat).is_ok())
    }

    /// A lower bound on how many connections must have a position for it to be confirmed.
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
            // Groups may share their standbys with each other and with the names beside them,
            // so each way to split the votes needs only its largest part.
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

pub(super) fn seated_members(
    (index, group): (usize, &Group),
) -> impl Iterator<Item = (&Member, Seat)> {
    group.members.iter().zip((0..).map(move |rank| Seat { group: index, rank }))
}

#[cfg(test)]
mod tests {
    use crate::Policy;

    /// These only let replies skip work, so no decision would show that they had gone slack.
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
