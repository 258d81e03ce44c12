//! A sender's last roster, which spares it pinning an epoch on every reply.

use std::sync::Arc;

use crate::standby::ConnectionId;
use crate::sync::Published;
use crate::walsnd::Roster;

/// The largest roster that a sender keeps. Any size would let stale copies take memory by the
/// square of the senders, and beyond this one the scan dwarfs the cost of fetching it.
const KEPT_VOTERS: usize = 256;

#[derive(Debug, Default)]
pub(super) struct RosterCache(Option<Cached>);

#[derive(Debug)]
struct Cached {
    roster: Arc<Roster>,
    lists_me: bool,
}

impl RosterCache {
    /// Calls `with` with the current roster, unless that does not list `me`.
    #[inline(always)]
    pub(super) fn with_current<R>(
        &mut self,
        published: &Published<Roster>,
        me: ConnectionId,
        with: impl FnOnce(&Arc<Roster>) -> R,
    ) -> Option<R> {
        let Cached { roster, lists_me } = match &self.0 {
            Some(cached) if published.is_current(&cached.roster) => cached,
            _ => self.fetch(published, me),
        };
        let result = if *lists_me { Some(with(roster)) } else { None };
        if roster.voters.all().len() > KEPT_VOTERS {
            self.0 = None;
        }
        result
    }

    #[cold]
    fn fetch(&mut self, published: &Published<Roster>, me: ConnectionId) -> &Cached {
        let roster = published.load();
        let lists_me = roster.voters.all().iter().any(|voter| voter.connection == me);
        self.0.insert(Cached { roster, lists_me })
    }
}
