//! Searches for the fewest standbys that could confirm a commit by themselves, or block one.
//!
//! `FIRST n` counts as `ANY n` here, since any n of its members are the first when the rest are
//! away.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use syncrep::{Member, Method, Policy};

/// A search stops once it has visited about this many members of groups.
const SEARCH_BUDGET: usize = 1 << 19;

/// Names in ASCII lower case, as a policy matches them.
pub type Names = BTreeSet<String>;

pub enum Votes {
    Standby(String),
    Group { needs: usize, members: Vec<Votes> },
}

#[derive(Clone, Copy)]
pub enum Goal {
    /// The standbys confirm a commit without the others.
    Confirm,
    /// The others cannot confirm a commit without them.
    Block,
}

/// The outcome of a search for the fewest standbys that reach a [`Goal`].
#[derive(Debug, PartialEq, Eq)]
pub enum Fewest {
    These(Names),
    /// The search was cut short, having ruled out any fewer.
    AtLeast(usize),
    Impossible,
}

impl Votes {
    /// The wildcard stands for the `connected` names.
    pub fn of(policy: &Policy, connected: &Names) -> Self {
        let (mut names, mut members) = (Names::new(), Vec::new());
        for member in policy.members() {
            match member {
                Member::Name(name) => _ = names.insert(name.to_ascii_lowercase()),
                Member::Group(inner) => members.push(Self::of(&inner, connected)),
                _ => names.extend(connected.iter().cloned()),
            }
        }
        members.extend(names.into_iter().map(Self::Standby));
        let needs = match policy.method() {
            Some(Method::Any(count) | Method::First(count)) => count,
            _ => policy.members().len(),
        };
        Self::Group { needs, members }
    }

    /// The same, with no vote for any but these names.
    pub fn without_others(self, names: &Names) -> Self {
        let Self::Group { needs, members } = self else { return self };
        let is_kept =
            |member: &Self| !matches!(member, Self::Standby(name) if !names.contains(name));
        let members = members.into_iter().filter(is_kept).map(|it| it.without_others(names));
        Self::Group { needs, members: members.collect() }
    }

    /// Each name, once for every group that has it.
    fn mentions(&self) -> Vec<&str> {
        match self {
            Self::Standby(name) => vec![name],
            Self::Group { members, .. } => members.iter().flat_map(Self::mentions).collect(),
        }
    }

    pub fn names(&self) -> Names {
        self.mentions().into_iter().map(String::from).collect()
    }

    /// The names of each group inside this one, at any depth.
    pub fn inner_groups(&self) -> Vec<Names> {
        let Self::Group { members, .. } = self else { return Vec::new() };
        let groups = members.iter().filter(|member| matches!(member, Self::Group { .. }));
        groups.flat_map(|group| [vec![group.names()], group.inner_groups()].concat()).collect()
    }

    /// A group's cheapest members are easy to pick, unless a name serves in several groups. So this
    /// tries each set of such names, the smaller sets first, and picks the rest group by group.
    pub fn fewest(&self, goal: Goal) -> Fewest {
        let mentions = self.mentions();
        let shared: BTreeSet<&str> = mentions.iter().copied().duplicates().collect();
        let mut best: Option<Vec<&str>> = None;
        for (tried, chosen) in shared.iter().copied().powerset().enumerate() {
            if best.as_ref().is_some_and(|best| best.len() <= chosen.len()) {
                break;
            } else if tried * mentions.len() > SEARCH_BUDGET {
                return Fewest::AtLeast(chosen.len());
            }
            let is_chosen = shared.iter().map(|&name| (name, chosen.contains(&name))).collect();
            let found = self.cheapest(goal, &is_chosen).map(|others| [others, chosen].concat());
            best = best.into_iter().chain(found).min_by_key(Vec::len);
        }
        best.map_or(Fewest::Impossible, |it| {
            Fewest::These(it.into_iter().map(String::from).collect())
        })
    }

