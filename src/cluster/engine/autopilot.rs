//! A request to run by itself: says when to follow again, and when to try to take over.

use std::time::{Duration, Instant};

use super::action::Request;
use super::journal;
use super::local::Local;
use super::outside::{Deadline, Outside};
use super::rehearsal::Rehearsal;
use crate::cluster::error::Error;
use crate::cluster::failover::Term;

#[derive(Debug)]
pub(super) struct Autopilot {
    pub(super) request: Request,
    pub(super) rehearsal: Rehearsal,
    follows: Backoff,
    failovers: Backoff,
    /// The latest known term, and when we learnt of it. The node that raised the term gets time to take
    /// office.
    term: Option<(Term, Instant)>,
}

/// Retries of one kind, and why the last has failed.
#[derive(Debug, Default)]
struct Backoff {
    next: Option<(Duration, Deadline)>,
    failure: Option<String>,
}

impl Autopilot {
    pub(super) fn new(request: Request) -> Self {
        let (rehearsal, follows, failovers) = Default::default();
        Self { request, rehearsal, follows, failovers, term: None }
    }

    pub(super) fn should_follow(&mut self, outside: &mut Outside, local: &Local) -> bool {
        local.fenced_by.as_ref().is_some_and(|it| !it.has_been_dialled)
            || self.follows.is_due(outside)
    }

    /// For a node that neither leads nor is taking over.
    pub(super) fn should_take_over(&mut self, outside: &mut Outside, local: &Local) -> bool {
        self.term.take_if(|(term, _)| *term < local.known_term());
        let (_, since) = *self.term.get_or_insert((local.known_term(), outside.now));
        let lost_at = local.contact.healthy_at.map_or(since, |at| at.max(since));
        outside.has_passed(lost_at.checked_add(outside.config.silence()))
            && self.failovers.is_due(outside)
            && local.check_may_lead(outside).is_ok()
    }

    /// The node leads, or streams from a healthy primary.
    pub(super) fn is_well(&mut self) {
        (self.follows, self.failovers) = Default::default();
    }

    pub(super) fn could_not_follow(&mut self, outside: &Outside, local: &Local, why: &Error) {
        self.follows.fail(outside, local, why, outside.config.silence() / 4);
    }

    pub(super) fn could_not_take_over(&mut self, outside: &Outside, local: &Local, why: &Error) {
        self.failovers.fail(outside, local, why, outside.config.silence() / 2);
    }

    pub(super) fn trouble(&self) -> Option<String> {
        let failures = [("follow", &self.follows), ("take over", &self.failovers)];
        let failures = failures.into_iter().filter_map(|(what, backoff)| {
            Some(format!("this node cannot {what}: {}", backoff.failure.as_ref()?))
        });
        failures.reduce(|first, second| format!("{first}; {second}"))
    }
}

impl Backoff {
    fn is_due(&self, outside: &mut Outside) -> bool {
        self.next.is_none_or(|(_, due)| outside.has_passed(due))
    }

    /// The pause doubles with each failure, up to `longest`.
    fn fail(&mut self, outside: &Outside, local: &Local, why: &Error, longest: Duration) {
        let pause = self.next.map_or(longest / 16, |(last, _)| last.saturating_mul(2).min(longest));
        self.next = Some((pause, outside.after(pause)));
        let why = Some(why.to_string());
        if std::mem::replace(&mut self.failure, why) != self.failure {
            journal::warn(
                local,
                "this node has no primary",
                self.failure.as_deref().unwrap_or_default(),
            );
        }
    }
}
