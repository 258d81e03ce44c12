//! One look at a cluster under Patroni: what Patroni says, and what each member does.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use itertools::Itertools;
use syncrep::Policy;
use syncrep_postgres::ConnInfo;

use super::api::{Api, Listed, Listing, Status};
use super::config::Config;
use super::note::Note;
use super::shared::SharedConfig;
use crate::promotion::{self, Answer, Cluster, Fence, KnownPolicy, LostPrimary, Member};

pub struct Surveyor {
    pub api: Api,
    configured_name: Option<String>,
    login: ConnInfo,
    /// The note as this hook has it, which may be more than Patroni has been given.
    note: Option<Note>,
    /// The members that have been seen to step down as the leader.
    pub stepped_down: BTreeSet<String>,
}

pub struct Survey {
    pub own_name: String,
    /// Otherwise somebody has run the hook by hand.
    pub is_own_elected: bool,
    pub cluster: Cluster,
    pub listing: Listing,
    pub note: Note,
    /// The note that Patroni has, if it is of this election.
    pub stored_note: Option<Note>,
    /// Whether our own standby has a replication slot for another member.
    pub(super) has_member_slots: bool,
    /// A setting that leaves no proof for any member.
    pub misconfiguration: Option<String>,
}

impl Surveyor {
    pub fn new(config: &Config, login: Option<ConnInfo>) -> Result<Self> {
        Ok(Self {
            api: Api::new(config)?,
            configured_name: config.get("name"),
            login: login.map_or_else(|| config.login(), Ok)?,
            note: None,
            stepped_down: BTreeSet::new(),
        })
    }

    /// Each member gets `patience` to answer.
    pub async fn look(&mut self, patience: Duration) -> Result<Survey> {
        let Status { role, patroni } = self.api.get("/patroni")?;
        let own_name = patroni.name.clone().or(self.configured_name.clone());
        let own_name = own_name.context("Patroni's configuration has no name")?;
        let (listing, config): (Listing, SharedConfig) =
            (self.api.get("/cluster")?, self.api.get("/config")?);
        let fork = self.api.last_fork()?;
        let stored_note = Note::read(config.note(), fork.as_ref())?;
        let mut note =
            self.note.clone().or(stored_note.clone()).unwrap_or_else(|| Note::new(fork.as_ref()));
        note.renew(stored_note.as_ref());

        let ask = async |listed| self.ask(listed, &own_name, patience).await;
        let cluster = Cluster {
            members: join_all(listing.members.iter().map(ask)).await,
            policies: Vec::new(),
            lost_primary: LostPrimary::default(),
            has_every_standby: false,
            fence: Fence::LeaderKey(own_name.clone()),
        };
        self.notice_step_down(&cluster, &listing);
        let holds_key = listing.members.iter().any(|it| it.name == own_name && it.is_leader());
        let mut survey = Survey {
            is_own_elected: holds_key && !matches!(&*role, "primary" | "master" | "promoted"),
            own_name,
            cluster,
            listing,
            note,
            stored_note,
            has_member_slots: false,
            misconfiguration: None,
        };
        let checked = survey.add_policies(&config).and_then(|()| survey.check_login());
        survey.misconfiguration = checked.err().map(|error| format!("{error:#}"));
        survey.distrust_clones(&config);
        survey.add_absent_members(&config);
        let keeps_member_slots = patroni.has_member_slots() && config.keeps_member_slots();
        survey.cluster.lost_primary =
            survey.lost_primary(fork.as_ref(), &self.stepped_down, keeps_member_slots);
        survey.add_leader_position(&self.api)?;
        self.note = Some(survey.note.clone());
        Ok(survey)
    }

    async fn ask(&self, listed: &Listed, own_name: &str, patience: Duration) -> Member {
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
        let is_barred = listed.priority() == 0 && listed.name != own_name;
        Member { is_barred, ..Member::new(&listed.name, answer) }
    }

    fn notice_step_down(&mut self, cluster: &Cluster, listing: &Listing) {
        for listed in &listing.members {
            if cluster.member(&listed.name).is_some_and(|it| it.standby().is_none())
                && (listed.state.starts_with("stop") || listed.state == "starting")
                && !self.stepped_down.contains(&listed.name)
                && self.api.has_stepped_down(listed)
            {
                self.stepped_down.insert(listed.name.clone());
            }
        }
    }
}

impl Survey {
    pub fn own(&self) -> Option<&Member> {
        self.cluster.member(&self.own_name)
    }

    fn check_login(&self) -> Result<()> {
        ensure!(
            self.cluster.standbys().all(|(_, standby)| standby.origin.is_some()),
            "the login cannot tell whether a member was cloned again: \
             grant it EXECUTE on pg_stat_file(text) and pg_read_binary_file(text, bigint, bigint, boolean)"
        );
        Ok(())
    }

    fn add_policies(&mut self, config: &SharedConfig) -> Result<()> {
        let shared = config.policy()?;
        // Patroni has given the shared settings to our own standby, so if that has none either, there are none.
        let own = self.own().and_then(Member::standby);
        let has_none = own.is_some_and(|it| !it.has_module && it.own_policy.is_none());
        let current = shared.or(has_none.then(Policy::empty));

        let Self { cluster, note, .. } = self;
        let known = |source: &str, policy| KnownPolicy { policy, source: source.into() };
        let earlier = note.policies.iter().filter(|&it| Some(it) != current.as_ref());
        cluster.policies =
            earlier.map(|it| known("that was seen during this election", it.clone())).collect();
        cluster.policies.extend(current.clone().map(|it| known("in Patroni's configuration", it)));
        let of_members = cluster.standbys().filter_map(|(_, it)| it.own_policy.clone());
        let seen = note.policies.drain(..).chain(current).chain(of_members);
        note.policies = seen.unique_by(Policy::to_string).collect();
        Ok(())
    }
}
