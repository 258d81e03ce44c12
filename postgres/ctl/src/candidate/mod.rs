//! `syncrepctl candidate`.

mod choice;
mod probe;

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use itertools::Itertools;
use syncrep_postgres::{ConnInfo, Connection};

use self::choice::{Cluster, Member};
use self::probe::Answer;
use crate::arguments::{self, WrongUsage};
use crate::{GOOD, Outcome, UNSAFE, printable, within};

#[derive(clap::Args)]
pub struct Options {
    /// The policy, or a file that has it. Repeat this for every policy that has been in force since
    /// one was last established.
    #[arg(long = "policy", value_name = "POLICY", required = true)]
    policies: Vec<String>,
    /// A standby that may not be promoted. It is still asked how much it has. May be repeated.
    #[arg(long, value_name = "NAME")]
    no_lead: Vec<String>,
    /// The lost primary's own name, if the policy lists it. It cast no vote while it was the primary.
    #[arg(long, value_name = "NAME")]
    primary: Option<String>,
    /// The lost primary's timeline. No standby is chosen that has not reached it.
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u32).range(1..))]
    timeline: Option<u32>,
    /// The syncrep-relay that the standbys stream from, if it is still running.
    #[arg(long, value_name = "CONNINFO")]
    relay: Option<String>,
    /// Each standby's name in the policy, and how to reach it. The role needs REPLICATION and
    /// pg_monitor. Among equals, the first is chosen.
    #[arg(value_name = "NAME=CONNINFO", required = true)]
    members: Vec<String>,
}

pub async fn run(options: Options, timeout: Duration) -> Result<Outcome> {
    let policies = options.policies.iter().map(|it| arguments::policy(it)).try_collect()?;
    let members: Vec<_> = (1..).zip(&options.members).map(|(n, it)| member(n, it)).try_collect()?;
    let names = members.iter().map(|(name, _)| name.to_ascii_lowercase()).collect_vec();
    if let Some(name) = names.iter().duplicates().next() {
        Err(WrongUsage(format!("{name:?} is given twice")))?;
    }
    let no_lead = options.no_lead.iter().map(|name| name.to_ascii_lowercase()).collect_vec();
    if let Some(name) =
        options.no_lead.iter().find(|name| !names.contains(&name.to_ascii_lowercase()))
    {
        Err(WrongUsage(format!("--no-lead names {name:?}, which is not among the standbys")))?;
    }

    // First, so that the positions are read after the last acknowledgement that the relay passed on.
    let started = tokio::time::Instant::now();
    if let Some(relay) = &options.relay {
        let is_streaming =
            within(timeout / 2, is_relay_streaming(arguments::conninfo(relay)?)).await;
        if is_streaming
            .context("cannot ask the relay; if it is down for good, leave --relay out")?
        {
            return Ok(refusal(String::new(), "the relay is still streaming from the primary"));
        }
    }
    let ask = async |((name, conninfo), lower_case): ((String, ConnInfo), String)| {
        let answer = match tokio::time::timeout_at(started + timeout, probe::ask(conninfo)).await {
            Ok(answer) => answer.unwrap_or_else(|error| Answer::Unreachable(format!("{error:#}"))),
            Err(_) => Answer::Unreachable(format!("no answer in {timeout:?}")),
        };
        Member { is_barred: no_lead.contains(&lower_case), name, answer }
    };
    let cluster = Cluster {
        members: join_all(members.into_iter().zip(names).map(ask)).await,
        policies,
        lost_primary: options.primary,
        timeline: options.timeline,
        is_behind_idle_relay: options.relay.is_some(),
    };

    let reasons: String = cluster.members.iter().map(|member| format!("{member}\n")).collect();
    Ok(match cluster.choose() {
        Ok(chosen) => {
            let notes = cluster.notes_on(chosen).into_iter().map(|it| printable(it) + "\n");
            let stderr = reasons + &notes.collect::<String>();
            Outcome { stdout: format!("{}\n", chosen.name), stderr, code: GOOD }
        }
        Err(why) => refusal(reasons, &why),
    })
}

fn refusal(reasons: String, why: &str) -> Outcome {
    let stderr = format!("{reasons}no standby is safe to promote: {}\n", printable(why));
    Outcome { stdout: String::new(), stderr, code: UNSAFE }
}

/// An argument that is not what it should be may be all password, so it is named by its `number`.
fn member(number: usize, argument: &str) -> Result<(String, ConnInfo)> {
    let is_name = |name: &str| {
        !name.is_empty() && name.trim() == name && !name.contains("://") && name != "password"
    };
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
    Ok((name.into(), conninfo))
}

async fn is_relay_streaming(conninfo: ConnInfo) -> Result<bool> {
    let mut relay = Connection::connect(&conninfo.for_replication()).await?;
    let status: serde_json::Value =
        serde_json::from_str(&relay.show("syncrep.status_json").await?)?;
    Ok(!status["upstream_problem"].is_string())
}
