//! Judges the history of a register, from what its clients saw and nothing else.
//!
//! No two writes may have the same value. A value's write and its reads must then be next to each other
//! in any valid order, so it is enough to compare when each value must have been current. That takes
//! O(n log n), where the general problem is NP-complete.

use std::collections::BTreeMap;

/// The value that the register starts with.
pub const INITIAL: u64 = 0;

/// Times may be of any clock that all clients share. Two calls that share a moment count as concurrent.
#[derive(Clone, Debug, Default)]
pub struct History(BTreeMap<u64, Calls>);

/// All that was done with one value.
#[derive(Clone, Copy, Debug)]
struct Calls {
    write_began: Option<u64>,
    /// It had become current by then.
    first_return: u64,
    /// It was still current at some time after this.
    last_call: u64,
}

impl History {
    fn calls(&mut self, value: u64) -> &mut Calls {
        self.0.entry(value).or_insert(Calls {
            write_began: None,
            first_return: u64::MAX,
            last_call: 0,
        })
    }

    /// Until it has returned, it may take effect at any later time, or never.
    pub fn write_began(&mut self, value: u64, at: u64) {
        let calls = self.calls(value);
        assert!(value != INITIAL && calls.write_began.replace(at).is_none(), "values must differ");
        calls.last_call = calls.last_call.max(at);
    }

    pub fn write_returned(&mut self, value: u64, at: u64) {
        let calls = self.calls(value);
        calls.first_return = calls.first_return.min(at);
    }

    /// Its client was told that it has had no effect.
    pub fn write_refused(&mut self, value: u64) {
        self.calls(value).write_began = None;
    }

    pub fn read(&mut self, value: u64, began: u64, returned: u64) {
        let calls = self.calls(value);
        (calls.first_return, calls.last_call) =
            (calls.first_return.min(returned), calls.last_call.max(began));
    }

    /// Forgets the values that nobody has used since `time`. A later read of one is then an error.
    pub fn forget_before(&mut self, time: u64) {
        self.0.retain(|_, calls| calls.last_call >= time);
    }

    pub fn check(&self) -> Result<(), String> {
        // A value that was current throughout a span, or at some moment of one.
        let (mut throughout, mut at_some_moment) = (Vec::new(), Vec::new());
        for (&value, &Calls { write_began, first_return, last_call }) in &self.0 {
            if value == INITIAL {
                throughout.push((None, last_call, value));
            } else if write_began.unwrap_or(u64::MAX) > first_return {
                return Err(format!(
                    "not linearizable: {value} was read, but had not been written"
                ));
            } else if first_return < last_call {
                throughout.push((Some(first_return), last_call, value));
            } else {
                at_some_moment.push((last_call, first_return, value));
            }
        }
        let stale =
            |old, new| Err(format!("not linearizable: a stale read gave {old} after {new}"));
        throughout.sort_unstable();
        for pair in throughout.windows(2) {
            if pair[1].0 < Some(pair[0].1) {
                return stale(pair[0].2, pair[1].2);
            }
        }
        for (start, end, new) in at_some_moment {
            let earlier = &throughout[..throughout.partition_point(|span| span.0 < Some(start))];
            if let Some(&(.., old)) = earlier.last().filter(|span| end < span.1) {
                return stale(old, new);
            }
        }
        Ok(())
    }
}
