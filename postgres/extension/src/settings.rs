//! What the configuration means.

use std::collections::BTreeSet;

use syncrep::{Member, Method, Policy};

/// The standby that `synchronous_standby_names` must name, and that may never connect.
pub const PLACEHOLDER: &str = "pg_syncrep";

/// One version of the configuration, as the worker publishes it. Its parts change together, so that
/// no decision can take a new policy with an old list of non-voters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub policy: String,
    pub non_voting: String,
    pub enforcement: Enforcement,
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
    pub fn of(synchronous_standby_names: &str, has_server_reloaded: bool) -> Self {
        let is_placeholder =
            |member| matches!(member, Member::Name(name) if name.eq_ignore_ascii_case(PLACEHOLDER));
        match synchronous_standby_names.parse::<Policy>() {
            Ok(rule) if rule.is_empty() => Self::NotWaiting,
            Ok(rule) if !rule.members().all(is_placeholder) => Self::OwnRule,
            Ok(_) if has_server_reloaded => Self::Enforced,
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
        let names = list.members().map(|member| match member {
            Member::Name(name) => Some(name.to_ascii_lowercase()),
            _ => None,
        });
        let is_plain = list.method().is_none_or(|method| method == Method::First(1));
        let names = names.collect::<Option<_>>().filter(|_| is_plain);
        names.map(Self).ok_or_else(|| "expected names with commas between them, and no *".into())
    }

    pub fn contains(&self, name: &str) -> bool {
        self.0.contains(&name.to_ascii_lowercase())
    }
}
