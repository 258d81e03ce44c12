//! Puts WAL that was set aside back in service, by mending only what is damaged.
//!
//! Cutting the log and fetching it again would throw good copies away before their replacements
//! have come, and a peer's log may turn out to be damaged elsewhere. So the node first reads on
//! from the cut. For each part that it cannot read, it [borrows](super::loan) a peer's bytes. Then
//! its log is again just what it was, and counts as it did.

use std::io::ErrorKind;
use std::task::{Poll, ready};

use super::disk::Disk;
use super::outside::Outside;
use super::reader::Read;
use crate::cluster::damage::Damage;
use crate::cluster::error::Error;
use crate::lsn::Lsn;

/// A long log is not read to its end. Damage after this much that is good is found as any other is.
const GOOD_BYTES: u64 = 64 << 20;

#[derive(Debug)]
pub(super) struct Mender {
    generation: u64,
    /// The log is good up to here.
    position: Lsn,
    last_damage: Lsn,
    step: Step,
}

#[derive(Debug)]
enum Step {
    Ready,
    Reading(Read),
    Wanting,
    Patching,
}

impl Mender {
    /// Begins, goes on with or ends `mender`, as the disk needs.
    pub(super) fn advance(mender: &mut Option<Self>, outside: &mut Outside, disk: &mut Disk) {
        let is_outdated =
            |it: &mut Self| it.generation != disk.generation() || !disk.may_be_mended();
        if let Some(Self { step: Step::Reading(read), .. }) = mender.take_if(is_outdated) {
            read.abandon(outside);
        }
        if !disk.may_be_mended() {
            return;
        }
        let (generation, position) = (disk.generation(), disk.durable());
        let this = mender.get_or_insert(Self {
            generation,
            position,
            last_damage: position,
            step: Step::Ready,
        });
        if let Poll::Ready(is_mended) = this.read_on(outside, disk) {
            if is_mended {
                disk.restore()
            } else {
                disk.stop_mending()
            }
            (*mender, outside.must_repeat) = (None, true);
        }
    }

    fn read_on(&mut self, outside: &mut Outside, disk: &mut Disk) -> Poll<bool> {
        loop {
            let unread = self.position..disk.held_end();
            self.step = match &mut self.step {
                Step::Wanting => return Poll::Pending,
                Step::Patching if disk.is_patching() => return Poll::Pending,
                Step::Patching => Step::Ready,
                Step::Ready
                    if unread.is_empty()
                        || unread.start.get() - self.last_damage.get() >= GOOD_BYTES =>
                {
                    return Poll::Ready(true);
                }
                Step::Ready => Step::Reading(Read::new(outside, unread, self.generation)),
                Step::Reading(read) => match ready!(read.poll(outside, disk)) {
                    Ok(wal) => {
                        self.position = Lsn::new(self.position.get() + wal.len() as u64);
                        Step::Ready
                    }
                    Err(Error::Read(error)) if error.kind() == ErrorKind::TimedOut => Step::Ready,
                    Err(error) => {
                        let Error::Read(error) = error else { return Poll::Ready(false) };
                        let Some(damage) = Damage::of(&error) else { return Poll::Ready(false) };
                        self.position = self.position.max(damage.intact_end());
                        if self.position >= unread.end {
                            return Poll::Ready(false);
                        }
                        // If nobody has this part, what came before it is still good.
                        disk.restore_up_to(damage.intact_end());
                        Step::Wanting
                    }
                },
            };
        }
    }

    /// Where it needs a peer's WAL from, if it is waiting for that.
    pub(super) fn wanted(&self) -> Option<Lsn> {
        matches!(self.step, Step::Wanting).then_some(self.position)
    }

    /// Takes WAL from `start` on, unless another peer's has come first.
    pub(super) fn take(&mut self, disk: &mut Disk, start: Lsn, wal: &[u8]) {
        if self.wanted() == Some(start) {
            let length = (disk.held_end().get() - start.get()).min(wal.len() as u64);
            disk.patch(start, wal[..length as usize].to_vec().into());
            self.position = Lsn::new(start.get() + length);
            (self.last_damage, self.step) = (self.position, Step::Patching);
        }
    }
}
