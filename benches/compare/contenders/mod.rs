//! Ways to decide and release, behind one interface.

mod floor;
mod one_mutex;
mod ours;
mod pg;
#[cfg(feature = "raft")]
mod raft;

pub use self::floor::BareUnpark;
pub use self::one_mutex::{Heap, MutexCondvar, Watch};
pub use self::ours::{Ours, Spinning};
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
}

pub trait Contender: Send + Sync + Sized + 'static {
    const NAME: &str;
    type Sender: Send;

    fn new(shape: Shape) -> (Self, Vec<Self::Sender>);

    /// Reports `lsn` at all three levels.
    fn reply(&self, sender: &mut Self::Sender, lsn: u64);

    fn flushed(&self) -> u64;
}

pub trait Blocking: Contender {
    fn block(&self, lsn: u64);
}

pub trait Awaiting: Contender {
    fn wait(&self, lsn: u64) -> impl Future<Output = ()> + Send + Unpin;
}
