//! One look at a cluster under Patroni: its members, its policies, and who the lost primary was.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use itertools::Itertools;
use serde_json::Value;
use syncrep::failover::Term;
use syncrep::{Lsn, Policy};
use syncrep_postgres::ConnInfo;
use syncrep_votes::is_left_to_module;

use super::api::{Api, Fork, Listed, Listing, Status};
use super::config::Config;
use super::note::Note;
use crate::promotion::{self, Answer, Cluster, Fence, KnownPolicy, Log, LostPrimary, Member};

pub struct Surveyor {
    pub api: Api,
    pub own_name: String,
    login: ConnInfo,
    /// From version 4, each member keeps a replication slot for each other member, even a lost one.
    has_member_slots: bool,
    /// The note as this hook has it, which may be more than Patroni has been given.
    note: Option<Note>,
    /// The members that have been seen to step down as the leader.
    pub stepped_down: BTreeSet<String>,
}

pub struct Survey {
    pub cluster: Cluster,
    pub listing: Listing,
    pub note: Note,
    /// The note that Patroni has, if it is of this election.
    pub stored_note: Option<Note>,
}

impl Surveyor {
    pub fn new(config: &Config, login: Option<ConnInfo>) -> Result<Self> {
        let api = Api::new(config)?;
        let Status { patroni, .. } = api.get("/patroni")?;
        let major = patroni.version.split('.').next().and_then(|it| it.parse::<u32>().ok());
        Ok(Self {
            api,
            own_name: patroni
                .name
                .or_else(|| config.get("name"))
                .context("Patroni's configuration has no name")?,
            login: login.map_or_else(|| config.login(), Ok)?,
            has_member_slots: major >= Some(4),
            note: None,
            stepped_down: BTreeSet::new(),
        })
    }

    /// Each member gets `patience` to answer.
    pub async fn look(&mut self, patience: Duration) -> Result<Survey> {
        let (listing, config): (Listing, Value) =
            (self.api.get("/cluster")?, self.api.get("/config")?);
        let fork = self.api.last_fork()?;
        let stored_note = Note::read(&config, fork.as_ref())?;
        let mut note =
            self.note.clone().or(stored_note.clone()).unwrap_or_else(|| Note::new(fork.as_ref()));
        note.accept_loss = stored_note.as_ref().and_then(|it| it.accept_loss.clone());

        let ask = async |listed| self.ask(listed, patience).await;
        let mut cluster = Cluster {
            members: join_all(listing.members.iter().map(ask)).await,
            policies: Vec::new(),
            lost_primary: LostPrimary::default(),
            has_every_standby: false,
            fence: Fence::LeaderKey(self.own_name.clone()),
        };
        let is_away =
            |it: &&Listed| cluster.member(&it.name).is_some_and(|it| it.standby().is_none());
        let has_stopped = |it: &&Listed| it.state.starts_with("stop") || it.state == "starting";
        let stepping_down = listing.members.iter().filter(is_away).filter(has_stopped);
        let stepping_down = stepping_down
            .filter(|it| !self.stepped_down.contains(&it.name) && self.api.has_stepped_down(it));
        self.stepped_down.extend(stepping_down.map(|it| it.name.clone()).collect_vec());

        distrust_clones(&mut cluster, &mut note, &listing);
        add_policies(&mut cluster, &mut note, &config, &self.own_name)?;
        self.add_absent_members(&mut cluster, &mut note);
        cluster.lost_primary = self.lost_primary(&cluster, &note, &config, fork.as_ref());
        self.add_leader_position(&cluster, &mut note, &listing)?;
        self.note = Some(note.clone());
        Ok(Survey { cluster, listing, note, stored_note })
    }

    async fn ask(&self, listed: &Listed, patience: Duration) -> Member {
        let unreachable = |why: &str| Answer::Unreachable(why.into());
        let answer = match &listed.host {
            None => unreachable("Patroni has no address for it"),
            Some(host) => {
                let port = listed.port.unwrap_or(5432).to_string();
                let login =
                    self.login.clone().with("host", host).with("hostaddr", "").with("port", &port);
                let answer = tokio::time::timeout(patience, promotion::ask(&login, None)).await;
                answer.unwrap_or_else(|_| unreachable("no answer in time"))
            }
        };
        // Patroni lets the operator fail over to a member with `nofailover` too.
        let is_barred = listed.priority() == 0 && listed.name != self.own_name;
        Member { name: listed.name.clone(), is_barred, answer }
    }

