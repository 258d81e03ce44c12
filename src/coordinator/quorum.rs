//! A feed of when the quorum comes and goes.
//!
//! The quorum is computed only on demand. Each event that could alter it is stored and then
//! counted. A feed reads the count, copies the slots, and sleeps until the count is higher. So each
//! event either shows in the feed's copies, or wakes the feed.

use std::fmt;
use std::task::{Poll, Waker, ready};

use super::feed::{Feed, Source};
use super::{SyncRep, Wait};
use crate::decide::{Quorum, Shared};
use crate::level::Level;
use crate::policy::Policy;
use crate::sync::OrderedArc;
use crate::wait::{Counter, WaitKind};

struct Follower {
    shared: OrderedArc<Shared>,
    /// The policy to follow, or `None` for whichever is in force.
    policy: Option<Policy>,
    last: Option<Quorum>,
    /// Ends when something may have changed the quorum since the slots were last read.
    next_event: Option<Wait<()>>,
}

impl SyncRep {
    /// Whether the policy in force has its quorum at the flush level. It takes locks.
    pub(crate) fn quorum(&self) -> Quorum {
        let view = self.shared.view();
        view.quorum_of(&view.policy).get(Level::Flush)
    }

    /// Follows whether the policy in force has its quorum at the flush level. The feed yields the
    /// current state first, and then each change.
    ///
    /// If the quorum is lost and regained between two polls, the feed yields nothing. The first
    /// poll, and each poll after a wake-up, takes locks, as [`status`](Self::status) does.
    ///
    /// ```
    /// # use syncrep::{Lsn, Positions, Quorum, Standby, SyncRep};
    /// let rep = SyncRep::new("ANY 1 (a, b)".parse()?, Lsn::new(500), 4)?;
    /// let mut quorum = rep.subscribe_quorum();
    /// assert_eq!(quorum.block(), Some(Quorum::Unmet));
    ///
    /// let mut a = rep.register(Standby::new("a"))?;
    /// a.reply(Positions::all(Lsn::new(100)))?;
    /// assert_eq!(quorum.block(), Some(Quorum::Met));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn subscribe_quorum(&self) -> Feed<Quorum> {
        self.follow_quorum(None)
    }

    /// Follows whether `policy` would have its quorum, whether or not it is in force. A host that
    /// has relaxed its policy learns from this feed when it can restore the stricter one.
    pub fn subscribe_quorum_of(&self, policy: Policy) -> Feed<Quorum> {
        self.follow_quorum(Some(policy))
    }

    fn follow_quorum(&self, policy: Option<Policy>) -> Feed<Quorum> {
        Feed::new(Follower { shared: self.for_feed(), policy, last: None, next_event: None })
    }
}

impl Source<Quorum> for Follower {
    fn poll_with(&mut self, waker: &Waker) -> Poll<Option<Quorum>> {
        if let Some(next_event) = &mut self.next_event {
            let _ = ready!(next_event.poll_with(waker));
        }
        let queues = &self.shared.queues;
        if queues.progress.flags().is_closed {
            return Poll::Ready(None);
        }
        let events = queues.progress.get(Counter::QuorumEvents);
        let view = self.shared.view();
        let next_event = Wait::new(queues, WaitKind::Watch(Counter::QuorumEvents), events + 1, ());

        // The slots were copied one after another. If `a` gained its vote and then `b` lost its own
        // meanwhile, the copies could show a loss that never happened. So this tries again, after
        // giving the executor a turn.
        if self.next_event.insert(next_event).poll_with(waker).is_ready() {
            waker.wake_by_ref();
            return Poll::Pending;
        }
        let quorum = view.quorum_of(self.policy.as_ref().unwrap_or(&view.policy)).get(Level::Flush);
        if self.last.replace(quorum) == Some(quorum) {
            Poll::Pending
        } else {
            Poll::Ready(Some(quorum))
        }
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Follower");
        fields.field("policy", &self.policy).field("last", &self.last).finish_non_exhaustive()
    }
}
