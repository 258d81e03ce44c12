//! A sender's copy of the last voting configuration. Loading the shared one pins an epoch
//! (`sync/published.rs`), which would cost too much on every reply.

use std::sync::Arc;

use crate::standby::ConnectionId;
use crate::sync::Published;
use crate::walsnd::VotingConfig;

/// The most voters in a configuration that a sender keeps. Without a limit, n idle senders could
/// each keep a different stale copy of size n. Beyond this size, a scan costs far more than the
/// load anyway.
const KEPT_VOTERS: usize = 256;

#[derive(Debug, Default)]
pub(crate) struct ConfigCache(Option<Cached>);

#[derive(Debug)]
struct Cached {
    config: Arc<VotingConfig>,
    lists_me: bool,
}

impl ConfigCache {
    /// Calls `with` on the current configuration. Returns `None` if that does not list `me`.
    #[inline]
    pub(super) fn with_current<R>(
        &mut self,
        published: &Published<VotingConfig>,
        me: ConnectionId,
        with: impl FnOnce(&Arc<VotingConfig>) -> R,
    ) -> Option<R> {
        let Cached { config, lists_me } = match &self.0 {
            Some(cached) if published.is_current(&cached.config) => cached,
            _ => self.fetch(published, me),
        };
        let result = if *lists_me { Some(with(config)) } else { None };
        if config.voters.all().len() > KEPT_VOTERS {
            self.0 = None;
        }
        result
    }

    #[cold]
    fn fetch(&mut self, published: &Published<VotingConfig>, me: ConnectionId) -> &Cached {
        let config = published.load();
        let lists_me = config.voters.all().iter().any(|voter| voter.connection == me);
        self.0.insert(Cached { config, lists_me })
    }
}
