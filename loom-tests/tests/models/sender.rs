//! Senders that have no timer to rescue them: each must be woken for all that it has to do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use loom::sync::{Mutex, Notify};
use syncrep_modelled::sender::{Config, Output, Sender, StandbyMessage, Step, Timestamp};
use syncrep_modelled::{Kind, Lsn, Positions, Standby, alone};

use crate::explore::{Bound, explore};
use crate::world::{Latch, Task, World};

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
    explore("", Bound::Preemptions(1), || {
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

/// Sends all that `sender` offers until it sleeps with no wake-up owed. Returns how far it got.
fn send_all(sender: &mut Sender, latch: &Arc<Latch>, now: Instant) -> u64 {
    let mut sent = 0;
    loop {
        let wakes = latch.wakes();
        match sender.poll(now, Output::Ready, &latch.waker()) {
            Step::Send(wal) => {
                sender.sent(wal.end);
                sent = wal.end.get();
            }
            Step::Sleep(_) if latch.wakes() == wakes => return sent,
            _ => {}
        }
    }
}

fn started(world: &World, standby: Standby, from: u64, now: Instant) -> Sender {
    let config = Config::default().timeout(Duration::ZERO);
    let mut sender = Sender::new(&world.rep, standby, config).unwrap();
    sender.start(Lsn::new(from), now).unwrap();
    sender
}

#[test]
fn a_named_consumer_sees_a_standbys_reply_or_is_woken_by_it() {
    explore("", Bound::Preemptions(1), || {
        let (world, latch, now) = (World::with_wal("a", 10), Latch::new(), Instant::now());
        let (a, mut cdc) = alone(|| {
            let a = world.connect_at("a", 10);
            let mut cdc = started(&world, Standby::new("cdc").kind(Kind::Logical), 0, now);
            send_all(&mut cdc, &latch, now);
            let (positions, time) = (Positions::all(Lsn::new(10)), Timestamp::default());
            cdc.receive(StandbyMessage::Reply { positions, time, reply_requested: false }, now)
                .unwrap();
            // This is established at once, so that the reply below may go by the hints.
            world.set_policy("ANY 2 (a, cdc)");
            world.rep.advance_wal_end(Lsn::new(20));
            (a, cdc)
        });
        let (reply, wakes) = (a.replying_meanwhile(20), latch.wakes());
        let step = cdc.poll(now, Output::Ready, &latch.waker());
        let _a = reply.join().unwrap();
        let saw_it = step == Step::Send(Lsn::new(10)..Lsn::new(20));
        assert!(saw_it || latch.wakes() > wakes, "the consumer sleeps on");
    });
}

#[test]
fn a_consumer_gets_no_wal_that_was_written_after_the_policy_dropped_it() {
    explore("", Bound::Preemptions(1), || {
        let (world, latch, now) = (World::with_wal("cdc", 10), Latch::new(), Instant::now());
        let mut cdc = alone(|| {
            let mut cdc = started(&world, Standby::new("cdc").kind(Kind::Logical), 0, now);
            assert_eq!(send_all(&mut cdc, &latch, now), 10);
            cdc
        });
        let host = world.spawn(|world| {
            world.set_policy("a");
            world.rep.advance_wal_end(Lsn::new(20));
        });
        let step = cdc.poll(now, Output::Ready, &latch.waker());
        assert!(matches!(step, Step::Sleep(_)), "{step:?}");
        host.join().unwrap();
    });
}

#[test]
fn a_standby_that_gets_a_vote_is_asked_or_its_sender_is_woken() {
    explore("", Bound::Preemptions(2), || {
        let (world, latch, now) = (World::with_wal("a", 10), Latch::new(), Instant::now());
        let mut b = alone(|| started(&world, Standby::new("b"), 10, now));
        let host = world.spawn(|world| world.set_policy("b"));
        let step = b.poll(now, Output::Ready, &latch.waker());
        host.join().unwrap();
        assert!(matches!(step, Step::Keepalive { .. }) || latch.wakes() > 0, "it sleeps on");
    });
}
