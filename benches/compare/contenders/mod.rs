//! Ways to decide and release, behind one interface.

mod floor;
mod one_mutex;
mod ours;
mod pg;
#[cfg(feature = "raft")]
mod raft;

pub use self::floor::BareUnpark;
pub use self::one_mutex::{Heap, MutexCondvar, Watch};
pub use self::ours::Ours;
pub use self::pg::Pg;
#[cfg(feature = "raft")]
pub use self::raft::Raft;

/// `ANY needed` of `standbys`, in an array of `slots`.
#[derive(Clone, Copy)]
pub struct Shape {
    pub needed: usize,
    pub standbys: usize,
    pub slots: usize,
}

impl Shape {
    pub const ONE: Self = Self { needed: 1, standbys: 1, slots: 10 };
    pub const TWO_OF_THREE: Self = Self { needed: 2, standbys: 3, slots: 10 };
    pub const THREE_OF_FIVE: Self = Self { needed: 3, standbys: 5, slots: 10 };
    pub const MAJORITY_OF_64: Self = Self { needed: 33, standbys: 64, slots: 64 };
}

pub trait Contender: Send + Sync + Sized + 'static {
    const NAME: &str;
    type Sender: Send;

    fn new(shape: Shape) -> (Self, Vec<Self::Sender>);

    /// Publishes the end of WAL. Only we check replies against it, so the others do nothing.
    #[inline]
    fn advance_wal_end(&self, _lsn: u64) {}

    /// Reports write, flush and apply.
    fn report(&self, sender: &mut Self::Sender, positions: [u64; 3]);

    /// Reports `lsn` at all three levels.
    #[inline]
    fn reply(&self, sender: &mut Self::Sender, lsn: u64) {
        self.report(sender, [lsn; 3]);
    }

    fn flushed(&self) -> u64;
}

pub trait Blocking: Contender {
    fn block(&self, lsn: u64);
}

pub trait Awaiting: Contender {
    fn wait(&self, lsn: u64) -> impl Future<Output = ()> + Send + Unpin;
}