    /// The names that are needed, apart from the shared ones, each of which is chosen already or
    /// not.
    fn cheapest(&self, goal: Goal, is_chosen: &BTreeMap<&str, bool>) -> Option<Vec<&str>> {
        match self {
            Self::Standby(name) => match is_chosen.get(name.as_str()) {
                Some(is_chosen) => is_chosen.then(Vec::new),
                None => Some(vec![name]),
            },
            Self::Group { needs, members } => {
                // To block `ANY 2` of five members takes four of them.
                let count = match goal {
                    Goal::Confirm => *needs,
                    Goal::Block => (members.len() + 1).saturating_sub(*needs),
                };
                let options = members.iter().filter_map(|member| member.cheapest(goal, is_chosen));
                Some(options.sorted_by_key(Vec::len).collect_vec().get(..count)?.concat())
            }
        }
    }
}

/// Some of the `connected` standbys, or of those that it lists, which meet `policy` but not `stricter`, if a short
/// search finds any.
pub fn loophole(policy: &Policy, stricter: &Policy, connected: &Names) -> Option<Names> {
    let names = Votes::of(policy, connected).names();
    let size = names.len() + policy.names().count() + stricter.names().count();
    let mut sets = names.iter().powerset().take(SEARCH_BUDGET / size.max(64));
    let found =
        sets.find(|set| policy.could_be_satisfied_by(set) && !stricter.could_be_satisfied_by(set));
    found.map(|set| set.into_iter().cloned().collect())
}

/// As they would be written in a policy.
pub fn listed(names: &Names) -> String {
    crate::printable(names.iter().map(|name| Policy::quote(name)).join(", "))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

    fn random_group(rng: &mut Rng, depth: u32) -> String {
        let size = rng.usize(1..=4);
        let member = |rng: &mut Rng| match rng.u32(..3) < depth {
            true => random_group(rng, depth - 1),
            false => rng.choice(NAMES).unwrap().to_owned(),
        };
        let members = (0..size).map(|_| member(rng)).join(", ");
        let count = rng.usize(1..=size);
        let methods = [format!("ANY {count}"), format!("FIRST {count}"), "ALL".into()];
        format!("{} ({members})", rng.choice(methods).unwrap())
    }

    #[test]
    fn the_fewest_are_those_that_trying_every_set_on_the_library_finds() {
        let mut rng = Rng::with_seed(18);
        for _ in 0..500 {
            let policy: Policy = random_group(&mut rng, 2).parse().unwrap();
            let confirms = |is_present: &dyn Fn(&str) -> bool| {
                policy.could_be_satisfied_by(
                    &NAMES.into_iter().filter(|name| is_present(name)).collect_vec(),
                )
            };
            for goal in [Goal::Confirm, Goal::Block] {
                let reaches = |set: &[&str]| match goal {
                    Goal::Confirm => confirms(&|name| set.contains(&name)),
                    Goal::Block => !confirms(&|name| !set.contains(&name)),
                };
                let least =
                    NAMES.into_iter().powerset().find(|set| reaches(set)).map(|it| it.len());
                match Votes::of(&policy, &Names::new()).fewest(goal) {
                    Fewest::These(found) => {
                        assert!(
                            reaches(&found.iter().map(String::as_str).collect_vec()),
                            "{policy}"
                        );
                        assert_eq!(Some(found.len()), least, "{policy}");
                    }
                    other => assert_eq!((other, least), (Fewest::Impossible, None), "{policy}"),
                }
            }
        }
    }

    #[test]
    fn a_search_that_is_cut_short_claims_only_what_it_has_ruled_out() {
        let names = (0..200).map(|n| format!("s{n}")).join(", ");
        let policy = format!("ALL (ANY 100 ({names}), ANY 50 ({names}))").parse().unwrap();
        assert_eq!(Votes::of(&policy, &Names::new()).fewest(Goal::Confirm), Fewest::AtLeast(2));
    }
}
