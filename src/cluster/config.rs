//! A node's options, and the times that follow from its timeout.

use std::time::Duration;

use super::error::Error;
use crate::{limits, sender};

const SHORTEST: Duration = Duration::from_millis(1);

/// How a node behaves.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(super) timeout: Duration,
    failover_timeout: Option<Duration>,
    pub(super) priority: u32,
    pub(super) slots: usize,
    pub(super) send_bytes: usize,
    pub(super) queue_bytes: usize,
    pub(super) retained_bytes: u64,
    pub(super) confirmation_delay: Duration,
    pub(super) is_length_prefixed: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(10),
            failover_timeout: None,
            priority: 1,
            slots: 64,
            send_bytes: 128 * 1024,
            queue_bytes: 4 * 1024 * 1024,
            retained_bytes: 256 * 1024 * 1024,
            confirmation_delay: Duration::from_millis(5),
            is_length_prefixed: false,
        }
    }
}

impl Config {
    /// How long a peer may be silent, and how long a dial, a read or a call to the store may take. By
    /// default ten seconds; it cannot be zero. Each node also reads the cluster record twice per timeout,
    /// in case it has missed a failover.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// How long a node with automatic failover goes without a healthy primary before it tries to take over.
    /// A primary sends ten heartbeats in this time, and falls back to a weaker policy once the standbys it
    /// needs have been silent for half of it.
    ///
    /// By default one second, clamped to between a tenth and half of the [timeout](Self::timeout). You may
    /// set anything from 1 ms up to the timeout. Give every node the same value, at least 20 times the
    /// round trip between nodes.
    pub fn failover_timeout(mut self, timeout: Duration) -> Self {
        self.failover_timeout = Some(timeout);
        self
    }

    /// Of the nodes that could take over, the one with the highest priority does, unless it is rebuilding
    /// or more than 16 MiB behind. By default 1. A node with priority 0 never leads, but it votes, and a
    /// new primary can fetch its log.
    ///
    /// A healthy primary is not deposed for a node of a higher priority.
    pub fn priority(mut self, priority: u32) -> Self {
        self.priority = priority;
        self
    }

    /// How many standbys a primary accepts. By default 64; at most 16,384.
    pub fn slots(mut self, slots: usize) -> Self {
        self.slots = slots;
        self
    }

    /// The most WAL in one message, which is also all that is kept in memory for a slow standby. By default
    /// 128 KiB; from 1 byte to 4 MiB. A base is sent in chunks four times this size, up to 4 MiB.
    pub fn send_bytes(mut self, bytes: usize) -> Self {
        self.send_bytes = bytes;
        self
    }

    /// How much WAL a primary keeps in memory, by default 4 MiB. While that much is unsynced, committers
    /// wait in line (back-pressure). A record or a batch that starts within the limit is taken whole.
    pub fn queue_bytes(mut self, bytes: usize) -> Self {
        self.queue_bytes = bytes;
        self
    }

    /// How much applied WAL a node with a state machine keeps, by default 256 MiB. A standby that falls
    /// further behind while disconnected is seeded with a base. A node without a state machine never trims
    /// its log, and refuses to open if this is changed.
    pub fn retained_bytes(mut self, bytes: u64) -> Self {
        self.retained_bytes = bytes;
        self
    }

    /// How long the primary waits to piggyback the confirmed position on WAL, before sending it to a
    /// standby in a separate message. By default 5 ms.
    ///
    /// On an idle log, standbys therefore apply a commit up to this much later. Zero costs one more message
    /// per standby per commit.
    ///
    /// While commits take under 80 µs, the primary also batches WAL for up to this long for any standby
    /// whose last reply was not needed for the quorum. If a needed standby then stalls, one commit is
    /// delayed by up to this much.
    pub fn confirmation_delay(mut self, delay: Duration) -> Self {
        self.confirmation_delay = delay;
        self
    }

    /// Makes the primary put a [length prefix](super::driver::Log::IS_LENGTH_PREFIXED) in front of each
    /// record. Only a host of the [engine](crate::engine) needs this: a `Node` takes the setting from its
    /// log.
    pub fn length_prefixed(mut self) -> Self {
        self.is_length_prefixed = true;
        self
    }

    pub(super) fn check(&self, has_machine: bool) -> Result<(), Error> {
        if self.timeout.is_zero() {
            Err(Error::Config("timeout cannot be zero"))
        } else if self.failover_timeout.is_some_and(|it| !(SHORTEST..=self.timeout).contains(&it)) {
            Err(Error::Config("failover_timeout must be from 1 ms up to the timeout"))
        } else if self.slots > limits::WALSND_SLOTS {
            Err(Error::Config("slots can be at most 16,384"))
        } else if !(1..=limits::ENCODED_BYTES / 2).contains(&self.send_bytes) {
            Err(Error::Config("send_bytes must be from 1 byte to 4 MiB"))
        } else if !has_machine && self.retained_bytes != Self::default().retained_bytes {
            Err(Error::Config(
                "retained_bytes needs a state machine, since only that trims the log",
            ))
        } else {
            Ok(())
        }
    }

    pub(super) fn check_priority(&self) -> Result<(), Error> {
        if self.priority > 0 { Ok(()) } else { Err(Error::MayNotLead("its priority is 0")) }
    }

    /// A disk or a state machine that takes this long for one call counts as hung, and not just as slow.
    pub(super) fn hang(&self) -> Duration {
        self.timeout / 2
    }

    /// How long to wait for an answer that we can do without, while commits may be waiting for us.
    pub(super) fn moment(&self) -> Duration {
        let usual = Duration::from_millis(250).clamp(self.timeout / 40, self.timeout / 2);
        // Even the shortest timeout must let time pass between two tries.
        usual.max(Duration::from_micros(5))
    }

    /// The [`failover_timeout`](Self::failover_timeout).
    pub(super) fn silence(&self) -> Duration {
        let usual = Duration::from_secs(1).clamp(self.timeout / 10, self.timeout / 2);
        self.failover_timeout.unwrap_or(usual.max(SHORTEST))
    }

    pub(super) fn heartbeat_interval(&self) -> Duration {
        self.silence() / 10
    }

    /// How long a node counts as present after it was last heard. This is half the failover timeout, so a
    /// primary falls back before a standby that is cut off can depose it. And by the time one standby
    /// starts a failover, all the others count the primary as lost too.
    pub(super) fn presence(&self) -> Duration {
        self.silence() / 2
    }

    /// How long to wait for an answer that makes us safer.
    pub(super) fn grace(&self) -> Duration {
        self.timeout / 10
    }

    /// Each chunk of a base passes between several threads, so it is larger than a message of WAL.
    #[cfg(feature = "tokio")]
    pub(super) fn chunk_bytes(&self) -> usize {
        (4 * self.send_bytes).min(limits::ENCODED_BYTES / 2)
    }

    /// How long a base may make no progress. A state machine may be slow to begin a base, and a peer to
    /// sync it.
    pub(super) fn patience(&self) -> Duration {
        self.timeout.saturating_mul(10)
    }

    /// How far a connected peer, or the state machine, may fall behind while it takes a base of this
    /// size. One that needs more is slower than the log grows, and would never catch up.
    pub(super) fn most_backlog(&self, base_bytes: u64) -> u64 {
        let usual =
            self.retained_bytes.saturating_mul(2).max((self.queue_bytes as u64).saturating_mul(16));
        usual.saturating_add(base_bytes.saturating_mul(4))
    }

    pub(super) fn for_sender(&self) -> sender::Config {
        sender::Config::default().timeout(self.timeout).without_asking()
    }
}
