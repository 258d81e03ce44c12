//! What a node has lately heard of the primary. Only availability rests on this.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::outside::Outside;
use crate::cluster::status::Overview;

#[derive(Debug, Default)]
pub(super) struct Contact {
    /// Of the primary, or of a node that is taking over, in ASCII lower case.
    name: String,
    heard_at: Option<Instant>,
    /// When that node was last heard to be healthy.
    pub(super) healthy_at: Option<Instant>,
    overview: Option<Arc<Overview>>,
}

impl Contact {
    pub(super) fn hear(&mut self, name: &str, at: Instant, is_healthy: bool) {
        // A link to an earlier primary may linger.
        if Some(at) < self.heard_at {
            return;
        }
        if !self.name.eq_ignore_ascii_case(name) {
            (self.name, self.overview) = (name.to_ascii_lowercase(), None);
        }
        self.heard_at = Some(at);
        self.healthy_at = self.healthy_at.max(is_healthy.then_some(at));
    }

    pub(super) fn set_overview(&mut self, overview: Arc<Overview>) {
        self.overview = Some(overview);
    }

    /// Healthy or not.
    pub(super) fn primary(&self, outside: &Outside) -> Option<&str> {
        is_within(outside, self.heard_at, outside.config.silence()).then_some(&self.name)
    }

    pub(super) fn overview(&self, outside: &Outside) -> Option<Arc<Overview>> {
        self.primary(outside).and(self.overview.clone())
    }

    pub(super) fn has_healthy_primary(&self, outside: &Outside) -> bool {
        is_within(outside, self.healthy_at, outside.config.presence())
    }
}

fn is_within(outside: &Outside, moment: Option<Instant>, time: Duration) -> bool {
    moment.is_some_and(|moment| outside.now.duration_since(moment) < time)
}
