//! The commit index of raft-rs: one position and a majority, behind one mutex.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use raft::eraftpb::{ConfChangeSingle, ConfChangeType};
use raft::{Changer, ProgressTracker};

use super::{Contender, Shape};

pub struct Raft {
    committed: AtomicU64,
    tracker: parking_lot::Mutex<ProgressTracker>,
}

impl Contender for Raft {
    const NAME: &str = "raft-rs";
    type Sender = u64;

    fn new(shape: Shape) -> (Self, Vec<u64>) {
        assert_eq!(shape.needed, shape.standbys / 2 + 1);
        let ids: Vec<u64> = (1..=shape.standbys as u64).collect();
        let mut tracker = ProgressTracker::new(256);
        for &node_id in &ids {
            let change_type = ConfChangeType::AddNode;
            let add = ConfChangeSingle { change_type, node_id, ..Default::default() };
            let (configuration, changes) = Changer::new(&tracker).simple(&[add]).unwrap();
            tracker.apply_conf(configuration, changes, 1);
        }
        (Self { committed: AtomicU64::new(0), tracker: tracker.into() }, ids)
    }

    fn report(&self, id: &mut u64, [_, lsn, _]: [u64; 3]) {
        let mut tracker = self.tracker.lock();
        tracker.get_mut(*id).unwrap().maybe_update(lsn);
        self.committed.store(tracker.maximal_committed_index().0, Relaxed);
    }

    fn flushed(&self) -> u64 {
        self.committed.load(Relaxed)
    }
}
