//! Reads the cluster record now and then, and whenever a peer speaks of a later term.
//!
//! That is how a primary that no fence has reached learns that it is deposed, and how its standbys
//! find the next one. It is also what keeps a term that the record never had from spreading.

use std::task::Poll;
use std::time::{Duration, Instant};

use super::local::Local;
use super::outside::{Deadline, Outside};
use super::record::{Load, warn};
use crate::cluster::failover::{RecordError, Term};

/// How soon the node must notice a failover.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Alertness {
    /// It neither leads nor follows.
    Idle,
    Usual,
    /// It has yet to reach its primary, or a failover is under way.
    High,
}

#[derive(Debug, Default)]
pub(super) struct Watch {
    /// A load that hangs does not put off the next.
    loads: Vec<Load>,
    last_load: Option<Instant>,
    /// While it is highly alert, the time between loads. It doubles with each.
    pause: Option<Duration>,
    inquiry: Option<(Term, Load, Deadline)>,
}

impl Watch {
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        alertness: Alertness,
    ) {
        let (usual, shortest) = (outside.config.timeout / 2, outside.config.moment() / 5);
        self.pause = self.pause.or(Some(shortest)).filter(|_| alertness == Alertness::High);
        if alertness == Alertness::Idle {
            self.last_load = None;
        } else {
            let last = *self.last_load.get_or_insert(outside.now);
            let pause = self.pause.map_or(usual, |pause| pause.min(usual)).max(shortest);
            if outside.has_passed(last.checked_add(pause)) {
                self.loads.push(Load::begin(outside, local));
                (self.last_load, self.pause) = (Some(outside.now), Some(pause.saturating_mul(2)));
            }
        }
        self.loads.retain(|load| {
            let Poll::Ready(outcome) = load.poll(outside, local) else { return true };
            outcome.unwrap_or_else(|error| warn(local, &error));
            outside.must_repeat = true;
            false
        });
        self.inquire(outside, local);
    }

    fn inquire(&mut self, outside: &mut Outside, local: &mut Local) {
        let Some(rumour) = local.rumour else { return };
        if let Some((_, earlier, _)) = self.inquiry.take_if(|(term, ..)| *term < rumour) {
            self.loads.push(earlier);
        }
        let (_, load, deadline) = self.inquiry.get_or_insert_with(|| {
            (rumour, Load::begin(outside, local), outside.after(outside.config.moment()))
        });
        let has_answered = match load.poll(outside, local) {
            Poll::Ready(outcome) => !matches!(outcome, Err(RecordError::Store(_))),
            Poll::Pending if outside.has_passed(*deadline) => {
                self.loads.extend(self.inquiry.take().map(|(_, load, _)| load));
                false
            }
            Poll::Pending => return,
        };
        if rumour <= local.known_term() || (!has_answered && local.is_plausible(rumour)) {
            local.promise(outside, rumour);
        }
        (self.inquiry, local.rumour, outside.must_repeat) = (None, None, true);
    }
}

#[cfg(test)]
mod tests;
