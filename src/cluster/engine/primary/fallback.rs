//! Which of the user's policies should be in force.

use crate::cluster::failover::Ladder;
use crate::policy::Policy;

/// The first policy of the ladder that can be met, unless that is the one `in_force`.
///
/// Going down, the standbys that are `voting` count. Going back up, only those that are `steady` do. If
/// no policy can be met, the one in force stays.
pub(super) fn shift<'a>(
    ladder: &'a Ladder,
    in_force: &Policy,
    voting: &[String],
    steady: &[String],
) -> Option<&'a Policy> {
    let better = ladder.rungs().iter().take_while(|&policy| policy != in_force);
    let mut rest = ladder.rungs().iter().skip(better.clone().count());
    (better.into_iter().find(|policy| policy.could_commit_with(steady)))
        .or_else(|| rest.find(|policy| policy.could_commit_with(voting)))
        .filter(|&policy| policy != in_force)
}

#[cfg(test)]
mod tests;
