//! `syncrepctl candidate`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use itertools::Itertools;
use syncrep_postgres::ConnInfo;
use syncrep_votes::NameList;
use tokio::time::{Instant, sleep, timeout_at};

use crate::arguments::{self, WrongUsage};
use crate::promotion::{
    self, Answer, Cluster, Fence, KnownPolicy, LostPrimary, Member, Relay, Upstreams,
};
use crate::{GOOD, Outcome, UNSAFE, printable};

const LOOK_AGAIN: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("proof").required(true).multiple(true))]
pub struct Options {
    /// The policy. Repeat this for every policy that may have confirmed a commit which the current one's
    /// standbys still lack.
    #[arg(long = "policy", value_name = "POLICY", group = "proof")]
    policies: Vec<String>,
    /// A file with such a policy. May be repeated.
    #[arg(long = "policy-file", value_name = "FILE", group = "proof")]
    policy_files: Vec<PathBuf>,
    /// Standbys that may not be promoted. They are still asked how much they have. May be repeated.
    #[arg(long, value_name = "NAMES", value_parser = NameList::from_argument)]
    no_lead: Vec<NameList>,
    /// The lost primary's own name, if the policy lists it. With --timeline, it is not counted as a lost standby.
    #[arg(long, value_name = "NAME", value_parser = arguments::name)]
    primary: Option<String>,
    /// The lost primary's timeline. No standby is chosen that has not reached it.
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u32).range(1..))]
    timeline: Option<u32>,
    /// Vouch that these are all the standbys that the * in a policy could have matched.
    #[arg(long)]
    all_given: bool,
    /// The syncrep-relay that the standbys stream from. A standby that has all its WAL needs no policy.
    #[arg(long, value_name = "CONNINFO", group = "proof")]
    relay: Option<String>,
    /// Each standby's name in the policy, and how to reach it. The role needs REPLICATION and
    /// pg_monitor. Among equals, the first is chosen.
    #[arg(value_name = "NAME=CONNINFO", required = true)]
    members: Vec<String>,
}

/// The options, once they have been read.
struct Question {
    members: Vec<(String, ConnInfo)>,
    no_lead: NameList,
    policies: Vec<KnownPolicy>,
    relay: Option<ConnInfo>,
    options: Options,
}

pub async fn run(options: Options, deadline: Instant) -> Result<Outcome> {
    let question = Question::new(options)?;
    let mut cluster = question.ask(deadline).await?;
    let mut choice = question.choose(&cluster);
    // What a standby is still replaying or receiving may change a refusal.
    let may_change = |cluster: &Cluster| {
        question.relay.is_some() || cluster.members.iter().any(Member::is_replaying)
    };
    while choice.is_err() && may_change(&cluster) {
        let again = async {
            sleep(LOOK_AGAIN).await;
            question.ask(deadline + LOOK_AGAIN).await
        };
        let Ok(again) = timeout_at(deadline, again).await else { break };
        cluster = again?;
        choice = question.choose(&cluster);
    }
    Ok(match choice {
        Ok((name, notes)) => {
            let notes: String = notes.into_iter().map(|it| printable(it) + "\n").collect();
            Outcome { stdout: format!("{name}\n"), stderr: format!("{cluster}{notes}"), code: GOOD }
        }
        Err(why) => {
            let stderr = format!("{cluster}no standby is safe to promote: {}\n", printable(why));
            Outcome { stdout: String::new(), stderr, code: UNSAFE }
        }
    })
}

