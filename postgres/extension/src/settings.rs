//! What the configuration means.

use std::collections::BTreeSet;

use syncrep::{Member, Method, Policy};

/// The standby that `synchronous_standby_names` must name, and that may never connect.
pub const PLACEHOLDER: &str = "pg_syncrep";

/// PostgreSQL cuts an `application_name` to this many bytes.
const LONGEST_NAME: usize = 63;

/// One version of the configuration, as the worker publishes it. Its parts change together, so that
/// no decision can take a new policy with an old list of non-voters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub policy: String,
    pub non_voting: String,
    pub enforcement: Enforcement,
    /// Whether the first two were kept, because the configuration has a bad value for one of them.
    pub are_outdated: bool,
}

impl Settings {
    pub fn notice(&self) -> Option<&'static str> {
        self.are_outdated.then_some(
            "the configuration has a bad syncrep.policy or syncrep.non_voting, so both keep their \
             earlier values",
        )
    }
}

/// Whether PostgreSQL leaves its commits to the policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Enforcement {
    /// The worker has published nothing yet.
    Starting,
    /// `synchronous_standby_names` is empty.
    NotWaiting,
    /// It names standbys that can connect. Releasing commits as well would weaken that rule.
    OwnRule,
    /// It names the placeholder, but some of PostgreSQL's processes have yet to reload it.
    TakingOver,
    Enforced,
}

impl Enforcement {
    pub fn of(synchronous_standby_names: &str, is_server_holding_commits: bool) -> Self {
        let is_placeholder =
            |member| matches!(member, Member::Name(name) if name.eq_ignore_ascii_case(PLACEHOLDER));
        match synchronous_standby_names.parse::<Policy>() {
            Ok(rule) if rule.is_empty() => Self::NotWaiting,
            Ok(rule) if !rule.members().all(is_placeholder) => Self::OwnRule,
            Ok(_) if is_server_holding_commits => Self::Enforced,
            Ok(_) => Self::TakingOver,
            Err(_) => Self::OwnRule,
        }
    }

    pub fn releases_commits(self) -> bool {
        matches!(self, Self::TakingOver | Self::Enforced)
    }

    /// What an operator should know, if commits are not simply waiting for `policy`.
    pub fn problem(self, policy: &Policy) -> Option<&'static str> {
        Some(match self {
            Self::Starting => {
                "no policy is in force, since the background worker of pg_syncrep has not started: \
                 it needs one of max_worker_processes"
            }
            Self::NotWaiting => {
                "commits do not wait for syncrep.policy, since synchronous_standby_names is empty: \
                 set it to 'pg_syncrep'"
            }
            Self::OwnRule => {
                "commits do not wait for syncrep.policy, since synchronous_standby_names names \
                 other standbys: set it to 'pg_syncrep' alone"
            }
            _ if policy.is_empty() => "syncrep.policy is empty, so commits wait until it is set",
            Self::TakingOver => "some processes have not yet reloaded synchronous_standby_names",
            Self::Enforced => return None,
        })
    }
}

pub fn parse_policy(text: &str) -> Result<Policy, String> {
    text.parse().map_err(|error| format!("{error}"))
}

/// The names in `syncrep.non_voting`.
#[derive(Debug, Default)]
pub struct NonVoting(BTreeSet<String>);

impl NonVoting {
    /// Names are written as in a policy, and a plain list of them reads as `FIRST 1`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let list = parse_policy(text)?;
        let not_a_list = || String::from("expected names with commas between them, and no *");
        if list.method().is_some_and(|method| method != Method::First(1)) {
            return Err(not_a_list());
        }
        let mut names = BTreeSet::new();
        for member in list.members() {
            let Member::Name(name) = member else { return Err(not_a_list()) };
            // A name that failed to match would leave that standby its vote.
            if !name.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
                return Err(format!(
                    "PostgreSQL rewrites {name:?}, which is not printable ASCII: give the name that \
                     pg_stat_replication shows"
                ));
            }
            let name = name.to_ascii_lowercase();
            names.extend([name[..name.len().min(LONGEST_NAME)].to_owned(), name]);
        }
        Ok(Self(names))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains(&name.to_ascii_lowercase())
    }
}
