//! Logs who may confirm commits, so that a failover knows every policy that it must reckon with.
//!
//! A policy is logged before it is published, and left out only once it has been replaced. A standby that comes or
//! goes is logged too. So a primary that has lost a standby always has more WAL than that standby, even
//! if it is idle, and a failover can tell that the standby may have missed a change.

use std::collections::BTreeSet;

use syncrep::{Kind, Policy};
use syncrep_votes::{NameList, PolicyRecord};

use crate::server::{self, Doubt, Entry, SharedMemory};
use crate::settings::{Enforcement, Settings};

pub struct Recorder {
    memory: SharedMemory,
    /// The last that this process has logged.
    last: Option<PolicyRecord>,
}

impl Recorder {
    pub fn new(memory: SharedMemory) -> Self {
        Self { memory, last: None }
    }

    pub fn before_publishing(&mut self, settings: &Settings) {
        self.log(settings, true);
    }

    /// PostgreSQL's own rule can go on releasing commits until the module has taken over.
    pub fn while_published(&mut self, settings: &Settings) {
        self.log(settings, settings.enforcement == Enforcement::TakingOver);
    }

    fn log(&mut self, settings: &Settings, keeps_earlier_policies: bool) {
        let Some(timeline) = server::timeline() else { return };
        let stored = || PolicyRecord::decode(&server::stored_policy_record()).ok();
        let last = self.last.clone().or_else(stored);

        let earlier = last.iter().filter(|_| keeps_earlier_policies);
        let mut policies: Vec<_> = earlier.flat_map(|it| it.policies.clone()).collect();
        policies.extend(rule(settings).filter(|rule| !policies.contains(rule)));
        let record = PolicyRecord::next(last.as_ref(), timeline, policies, self.voters(settings));
        if self.last.as_ref() != Some(&record) {
            server::log_policy_record(&record);
            self.last = Some(record);
        }
    }

    fn voters(&self, Settings { configured, enforcement }: &Settings) -> BTreeSet<String> {
        let policy: Policy = configured.policy.parse().unwrap_or_default();
        let non_voting = NameList::from_setting(&configured.non_voting).unwrap_or_default();
        let may_vote = |entry: &Entry| {
            let name = entry.name.as_str();
            let is_named = policy.names().any(|listed| listed.eq_ignore_ascii_case(name));
            (entry.kind == Kind::Physical || is_named)
                && entry.doubt != Some(Doubt::BaseBackup)
                && !non_voting.contains(name)
        };
        let entries = (0..self.memory.slots()).filter_map(|slot| self.memory.entry(slot));
        let voters = entries.filter(|it| *enforcement == Enforcement::OwnRule || may_vote(it));
        voters.map(|entry| entry.name.as_str().to_ascii_lowercase()).collect()
    }
}

/// What releases commits under these settings, if anything does.
fn rule(Settings { configured, enforcement }: &Settings) -> Option<Policy> {
    match enforcement {
        Enforcement::Off | Enforcement::NoSenders => Some(Policy::empty()),
        Enforcement::OwnRule => {
            Some(server::synchronous_standby_names().parse().unwrap_or_default())
        }
        _ => configured.policy.parse().ok().filter(|policy: &Policy| !policy.is_empty()),
    }
}
