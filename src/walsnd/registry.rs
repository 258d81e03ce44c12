//! Which connection owns which slot, and which policy is installed.
//!
//! This is plain data behind the coordinator's registry mutex. Names are compared here, once for
//! each connection or policy, so that a reply compares no strings.

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt;
use std::sync::Arc;

use super::diverged::Diverged;
use super::slot::WalSndArray;
use super::voting_config::{InstalledPolicy, VotingConfig};
use crate::activity::Activity;
use crate::limits;
use crate::lsn::Lsn;
use crate::policy::{NameId, Voters};
use crate::snapshot::{Label, Snapshots, SyncRepStandbyData};
use crate::standby::{ConnectionId, Kind, Standby};

/// A standby could not be registered. Nothing has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RegisterError {
    /// Every WalSnd slot is taken.
    #[non_exhaustive]
    NoFreeSlot {
        /// How many the coordinator has.
        slots: usize,
    },
    /// The name is longer than [`limits::NAME_BYTES`].
    #[non_exhaustive]
    NameTooLong {
        /// Its length.
        bytes: usize,
    },
    /// The identity is longer than [`limits::NAME_BYTES`].
    #[non_exhaustive]
    IdentityTooLong {
        /// Its length.
        bytes: usize,
    },
}

impl fmt::Display for RegisterError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, bytes) = match self {
            Self::NoFreeSlot { slots } => return write!(f, "all {slots} WalSnd slots are in use"),
            Self::NameTooLong { bytes } => ("name", bytes),
            Self::IdentityTooLong { bytes } => ("identity", bytes),
        };
        let limit = limits::NAME_BYTES;
        write!(f, "the standby's {what} has {bytes} bytes; the limit is {limit}")
    }
}

impl Error for RegisterError {}

#[derive(Debug)]
pub(crate) struct Registry {
    installed: Arc<InstalledPolicy>,
    /// How many connections there have ever been.
    connections: u64,
    /// Each identity in use: the connection that introduced it, and how many have it now.
    identities: BTreeMap<String, (ConnectionId, usize)>,
    /// By slot, up to the highest that was ever taken.
    owners: Vec<Option<Owner>>,
    pub(crate) diverged: Diverged,
}

#[derive(Debug)]
struct Owner {
    label: Arc<Label>,
    connection: ConnectionId,
    kind: Kind,
    /// The first connection that had this identity. Comparing these is cheaper than comparing
    /// strings.
    identity: ConnectionId,
    /// What the installed policy lists it as, or `None` if that does not list it.
    name_id: Option<NameId>,
}

impl Registry {
    pub(crate) fn new(installed: Arc<InstalledPolicy>, wal_end: Lsn) -> Self {
        let (identities, owners, diverged) = (BTreeMap::new(), Vec::new(), Diverged::new(wal_end));
        Self { installed, connections: 0, identities, owners, diverged }
    }

    pub(crate) fn installed(&self) -> &Arc<InstalledPolicy> {
        &self.installed
    }

    pub(crate) fn install(&mut self, installed: Arc<InstalledPolicy>) {
        for owner in self.owners.iter_mut().flatten() {
            owner.name_id = installed.policy.tree().voter_name_id(&owner.label.name, owner.kind);
        }
        self.installed = installed;
    }

    /// Gives `standby` the lowest free slot, as PostgreSQL does: `FIRST` breaks ties by slot.
    pub(crate) fn insert(
        &mut self,
        slots: &WalSndArray,
        standby: Standby,
    ) -> Result<(Arc<Label>, SyncRepStandbyData), RegisterError> {
        match (standby.name.len(), standby.identity.len()) {
            (bytes, _) if bytes > limits::NAME_BYTES => Err(RegisterError::NameTooLong { bytes }),
            (_, bytes) if bytes > limits::NAME_BYTES => {
                Err(RegisterError::IdentityTooLong { bytes })
            }
            _ => Ok(()),
        }?;
        let slot = match self.owners.iter().position(Option::is_none) {
            Some(slot) => slot,
            None if self.owners.len() < slots.len() => {
                self.owners.push(None);
                self.owners.len() - 1
            }
            None => return Err(RegisterError::NoFreeSlot { slots: slots.len() }),
        };
        self.connections += 1;
        let connection = ConnectionId(self.connections);
        let (label, data) = SyncRepStandbyData::new(standby, connection, slot as u32);
        let (identity, users) =
            self.identities.entry(label.identity.clone()).or_insert((connection, 0));
        *users += 1;
        self.owners[slot] = Some(Owner {
            name_id: self.installed.policy.tree().voter_name_id(&label.name, data.kind),
            kind: data.kind,
            label: Arc::clone(&label),
            connection,
            identity: *identity,
        });
        slots.store(&data);
        Ok((label, data))
    }

    pub(crate) fn remove(&mut self, slots: &WalSndArray, slot: u32) {
        slots.clear(slot);
        let Some(Owner { label, .. }) = self.owners[slot as usize].take() else { return };
        match self.identities.get_mut(&label.identity) {
            Some((_, users)) if *users > 1 => *users -= 1,
            _ => _ = self.identities.remove(&label.identity),
        }
        // Empty collections keep their capacity, which would be a seventh of an idle coordinator's
        // memory.
        if self.identities.is_empty() {
            (self.identities, self.owners) = Default::default();
        }
    }

    /// Whether the policy lists the owner of `slot`. Only such a connection is in the voting
    /// configuration.
    pub(crate) fn lists(&self, slot: u32) -> bool {
        let owner = self.owners[slot as usize].as_ref();
        owner.is_some_and(|owner| owner.name_id.is_some())
    }

    fn owners(&self) -> impl Iterator<Item = (u32, &Owner)> {
        let owners = (0..).zip(&self.owners);
        owners.filter_map(|(slot, owner)| Some((slot, owner.as_ref()?)))
    }

    pub(crate) fn config(&self) -> Arc<VotingConfig> {
        let listed = self.owners().filter_map(|(slot, owner)| {
            Some((owner.connection, slot, owner.name_id?, owner.identity))
        });
        Arc::new(VotingConfig {
            installed: Arc::clone(&self.installed),
            fewest_connections: self.installed.fewest_connections,
            is_monotone: self.installed.is_monotone,
            lists_consumer: (self.owners())
                .any(|(_, owner)| owner.kind == Kind::Logical && owner.name_id.is_some()),
            voters: Voters::new(self.installed.policy.clone(), listed),
            #[cfg(feature = "tracing")]
            labels: (self.owners().filter(|(_, owner)| owner.name_id.is_some()))
                .map(|(slot, owner)| (owner.connection, slot, Arc::clone(&owner.label)))
                .collect(),
        })
    }

    /// What each connection's sender reports about itself, in the order of [`Self::snapshots`].
    pub(crate) fn activities(&self, slots: &WalSndArray) -> Vec<Activity> {
        self.owners().map(|(slot, _)| slots.activity(slot)).collect()
    }

    pub(crate) fn snapshots(&self, slots: &WalSndArray) -> Snapshots {
        let snapshots = self.owners().filter_map(|(slot, owner)| {
            let data = slots.snapshot(slot, owner.connection)?;
            Some((Arc::clone(&owner.label), data))
        });
        Snapshots(snapshots.collect())
    }
}
