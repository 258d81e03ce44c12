//! What a node does about damage that it finds while it runs.
//!
//! It gives up the log from there on, and rebuilds as a node does that has lost its disk (rules 12
//! and 13). Two cases cost less, since the state machine already has what the WAL held.

use super::applier::Condition;
use super::local::Local;
use super::outside::Outside;
use crate::cluster::damage::Damage;
use crate::lsn::Lsn;

impl Local {
    /// Takes in what the log has reported.
    pub(super) fn repair(&mut self, outside: &mut Outside) {
        for (read_start, damage) in std::mem::take(&mut outside.damage) {
            let intact_end = damage.intact_end();
            // That WAL has been trimmed or given up since the read began.
            if read_start < self.disk.start() || intact_end >= self.disk.durable() {
                continue;
            }
            warn(self, &damage);
            if self.machine.is_some() && read_start.max(intact_end) < self.applied {
                // Whoever needs that WAL gets a base.
                self.disk.stop_reading_before(self.applied);
                continue;
            }
            let end = self.disk.voted_end();
            self.disk.set_aside(|state| state.note_damage(intact_end, end, true));
            self.confirmed = self.confirmed.min(intact_end);
            self.promise(outside, self.record_term);
            self.count_damage(damage);
        }

        // What is durably applied is as good as the log up to there.
        let Some(machine) = self.machine.as_ref().filter(|it| it.is_whole()) else { return };
        let durably_applied = machine.checkpointer.durably_applied(&self.disk);
        if self.disk.has_set_aside() && durably_applied > self.disk.end() {
            self.disk.set_aside(|state| state.cut_at(durably_applied, true));
        }
    }

    /// The base that the state machine was to start from is damaged. The log still counts.
    pub(super) fn lose_state(&mut self, damage: Damage) {
        warn(self, &damage);
        if let Some(machine) = &mut self.machine {
            (machine.applier.condition, self.applied) =
                (Condition::Lost(damage.to_string()), Lsn::ZERO);
        }
        self.count_damage(damage);
    }

    fn count_damage(&mut self, damage: Damage) {
        self.damages = (self.damages.0 + 1, Some(damage));
    }
}

fn warn(local: &Local, damage: &Damage) {
    #[cfg(feature = "tracing")]
    tracing::warn!(log = ?local.state().cluster, %damage, "damage was found, and will be repaired");
    #[cfg(not(feature = "tracing"))]
    let _ = (local, damage);
}

#[cfg(test)]
mod tests;
