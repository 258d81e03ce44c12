//! The connections that a policy lists, arranged once so that each tally has little left to do.

use super::Policy;
use super::tree::{Listing, Method};
use crate::snapshot::Snapshots;
use crate::standby::ConnectionId;

/// A connection whose name the policy lists. Whether it is a candidate is up to its snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Voter {
    pub(crate) connection: ConnectionId,
    /// Where its snapshot is to be found. `FIRST` breaks ties by this.
    pub(crate) slot: u32,
    pub(super) listing: Listing,
    /// The number of its identity, from 0.
    pub(super) identity: u32,
    /// Its place among the voters.
    place: u32,
}

/// Some of the voters. Beyond the first 64 they share bits, so it may also hold others.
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
    /// By listing, and then by slot. In a flat policy, that is the order in which `FIRST` takes them.
    voters: Box<[Voter]>,
    identities: u32,
    /// The method and count of a flat policy, if its connections all have identities of their own
    /// and a [`VoterSet`] can tell them apart.
    pub(super) flat: Option<(Method, usize)>,
}

impl Voters {
    /// Each of `listed` is a connection, its slot, its listing in `policy` and its identity.
    pub(crate) fn new<Identity: Ord>(
        policy: Policy,
        listed: impl Iterator<Item = (ConnectionId, u32, Listing, Identity)>,
    ) -> Self {
        let mut listed: Vec<_> = listed.collect();
        listed.sort_by(|a, b| a.3.cmp(&b.3));
        let (mut voters, mut identities) = (Vec::with_capacity(listed.len()), 0);
        for connections in listed.chunk_by(|a, b| a.3 == b.3) {
            for &(connection, slot, listing, _) in connections {
                voters.push(Voter { connection, slot, listing, identity: identities, place: 0 });
            }
            identities += 1;
        }
        voters.sort_by_key(|voter| (voter.listing, voter.slot));
        (0..).zip(&mut voters).for_each(|(place, voter)| voter.place = place);

        let tree = policy.tree();
        let flat = (tree.groups.first())
            .filter(|_| tree.is_flat() && identities as usize == voters.len())
            .filter(|_| voters.len() <= u64::BITS as usize)
            .map(|group| (group.method, group.count));
        Self { policy, voters: voters.into(), identities, flat }
    }

    /// Those of `snapshots`. The `slot` of each is its index there.
    pub(super) fn among(policy: &Policy, snapshots: &Snapshots) -> Self {
        let listed = (0..).zip(&snapshots.0).filter_map(|(index, (label, data))| {
            Some((data.connection, index, policy.tree().listing(&label.name)?, &label.identity))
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

    pub(super) fn of_listing(&self, listing: Listing) -> &[Voter] {
        let start = self.voters.partition_point(|voter| voter.listing < listing);
        let end = self.voters.partition_point(|voter| voter.listing <= listing);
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
