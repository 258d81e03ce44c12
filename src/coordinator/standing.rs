//! Tells a sender what its own standby's vote is worth, and wakes it when that may have changed.
//!
//! A logical consumer is sent only what is confirmed. If the policy names it, that would be a
//! deadlock: under `ALL (a, cdc)`, nothing is confirmed until `cdc` has it. So such a consumer is
//! sent what *would* be confirmed if the consumers had all the WAL, which here is what `a` has.
//!
//! As in `quorum.rs`, each event is stored and then counted. A watch reads the count, then looks at
//! the slots, and sleeps until the count is higher. So it either sees an event, or is woken by it.

use std::task::Waker;

use super::{SenderHandle, Wait};
use crate::decide::View;
use crate::level::Level;
use crate::lsn::Lsn;
use crate::standby::Kind;
use crate::wait::{Counter, WaitKind};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Standing {
    /// Whether the standby is voting and listed, so that a commit may wait for its reply.
    pub(crate) has_vote: bool,
    /// For a consumer that has a vote, the position that would be confirmed if every consumer had
    /// all the WAL. This may be beyond the end of WAL. For any other standby it is zero.
    pub(crate) awaits_consumers: Lsn,
}

#[derive(Debug, Default)]
pub(crate) struct StandingWatch {
    last: Standing,
    next_event: Option<Wait<()>>,
}

impl StandingWatch {
    /// The standing of the connection behind `handle`, under a policy that is no older than any end
    /// of WAL that the caller has read. It takes locks only after an event.
    pub(crate) fn poll(&mut self, handle: &SenderHandle, waker: &Waker) -> Standing {
        if self.next_event.as_mut().is_some_and(|event| event.poll_with(waker).is_pending()) {
            return self.last;
        }
        let queues = &handle.rep().shared.queues;
        let events = queues.progress.get(Counter::VoteEvents);
        self.last = Standing::of(handle);
        let next_event = Wait::new(queues, WaitKind::Watch(Counter::VoteEvents), events + 1, ());
        // Have the caller come back, since a loop here could go on for as long as replies do.
        if self.next_event.insert(next_event).poll_with(waker).is_ready()
            && !handle.rep().is_closed()
        {
            waker.wake_by_ref();
        }
        self.last
    }
}

impl Standing {
    fn of(handle: &SenderHandle) -> Self {
        let (shared, me) = (&handle.rep().shared, handle.snapshot());
        let registry = shared.registry.lock();
        let has_vote = me.voting && registry.lists(me.slot);
        if !has_vote || me.kind != Kind::Logical || handle.rep().is_closed() {
            return Self { has_vote, awaits_consumers: Lsn::ZERO };
        }
        let View { policy, mut snapshots, .. } = View::of(&registry, &shared.slots);
        drop(registry);
        // These copies are not validated as a scan's are. They release no commit, and whichever
        // standbys they show at a position do have it.
        snapshots.assume_consumers_have_everything();
        let decision = policy.decide(&snapshots).unwrap_or_default();
        Self { has_vote, awaits_consumers: decision.get(Level::Flush) }
    }
}
