//! `syncrepctl pre-promote`: Patroni's hook, which lets only a safe member be promoted.

mod api;
mod config;
mod lost_primary;
mod members;
mod note;
mod shared;
mod survey;
mod verdict;

use std::collections::HashSet;
use std::io::Write;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::api::Api;
use self::config::Config;
use self::survey::{Survey, Surveyor};
use self::verdict::Verdict;
use crate::{GOOD, Outcome, UNSAFE, arguments, printable};

/// Unless `--timeout` is given, the key is given up after this long without a proof.
const PATIENCE: Duration = Duration::from_secs(300);
/// A member that hangs must not hold up a failover that can do without it. One that is only slow gets longer
/// each time.
const ANSWER_TIMES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(8)];
/// Until Patroni has answered, it is not known whether there is an election to wait for.
const FIRST_ANSWER: Duration = Duration::from_secs(15);
const LOOK_AGAIN: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// Patroni's configuration file or directory. Leave it out if Patroni is configured only by environment variables.
    #[arg(value_name = "PATRONI_CONFIG")]
    config: Option<PathBuf>,
    /// How to log in to the members, in place of Patroni's superuser.
    #[arg(long, value_name = "CONNINFO")]
    login: Option<String>,
}

pub async fn run(options: Options, deadline: Option<Instant>) -> Result<Outcome> {
    let login = options.login.as_deref().map(arguments::conninfo).transpose()?;
    let mut surveyor = Surveyor::new(&Config::read(options.config.as_deref())?, login)?;
    let (started, mut log, mut answer_time) = (Instant::now(), Log::default(), ANSWER_TIMES[0]);
    let (mut is_elected, mut is_evidence_stored, patroni) = (false, false, parent_id());
    loop {
        ensure!(parent_id() == patroni, "Patroni has exited");
        let left = deadline.map_or(answer_time, |it| (it - Instant::now()) / 2);
        match surveyor.look(answer_time.min(left)).await {
            Ok(survey) if !survey.is_own_elected => return Ok(dry_run(&surveyor.api, &survey)),
            Ok(mut survey) => {
                let verdict = survey.verdict(&surveyor.stepped_down, started.elapsed());
                let is_noted = store_note(&surveyor.api, &mut survey, &verdict, &mut log);
                (is_elected, is_evidence_stored) =
                    (true, is_noted && survey.note.wal_end.is_some());
                if let Some(code) = act(&surveyor.api, &survey, verdict, is_noted, &mut log) {
                    return Ok(Outcome { code, ..Outcome::default() });
                }
            }
            Err(error) if !is_elected && started.elapsed() > FIRST_ANSWER => return Err(error),
            Err(error) if !is_elected => {
                log.say("", &format!("{error:#}; is Patroni running? Trying for {FIRST_ANSWER:?}"));
            }
            Err(error) => log.say("", &format!("refusing so far: {error:#}")),
        }
        // Patroni overwrites the lost primary's position as soon as the hook has failed.
        let gives_up_at = deadline.or(is_evidence_stored.then_some(started + PATIENCE));
        if gives_up_at.is_some_and(|it| Instant::now() + 2 * LOOK_AGAIN >= it) {
            log.say("", "refusing: the time is up");
            return Ok(Outcome { code: UNSAFE, ..Outcome::default() });
        }
        sleep(LOOK_AGAIN).await;
        answer_time = ANSWER_TIMES[1].min(answer_time.mul_f32(1.2));
    }
}

/// Somebody has run it by hand, to see what it sees.
fn dry_run(
    api: &Api,
    Survey { cluster, note, own_name, misconfiguration, .. }: &Survey,
) -> Outcome {
    let policies: String = note
        .policies
        .iter()
        .map(|it| format!("policy {}\n", printable(format!("{:?}", it.to_string()))))
        .collect();
    // Removing a key that is not there changes nothing.
    let cannot_note = api.patch_config(&json!({ "syncrep_probe": null })).err();
    let cannot_note =
        cannot_note.map(|error| format!("cannot leave a note for the next hook: {error:#}"));
    let problem: String =
        misconfiguration.iter().chain(&cannot_note).map(|it| printable(it) + "\n").collect();
    let stderr = format!(
        "{cluster}{policies}{problem}refusing: Patroni is not about to promote {own_name:?}\n"
    );
    Outcome { stdout: String::new(), stderr, code: UNSAFE }
}

/// Returns whether Patroni now has the note.
fn store_note(api: &Api, survey: &mut Survey, verdict: &Verdict, log: &mut Log) -> bool {
    let (note, own_name) = (&mut survey.note, survey.own_name.clone());
    match verdict {
        Verdict::Promote | Verdict::AcceptLoss => _ = note.promoted.insert(own_name),
        Verdict::Yield { .. } => _ = note.yielded.insert(own_name),
        _ => {}
    }
    if survey.stored_note.as_ref() == Some(note) {
        return true;
    }
    let stored = api.patch_config(&note.patch(survey.stored_note.as_ref()));
    stored
        .inspect_err(|error| {
            log.say("", &format!("cannot leave a note for the next hook: {error:#}"))
        })
        .is_ok()
}

/// Returns the exit code, unless the hook should look again.
fn act(api: &Api, survey: &Survey, verdict: Verdict, is_noted: bool, log: &mut Log) -> Option<u8> {
    let (cluster, own_name) = (&survey.cluster, &survey.own_name);
    let (message, code) = match verdict {
        Verdict::Promote => (
            cluster.member(own_name).map(|it| cluster.notes_on(it).join("; ")).unwrap_or_default(),
            Some(GOOD),
        ),
        Verdict::AcceptLoss => {
            (format!("accept_loss names {own_name:?}, so commits may be lost"), Some(GOOD))
        }
        Verdict::Yield { to, why } => {
            if survey.would_lose_election(&to) {
                api.request_failover(&to);
            }
            (format!("refusing in favour of {to:?}: {why}"), Some(UNSAFE))
        }
        Verdict::Pause(why) => (format!("waiting: {why}"), None),
        Verdict::Unproved(why) => {
            let remedy = "Bring back a missing member. To give up what it may have, run: patronictl edit-config -s syncrep.accept_loss=NAME";
            let election = format!(" -s 'syncrep.after={}'", survey.note.after);
            let election = if is_noted { "" } else { &election };
            (format!("refusing so far: {why}. {remedy}{election}"), None)
        }
    };
    log.say(&cluster.to_string(), &message);
    code
}

/// Standard error is Patroni's own. The hook may run for minutes, so it says each new thing at once.
#[derive(Default)]
struct Log {
    said: HashSet<String>,
}

impl Log {
    fn say(&mut self, members: &str, message: &str) {
        if self.said.insert(message.into()) {
            let lines = members.lines().map(String::from).chain([printable(message)]);
            let text: String = lines.map(|line| format!("syncrepctl: {line}\n")).collect();
            let _ = std::io::stderr().write_all(text.as_bytes());
        }
    }
}
