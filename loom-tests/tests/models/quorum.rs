//! A quorum feed misses no change, and reports none that did not happen.

use std::sync::Arc;
use std::task::Poll;

use syncrep_modelled::{Feed, Quorum};

use crate::explore::{Bound, explore};
use crate::world::{Latch, World};

/// Polls until the feed sleeps, and returns the last value that it gave meanwhile.
fn drain(feed: &mut Feed<Quorum>, latch: &Arc<Latch>) -> Option<Quorum> {
    let poll = || match feed.poll_with(&latch.waker()) {
        Poll::Ready(value) => value,
        Poll::Pending => None,
    };
    std::iter::from_fn(poll).last()
}

#[test]
fn a_feed_sees_a_change_or_is_woken_by_it() {
    for (case, in_force) in [("listed", "a"), ("unlisted", "b")] {
        for leaves in [false, true] {
            let case = format!("{case}, {}", if leaves { "leaves" } else { "withdraws" });
            explore(&case, Bound::Preemptions(2), move || {
                let (world, latch) = (World::new(in_force), Latch::new());
                let mut a = world.connect_at("a", 10);
                let mut feed = world.rep.subscribe_quorum_of("a".parse().unwrap());
                let a = loom::thread::spawn(move || {
                    (!leaves).then(|| {
                        a.handle.set_voting(false);
                        a
                    })
                });
                let seen = drain(&mut feed, &latch);
                let _a = a.join().unwrap();
                if seen != Some(Quorum::Unmet) {
                    assert!(latch.wakes() > 0, "the feed sleeps through the loss");
                    assert_eq!(drain(&mut feed, &latch), Some(Quorum::Unmet));
                }
            });
        }
    }
}

#[test]
fn a_handover_is_not_taken_for_a_loss() {
    explore("", Bound::Preemptions(2), || {
        let world = World::new("x");
        let (mut a, mut b) = (world.connect_at("a", 10), world.connect_at("b", 10));
        a.handle.set_voting(false);
        let mut feed = world.rep.subscribe_quorum_of("ANY 1 (a, b)".parse().unwrap());
        let handover = loom::thread::spawn(move || {
            a.handle.set_voting(true);
            b.handle.set_voting(false);
            (a, b)
        });
        let first = feed.poll_with(&Latch::new().waker());
        let _peers = handover.join().unwrap();
        assert_ne!(first, Poll::Ready(Some(Quorum::Unmet)));
    });
}
