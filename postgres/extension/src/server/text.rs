//! Names and settings in a form that shared memory can hold.

use pgrx::pg_sys;
use syncrep::limits;

use crate::settings::{Configured, MOST_REASON_CHARS};

/// PostgreSQL cuts an `application_name` to 63 bytes, and may then write each of them as `\xNN`.
pub type Name = Text<{ 4 * pg_sys::NAMEDATALEN as usize }>;

/// A string that shared memory can hold. All zeros make an empty one.
#[derive(Clone, Copy)]
pub struct Text<const CAPACITY: usize> {
    length: usize,
    bytes: [u8; CAPACITY],
}

impl<const CAPACITY: usize> Text<CAPACITY> {
    pub fn new(text: &str) -> Self {
        let mut new = Self { length: 0, bytes: [0; CAPACITY] };
        new.set(text);
        new
    }

    fn set(&mut self, text: &str) {
        self.bytes[..text.len()].copy_from_slice(text.as_bytes());
        self.length = text.len();
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.length]).unwrap_or_default()
    }
}

/// A [`Configured`] that shared memory can hold. The check hooks have refused any text that would not fit.
pub(super) struct Stored {
    policy: Text<{ limits::POLICY_BYTES }>,
    non_voting: Text<{ limits::POLICY_BYTES }>,
    had_standby_names: bool,
    held_back: Text<{ 4 * MOST_REASON_CHARS }>,
}

impl Stored {
    pub(super) fn get(&self) -> Configured {
        let [policy, non_voting, held_back] =
            [self.policy.as_str(), self.non_voting.as_str(), self.held_back.as_str()]
                .map(String::from);
        Configured { policy, non_voting, had_standby_names: self.had_standby_names, held_back }
    }

    pub(super) fn set(&mut self, configured: &Configured) {
        self.policy.set(&configured.policy);
        self.non_voting.set(&configured.non_voting);
        self.had_standby_names = configured.had_standby_names;
        self.held_back.set(&configured.held_back);
    }
}
