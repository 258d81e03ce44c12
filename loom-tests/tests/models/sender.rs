//! A logical sender crosses silent WAL, with no timer to rescue it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use loom::sync::{Mutex, Notify};
use syncrep_modelled::sender::{Config, Output, Sender, StandbyMessage, Step, Timestamp};
use syncrep_modelled::{Kind, Lsn, Positions, Standby};

use crate::explore::{Bound, explore};
use crate::world::{Task, World};

/// The sender's socket, and the latch that it sleeps on.
struct Inbox {
    replies: Mutex<Vec<Lsn>>,
    latch: Notify,
    woken: AtomicBool,
}

impl Wake for Inbox {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::Relaxed);
        self.latch.notify();
    }
}

impl Inbox {
    fn reply(self: &Arc<Self>, lsn: Lsn) {
        self.replies.lock().unwrap().push(lsn);
        Arc::clone(self).wake();
    }
}

#[test]
fn silent_wal_is_announced_whenever_the_last_reply_came() {
    explore("", Bound::Preemptions(2), || {
        let (world, now) = (World::with_wal("a", 10), Instant::now());
        let (standby, config) = (Standby::new("a").kind(Kind::Logical), Config::default());
        let mut sender = Sender::new(&world.rep, standby, config.timeout(Duration::ZERO)).unwrap();
        sender.start(Lsn::new(10), now).unwrap();
        let (replies, latch) = (Mutex::new(Vec::new()), Notify::new());
        let inbox = Arc::new(Inbox { replies, latch, woken: AtomicBool::new(false) });
        let mut commit = Task::new(world.wait(20));

        let socket = Arc::clone(&inbox);
        let others = world.spawn(move |world| {
            socket.reply(Lsn::new(10));
            world.rep.advance_wal_end(Lsn::new(20));
        });
        // If this sleeps for good, loom reports a deadlock.
        while world.flushed() < 20 {
            match sender.poll(now, Output::Ready, &Waker::from(Arc::clone(&inbox))) {
                Step::Send(wal) => sender.skipped(wal.end),
                // The receiver knows only what it is told.
                Step::Keepalive { position, .. } => inbox.reply(position),
                Step::Sleep(None) => {
                    // A spurious wake-up must not stand in for a missing one.
                    while !inbox.woken.swap(false, Ordering::Relaxed) {
                        inbox.latch.wait();
                    }
                }
                step => panic!("{step:?}"),
            }
            let replies = std::mem::take(&mut *inbox.replies.lock().unwrap());
            if let Some(&flush) = replies.iter().max() {
                let (positions, time) =
                    (Positions::new(Lsn::ZERO, flush, Lsn::ZERO), Timestamp::default());
                sender
                    .receive(StandbyMessage::Reply { positions, time, reply_requested: false }, now)
                    .unwrap();
            }
        }
        others.join().unwrap();
        commit.assert_succeeded();
    });
}