impl Question {
    fn new(options: Options) -> Result<Self> {
        let policies = options.policies.iter().map(|it| arguments::policy(it));
        let policies =
            policies.chain(options.policy_files.iter().map(|it| arguments::policy_file(it)));
        let policies = policies
            .map_ok(|policy| KnownPolicy { policy, source: "that was given".into() })
            .try_collect()?;
        let members: Vec<_> =
            (1..).zip(&options.members).map(|(n, it)| member(n, it)).try_collect()?;
        let names = members.iter().map(|(name, _)| name.to_ascii_lowercase()).collect_vec();
        if let Some(name) = names.iter().duplicates().next() {
            Err(WrongUsage(format!("{name:?} is given twice")))?;
        }
        let no_lead = NameList::union(&options.no_lead);
        if let Some(name) = no_lead.iter().find(|name| !names.contains(&name.to_ascii_lowercase()))
        {
            Err(WrongUsage(format!("--no-lead names {name:?}, which is not among the standbys")))?;
        }
        let relay = options.relay.as_deref().map(arguments::conninfo).transpose()?;
        Ok(Self { members, no_lead, policies, relay, options })
    }

    async fn ask(&self, deadline: Instant) -> Result<Cluster> {
        // First, so that the positions are read after the last acknowledgement that the relay passed on.
        let mut fence = Fence::Down;
        if let Some(relay) = &self.relay {
            let relay = timeout_at(deadline, Relay::ask(relay))
                .await
                .context("no answer in time")
                .flatten();
            fence = Fence::Relay(
                relay.context("cannot ask the relay; if it is down for good, leave --relay out")?,
            );
        }
        let upstreams = Upstreams::new((deadline - Instant::now()) / 3, self.relay.clone());
        let ask = async |(name, conninfo): &(String, ConnInfo)| {
            let answer = timeout_at(deadline, promotion::ask(conninfo, Some(&upstreams))).await;
            let answer = answer.unwrap_or_else(|_| Answer::Unreachable("no answer in time".into()));
            Member { is_barred: self.no_lead.contains(name), ..Member::new(name, answer) }
        };
        let Options { timeline, primary, all_given, .. } = &self.options;
        Ok(Cluster {
            members: join_all(self.members.iter().map(ask)).await,
            policies: self.policies.clone(),
            lost_primary: LostPrimary {
                timeline: *timeline,
                suspects: Vec::from_iter(primary.clone()),
            },
            has_every_standby: *all_given,
            fence,
        })
    }

    /// The name, and what the operator should know.
    fn choose(&self, cluster: &Cluster) -> Result<(String, Vec<String>), String> {
        let Options { timeline, primary, .. } = &self.options;
        if let Some((member, _)) =
            cluster.logs().find(|(_, log)| timeline.is_some_and(|it| log.timeline() > it))
        {
            return Err(format!("{:?} is on a later timeline than --timeline", member.name));
        }
        let chosen = cluster.choose().map_err(|why| match primary {
            Some(name) if timeline.is_none() && why.contains(&format!("{name:?}")) => {
                format!("{why}; without --timeline, {name:?} counts as a standby, which it may have been")
            }
            _ if why.contains("has *") => format!("{why}: if they are, add --all-given"),
            _ => why,
        })?;
        Ok((chosen.name.clone(), cluster.notes_on(chosen)))
    }
}

/// An argument that is not what it should be may be all password, so it is named by its `number`.
fn member(number: usize, argument: &str) -> Result<(String, ConnInfo)> {
    let is_name =
        |name: &str| !name.is_empty() && !name.contains("://") && name.trim() != "password";
    let Some((name, conninfo)) = argument.split_once('=').filter(|(name, _)| is_name(name)) else {
        let hint = "put quotes round each, and --policy before each policy";
        Err(WrongUsage(format!("standby number {number} is not NAME=CONNINFO: {hint}")))?
    };
    // With libpq's defaults, it would ask whichever server is on this machine.
    if conninfo.trim().is_empty() {
        Err(WrongUsage(format!("the connection string of standby number {number} is empty")))?;
    }
    let conninfo =
        arguments::conninfo(conninfo).with_context(|| format!("standby number {number}"))?;
    let name = arguments::name(name)
        .map_err(|why| WrongUsage(format!("the name of standby number {number}: {why}")))?;
    Ok((name, conninfo))
}
