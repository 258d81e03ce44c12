//! Which losses of standbys stop commits, and which prevent a safe promotion.
//!
//! Commits go on if the standbys that are left can confirm one. A promotion is safe if the standbys
//! that are lost could not have: each commit is then on one that is left.

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use syncrep::{Member, Policy};

use crate::printable;
use crate::votes::{Fewest, Goal, Names, Votes, listed};

/// Nobody would read of more, and each takes a pass over the whole policy.
const MOST_ZONES: usize = 64;

pub struct Failures {
    pub can_be_met: bool,
    lines: Vec<String>,
}

impl Failures {
    /// The wildcard stands for the `connected` standbys, if those are known.
    pub fn of(policy: &Policy, connected: Option<&Names>) -> Self {
        let votes = Votes::of(policy, connected.unwrap_or(&Names::new()));
        let is_met_by =
            |votes: &Votes| policy.could_be_satisfied_by(&Vec::from_iter(votes.names()));
        let can_be_met = is_met_by(&votes);
        let has_wildcard = policy.members().any(|member| member == Member::Wildcard);
        let lines = match &votes {
            Votes::Group { needs, .. } if has_wildcard && (connected.is_none() || !can_be_met) => {
                let commits = format!("commits need {} to be left", standbys(*needs));
                let lines = vec![commits, format!("a safe promotion {}", survives_any(*needs))];
                return Self { can_be_met: true, lines };
            }
            _ if !can_be_met => vec!["it can never be met, so every commit would wait".into()],
            _ => {
                // A name that is not connected, such as the primary's own, is lost already.
                let present = connected.map(|names| Votes::of(policy, names).without_others(names));
                let present = present.filter(is_met_by);
                [
                    describe(policy, present.as_ref().unwrap_or(&votes), Goal::Block),
                    describe(policy, &votes, Goal::Confirm),
                ]
                .concat()
            }
        };
        Self { can_be_met, lines }
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines.join("\n"))
    }
}

/// A loss does harm if the lost standbys reach `goal`.
fn describe(policy: &Policy, votes: &Votes, goal: Goal) -> Vec<String> {
    let does_harm = |lost: &Names| match goal {
        Goal::Block => !policy.could_be_satisfied_by(&votes.names().difference(lost).collect_vec()),
        Goal::Confirm => policy.could_be_satisfied_by(&Vec::from_iter(lost)),
    };
    let zones = zones(votes);
    let (least, example) = match votes.fewest(goal) {
        Fewest::These(names) => (names.len(), Some(names)),
        Fewest::AtLeast(least) => (least, None),
        Fewest::Impossible => (1, None),
    };

    let (mut harmful, mut survived) = (Vec::new(), Vec::new());
    for (names, zone) in zones.iter().take(MOST_ZONES) {
        if does_harm(names) { harmful.push(zone.clone()) } else { survived.push(zone.clone()) }
    }
    let example = example.filter(|names| !zones.keys().take(MOST_ZONES).contains(names));
    harmful.extend(example.map(|names| format!("{} such as {}", standbys(least), listed(&names))));

    let (subject, harm) = match goal {
        Goal::Block => ("committing", "commits stop with the loss of"),
        Goal::Confirm => ("a safe promotion", "no promotion is safe after the loss of"),
    };
    let survives = match (least > 1, survived.join(", or of ")) {
        (_, zones) if zones.is_empty() => survives_any(least),
        (true, zones) => format!("{}, or of {zones}", survives_any(least)),
        (false, zones) => format!("survives the loss of {zones}"),
    };
    let harmful = (!harmful.is_empty()).then(|| format!("  {harm} {}", harmful.join(", or of ")));
    std::iter::once(format!("{subject} {survives}")).chain(harmful).collect()
}

/// `least` is the fewest losses that can do harm.
fn survives_any(least: usize) -> String {
    match least {
        0 | 1 => "may not survive the loss of even 1 standby".into(),
        _ => format!("survives the loss of any {}", standbys(least - 1)),
    }
}

fn standbys(count: usize) -> String {
    format!("{count} standby{}", if count == 1 { "" } else { "s" })
}

/// The sets that may fail together, and what to call each. They are the policy's inner groups, and
/// the names that differ only in a final number: `a1` and `a2` are zone a.
fn zones(votes: &Votes) -> BTreeMap<Names, String> {
    let all = votes.names();
    let numbered = all.iter().filter_map(|name| {
        let stem = name.strip_suffix(|c: char| c.is_ascii_digit())?;
        let stem = stem.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches(['-', '_']);
        (!stem.is_empty()).then(|| (stem, name.clone()))
    });
    let by_name = numbered.into_group_map().into_iter();
    let by_name =
        by_name.map(|(stem, names)| (Names::from_iter(names), format!("zone {}", printable(stem))));
    let groups = votes.inner_groups().into_iter().map(|names| {
        let label = format!("the group ({})", listed(&names));
        (names, label)
    });
    // The later label of a set wins, and losing every standby needs no mention.
    groups.chain(by_name).filter(|(names, _)| *names != all).collect()
}
