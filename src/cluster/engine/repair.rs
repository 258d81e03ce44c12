//! What a node does about damage that it finds while it runs.
//!
//! It sets the log aside from there on, and is rebuilding (rule 12). It then [mends](super::mender) the
//! log if it can. If not, it cuts it and catches up, as a node does that has lost its disk (rule 13).
//! Damage to WAL that the state machine has applied costs less, since nobody needs that WAL.

use super::applier::Condition;
use super::local::Local;
use super::mender::Mender;
use super::outside::Outside;
use crate::cluster::damage::Damage;
use crate::lsn::Lsn;

impl Local {
    /// Takes in what the log has reported.
    pub(super) fn repair(&mut self, outside: &mut Outside) {
        // The tail that is being written again comes first, since the state has its only sure copy.
        if self.disk.is_recovering() {
            return;
        }
        for (read_start, damage) in std::mem::take(&mut outside.damage) {
            let intact_end = damage.intact_end();
            // That WAL has been trimmed since the read began.
            if read_start < self.disk.start() {
                continue;
            }
            self.note_damage(damage);
            // It has been set aside already.
            if intact_end >= self.disk.durable() {
                continue;
            }
            if self.machine.is_some() && read_start.max(intact_end) < self.applied {
                // Whoever needs that WAL gets a base.
                self.disk.stop_reading_before(self.applied);
                continue;
            }
            let is_rewriting = self.state().rewriting.is_some();
            let end = if is_rewriting { self.disk.end() } else { self.disk.durable() };
            let held_end = self.disk.held_end();
            self.disk.set_aside(|state| {
                state.note_damage(end, true);
                state.cut_at(intact_end, held_end);
            });
            self.confirmed = self.confirmed.min(intact_end);
            self.promise(outside, self.record_term);
            self.damages += 1;
        }

        Mender::advance(&mut self.mender, outside, &mut self.disk);

        // What is durably applied is as good as the log up to there.
        let Some(machine) = self.machine.as_ref().filter(|it| it.is_whole()) else { return };
        let durably_applied = machine.checkpointer.durably_applied(&self.disk);
        if self.disk.has_set_aside() && durably_applied > self.disk.held_end() {
            self.disk.set_aside(|state| state.restart_at(durably_applied));
        }
    }

    /// The base that the state machine was to start from is damaged. The log still counts, and if
    /// none of it is trimmed, it will do alone.
    pub(super) fn lose_state(&mut self, damage: Damage) {
        self.note_damage(damage.clone());
        let Some(machine) = &mut self.machine else { return };
        self.applied = Lsn::ZERO;
        if machine.applier.replay_from_zero() {
            self.disk.urgently().base = None;
            machine.checkpointer.forget_base();
        } else {
            machine.applier.condition = Condition::Lost(damage.to_string());
            self.damages += 1;
        }
    }

    fn note_damage(&mut self, damage: Damage) {
        #[cfg(feature = "tracing")]
        if self.last_damage.as_ref() != Some(&damage) {
            tracing::warn!(log = ?self.state().cluster, %damage, "damage was found, and will be repaired");
        }
        self.last_damage = Some(damage);
    }
}

#[cfg(test)]
mod tests;