    /// Patroni lists a member only while it runs. Our own standby remembers the others.
    fn add_absent_members(&self, cluster: &mut Cluster, note: &mut Note) {
        let Some(own) = cluster.member(&self.own_name).and_then(Member::standby) else { return };
        note.members.extend(cluster.members.iter().map(|it| it.name.clone()));
        let policies = note.policies.iter().chain(own.record.iter().flat_map(|it| &it.policies));
        let standbys = own.record.iter().flat_map(|it| &it.standbys).map(String::as_str);
        let names = policies.flat_map(Policy::names).chain(standbys);
        let by_slot_name: HashMap<_, _> = names.map(|name| (slot_name(name), name)).collect();
        let owner =
            |slot: &String| by_slot_name.get(slot).map_or(slot.clone(), |&name| name.into());
        let by_slot = own.slots.iter().map(owner).collect_vec();
        // Under `*`, a client that is no member can vote too. Only the primary knows of those.
        let voters = own.record.iter().flat_map(|it| it.voters.clone()).collect_vec();
        cluster.has_every_standby = own.record.is_some();

        note.members.extend(by_slot);
        // A member that was known only by its slot may since have shown its real name.
        let aliases: BTreeSet<_> = note
            .members
            .iter()
            .filter_map(|name| Some(slot_name(name)).filter(|slot| slot != name))
            .collect();
        note.members.retain(|name| !aliases.contains(name));
        for name in note.members.iter().cloned().chain(voters) {
            if cluster.member(&name).is_none() {
                let answer = Answer::Unreachable("Patroni does not list it".into());
                cluster.members.push(Member { name, is_barred: false, answer });
            }
        }
    }

    fn knows_every_member(&self, cluster: &Cluster, config: &Value) -> bool {
        let is_off =
            |value: &Value| *value == false || value.to_string().trim_matches('"').starts_with('0');
        let has_slots = cluster
            .member(&self.own_name)
            .and_then(Member::standby)
            .is_some_and(|it| !it.slots.is_empty());
        self.has_member_slots
            && has_slots
            && !is_off(&config["member_slots_ttl"])
            && !is_off(&config["postgresql"]["use_slots"])
    }

    fn lost_primary(
        &self,
        cluster: &Cluster,
        note: &Note,
        config: &Value,
        fork: Option<&Fork>,
    ) -> LostPrimary {
        // The number may have been skipped, so only a member that has followed the fork knows it.
        let after_fork = |log: &Log| {
            let Some(fork) = fork else { return Some(1) };
            let is_fork = |((parent, _), (_, start)): &((Term, _), (_, _))| {
                parent.get() == u64::from(fork.parent) && *start == fork.at
            };
            log.history
                .iter()
                .tuple_windows()
                .find(is_fork)
                .and_then(|(_, (term, _))| term.get().try_into().ok())
        };
        let descendants =
            || cluster.logs().filter_map(|(_, log)| Some((after_fork(log)?, log.timeline())));
        let recorded =
            descendants().map(|it| it.0).next().unwrap_or(fork.map_or(1, |it| it.parent + 1));
        // A later timeline is that of a leader which died before Patroni had recorded it, or else a mistake.
        let latest = descendants()
            .map(|it| it.1)
            .max()
            .filter(|_| !note.promoted.is_empty())
            .unwrap_or(recorded);

        let record = cluster.member(&self.own_name).and_then(|it| it.standby()?.record.as_ref());
        let was_standby = |name: &str| {
            record.is_some_and(|it| {
                it.timeline == recorded && it.standbys.contains(&name.to_ascii_lowercase())
            })
        };
        let mut suspects = match fork.and_then(|fork| fork.leader.clone()) {
            _ if latest > recorded => Vec::new(),
            Some(leader) => vec![leader],
            None if self.stepped_down.len() == 1 => self.stepped_down.iter().cloned().collect(),
            None if self.knows_every_member(cluster, config) => cluster
                .members
                .iter()
                .map(|it| it.name.clone())
                .filter(|name| !was_standby(name))
                .collect(),
            None => return LostPrimary { timeline: Some(latest), suspects: Vec::new() },
        };
        suspects.extend(note.promoted.iter().cloned());
        LostPrimary { timeline: Some(latest), suspects }
    }

