//! Two committers share a WAL and its syncs.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use loom::sync::atomic::{AtomicBool, Ordering};
use syncrep_modelled::Lsn;
use syncrep_modelled::blocking::{Config, Wal, WalServer};

use crate::explore::{Bound, explore};
use crate::world::World;

#[derive(Default)]
struct Ends {
    appended: u64,
    synced: u64,
    syncs: usize,
}

/// Its first sync is the server's own, at the start.
#[derive(Clone, Default)]
struct Disk {
    ends: Arc<Mutex<Ends>>,
    /// Loom may switch threads at this, in the middle of a sync.
    is_syncing: Arc<AtomicBool>,
    failing_sync: Option<usize>,
}

impl Wal for Disk {
    fn span(&self) -> io::Result<Range<Lsn>> {
        Ok(Lsn::ZERO..Lsn::ZERO)
    }

    fn read(&self, _: Lsn, _: &mut [u8]) -> io::Result<()> {
        unreachable!("there is no standby")
    }

    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        self.is_syncing.fetch_or(false, Ordering::Relaxed);
        self.ends.lock().unwrap().appended += bytes.len() as u64;
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        assert!(!self.is_syncing.swap(true, Ordering::Relaxed), "two syncs overlap");
        let end = self.ends.lock().unwrap().appended;
        self.is_syncing.swap(false, Ordering::Relaxed);
        let mut ends = self.ends.lock().unwrap();
        ends.syncs += 1;
        if Some(ends.syncs) == self.failing_sync {
            return Err(io::ErrorKind::Other.into());
        }
        ends.synced = end;
        Ok(())
    }
}

#[test]
fn an_append_returns_once_it_is_synced_and_a_failed_sync_is_not_tried_again() {
    for failing_sync in [None, Some(2)] {
        explore(&format!("{failing_sync:?}"), Bound::Preemptions(2), move || {
            let (world, disk) = (World::with_wal("a", 0), Disk { failing_sync, ..Disk::default() });
            let server = WalServer::new(&world.rep, disk.clone(), Config::default()).unwrap();
            let commit = move || {
                let end = server.append(b"record").ok().map(Lsn::get);
                assert_eq!(end.is_none(), failing_sync.is_some());
                assert!(end.unwrap_or(0) <= disk.ends.lock().unwrap().synced, "it is not durable");
            };
            let other = loom::thread::spawn(commit.clone());
            commit();
            other.join().unwrap();
        });
    }
}
