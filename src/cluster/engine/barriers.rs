//! This node's read barriers, from when the host asks for one until the log or the state machine has
//! reached its position.
//!
//! They are numbered in the order of asking. Whichever part can reach a primary asks for the latest
//! number, and the answer serves all up to that. If it fails, the next such part asks again. So a
//! barrier outlasts a failover.

use std::collections::VecDeque;
use std::time::Instant;

use super::action::Request;
use super::outside::Outside;
use crate::cluster::error::Error;
use crate::lsn::Lsn;

#[derive(Debug, Default)]
pub(super) struct Barriers(VecDeque<Barrier>);

#[derive(Debug)]
struct Barrier {
    request: Request,
    since: Instant,
    position: Option<Lsn>,
}

impl Barriers {
    pub(super) fn push(&mut self, request: Request, now: Instant) {
        self.0.push_back(Barrier { request, since: now, position: None });
    }

    pub(super) fn cancel(&mut self, request: Request) {
        self.0.retain(|barrier| barrier.request != request);
    }

    /// The number of the latest, if that still needs a position.
    pub(super) fn unanswered(&self) -> Option<u64> {
        self.0.back().filter(|last| last.position.is_none()).map(|last| last.request.0)
    }

    /// `position` must have been found after the barrier of this `number` was asked for.
    pub(super) fn answer(&mut self, number: u64, position: Lsn) {
        let unanswered = self.0.iter_mut().rev().take_while(|it| it.position.is_none());
        unanswered.filter(|it| it.request.0 <= number).for_each(|it| it.position = Some(position));
    }

    /// Finishes those whose position the node has `reached`, and those that have timed out.
    pub(super) fn advance(&mut self, outside: &mut Outside, reached: Option<Lsn>) {
        while let Some(&Barrier { request, since, position }) = self.0.front() {
            match position {
                Some(position) if reached >= Some(position) => outside.pass(request, position),
                _ if outside.check_timeout(since).is_ok() => return,
                Some(_) => outside.finish(request, Err(Error::ReadTimedOut(BEHIND))),
                None => outside.finish(request, Err(Error::ReadTimedOut(UNANSWERED))),
            }
            self.0.pop_front();
        }
    }
}

const BEHIND: &str = "this node has not caught up with the primary";
const UNANSWERED: &str = "no primary with a quorum has answered";
