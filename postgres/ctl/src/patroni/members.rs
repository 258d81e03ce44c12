//! Which members there are besides those that Patroni lists, and which of them have lost their data.

use std::collections::{BTreeSet, HashMap};

use itertools::Itertools;
use syncrep::Policy;

use super::shared::SharedConfig;
use super::survey::Survey;
use crate::promotion::{Answer, Member, Origin, Source};

impl Survey {
    /// Patroni clones a member that comes back with an empty disk, from another standby or even from the holder
    /// of the leader key. It then answers, but no longer shows what it had confirmed.
    pub(super) fn distrust_clones(&mut self, config: &SharedConfig) {
        let being_cloned = self.listing.members.iter().filter(|it| it.state == "creating replica");
        self.note.rebuilt.extend(being_cloned.map(|it| it.name.clone()));
        let election = self.note.age();
        let may_lack_its_votes = |Origin { age, source }: Origin| match source {
            Source::Initdb | Source::Primary => age < election,
            Source::Other => age < election + config.lease(),
        };
        for member in &mut self.cluster.members {
            if member.standby().and_then(|it| it.origin).is_some_and(may_lack_its_votes) {
                self.note.rebuilt.insert(member.name.clone());
            }
            member.is_rebuilt = self.note.rebuilt.contains(&member.name);
        }
    }

    /// Patroni lists a member only while it runs. Our own standby remembers the others.
    pub(super) fn add_absent_members(&mut self, config: &SharedConfig) {
        let Self { cluster, note, own_name, .. } = self;
        let Some(own) = cluster.member(own_name).and_then(Member::standby) else { return };
        note.members.extend(cluster.members.iter().map(|it| it.name.clone()));
        let policies = note.policies.iter().chain(own.record.iter().flat_map(|it| &it.policies));
        let names = own.record.iter().flat_map(|it| &it.standbys).chain(&note.members);
        let names = names.map(String::as_str).chain(policies.flat_map(Policy::names));
        let owners: HashMap<_, _> = names.map(|name| (slot_name(name), name)).collect();

        // A permanent slot is an archiver's or the like, unless the operator keeps them for members.
        let mut not_of_members = config.permanent_slots();
        if not_of_members.iter().any(|&slot| owners.contains_key(slot)) {
            not_of_members.clear();
        }
        let slots = own.slots.iter().map(String::as_str).filter(|it| !not_of_members.contains(it));
        let by_slot = slots.map(|slot| owners.get(slot).unwrap_or(&slot).to_string()).collect_vec();
        self.has_member_slots = !by_slot.is_empty();
        note.members.extend(by_slot);
        // A member that was known only by its slot may since have shown its real name.
        let aliases: BTreeSet<_> = note
            .members
            .iter()
            .filter_map(|name| Some(slot_name(name)).filter(|slot| slot != name))
            .collect();
        note.members.retain(|name| !aliases.contains(name));

        // Under `*`, a client that is no member can vote too. Only the primary knows of those.
        let voters = own.record.iter().flat_map(|it| it.voters.clone()).collect_vec();
        cluster.has_every_standby = own.record.is_some();
        for name in note.members.iter().cloned().chain(voters) {
            if cluster.member(&name).is_none() {
                let answer = Answer::Unreachable("Patroni does not list it".into());
                cluster.members.push(Member::new(&name, answer));
            }
        }
    }
}

/// As Patroni derives it.
fn slot_name(member: &str) -> String {
    let part = |c: char| match c {
        'a'..='z' | '0'..='9' | '_' => c.to_string(),
        '-' | '.' => "_".into(),
        other => format!("u{:04}", u32::from(other)),
    };
    member.to_lowercase().chars().map(part).collect::<String>().chars().take(63).collect()
}
