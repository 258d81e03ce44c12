//! One process's decisions.
//!
//! Each event is stored in its slot first. If it is a change, as `changes.rs` defines that, it is
//! then counted. After that comes the decision:
//!
//! 1. Read the count of changes.
//! 2. If the count has moved since this process last looked, read the policy's version and the
//!    standbys' names again. Nothing allocates while the count stays the same.
//! 3. Copy each listed slot under its own lock, and tally the copies.
//! 4. Read the count again. If it has moved, start over.
//! 5. Give the decision to the host.
//!
//! A process never decides by a policy that it has merely read from the configuration, so it does
//! not matter when each process reloads that. A new version is counted as a change, so step 4
//! throws away a decision that began under the old one.

use std::fmt;

use super::{Host, SlotCopy, View};
use crate::coordinator::BeyondWalEnd;
use crate::decide::{Inheritance, Overtaken};
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::policy::{Policy, Tally, Voters};
use crate::snapshot::{Snapshots, SyncRepStandbyData};
use crate::walsnd::PolicyVersion;

/// Makes one process's decisions over the slots of a [`Host`].
///
/// Keep one for the life of the process. A reply then allocates nothing, as long as positions only rise
/// and nothing else changes. A new `Decider` is always safe, but may be later to mark the policy
/// established: it waits for the standbys to flush all the WAL that existed at its own first decision.
///
/// The [module](super) has a whole example.
pub struct Decider<H> {
    host: H,
    cache: Cache,
}

/// What this process has read from the host, and the memory that it reuses.
struct Cache {
    /// The count of changes under which `voters` were read.
    changes: Option<u64>,
    /// The version of the policy in `voters`.
    version: Option<PolicyVersion>,
    voters: Voters,
    /// No earlier version of the policy can have confirmed WAL beyond this.
    inherited_wal: Option<Lsn>,
    tally: Tally,
}

impl<H: Host> Decider<H> {
    /// Creates a decider, without calling any method of `host`.
    pub fn new(host: H) -> Self {
        let (voters, tally) = (Voters::none(Policy::empty()), Tally::new());
        Self {
            host,
            cache: Cache { changes: None, version: None, voters, inherited_wal: None, tally },
        }
    }

    /// The host that it was made with.
    pub fn host(&self) -> &H {
        &self.host
    }

    /// Stores the reply of the standby in `slot`, even one lower than its last, and releases the
    /// commits that are now confirmed. If the slot is free, nothing happens.
    ///
    /// # Errors
    ///
    /// If any position is beyond the [end of the WAL](Host::wal_end). Nothing has changed.
    pub fn reply(&mut self, slot: usize, positions: Positions) -> Result<(), BeyondWalEnd> {
        let Self { host, cache } = self;
        BeyondWalEnd::check(positions, host.wal_end())?;
        let Some(before) = host.copy(slot) else { return Ok(()) };
        let after = before.with_positions(positions);
        host.store(slot, after);

        let is_candidate = |copy: SlotCopy| copy.snapshot(slot as u32).is_candidate();
        let has_fallen = before.positions().level_beyond(&positions).is_some();
        match (is_candidate(before), is_candidate(after)) {
            (false, false) => {}
            (true, true) if !has_fallen => {
                let changes = host.counters().changes.count();
                cache.refresh(host, changes);
                // An unlisted standby has nothing to decide. A later policy that lists it makes its
                // own decision.
                if cache.voters.all().iter().any(|voter| voter.slot as usize == slot) {
                    self.decide_until_valid(changes);
                }
            }
            _ => self.changed(),
        }
        Ok(())
    }

    /// Decides again, after the host has changed a slot or the policy other than through
    /// [`reply`](Self::reply).
    pub fn changed(&mut self) {
        self.decide_until_valid(self.host.counters().changes.add());
    }

    fn decide_until_valid(&mut self, first_count: u64) {
        let Self { host, cache } = self;
        let changes = &host.counters().changes;
        changes.decide_until_valid(first_count, |count| cache.decide(host, count));
    }

    /// The policy and every connection, for the host's status. It decides nothing.
    pub fn view(&mut self) -> View {
        let Self { host, cache } = self;
        loop {
            let policy_version = cache.refresh_policy(host);
            let is_established = host.counters().is_established(policy_version);
            let snapshots = (0..host.slots()).filter_map(|slot| {
                let (connection, standby) = host.standby(slot)?;
                let copy = host.copy(slot).filter(|copy| copy.connection() == connection)?;
                let (label, described) = SyncRepStandbyData::new(standby, connection, slot as u32);
                let SyncRepStandbyData { kind, voting, .. } = described;
                Some((label, SyncRepStandbyData { kind, voting, ..copy.snapshot(slot as u32) }))
            });
            let snapshots = Snapshots(snapshots.collect());
            if host.counters().policy_version() == policy_version {
                let policy = cache.voters.policy().clone();
                return View { policy, policy_version, is_established, snapshots };
            }
        }
    }
}

impl Cache {
    /// Steps 2 to 5. The count of `changes` must have been read before anything else.
    fn decide(&mut self, host: &impl Host, changes: u64) -> Result<(), Overtaken> {
        self.refresh(host, changes);
        let decision = self.tally.decide(&self.voters, |voter| {
            let copy = host.copy(voter.slot as usize)?;
            // The slot may have changed hands since its name was read.
            (copy.connection() == voter.connection).then(|| copy.snapshot(voter.slot))
        });
        let counters = host.counters();
        if counters.changes.count() != changes {
            return Err(Overtaken);
        }
        if let (Some(decision), Some(version)) = (decision, self.version) {
            host.release(decision);
            // A decision that passed step 4 under an earlier version had copied its slots before
            // `refresh` locked them for this one. So we see at least the WAL that it confirmed.
            let inherited_wal = *self.inherited_wal.get_or_insert_with(|| host.wal_end());
            if Inheritance(inherited_wal).is_covered_by(Some(decision)) {
                counters.establish(version);
            }
        }
        counters.changes.record_decision(changes);
        Ok(())
    }

    fn refresh(&mut self, host: &impl Host, changes: u64) {
        if self.changes == Some(changes) {
            return;
        }
        self.refresh_policy(host);
        let policy = self.voters.policy().clone();
        let listed = (0..host.slots()).filter_map(|slot| {
            let (connection, standby) = host.standby(slot).filter(|(_, it)| it.voting)?;
            let name_id = policy.tree().voter_name_id(&standby.name, standby.kind)?;
            Some((connection, slot as u32, name_id, standby.identity))
        });
        (self.voters, self.changes) = (Voters::new(policy.clone(), listed), Some(changes));
    }

    /// The policy that is read may be newer than the version that is returned. But then that newer
    /// version has been counted, so no decision passes step 4 until this has been called again.
    fn refresh_policy(&mut self, host: &impl Host) -> PolicyVersion {
        let version = host.counters().policy_version();
        if self.version != Some(version) {
            self.voters = Voters::none(host.policy());
            (self.changes, self.version, self.inherited_wal) = (None, Some(version), None);
        }
        version
    }
}

impl<H> fmt::Debug for Decider<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decider")
            .field("policy", self.cache.voters.policy())
            .field("policy_version", &self.cache.version)
            .finish_non_exhaustive()
    }
}
