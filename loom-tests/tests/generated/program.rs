//! A program: calls that set the scene, and then the calls of each thread.

use std::fmt;

use syncrep_modelled::{State, Unconfirmed};

/// A standby's connection. Only one thread of a program uses each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    A,
    B,
    C,
    /// A second connection called `a`.
    SecondA,
    /// Called `c`, but with the identity of `a`.
    AliasOfA,
    /// Called `z`, which only `*` lists.
    Z,
}

impl Peer {
    pub fn name(self) -> &'static str {
        match self {
            Self::A | Self::SecondA => "a",
            Self::B => "b",
            Self::C | Self::AliasOfA => "c",
            Self::Z => "z",
        }
    }

    pub fn identity(self) -> &'static str {
        if self == Self::AliasOfA { "a" } else { self.name() }
    }
}

/// Tells a program's waits apart.
pub type WaitId = u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Connect(Peer),
    Disconnect(Peer),
    /// Write, flush and apply.
    Reply(Peer, [u64; 3]),
    SetState(Peer, State),
    SetVoting(Peer, bool),
    SetPolicy(&'static str),
    AdvanceWal(u64),
    /// Starts to wait for a flush position, and polls once.
    Wait(WaitId, u64),
    /// Starts to wait for the policy to be established, and polls once.
    WaitEstablished(WaitId),
    Cancel(WaitId),
    Close,
}

/// What a call returned, where that shows its place in the order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Nothing,
    Slot(usize),
    Refused,
    Version(u64),
}

/// How a wait has ended, if it has.
pub type Outcome = Option<Result<(), Unconfirmed>>;

/// A call's thread, and its place in that thread.
pub type CallId = (usize, usize);

#[derive(Clone, Debug)]
pub struct Program {
    pub policy: &'static str,
    pub wal_end: u64,
    pub setup: Vec<Call>,
    pub threads: Vec<Vec<Call>>,
    /// Whether each call looks at which calls of other threads have finished, as a host's own
    /// channels would tell it. That leaves fewer orders to justify a result, but also orders memory.
    pub is_clocked: bool,
}

impl Program {
    pub fn new(policy: &'static str, wal_end: u64) -> Self {
        Self { policy, wal_end, setup: Vec::new(), threads: Vec::new(), is_clocked: false }
    }

    pub fn setup(mut self, calls: impl IntoIterator<Item = Call>) -> Self {
        self.setup.extend(calls);
        self
    }

    pub fn thread(mut self, calls: impl IntoIterator<Item = Call>) -> Self {
        self.threads.push(calls.into_iter().collect());
        self
    }

    pub fn clocked(self) -> Self {
        Self { is_clocked: true, ..self }
    }
}

/// Prints the expression that builds it.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "    Program::new({:?}, {})", self.policy, self.wal_end)?;
        writeln!(f, "        .setup({:?})", self.setup)?;
        for calls in &self.threads {
            writeln!(f, "        .thread({calls:?})")?;
        }
        if self.is_clocked { writeln!(f, "        .clocked()") } else { Ok(()) }
    }
}
