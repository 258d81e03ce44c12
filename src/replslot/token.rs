//! The number with which a consumer keeps out a worker that has lost its slot.

use super::{Lease, SlotError};
use crate::stored;

/// Fences a slot's earlier workers: each token is higher than those before it.
///
/// A worker whose slot is taken over stops, but the writes that it has already sent may still be in
/// flight. So the consumer stores the highest token that it has seen, and refuses a write that
/// comes with a lower one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FencingToken(u64);

impl FencingToken {
    /// The token with this number.
    pub const fn new(number: u64) -> Self {
        Self(number)
    }

    /// Its number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl Lease {
    /// Gives out a token, durably. The consumer must store the token *before* it reports where to
    /// resume. Otherwise a write from the previous worker could land after that report, and the new
    /// worker would repeat it.
    ///
    /// # Errors
    ///
    /// If the slot is lost or has been taken over, or the write fails.
    pub fn new_token(&self) -> Result<FencingToken, SlotError> {
        // Counting from the time keeps tokens rising even if the slot is made again, here or on
        // another machine. The slot's own tokens rise whatever the clock does.
        let now = stored::micros_since_1970();
        self.update(|record| record.token = now.max(record.token.saturating_add(1)))?;
        Ok(FencingToken(self.slot(&mut self.store.0.table.lock())?.record.token))
    }
}
