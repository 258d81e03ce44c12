//! Changes race to be logged, and the log must end on the truth.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tracing::{Event, Level, Metadata, span};

use crate::explore::{Bound, explore};
use crate::world::World;

/// Counts warnings. Here the only one is that the quorum is lost.
struct Warnings(Arc<AtomicUsize>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, _: &Event<'_>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_lost_quorum_is_logged_once() {
    let warnings = Arc::new(AtomicUsize::new(0));
    // Beside a single subscriber, tracing would cache what another test's thread, with none, saw.
    let _second = tracing::Dispatch::new(Warnings(Arc::default()));
    let _subscribed = tracing::subscriber::set_default(Warnings(Arc::clone(&warnings)));
    explore("", Bound::Preemptions(3), move || {
        warnings.store(0, Ordering::Relaxed);
        let world = World::new("ANY 1 (a, b)");
        let (a, b) = (world.connect_at("a", 10), world.connect_at("b", 10));
        let a = a.replying_meanwhile(0);
        let _peers = (b.replying(0), a.join().unwrap());
        assert_eq!(warnings.load(Ordering::Relaxed), 1);
    });
}
