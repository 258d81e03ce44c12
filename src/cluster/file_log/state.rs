//! The node's state, beside its log. It has a thread of its own, so that a node can promise while a
//! sync hangs.

use std::io;
use std::sync::Arc;

use super::files::{Directory, LockedDirectory};
use super::mirrored::Mirrored;
use super::worker::Worker;
use crate::cluster::failover::Store;

pub(super) const STATE: Mirrored = Mirrored { name: "state", magic: b"SYNCSTAT" };

/// A state of which both copies are damaged reads as none, so its node rebuilds as a new one does.
pub(super) struct StateFile {
    pub(super) locked: Arc<LockedDirectory>,
    pub(super) worker: Worker,
}

impl StateFile {
    async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce(&dyn Directory) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let locked = Arc::clone(&self.locked);
        self.worker.run(move || job(&*locked.directory)).await
    }
}

impl Store for StateFile {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        // A swap may have failed between its rename and its sync.
        self.run(|directory| directory.sync().and_then(|()| STATE.load(directory))).await
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        let (old, new) = (old.map(<[u8]>::to_vec), new.to_vec());
        self.run(move |directory| {
            let is_unchanged = STATE.load(directory)? == old;
            if is_unchanged {
                STATE.replace(directory, &new)?;
            }
            Ok(is_unchanged)
        })
        .await
    }
}
