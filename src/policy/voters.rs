//! The connections that a policy lists, arranged once so that each tally has little left to do.

use super::Policy;
use super::tree::{Member, Method, NameId, Tree, VoteSource};
use crate::snapshot::Snapshots;
use crate::standby::ConnectionId;

/// A connection whose name the policy lists. Whether it is a candidate is up to its snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Voter {
    pub(crate) connection: ConnectionId,
    /// Where its snapshot is to be found. `FIRST` breaks ties by this.
    pub(crate) slot: u32,
    pub(super) name_id: NameId,
    /// The number of its identity, from 0.
    pub(super) identity: u32,
    /// Its index among the voters.
    place: u32,
}

/// A set of voters, one bit each. Beyond the first 64 they share bits, so it may also contain some
/// that were never inserted.
#[derive(Clone, Copy)]
pub(crate) struct VoterSet(u64);

impl VoterSet {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const ALL: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn insert(&mut self, voter: &Voter) {
        self.0 |= 1 << (voter.place % u64::BITS);
    }

    #[inline]
    pub(crate) fn contains(self, voter: &Voter) -> bool {
        self.0 >> (voter.place % u64::BITS) & 1 != 0
    }
}

/// A policy and the connections that it lists.
#[derive(Debug)]
pub(crate) struct Voters {
    policy: Policy,
    /// Sorted by name number, and then by slot. In a flat policy, that is the order in which
    /// `FIRST` takes them.
    voters: Box<[Voter]>,
    identities: u32,
    pub(super) shape: Shape,
}

/// Most policies are simple enough for a shortcut past the general tally. A shortcut is used
/// only if no two connections share an identity, and a [`VoterSet`] can tell them all apart.
#[derive(Debug)]
pub(super) enum Shape {
    /// One `ANY` or `FIRST` over names.
    Flat(Clause),
    /// `ALL` over names and flat groups, with no name twice, as in "one copy in each zone".
    AllOf(Box<[Clause]>),
    General,
}

/// A flat group, whose voters are side by side. Under `ALL`, a bare name is an `ANY 1` of its own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clause {
    pub(super) method: Method,
    pub(super) count: usize,
    /// How many voters it has. They follow those of the clause before it.
    pub(super) voters: usize,
}

impl Shape {
    fn of(tree: &Tree, voters: &[Voter]) -> Self {
        let Some((root, inner)) = tree.groups.split_last() else { return Self::General };
        if tree.is_flat() {
            return Self::Flat(Clause {
                method: root.method,
                count: root.count,
                voters: voters.len(),
            });
        }
        let is_name = |member: &Member| matches!(member, Member::Name(_));
        let are_flat =
            inner.iter().all(|g| g.method != Method::All && g.members.iter().all(is_name));
        if root.method != Method::All || !are_flat || tree.names().count() != tree.name_count() {
            return Self::General;
        }
        // Names are numbered group by group, the root's last, and the voters are in that order.
        let groups = inner.iter().map(|group| (group.method, group.count, group.members.len()));
        let bare_names = root.names().map(|_| (Method::Any, 1, 1));
        let (mut rest, mut names_so_far) = (voters, 0);
        let clauses = groups.chain(bare_names).map(|(method, count, names)| {
            names_so_far += names;
            let own = rest.partition_point(|v| VoteSource::from(v.name_id).index() < names_so_far);
            rest = &rest[own..];
            Clause { method, count, voters: own }
        });
        Self::AllOf(clauses.collect())
    }
}

impl Voters {
    /// Each of `listed` is a connection, its slot, the number of its name in `policy`, and its
    /// identity.
    pub(crate) fn new<Identity: Ord>(
        policy: Policy,
        listed: impl Iterator<Item = (ConnectionId, u32, NameId, Identity)>,
    ) -> Self {
        let mut listed: Vec<_> = listed.collect();
        listed.sort_by(|a, b| a.3.cmp(&b.3));
        let (mut voters, mut identities) = (Vec::with_capacity(listed.len()), 0);
        for connections in listed.chunk_by(|a, b| a.3 == b.3) {
            for &(connection, slot, name_id, _) in connections {
                voters.push(Voter { connection, slot, name_id, identity: identities, place: 0 });
            }
            identities += 1;
        }
        voters.sort_by_key(|voter| (voter.name_id, voter.slot));
        (0..).zip(&mut voters).for_each(|(place, voter)| voter.place = place);

        let are_distinct = identities as usize == voters.len() && identities <= u64::BITS;
        let shape = if are_distinct { Shape::of(policy.tree(), &voters) } else { Shape::General };
        Self { policy, voters: voters.into(), identities, shape }
    }

    /// A policy with nobody connected.
    pub(crate) fn none(policy: Policy) -> Self {
        Self::among(&policy, &Snapshots::default())
    }

    /// The voters among `snapshots`. The `slot` of each is its index there.
    pub(super) fn among(policy: &Policy, snapshots: &Snapshots) -> Self {
        let listed = (0..).zip(&snapshots.0).filter_map(|(index, (label, data))| {
            let name_id = policy.tree().voter_name_id(&label.name, data.kind)?;
            Some((data.connection, index, name_id, &label.identity))
        });
        Self::new(policy.clone(), listed)
    }

    #[inline]
    pub(crate) fn policy(&self) -> &Policy {
        &self.policy
    }

    #[inline]
    pub(crate) fn all(&self) -> &[Voter] {
        &self.voters
    }

    pub(super) fn named(&self, name_id: NameId) -> &[Voter] {
        let start = self.voters.partition_point(|voter| voter.name_id < name_id);
        let end = self.voters.partition_point(|voter| voter.name_id <= name_id);
        &self.voters[start..end]
    }

    #[inline]
    pub(super) fn share_identities(&self) -> bool {
        (self.identities as usize) < self.voters.len()
    }

    #[inline]
    pub(super) fn identities(&self) -> u32 {
        self.identities
    }
}
