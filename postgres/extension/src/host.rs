//! PostgreSQL as a [`Host`] of the library's decisions.

use std::cell::{Cell, RefCell};

use syncrep::hosted::{Counters, Host, SlotCopy};
use syncrep::{ConnectionId, Level, Lsn, Policy, Positions, Standby};
use syncrep_votes::NameList;

use crate::gate;
use crate::server::{self, SharedMemory, WakeUps};
use crate::settings::{Configured, Enforcement, Settings};

pub struct Postgres {
    memory: SharedMemory,
    /// These two were published together with the policy that was last read.
    non_voting: RefCell<NameList>,
    enforcement: Cell<Enforcement>,
    wake_ups: RefCell<WakeUps>,
}

impl Postgres {
    pub fn new(memory: SharedMemory) -> Self {
        Self {
            memory,
            non_voting: RefCell::default(),
            enforcement: Cell::new(Enforcement::Starting),
            wake_ups: RefCell::default(),
        }
    }

    pub fn memory(&self) -> SharedMemory {
        self.memory
    }

    pub fn enforcement(&self) -> Enforcement {
        self.enforcement.get()
    }
}

impl Host for Postgres {
    fn counters(&self) -> &Counters {
        self.memory.counters()
    }

    fn policy(&self) -> Policy {
        let Settings { configured: Configured { policy, non_voting, .. }, enforcement } =
            self.memory.settings();
        self.enforcement.set(enforcement);
        // Both passed their check hooks. If either failed now, the empty policy confirms nothing.
        let Ok(non_voting) = NameList::from_setting(&non_voting) else { return Policy::empty() };
        self.non_voting.replace(non_voting);
        policy.parse().unwrap_or_default()
    }

    fn slots(&self) -> usize {
        self.memory.slots()
    }

    fn standby(&self, slot: usize) -> Option<(ConnectionId, Standby)> {
        let entry = self.memory.entry(slot)?;
        let name = entry.name.as_str();
        let voting = entry.doubt.is_none() && !self.non_voting.borrow().contains(name);
        Some((entry.copy.connection(), Standby::new(name).kind(entry.kind).voting(voting)))
    }

    fn copy(&self, slot: usize) -> Option<SlotCopy> {
        self.memory.copy(slot)
    }

    fn store(&self, slot: usize, copy: SlotCopy) {
        self.memory.set_copy(slot, copy);
    }

    fn wal_end(&self) -> Lsn {
        server::wal_end().unwrap_or_default()
    }

    fn release(&self, decision: Positions) {
        // The first call fixes the position that readers wait for. The earlier that is, the shorter they wait.
        gate::closed_until(self.memory);
        let mut wake_ups = self.wake_ups.borrow_mut();
        let mut queues = self.memory.lock_queues();
        let has_risen = queues.confirm(decision);
        // Before any commit is released, or its client's next query could find the gate still closed.
        self.memory.raise_confirmed_flush(decision.get(Level::Flush));
        if self.enforcement.get().releases_commits() {
            queues.release(decision, &mut wake_ups);
        }
        // A backend that is woken often needs this lock next, for its following commit.
        drop(queues);
        wake_ups.deliver();
        if has_risen {
            self.memory.announce_confirmation();
        }
    }
}
