//! Gives read barriers their position: the primary's own, and those of its standbys.
//!
//! A *round* takes all the barriers that have been asked for, and then probes the standbys. One round is
//! under way at a time, so barriers that come meanwhile share the next.
//!
//! Its position covers every commit that was acknowledged before it began:
//!
//! - Those of this term are confirmed here, and those of earlier terms end before this term's start,
//!   which the position has reached (rule 16).
//! - A later term can have acknowledged nothing. Its failover would have fenced at least one member of
//!   every set of standbys that satisfies our policy, and a fenced standby does not echo (rule 17). Or else
//!   it would have fenced this node (rule 18).

use super::standby::Standby;
use crate::cluster::engine::local::Local;
use crate::cluster::engine::outside::Outside;
use crate::cluster::leader::Leader;
use crate::lsn::Lsn;

#[derive(Debug, Default)]
pub(super) struct Rounds(Option<Round>);

#[derive(Clone, Copy, Debug)]
struct Round {
    position: Lsn,
    /// The last of this node's own barriers that it is for.
    own: Option<u64>,
}

impl Rounds {
    /// All that has been acknowledged must have been [noted](Local::note_confirmed).
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        leader: &Leader,
        standbys: &mut [Standby],
    ) {
        while let Some(round) = self.0.or_else(|| begin(local, standbys)) {
            self.0 = Some(round);
            let echoed = standbys.iter_mut().filter_map(|it| it.poll_round(outside).then_some(it));
            let echoed = Vec::from_iter(echoed.map(|standby| standby.name.clone()));
            if !leader.rep().policy().could_commit_with(&echoed)
                || local.check_promise(leader.term()).is_err()
            {
                return;
            }
            round.own.into_iter().for_each(|number| local.barriers.answer(number, round.position));
            standbys.iter_mut().for_each(|standby| standby.end_round(outside, round.position));
            self.0 = None;
        }
    }
}

fn begin(local: &Local, standbys: &mut [Standby]) -> Option<Round> {
    let own = local.barriers.unanswered();
    let is_wanted = own.is_some() || standbys.iter().any(Standby::wants_round);
    (is_wanted && local.confirmed >= local.state().history.start()).then(|| {
        standbys.iter_mut().for_each(Standby::join_round);
        Round { position: local.confirmed, own }
    })
}

#[cfg(test)]
mod tests;
