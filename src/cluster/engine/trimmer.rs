//! Decides how much of the log may go.
//!
//! It never passes what is durably applied (rule 14). Of the rest it keeps the retained size, for
//! standbys that are away, and what each connected peer has yet to be sent (rule 15). Such a *hold*
//! ends with its link, or once its peer is so far behind that it could fill the disk.

use std::collections::BTreeMap;

use super::action::Link;
use super::disk::Disk;
use super::outside::Outside;
use crate::lsn::Lsn;

/// Each trim removes at least `retained_bytes / STEPS`.
const STEPS: u64 = 4;

#[derive(Debug, Default)]
pub(super) struct Trimmer {
    holds: BTreeMap<Link, Hold>,
}

#[derive(Debug, Default)]
struct Hold {
    position: Lsn,
    /// Of the base that the peer has been sent. It may fall further behind while it takes a larger one.
    base_bytes: u64,
}

impl Trimmer {
    /// Keeps the WAL from `position` on, for a peer that has been sent this much of a base.
    pub(super) fn hold(&mut self, outside: &Outside, link: Link, position: Lsn, base_bytes: u64) {
        self.holds.retain(|&link, _| outside.links.is_open(link));
        let hold = self.holds.entry(link).or_default();
        *hold = Hold { position, base_bytes: hold.base_bytes.max(base_bytes) };
    }

    /// `sent` says how far the peers that are being sent WAL have got.
    pub(super) fn advance(
        &mut self,
        outside: &Outside,
        disk: &mut Disk,
        applied: Lsn,
        durably_applied: Lsn,
        sent: impl Iterator<Item = (Link, Lsn)>,
    ) {
        let retained = outside.config.retained_bytes;
        let unneeded = Lsn::new(applied.get().saturating_sub(retained)).min(durably_applied);
        let next_step = Lsn::new(disk.start().get().saturating_add((retained / STEPS).max(1)));
        if unneeded < next_step {
            return;
        }
        for (link, position) in sent {
            self.holds.entry(link).and_modify(|hold| hold.position = position);
        }
        self.holds.retain(|&link, hold| {
            let backlog = applied.get().saturating_sub(hold.position.get());
            outside.links.is_open(link) && backlog <= outside.config.most_backlog(hold.base_bytes)
        });
        let start = self.holds.values().map(|hold| hold.position).fold(unneeded, Lsn::min);
        if start >= next_step {
            disk.trim(start);
        }
    }
}
