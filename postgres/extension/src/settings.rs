//! What the configuration means.

use syncrep::Policy;
use syncrep_votes::{NameList, is_left_to_module};

pub const POLICY: &str = "syncrep.policy";
pub const NON_VOTING: &str = "syncrep.non_voting";

pub const MOST_REASON_CHARS: usize = 250;

/// What the worker publishes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub configured: Configured,
    pub enforcement: Enforcement,
}

/// Our two settings, from one reading of the configuration. They change together, so that no decision can
/// take a new policy with an old list of non-voters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Configured {
    pub policy: String,
    pub non_voting: String,
    /// Whether `synchronous_standby_names` was set then. A reload that empties it and has a bad policy must not
    /// leave commits with no rule at all.
    pub had_standby_names: bool,
    /// Why the last reload has left them as they were, or else empty.
    pub held_back: String,
}

impl Configured {
    /// Takes names and values, of which the last counts.
    pub fn from_lines(
        lines: impl Iterator<Item = (String, Vec<u8>)>,
        had_standby_names: bool,
    ) -> Result<Self, String> {
        let mut values = [Vec::new(), Vec::new()];
        for (name, value) in lines {
            match &*name.to_ascii_lowercase() {
                POLICY => values[0] = value,
                NON_VOTING => values[1] = value,
                other if other.starts_with("syncrep.") || other.starts_with("pg_syncrep.") => {
                    return Err(format!("{name:?} is neither {POLICY} nor {NON_VOTING}"));
                }
                _ => {}
            }
        }
        let checked = |name, value: &[u8]| {
            check(name, value).map_err(|why| format!("invalid value for parameter {name:?}: {why}"))
        };
        let (policy, non_voting) = (checked(POLICY, &values[0])?, checked(NON_VOTING, &values[1])?);
        Ok(Self { policy, non_voting, had_standby_names, held_back: String::new() })
    }

    pub fn held_back(self, why: &str) -> Self {
        Self { held_back: why.chars().take(MOST_REASON_CHARS).collect(), ..self }
    }

    pub fn notice(&self) -> Option<String> {
        let why = Some(&self.held_back).filter(|why| !why.is_empty())?;
        Some(format!(
            "{POLICY} and {NON_VOTING} keep their earlier values, since the configuration was refused: {why}"
        ))
    }

    /// All but those of the policy.
    pub fn lints(&self) -> Vec<String> {
        let list = parse_policy(&self.non_voting).unwrap_or_default();
        let lints = list.lint().into_iter().map(|lint| format!("{NON_VOTING}: {lint}"));
        lints.chain(self.notice()).collect()
    }
}

/// Gives the value of the setting called `name` as text, if it is good.
pub fn check(name: &str, value: &[u8]) -> Result<String, String> {
    let text = str::from_utf8(value).map_err(|_| "it is not UTF-8 text")?;
    if name == POLICY {
        parse_policy(text).map(drop)
    } else {
        NameList::from_setting(text).map(drop)
    }?;
    Ok(text.into())
}

/// Whether PostgreSQL leaves its commits to the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforcement {
    /// The worker has published nothing yet.
    Starting,
    /// There is no policy, and `synchronous_standby_names` is empty.
    Off,
    /// `max_wal_senders` is 0, under which PostgreSQL makes no commit wait.
    NoSenders,
    /// `synchronous_standby_names` names standbys. Releasing commits as well would weaken that rule.
    OwnRule,
    /// It no longer does, but some of PostgreSQL's processes have yet to reload it.
    TakingOver,
    /// The server's `synchronous_commit` is `local` or `off`, so only a session that raises it waits.
    NotAskedFor,
    Enforced,
}

impl Enforcement {
    /// In the order of their numbers.
    pub const ALL: [Self; 7] = [
        Self::Starting,
        Self::Off,
        Self::NoSenders,
        Self::OwnRule,
        Self::TakingOver,
        Self::NotAskedFor,
        Self::Enforced,
    ];

    pub fn of(synchronous_standby_names: &str, must_wait: bool) -> Self {
        match synchronous_standby_names.parse::<Policy>() {
            Ok(rule) if rule.is_empty() && !must_wait => Self::Off,
            Ok(rule) if is_left_to_module(&rule) => Self::Enforced,
            _ => Self::OwnRule,
        }
    }

    pub fn releases_commits(self) -> bool {
        matches!(self, Self::TakingOver | Self::NotAskedFor | Self::Enforced)
    }

    /// Whether readers and logical consumers do.
    pub fn awaits_policy(self) -> bool {
        self == Self::Starting || self.releases_commits()
    }

    /// What an operator should know, if commits are not simply waiting for `policy`.
    pub fn problem(self, policy: &Policy) -> Option<&'static str> {
        Some(match self {
            Self::Starting => {
                "commits wait, since the background worker of pg_syncrep has not started: it needs \
                 one of max_worker_processes"
            }
            Self::Off => "commits wait for no standby, since syncrep.policy is empty",
            Self::NoSenders => "commits do not wait for syncrep.policy, since max_wal_senders is 0",
            Self::OwnRule => {
                "commits do not wait for syncrep.policy, since synchronous_standby_names names \
                 other standbys: empty that"
            }
            Self::NotAskedFor => {
                "commits do not wait for syncrep.policy, since the server's synchronous_commit is \
                 local or off"
            }
            _ if policy.is_empty() => {
                "syncrep.policy is empty, so commits wait until it is set, or \
                 synchronous_standby_names is emptied"
            }
            Self::TakingOver => "some processes have not yet reloaded synchronous_standby_names",
            Self::Enforced => return None,
        })
    }
}

pub fn parse_policy(text: &str) -> Result<Policy, String> {
    text.parse().map_err(|error| format!("{error}"))
}
