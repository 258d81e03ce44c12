//! `syncrepctl status`.

mod audit;
mod metrics;
mod redundancy;

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use syncrep::{Explanation, Level, Quorum};
use syncrep_postgres::report::{Warnings, WhyWaiting};
use tabwriter::TabWriter;
use tokio::time::Instant;

use self::audit::Audit;
use crate::primary::{DecidedBy, Primary};
use crate::{GOOD, Outcome, UNSAFE, arguments, printable, session};

#[derive(clap::Args)]
pub struct Options {
    /// The primary, as a connection string. Its role needs pg_monitor.
    conninfo: String,
    /// Check that this stricter policy's standbys have every acknowledged commit.
    #[arg(long)]
    policy: Option<String>,
    /// A file with such a policy.
    #[arg(long, value_name = "FILE", conflicts_with = "policy")]
    policy_file: Option<PathBuf>,
    /// The primary's own name. Without it, one name in the policy that has never streamed is taken for that.
    #[arg(long, value_name = "NAME", value_parser = arguments::name)]
    primary: Option<String>,
    /// Print JSON.
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,
    /// Print metrics in Prometheus's text format.
    #[arg(long)]
    prometheus: bool,
}

pub async fn run(options: Options, deadline: Instant) -> Result<Outcome> {
    let from_file = options.policy_file.as_deref().map(arguments::policy_file);
    let audited = options.policy.as_deref().map(arguments::policy).or(from_file).transpose()?;
    let own_name = options.primary.as_deref();
    let mut connection = session::connect(&arguments::conninfo(&options.conninfo)?).await?;
    let primary = Primary::ask(&mut connection).await?;
    let report = match audited {
        Some(policy) => {
            let (primary, audit) = Audit::run(&mut connection, primary, policy, deadline).await?;
            Report::new(primary, own_name, Some(audit))
        }
        None => Report::new(primary, own_name, None),
    };
    let code = if report.is_good() { GOOD } else { UNSAFE };
    let text = match options {
        Options { json: true, .. } => serde_json::to_string(&report)?,
        Options { prometheus: true, .. } => metrics::render(report)?,
        _ => report.to_string(),
    };
    Ok(Outcome::report(text, code))
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    primary: Primary,
    quorum: BTreeMap<String, Quorum>,
    /// The names that the policy lists and no connection has.
    absent: Vec<String>,
    /// The standbys whose loss would stop commits, though it would not if all the others were there.
    without_spare: Vec<String>,
    why_waiting: WhyWaiting,
    audit: Option<Audit>,
    warnings: Warnings,
}

impl Report {
    fn new(primary: Primary, own_name: Option<&str>, audit: Option<Audit>) -> Self {
        let (policy, voters) = (&primary.policy, primary.voters());
        let quorum = |level| match policy.explain_quorum(&voters, level) {
            Explanation::Met => Quorum::Met,
            _ if primary.waits_for_nobody() => Quorum::NotRequired,
            _ => Quorum::Unmet,
        };
        let is_connected = |name: &str| voters.iter().any(|(it, _)| it.eq_ignore_ascii_case(name));
        let is_confirmed =
            |level| primary.confirmed.is_some_and(|it| it.get(level) >= primary.wal_end);
        let why_waiting =
            WhyWaiting::new(|level| match policy.explain(&voters, primary.wal_end, level) {
                // The warnings speak of an empty policy.
                Explanation::NotRequired => Explanation::Met,
                _ if is_confirmed(level) && quorum(level) == Quorum::Met => Explanation::Met,
                why => why,
            });
        let mut warnings = primary.warnings(policy);
        warnings.0.extend(audit.iter().flat_map(|audit| audit.warnings(&primary)));
        Self {
            quorum: Level::ALL.into_iter().map(|it| (it.to_string(), quorum(it))).collect(),
            absent: policy.names().filter(|name| !is_connected(name)).map(String::from).collect(),
            without_spare: redundancy::without_spare(&primary, own_name),
            why_waiting,
            audit,
            warnings,
            primary,
        }
    }

    fn has_quorum(&self, level: Level) -> bool {
        self.quorum[&level.to_string()] != Quorum::Unmet
    }

    fn is_good(&self) -> bool {
        self.has_quorum(self.primary.level().unwrap_or(Level::Flush))
            && !self.primary.is_bypassed()
            && self.audit.as_ref().is_none_or(|audit| audit.holds)
    }

    fn table(&self) -> std::io::Result<String> {
        let mut table = TabWriter::new(Vec::new());
        write!(table, "name\tkind\tstate\twrite\tflush\tapply\tpriority\tsync_state")?;
        for it in &self.primary.standbys {
            let (name, [write, flush, apply]) =
                (printable(&it.name), Level::ALL.map(|l| it.positions.get(l)));
            write!(table, "\n{name}\t{}\t{}\t{write}\t{flush}\t{apply}", it.kind, it.state)?;
            write!(table, "\t{}\t{}", it.priority, it.sync_state)?;
        }
        if let Some(confirmed) = self.primary.confirmed {
            let [write, flush, apply] = Level::ALL.map(|level| confirmed.get(level));
            write!(table, "\n(confirmed)\t\t\t{write}\t{flush}\t{apply}")?;
        }
        let bytes = table.into_inner().map_err(|_| std::io::ErrorKind::Other)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Primary { policy, decided_by, established, wal_end, waiting, .. } = &self.primary;
        let policy = if policy.is_empty() { "(empty)".into() } else { printable(policy) };
        let whose = match (decided_by, established) {
            (DecidedBy::Postgres, _) => "synchronous_standby_names",
            (DecidedBy::Extension, None) => "pg_syncrep",
            (DecidedBy::Extension, Some(true)) => "pg_syncrep, established",
            (DecidedBy::Extension, Some(false)) => "pg_syncrep, not yet established",
        };
        writeln!(f, "policy {policy}, from {whose}; WAL ends at {wal_end}")?;
        write!(f, "{}\ncommits waiting: {waiting}", self.table().map_err(|_| fmt::Error)?)?;
        let unmet = Level::ALL.into_iter().filter(|&level| !self.has_quorum(level));
        let unmet: Vec<_> = unmet.map(|level| level.to_string()).collect();
        let quoted = |names: &[String]| names.iter().map(|name| format!("{name:?}")).collect();
        let (absent, without_spare) = (quoted(&self.absent), quoted(&self.without_spare));
        for (title, items) in
            [("no quorum", unmet), ("absent", absent), ("no spare left for", without_spare)]
        {
            if !items.is_empty() {
                write!(f, "\n{title}: {}", items.join(", "))?;
            }
        }
        self.why_waiting.fmt(f)?;
        if let Some(audit) = &self.audit {
            write!(f, "\n{audit}")?;
        }
        self.warnings.fmt(f)
    }
}
