//! Who owns which slot. It sits behind the one mutex that replies and committers never take.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use super::roster::{Listed, Roster, Term};
use super::slot::WalSndArray;
use crate::activity::Activity;
use crate::limits;
use crate::policy::Listing;
use crate::snapshot::{Identity, Interner, Label, Snapshots, SyncRepStandbyData};
use crate::standby::{ConnectionId, Standby};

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
    term: Arc<Term>,
    rosters: u64,
    interner: Interner,
    /// By slot, up to the highest that was ever taken.
    owners: Vec<Option<Owner>>,
}

#[derive(Debug)]
struct Owner {
    label: Arc<Label>,
    connection: ConnectionId,
    identity: Identity,
    /// Under [`Registry::term`].
    listing: Option<Listing>,
    eligible: bool,
}

impl Registry {
    pub(crate) fn new(term: Arc<Term>) -> Self {
        Self { term, rosters: 0, interner: Interner::default(), owners: Vec::new() }
    }

    pub(crate) fn term(&self) -> &Arc<Term> {
        &self.term
    }

    pub(crate) fn set_term(&mut self, term: Arc<Term>) {
        for owner in self.owners.iter_mut().flatten() {
            owner.listing = term.policy.tree().listing(&owner.label.name);
        }
        self.term = term;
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
        let (label, data) = self.interner.admit(standby, slot as u32);
        self.owners[slot] = Some(Owner {
            listing: self.term.policy.tree().listing(&label.name),
            label: Arc::clone(&label),
            connection: data.connection,
            identity: data.identity,
            eligible: false,
        });
        self.update(slots, &data);
        Ok((label, data))
    }

    /// Stores a connection's new state or voting.
    pub(crate) fn update(&mut self, slots: &WalSndArray, data: &SyncRepStandbyData) {
        slots.store(data);
        if let Some(owner) = &mut self.owners[data.slot()] {
            owner.eligible = data.voting && data.state.may_vote();
        }
    }

    pub(crate) fn remove(&mut self, slots: &WalSndArray, slot: u32) {
        slots.clear(slot);
        if let Some(owner) = self.owners[slot as usize].take() {
            self.interner.release(&owner.label);
        }
    }

    /// Whether the policy names the owner of `slot`, so that its doings can change the roster.
    pub(crate) fn lists(&self, slot: u32) -> bool {
        let owner = self.owners[slot as usize].as_ref();
        owner.is_some_and(|owner| owner.listing.is_some())
    }

    fn owners(&self) -> impl Iterator<Item = (u32, &Owner)> {
        let owners = (0..).zip(&self.owners);
        owners.filter_map(|(slot, owner)| Some((slot, owner.as_ref()?)))
    }

    pub(crate) fn next_roster(&mut self) -> Arc<Roster> {
        self.rosters += 1;
        let mut listed: Vec<_> = (self.owners())
            .filter_map(|(slot, owner)| {
                let listed = Listed {
                    connection: owner.connection,
                    slot,
                    listing: owner.listing.filter(|_| owner.eligible)?,
                };
                Some((owner, listed))
            })
            .collect();
        listed.sort_by_key(|(owner, _)| owner.identity);
        Arc::new(Roster {
            serial: self.rosters,
            term: Arc::clone(&self.term),
            #[cfg(feature = "tracing")]
            labels: listed.iter().map(|(owner, _)| Arc::clone(&owner.label)).collect(),
            listed: listed.into_iter().map(|(_, listed)| listed).collect(),
        })
    }

    /// In the order of [`Self::snapshots`].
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
