//! One request to follow: finds out who the primary is, and streams from it until the link ends.

use std::task::{Poll, ready};

use super::action::Request;
use super::local::Local;
use super::outside::{Deadline, Outside};
use super::record::Load;
use super::upstream::Upstream;
use super::watch::Alertness;
use crate::cluster::error::Error;
use crate::cluster::failover::RecordError;

#[derive(Debug)]
pub(super) struct Follow {
    pub(super) request: Request,
    phase: Phase,
}

#[derive(Debug)]
enum Phase {
    Waiting,
    /// After the deadline, it goes by what it knew before.
    Asking(Load, Deadline),
    Linked(Box<Upstream>),
}

impl Follow {
    pub(super) fn new(request: Request) -> Self {
        Self { request, phase: Phase::Waiting }
    }

    pub(super) fn alertness(&self, local: &Local) -> Alertness {
        let Phase::Linked(upstream) = &self.phase else { return Alertness::Idle };
        let is_settled = upstream.is_streaming() && local.record_term <= local.promised();
        if is_settled { Alertness::Usual } else { Alertness::High }
    }

    /// The primary from which it streams.
    pub(super) fn primary(&self) -> Option<&str> {
        let Phase::Linked(upstream) = &self.phase else { return None };
        upstream.is_streaming().then(|| upstream.peer())
    }

    /// It waits while the node `is_leading`, or about to.
    pub(super) fn advance(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
        is_leading: bool,
    ) -> Poll<Error> {
        if let Phase::Linked(upstream) = &mut self.phase {
            let outcome = match upstream.advance(outside, local) {
                Poll::Pending if is_leading => upstream.close(outside, Err(Error::Replaced)),
                outcome => ready!(outcome),
            };
            return Poll::Ready(outcome.err().unwrap_or(Error::Unexpected));
        }
        let found = if is_leading { None } else { Some(ready!(self.find_primary(outside, local))) };
        self.abandon(outside);
        self.phase = match found {
            None => Phase::Waiting,
            Some(Ok(primary)) => {
                Phase::Linked(Upstream::dial(outside, local, self.request, &primary, None).into())
            }
            Some(Err(error)) => return Poll::Ready(error),
        };
        Poll::Pending
    }

    fn find_primary(
        &mut self,
        outside: &mut Outside,
        local: &mut Local,
    ) -> Poll<Result<String, Error>> {
        // A fence is fresher news than the store has. The candidate keeps us waiting until it leads.
        if let Some(fenced_by) = local.fenced_by.as_mut().filter(|it| !it.has_been_dialled) {
            fenced_by.has_been_dialled = true;
            if let Ok(primary) = known_primary(local) {
                return Poll::Ready(Ok(primary));
            }
        }
        let Phase::Asking(load, deadline) = &self.phase else {
            self.phase =
                Phase::Asking(Load::begin(outside, local), outside.after(outside.config.moment()));
            return Poll::Pending;
        };
        match load.poll(outside, local) {
            Poll::Ready(Ok(())) => Poll::Ready(known_primary(local)),
            // If we know a later record than the store's, so does our primary, which will write it back.
            Poll::Ready(Err(error @ RecordError::Mismatch { .. }))
                if local.record.as_ref().is_none_or(|known| !known.has_gone_back) =>
            {
                Poll::Ready(Err(error.into()))
            }
            Poll::Ready(Err(error)) => Poll::Ready(known_primary(local).map_err(|_| error.into())),
            Poll::Pending => match known_primary(local) {
                Ok(primary) if outside.has_passed(*deadline) => Poll::Ready(Ok(primary)),
                _ => Poll::Pending,
            },
        }
    }

    pub(super) fn abandon(&self, outside: &mut Outside) {
        match &self.phase {
            Phase::Waiting => {}
            Phase::Asking(load, _) => load.abandon(outside),
            Phase::Linked(upstream) => drop(upstream.close(outside, Ok(()))),
        }
    }
}

/// The node that leads the promised term, or is about to. The primary of an earlier term is of no use, and
/// may be out of reach.
fn known_primary(local: &Local) -> Result<String, Error> {
    let (record, promised) = (local.record.as_ref().map(|known| &known.record), local.promised());
    let primary = match (record, &local.fenced_by) {
        (Some(record), _) if record.term_in_office == Some(promised) => record.primary(),
        (_, Some(fenced_by)) if fenced_by.term == promised => Some(&*fenced_by.candidate),
        (Some(record), _) if record.term() < promised => return Err(Error::UnknownTerm(promised)),
        _ => None,
    };
    primary.filter(|primary| !local.is_named(primary)).map(String::from).ok_or(Error::NoPrimary)
}

#[cfg(test)]
mod tests;
