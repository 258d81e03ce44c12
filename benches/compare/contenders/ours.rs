//! This library, through its public API.

use std::pin::Pin;
use std::task::{Context, Poll};

use syncrep::{Level, Lsn, Positions, SenderHandle, Standby, SyncRep, Wait};

use super::{Awaiting, Blocking, Contender, Shape};

pub struct Ours(SyncRep);

impl Ours {
    /// The standbys are called `0`, `1` and so on.
    pub fn with_policy(policy: &str, shape: Shape) -> (Self, Vec<SenderHandle>) {
        let rep = SyncRep::new(policy.parse().unwrap(), Lsn::ZERO, shape.slots).unwrap();
        let register = |n: usize| rep.register(Standby::new(n.to_string())).unwrap();
        let senders = (0..shape.standbys).map(register).collect();
        (Self(rep), senders)
    }
}

impl Contender for Ours {
    const NAME: &str = "syncrep";
    type Sender = SenderHandle;

    fn new(shape: Shape) -> (Self, Vec<SenderHandle>) {
        Self::with_policy(&format!("ANY {} (*)", shape.needed), shape)
    }

    #[inline]
    fn advance_wal_end(&self, lsn: u64) {
        self.0.advance_wal_end(Lsn::new(lsn));
    }

    #[inline]
    fn report(&self, sender: &mut SenderHandle, [write, flush, apply]: [u64; 3]) {
        sender.reply(Positions::new(write.into(), flush.into(), apply.into())).unwrap();
    }

    fn flushed(&self) -> u64 {
        self.0.watermark(Level::Flush).get()
    }
}

impl Blocking for Ours {
    #[inline]
    fn block(&self, lsn: u64) {
        assert!(self.0.wait(Lsn::new(lsn), Level::Flush).block().is_ok());
    }
}

impl Awaiting for Ours {
    #[inline]
    fn wait(&self, lsn: u64) -> impl Future<Output = ()> + Send + Unpin {
        Succeeds(self.0.wait(Lsn::new(lsn), Level::Flush))
    }
}

struct Succeeds(Wait);

impl Future for Succeeds {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_with(cx.waker()).map(|outcome| assert!(outcome.is_ok()))
    }
}