    /// Patroni shows the lost primary's last position only as how far members lag behind it.
    fn add_leader_position(
        &self,
        cluster: &Cluster,
        note: &mut Note,
        listing: &Listing,
    ) -> Result<()> {
        let Some(own) = cluster.member(&self.own_name) else { return Ok(()) };
        let Some((standby, log)) = own.standby().zip(cluster.log_of(own)) else { return Ok(()) };
        let mut position = listing.members.iter().filter_map(Listed::leader_position).min();
        if position.is_none_or(|it| it > log.end) {
            if own.is_replaying() {
                return Ok(());
            }
            let by_own = self.api.own_lag()?.map(|lag| Lsn::new(standby.replayed.get() + lag));
            position = position.into_iter().chain(by_own).min();
        }
        // Patroni stores the position of a refused member too, which may be on a timeline that was left.
        let is_abandoned = |log: &Log| {
            Some(log.timeline()) != cluster.lost_primary.timeline && Some(log.end) == position
        };
        if note.wal_end.is_none() || !cluster.logs().any(|(_, log)| is_abandoned(log)) {
            note.wal_end = note.wal_end.max(position);
        }
        Ok(())
    }
}

/// Patroni clones a member that comes back with an empty disk, even from the holder of the leader key. It then
/// answers, but no longer shows what it had confirmed.
fn distrust_clones(cluster: &mut Cluster, note: &mut Note, listing: &Listing) {
    let being_cloned = listing.members.iter().filter(|it| it.state == "creating replica");
    note.rebuilt.extend(being_cloned.map(|it| it.name.clone()));
    for member in &mut cluster.members {
        let is_new = member.standby().and_then(|it| it.age).is_some_and(|age| age < note.age());
        if is_new || note.rebuilt.contains(&member.name) {
            note.rebuilt.insert(member.name.clone());
            member.answer =
                Answer::Unreachable("it has been cloned again since the primary was lost".into());
        }
    }
}

fn add_policies(
    cluster: &mut Cluster,
    note: &mut Note,
    config: &Value,
    own_name: &str,
) -> Result<()> {
    let is_on =
        |mode: &Value| !matches!(mode.to_string().trim_matches('"'), "null" | "false" | "off");
    ensure!(
        !is_on(&config["synchronous_mode"]),
        "synchronous_mode is on, so Patroni decides what commits wait for: turn it off, or remove this hook"
    );
    let parse = |name: &str| {
        let value = config["postgresql"]["parameters"][name].as_str().unwrap_or_default();
        value
            .parse::<Policy>()
            .with_context(|| format!("cannot read {name} in Patroni's configuration"))
    };
    let (own_rule, policy) =
        (parse("synchronous_standby_names")?, parse("syncrep.policy").unwrap_or_default());
    let shared = Some(if is_left_to_module(&own_rule) { policy } else { own_rule })
        .filter(|it| !it.is_empty());
    // Patroni has given the shared settings to our own standby, so if that has none either, there are none.
    let own = cluster.member(own_name).and_then(Member::standby);
    let none = own.is_some_and(|it| !it.has_module && it.own_policy.is_none()) && shared.is_none();
    let current = shared.or(none.then(Policy::empty));

    let known = |source: &str, policy| KnownPolicy { policy, source: source.into() };
    let earlier = note.policies.iter().filter(|&it| Some(it) != current.as_ref());
    cluster.policies =
        earlier.map(|it| known("that was seen during this election", it.clone())).collect();
    cluster.policies.extend(current.clone().map(|it| known("in Patroni's configuration", it)));
    for policy in
        current.into_iter().chain(cluster.standbys().filter_map(|(_, it)| it.own_policy.clone()))
    {
        if !note.policies.contains(&policy) {
            note.policies.push(policy);
        }
    }
    Ok(())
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
