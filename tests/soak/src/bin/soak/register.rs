//! Judges what the clients of the register have seen.

use support::linearizable::History;
use syncrep_soak::{PATIENCE, Result};

/// Each check sorts the whole history, so it is not made in every round.
const CHECK_EVERY_MICROS: u64 = 10_000_000;

#[derive(Default)]
pub struct Register {
    history: History,
    /// The value, and when the read began and returned. The news of its write may be on its way.
    unjudged: Vec<[u64; 3]>,
    checked_at: u64,
    pub reads: u64,
}

impl Register {
    pub fn hear(&mut self, what: &str, numbers: &[u64]) -> Result<()> {
        match (what, numbers) {
            ("writing", &[value, at]) => self.history.write_began(value, at),
            ("written", &[value, at]) => self.history.write_returned(value, at),
            ("refused", &[value, _]) => self.history.write_refused(value),
            ("read", &[value, began, returned]) => self.unjudged.push([value, began, returned]),
            _ => return Err(format!("a node says {what:?}").into()),
        }
        Ok(())
    }

    pub fn is_due(&self, now: u64) -> bool {
        now > self.checked_at + CHECK_EVERY_MICROS
    }

    /// It must have heard all that the nodes had said by `time`.
    pub fn check_up_to(&mut self, time: u64) -> Result<()> {
        for [value, began, returned] in self.unjudged.extract_if(.., |read| read[2] < time) {
            self.history.read(value, began, returned);
            self.reads += 1;
        }
        self.history.check()?;
        self.history.forget_before(time.saturating_sub(PATIENCE.as_micros() as u64));
        self.checked_at = time;
        Ok(())
    }
}
