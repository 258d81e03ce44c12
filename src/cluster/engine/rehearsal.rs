//! A standby dials the other nodes now and then, as it would in a failover.
//!
//! Nothing else uses those connections. So a wrong address, a firewall or a certificate that has expired
//! would otherwise show only once the primary is lost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::action::{Link, Request};
use super::journal;
use super::local::{Local, refusal_in};
use super::outside::{Deadline, Outside};
use crate::cluster::error::Error;
use crate::cluster::protocol::Message;
use crate::cluster::status::{NodeRole, Overview};
use crate::text::excerpt;

#[derive(Debug, Default)]
pub(super) struct Rehearsal {
    /// The peers are those that were there in this.
    overview: Option<Arc<Overview>>,
    peers: BTreeMap<String, Peer>,
}

#[derive(Debug)]
struct Peer {
    /// The poll that is under way, and since when.
    poll: Option<(Link, Instant)>,
    due: Deadline,
    failure: Option<String>,
}

impl Rehearsal {
    /// If some peer cannot be polled, it leaves the reason in [`Local::unreachable`].
    pub(super) fn advance(&mut self, outside: &mut Outside, local: &mut Local, request: Request) {
        let overview = local.contact.overview(outside);
        if overview.as_ref().map(Arc::as_ptr) != self.overview.as_ref().map(Arc::as_ptr) {
            self.overview = overview;
            self.choose_peers(outside, local);
        }
        self.peers.iter_mut().for_each(|(name, peer)| peer.advance(outside, local, request, name));
        let failure = self.peers.values().find_map(|peer| peer.failure.as_ref());
        if failure != local.unreachable.as_ref() {
            local.unreachable = failure.cloned();
            failure.inspect(|why| journal::warn(local, "a peer cannot be reached", why));
        }
    }

    fn choose_peers(&mut self, outside: &mut Outside, local: &Local) {
        let mut earlier = std::mem::take(&mut self.peers);
        for node in self.overview.iter().flat_map(|overview| &overview.nodes) {
            if matches!(node.role(), NodeRole::Primary | NodeRole::Standby)
                && !local.is_named(node.name())
            {
                let new = Peer { poll: None, due: Some(outside.now), failure: None };
                self.peers.insert(node.name().into(), earlier.remove(node.name()).unwrap_or(new));
            }
        }
        let unwanted = earlier.into_values().filter_map(|peer| peer.poll);
        unwanted.for_each(|(link, _)| outside.links.close(link, None));
    }
}

impl Peer {
    fn advance(&mut self, outside: &mut Outside, local: &Local, request: Request, name: &str) {
        if self.poll.is_none() && outside.has_passed(self.due) {
            let link = outside.dial(request, name, local.state().version());
            outside.links.send(link, &Message::Poll(local.hello()));
            self.poll = Some((link, outside.now));
        }
        let Some((link, since)) = self.poll else { return };
        let Poll::Ready(outcome) = hear(outside, link, since, name) else { return };
        outside.links.close(link, None);
        let pause = if outcome.is_ok() { outside.config.timeout } else { outside.config.silence() };
        let failure = outcome.err().map(|why| why.with_peer(name).to_string());
        *self = Self { poll: None, due: outside.after(pause), failure };
        outside.must_repeat = true;
    }
}

fn hear(outside: &mut Outside, link: Link, since: Instant, name: &str) -> Poll<Result<(), Error>> {
    Poll::Ready(match outside.links.next_message(link)? {
        Some(Message::Polled(report)) if report.name.eq_ignore_ascii_case(name) => Ok(()),
        Some(Message::Polled(report)) => {
            Err(Error::WrongPeer { known: name.into(), claimed: excerpt(&report.name) })
        }
        Some(other) => Err(Error::PeerRefused(refusal_in(other)?.reason)),
        None => {
            outside.check_timeout(since)?;
            return Poll::Pending;
        }
    })
}
