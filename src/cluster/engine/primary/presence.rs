//! Which standbys are there. Only availability rests on this, since it goes by a clock.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::standby::Standby;
use crate::cluster::engine::outside::Outside;

#[derive(Debug)]
pub(super) struct Presence {
    /// By name in ASCII lower case. A standby that reconnects quickly never leaves these.
    answering: BTreeMap<String, Lease>,
    voting: BTreeMap<String, Lease>,
}

#[derive(Clone, Copy, Debug)]
struct Lease {
    /// It has been renewed without a gap since then.
    began: Instant,
    renewed: Instant,
    length: Duration,
}

impl Presence {
    /// The `expected` standbys get the failover timeout to connect and catch up.
    pub(super) fn new(outside: &Outside, expected: impl Iterator<Item = String>) -> Self {
        let (now, length) = (outside.now, outside.config.silence());
        let leases = BTreeMap::from_iter(
            expected.map(|it| (it, Lease { began: now, renewed: now, length })),
        );
        Self { answering: leases.clone(), voting: leases }
    }

    pub(super) fn update(&mut self, outside: &Outside, standbys: &[Standby]) {
        for standby in standbys {
            let (now, renewed) = (outside.now, standby.heard_at(outside));
            let renew = |leases: &mut BTreeMap<String, Lease>| {
                let began = leases.get(&standby.name).map_or(now, |lease| lease.began);
                let lease = Lease { began, renewed, length: outside.config.presence() };
                leases.insert(standby.name.clone(), lease);
            };
            renew(&mut self.answering);
            if standby.is_voting() {
                renew(&mut self.voting);
            }
        }
        for leases in [&mut self.answering, &mut self.voting] {
            leases.retain(|_, lease| outside.now.duration_since(lease.renewed) < lease.length);
        }
    }

    pub(super) fn answers(&self, name: &str) -> bool {
        self.answering.contains_key(name)
    }

    /// They may still be catching up.
    pub(super) fn answering(&self) -> Vec<String> {
        self.answering.keys().cloned().collect()
    }

    pub(super) fn voting(&self) -> Vec<String> {
        self.voting.keys().cloned().collect()
    }

    /// Those that have caught up, and have voted for the failover timeout without a gap. One that flaps
    /// is never among them.
    pub(super) fn steady(&self, outside: &Outside, standbys: &[Standby]) -> Vec<String> {
        let is_old = |it: &Lease| outside.now.duration_since(it.began) >= outside.config.silence();
        let is_steady = |standby: &&Standby| {
            standby.has_caught_up() && self.voting.get(&standby.name).is_some_and(is_old)
        };
        standbys.iter().filter(is_steady).map(|standby| standby.name.clone()).collect()
    }
}
