//! Sends this node's log to the candidate that has chosen it.

use std::ops::Range;
use std::task::Poll;
use std::time::Instant;

use super::action::Link;
use super::local::{Local, refusal_in};
use super::outside::Outside;
use super::reader::Read;
use crate::cluster::error::Error;
use crate::cluster::failover::Term;
use crate::cluster::protocol::{Hello, Message, Welcome};
use crate::lsn::Lsn;

#[derive(Debug)]
pub(super) struct HandOn {
    link: Link,
    term: Term,
    generation: u64,
    unsent: Range<Lsn>,
    /// The candidate's first reply says that it has truncated.
    has_replied: bool,
    read: Option<Read>,
    moved_at: Instant,
}

impl HandOn {
    /// This node must have been fenced for the candidate's term, and for no later one.
    pub(super) fn begin(outside: &mut Outside, local: &Local, link: Link, hello: &Hello) -> Self {
        debug_assert!(hello.promised == local.promised() && local.disk.is_dependable());
        let end = local.disk.durable();
        let start = local.state().history.common_prefix(end, &hello.history, hello.flushed);
        outside.links.send(link, &Message::Welcome(Welcome::of(local.state(), start, end)));
        Self {
            link,
            term: hello.promised,
            generation: local.disk.generation(),
            unsent: start..end,
            has_replied: false,
            read: None,
            moved_at: outside.now,
        }
    }

    pub(super) fn sent(&self) -> (Link, Lsn) {
        (self.link, self.unsent.start)
    }

    /// Returns whether it goes on.
    pub(super) fn advance(&mut self, outside: &mut Outside, local: &mut Local) -> bool {
        let Err(error) = self.exchange(outside, local) else { return true };
        self.read.iter().for_each(|read| read.abandon(outside));
        // The candidate closes first. If we did, the network might discard what is on its way.
        let is_complete = self.unsent.is_empty() && matches!(error, Error::Connection(_));
        outside.hang_up(self.link, if is_complete { Ok(()) } else { Err(error) });
        false
    }

    fn exchange(&mut self, outside: &mut Outside, local: &mut Local) -> Result<(), Error> {
        local.check_promise(self.term)?;
        while let Some(message) = outside.links.next_message(self.link)? {
            if !matches!(message, Message::Standby(_)) {
                let refused = refusal_in(message)?;
                return Err(local.heed(outside, refused));
            }
            self.has_replied = true;
        }
        if self.has_replied && !self.unsent.is_empty() && outside.links.is_drained(self.link) {
            let read = self
                .read
                .get_or_insert_with(|| Read::new(outside, self.unsent.clone(), self.generation));
            let Poll::Ready(end) = read.poll_send(outside, &local.disk, self.link)? else {
                return Ok(());
            };
            (self.unsent.start, self.read, self.moved_at) = (end, None, outside.now);
        }
        Ok(outside.check_timeout(self.moved_at.max(outside.links.heard_at(self.link)))?)
    }
}
