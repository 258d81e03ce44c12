//! Judges the poll of an automatic failover. It keeps the cluster available: whatever it decides, the
//! fence that follows keeps every commit.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::canvass::Canvass;
use super::local::Local;
use super::outside::Outside;
use crate::cluster::error::Error;
use crate::cluster::failover::{Report, Reports};

/// A node that lacks more than this goes after all others, since commits wait while it fetches.
const NEAR_BYTES: u64 = 16 << 20;
/// Beyond this many, better nodes no longer lengthen the wait.
const MOST_TURNS: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Verdict {
    /// How long to leave the failover to better nodes.
    pub(super) delay: Duration,
    /// The nodes that did not answer, or whose disks are stalled. The new primary need not wait for them.
    pub(super) absent: BTreeSet<String>,
}

/// Judges the poll that started at `began`. The failover goes on only if no node that answered has a
/// primary, and those nodes are enough to fence and then to commit.
pub(super) fn judge(
    outside: &mut Outside,
    local: &Local,
    canvass: &mut Canvass,
    began: Instant,
) -> Poll<Result<Verdict, Error>> {
    if let Some(report) = canvass.reports().find(|report| report.stance.has_primary) {
        return Poll::Ready(Err(Error::HasPrimary(report.name.clone())));
    }
    // Even once enough have answered, the primary's answer may still be on its way.
    let turn = outside.config.silence() / 4;
    if !canvass.is_over() && !outside.has_passed(began.checked_add(turn)) {
        return Poll::Pending;
    }
    if outside.has_passed(began.checked_add(outside.config.silence())) {
        canvass.give_up(outside, outside.config.silence());
    }

    let mut able = Reports::new(canvass.record().clone(), &local.state().name);
    canvass.reports().filter(|it| !it.stance.is_stalled).for_each(|it| able.add(it.clone()));
    let mut absent = canvass.record().nodes();
    able.iter().for_each(|report| _ = absent.remove(&report.name.to_ascii_lowercase()));
    let others = able.iter().filter(|report| !local.is_named(&report.name));
    let others = Vec::from_iter(others.map(|report| report.name.clone()));
    match able.choose() {
        Ok(choice) if canvass.record().ladder().best_for(&others).is_some() => {
            let better = count_better(outside, local, canvass, &able, &choice.source);
            // The best node may itself spend the first turn waiting for the primary's answer.
            let turns = if better == 0 { 0 } else { 1 + better.min(MOST_TURNS) as u32 };
            let delay = (turn * turns).saturating_sub(outside.now.duration_since(began));
            Poll::Ready(Ok(Verdict { delay, absent }))
        }
        _ if !canvass.is_over() => Poll::Pending,
        Ok(_) => Poll::Ready(Err(Error::NoQuorum)),
        Err(refusal) => Poll::Ready(Err(canvass.refuse(refusal))),
    }
}

/// How many nodes that would take over by themselves should go before this one.
fn count_better(
    outside: &Outside,
    local: &Local,
    canvass: &Canvass,
    able: &Reports,
    best: &Report,
) -> usize {
    let rank = |report: &Report, priority: u64| {
        let lacks = best.log.flushed.get().saturating_sub(report.log.flushed.get());
        let is_near = lacks <= NEAR_BYTES && !report.is_rebuilding;
        (is_near, priority, report.log, Reverse(report.name.to_ascii_lowercase()))
    };
    let ours = rank(&local.report(), outside.config.priority.into());
    let stands = |it: &&Report| it.stance.priority > 0 && canvass.record().lets_lead(&it.name);
    able.iter().filter(stands).filter(|it| rank(it, it.stance.priority) > ours).count()
}

#[cfg(test)]
mod tests;
