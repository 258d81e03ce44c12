//! How many more nodes a cluster can lose, whichever they are.

use std::sync::Arc;

use crate::cluster::failover::ClusterRecord;
use crate::cluster::protocol::Readiness;

/// Each set of lost nodes costs about one step for each name in the record. This is enough for every set
/// of ten nodes.
const MOST_STEPS: usize = 10 * 1024;

/// A standby that has caught up and answers.
pub(super) type Member = (String, Readiness);

/// Caches the last answer, since the search is exponential and its inputs seldom change.
#[derive(Debug, Default)]
pub(super) struct Margin(Option<(Arc<ClusterRecord>, Vec<Member>, u64)>);

impl Margin {
    pub(super) fn of(&mut self, record: &Arc<ClusterRecord>, standbys: Vec<Member>) -> u64 {
        self.0.take_if(|(known, members, _)| !Arc::ptr_eq(known, record) || *members != standbys);
        let search = || {
            let losses = survivable_losses(record, &standbys);
            (Arc::clone(record), standbys, losses)
        };
        self.0.get_or_insert_with(search).2
    }
}

fn survivable_losses(record: &ClusterRecord, standbys: &[Member]) -> u64 {
    let (ladder, names) = (record.ladder(), record.nodes());
    let standbys = Vec::from_iter(standbys.iter().filter(|(name, _)| names.contains(name)));
    // The primary has the index after the last standby's.
    let survives = |lost: &[usize]| {
        let is_failover = lost.contains(&standbys.len());
        let is_left = |(index, (_, readiness)): &(usize, &&Member)| {
            !lost.contains(index) && (readiness.reaches_peers || !is_failover)
        };
        let left = || (0..).zip(&standbys).filter(is_left);
        let names_but = |other: Option<usize>| {
            Vec::from_iter(left().filter(|it| Some(it.0) != other).map(|(_, it)| it.0.clone()))
        };
        let could_lead = |(index, (name, readiness)): (usize, &&Member)| {
            readiness.may_lead
                && record.lets_lead(name)
                && ladder.best_for(&names_but(Some(index))).is_some()
        };
        if is_failover {
            record.could_fail_over_with(&names_but(None)) && left().any(could_lead)
        } else {
            ladder.best_for(&names_but(None)).is_some()
        }
    };

    let (nodes, mut tries) = (standbys.len() + 1, MOST_STEPS / names.len().max(1));
    let mut sets = vec![Vec::new()];
    for losses in 0.. {
        // Each set has its indices in rising order, so it is made only once.
        let with_one_more = |set: &Vec<usize>| {
            let (set, first) = (set.clone(), set.last().map_or(0, |last| last + 1));
            (first..nodes).map(move |node| [&set[..], &[node]].concat())
        };
        sets = sets.iter().flat_map(with_one_more).take(tries + 1).collect();
        if sets.len() > tries || !sets.iter().all(|lost| survives(lost)) {
            return losses;
        }
        tries -= sets.len();
    }
    unreachable!("no cluster survives the loss of every node")
}

#[cfg(test)]
mod tests;
