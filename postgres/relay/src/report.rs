//! What `syncrep-relay status` prints.

use std::collections::BTreeMap;
use std::fmt;
use std::task::Waker;
use std::time::Duration;

use serde::Serialize;
use syncrep::replslot::SlotInfo;
use syncrep::{Level, Lsn, Positions, Quorum, Status};
use syncrep_postgres::report::{Warnings, WhyWaiting};

use crate::primary;
use crate::relay::{Commits, Relay, Timeline};

/// The report is fetched with `SHOW`, so it has the same password and TLS as the WAL.
pub const TEXT_SETTING: &str = "syncrep.status";
pub const JSON_SETTING: &str = "syncrep.status_json";

/// With a quorum that confirms nothing for this long, commits count as held up.
const LONGEST_STALL: Duration = Duration::from_secs(5);

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub status: Status,
    /// Otherwise the status has no end of WAL, since a failover would rely on that.
    #[serde(skip)]
    serves_all_acknowledged: bool,
    system: Option<String>,
    /// 0 until the upstream has been reached.
    pub timeline: u32,
    pub oldest_wal: Lsn,
    pub upstream_problem: Option<String>,
    is_upstream_gone: bool,
    /// Why commits that wait for the relay cannot proceed.
    pub why_not_ready: Option<String>,
    /// Why the primary's commits need not wait for the relay.
    pub why_unprotected: Option<String>,
    why_waiting: WhyWaiting,
    reported: Vec<Reported>,
    no_vote: Vec<NoVote>,
    pub refused: BTreeMap<String, String>,
    pub slots: Vec<SlotInfo>,
    warnings: Warnings,
}

/// A standby's own word. The status has only as much of it as counts.
#[derive(Serialize)]
struct Reported {
    name: String,
    connection: u64,
    #[serde(flatten)]
    positions: Positions,
}

#[derive(Serialize)]
struct NoVote {
    name: String,
    connection: u64,
    why: String,
}

impl Report {
    /// `age` is how old the primary's last answer about its settings may be.
    pub async fn of(relay: &Relay, age: Duration) -> Self {
        primary::refresh(relay, age).await;
        let (timeline, rep) = (relay.timeline().await, relay.rep());
        let timeline = timeline.as_deref();
        timeline.inspect(|timeline| stand_in_for_commits(timeline));
        let status = rep.status();
        let why_waiting = WhyWaiting::new(|level| rep.explain(status.wal_end(), level));

        let notes = timeline.map(|timeline| timeline.standbys.lock().clone()).unwrap_or_default();
        let (mut reported, mut no_vote) = (Vec::new(), Vec::new());
        for row in status.standbys() {
            let id = row.snapshot().connection();
            let note = notes.get(&id).cloned().unwrap_or_default();
            let (name, connection) = (row.name().to_owned(), id.get());
            no_vote.extend(note.why_no_vote.map(|why| NoVote {
                name: name.clone(),
                connection,
                why,
            }));
            reported.push(Reported { name, connection, positions: note.reported });
        }

        let link = relay.upstream.lock().link.clone();
        let Commits { level, why_unprotected } =
            link.as_ref().map(|link| link.commits.clone()).unwrap_or_default();
        let level = level.unwrap_or(Level::Flush);
        let lints = status.policy().lint_against(&rep.snapshots());
        let stalled_for = timeline.map(|timeline| timeline.stalled_for(level)).unwrap_or_default();
        Self {
            serves_all_acknowledged: timeline.is_some_and(Timeline::serves_all_acknowledged),
            system: timeline.map(|timeline| timeline.wal.origin.system.clone()),
            is_upstream_gone: relay.upstream.lock().is_gone,
            timeline: timeline.map_or(0, |timeline| timeline.wal.origin.timeline),
            oldest_wal: timeline.map(|timeline| timeline.wal.oldest()).unwrap_or_default(),
            why_not_ready: why_not_ready(link.is_ok(), status.quorum(level), stalled_for),
            upstream_problem: link.err(),
            why_waiting,
            reported,
            no_vote,
            refused: relay.refused.all(),
            slots: timeline.map(|timeline| timeline.slots.list()).unwrap_or_default(),
            warnings: lints
                .iter()
                .map(ToString::to_string)
                .chain(why_unprotected.clone())
                .collect(),
            why_unprotected,
            status,
        }
    }

    pub fn json(&self) -> serde_json::Result<Vec<u8>> {
        let mut json = serde_json::to_value(self)?;
        if !self.serves_all_acknowledged {
            json["wal_end"].take();
        }
        serde_json::to_vec(&json)
    }
}

fn why_not_ready(is_streaming: bool, quorum: Quorum, stalled_for: Duration) -> Option<String> {
    if !is_streaming {
        Some("the relay is not streaming from the upstream".into())
    } else if quorum == Quorum::Unmet {
        Some("there is no quorum".into())
    } else {
        let seconds = stalled_for.as_secs();
        (stalled_for > LONGEST_STALL).then(|| format!("nothing has been confirmed for {seconds} s"))
    }
}

/// The commits wait on the primary, where we cannot count them. So that the status does not say
/// that nothing waits, each level has one wait here for as long as it has unconfirmed WAL.
fn stand_in_for_commits(timeline: &Timeline) {
    for (wait, level) in timeline.waits.lock().iter_mut().zip(Level::ALL) {
        if wait.as_mut().is_none_or(|wait| wait.poll_with(Waker::noop()).is_ready()) {
            *wait = Some(timeline.rep.wait(timeline.rep.wal_end(), level));
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut status = self.status.to_string();
        if !self.serves_all_acknowledged {
            let end = format!("WAL ends at {}\n", self.status.wal_end());
            status = status.replacen(
                &end,
                "the end of WAL is not known until the upstream is back\n",
                1,
            );
        }
        f.write_str(&status)?;
        if let Some(why) = &self.why_not_ready {
            write!(f, "\ncommits cannot proceed: {why}")?;
        }
        if let Some(problem) = &self.upstream_problem {
            write!(f, "\nnot streaming from the upstream: {problem}")?;
        }
        self.why_waiting.fmt(f)?;
        for (Reported { name, positions, .. }, row) in
            self.reported.iter().zip(self.status.standbys())
        {
            if *positions != row.snapshot().positions() {
                let [write, flush, apply] = Level::ALL.map(|level| positions.get(level));
                write!(
                    f,
                    "\n{name:?} reported write {write}, flush {flush}, apply {apply}, of which the \
                     table has what counts"
                )?;
            }
        }
        for NoVote { name, why, .. } in &self.no_vote {
            write!(f, "\n{name:?} has no vote: {why}")?;
        }
        for (name, why) in &self.refused {
            write!(f, "\n{name:?} is refused until it is readmitted: {why}")?;
        }
        for slot in &self.slots {
            let state = if slot.is_lost() { "is lost, and needed" } else { "keeps" };
            write!(f, "\nslot {} {state} WAL from {}", slot.name(), slot.restart())?;
            let xmins = [slot.feedback().xmin(), slot.feedback().catalog_xmin()];
            if let Some(xmin) = xmins.into_iter().flatten().min().filter(|_| !slot.is_lost()) {
                write!(f, ", and holds back vacuum to transaction {xmin}")?;
            }
        }
        self.warnings.fmt(f)
    }
}
