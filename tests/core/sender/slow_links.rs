//! Random delays, silence and disconnects, under a host that polls only when it must.

use std::collections::VecDeque;

use fastrand::Rng;

use super::*;

/// A logical standby behind a slow link. It replies only to what it receives, and its sender is
/// polled only when the host would poll it.
struct Link {
    rig: Rig,
    /// Arrival times and positions, in order.
    outbound: VecDeque<(u64, u64)>,
    inbound: VecDeque<(u64, u64)>,
    deadline: Option<Instant>,
    seen_wakes: usize,
    announced: u64,
    /// Since when nothing gets through.
    cut_at: Option<u64>,
}

impl Link {
    fn new(rep: &SyncRep, name: &str, held: u64, epoch: Instant, now: u64) -> Self {
        let mut rig = Rig { epoch, ..Rig::on(rep, name, held, config()) };
        rig.sender.start(held.into(), rig.time(now)).unwrap();
        let (outbound, inbound) = (VecDeque::new(), VecDeque::from([(now, held)]));
        Self {
            rig,
            outbound,
            inbound,
            deadline: Some(epoch),
            seen_wakes: 0,
            announced: 0,
            cut_at: None,
        }
    }

    /// Returns whether the connection goes on.
    fn tick(&mut self, now: u64, held: &mut u64, rng: &mut Rng) -> bool {
        let is_up = self.cut_at.is_none();
        let arrived = |queue: &mut VecDeque<(u64, u64)>| {
            queue.front().filter(|message| is_up && message.0 <= now)?;
            queue.pop_front().map(|message| message.1)
        };
        while let Some(position) = arrived(&mut self.outbound) {
            *held = position.max(*held);
            self.inbound.push_back((now + rng.u64(..50), *held));
        }
        let mut awake = self.deadline.is_some_and(|deadline| deadline <= self.rig.time(now))
            || self.rig.wakes.count() > self.seen_wakes;
        while let Some(position) = arrived(&mut self.inbound) {
            self.rig.reply(now, at(position), false);
            awake = true;
        }
        self.seen_wakes = self.rig.wakes.count();
        for _ in (0..100).filter(|_| awake) {
            let position = match self.rig.poll(now) {
                Step::Send(wal) if rng.bool() => {
                    self.rig.sender.skipped(wal.end);
                    continue;
                }
                Step::Send(wal) => {
                    self.rig.sender.sent(wal.end);
                    wal.end.get()
                }
                Step::Keepalive { position, reply_requested } => {
                    assert!(reply_requested || position.get() > self.announced, "announced twice");
                    self.announced = position.get();
                    position.get()
                }
                Step::Sleep(deadline) => {
                    assert!(deadline > Some(self.rig.time(now)));
                    self.deadline = deadline;
                    return true;
                }
                step => {
                    assert_eq!(step, Step::Disconnect(Disconnect::TimedOut));
                    assert!(self.cut_at.is_some(), "a healthy standby timed out");
                    return false;
                }
            };
            self.outbound.push_back((now + rng.u64(..50), position));
        }
        assert!(!awake, "the sender never sleeps");
        assert!(self.cut_at.is_none_or(|cut| now <= cut + 1010), "the timeout was missed");
        true
    }
}

#[test]
fn simulated_delays_silence_and_disconnects_stall_nothing() {
    let (mut prompt, mut timeouts) = (0, 0);
    for seed in 0..30 {
        let (mut rng, epoch) = (Rng::with_seed(seed), Instant::now());
        let rep = SyncRep::new(policy("ANY 2 (a, b, c)"), Lsn::new(1), 4).unwrap();
        let (mut links, mut held) = ([None, None, None], [1; 3]);
        let (mut written_at, mut troubled_at) = (0, 0);
        for now in (0..20_000).step_by(5) {
            if rng.u8(..60) == 0 {
                rep.advance_wal_end(Lsn::new(rep.wal_end().get() + rng.u64(1..100)));
                written_at = now;
            }
            for ((slot, held), name) in links.iter_mut().zip(&mut held).zip(["a", "b", "c"]) {
                let link = slot.get_or_insert_with(|| Link::new(&rep, name, *held, epoch, now));
                link.cut_at = link.cut_at.or((rng.u16(..2000) == 0).then_some(now));
                let (is_cut, timed_out) = (link.cut_at.is_some(), !link.tick(now, held, &mut rng));
                timeouts += usize::from(timed_out);
                if timed_out || rng.u16(..2000) == 0 {
                    *slot = None;
                }
                troubled_at = if is_cut || slot.is_none() { now } else { troubled_at };
            }
            assert!(held.iter().filter(|&&held| held >= flushed(&rep)).count() >= 2, "seed {seed}");
            // A round trip, and far less than the ping that would cover for a stall.
            if now > written_at.max(troubled_at) + 120 {
                assert_eq!(rep.watermark(Level::Flush), rep.wal_end(), "seed {seed} at {now}");
                prompt += 1;
            }
        }
    }
    assert!(prompt > 10_000 && timeouts > 50);
}
