//! Threads and tokio tasks commit while standbys churn, policies change, and waits time out,
//! are abandoned and are pipelined.
//!
//! It runs for `SYNCREP_STRESS_SECONDS`, by default one: see scripts/stress.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use support::oracle::{Oracle, Watched};
use support::{counting, policy};
use syncrep::{Confirmed, Level, Lsn, State, SyncRep, Unconfirmed, Wait};

/// No policy lists `z`. `c` is slow to come back.
const NAMES: [&str; 4] = ["a", "b", "c", "z"];
const POLICIES: [&str; 8] = [
    "ANY 2 (a, b, c)",
    "FIRST 1 (a, b, c)",
    "FIRST 1 (c, b, a)",
    "FIRST 2 (a, b, c)",
    "FIRST 2 (c, b, a)",
    "ALL (a, ANY 1 (b, c))",
    "ANY 1 (ALL (a, b), ALL (b, c))",
    "FIRST 1 (ALL (a, c), b)",
];
/// Only a lost wake-up takes this long. It is a guard against a hang, not a measure of speed.
const STRANDED: Duration = Duration::from_secs(120);

struct Stress {
    rep: SyncRep,
    wal_end: AtomicU64,
    oracle: Oracle,
    stop_committing: AtomicBool,
    stop_replying: AtomicBool,
    confirmed: AtomicU64,
    unconfirmed: AtomicU64,
}

impl Stress {
    fn commit(&self, rng: &mut Rng) -> Wait {
        let lsn = Lsn::new(self.wal_end.fetch_add(1, SeqCst) + 1);
        self.rep.advance_wal_end(lsn);
        self.rep.wait(lsn, rng.choice(Level::ALL).unwrap())
    }

    fn record(&self, outcome: Result<Confirmed, Unconfirmed>) {
        let Ok(confirmed) = outcome else {
            self.unconfirmed.fetch_add(1, SeqCst);
            return;
        };
        assert!(confirmed.lsn() <= self.oracle.ceiling(), "false confirmation: {confirmed:?}");
        self.confirmed.fetch_add(1, SeqCst);
    }

    fn commit_on_thread(&self, mut rng: Rng) {
        while !self.stop_committing.load(SeqCst) {
            let mut wait = self.commit(&mut rng);
            self.record(match rng.u8(..10) {
                0 => wait.block_for(Duration::from_micros(rng.u64(..200))),
                1 => wait.cancel(),
                _ => block(&mut wait),
            });
        }
    }

    /// Keeps hundreds of commits pending, and sees each through.
    fn pipeline(&self, mut rng: Rng) {
        let (mut pending, depth) = (VecDeque::new(), rng.usize(100..1000));
        while !self.stop_committing.load(SeqCst) {
            pending.push_back(self.commit(&mut rng));
            if pending.len() > depth {
                self.record(block(&mut pending.pop_front().unwrap()));
            }
        }
        pending.iter_mut().for_each(|wait| self.record(block(wait)));
    }

    /// Starts waits in bursts, some of them beyond the WAL, and drops them in any order.
    fn abandon(&self, mut rng: Rng) {
        while !self.stop_committing.load(SeqCst) {
            let start = |_| {
                let lsn = self.wal_end.load(SeqCst) + rng.u64(..100);
                let mut wait = self.rep.wait(lsn.into(), Level::Flush);
                let _ = rng.bool().then(|| wait.poll_with(Waker::noop()));
                wait
            };
            let mut burst: Vec<_> = (0..600).map(start).collect();
            rng.shuffle(&mut burst);
            drop(burst);
            // It never blocks otherwise, and would leave the others little of the processors.
            thread::sleep(Duration::from_micros(100));
        }
    }

    async fn commit_on_task(self: Arc<Self>, mut rng: Rng) {
        while !self.stop_committing.load(SeqCst) {
            let mut wait = self.commit(&mut rng);
            match rng.u8(..10) {
                0 => drop(tokio::time::timeout(Duration::ZERO, wait).await),
                1 => {
                    let canceller = wait.canceller();
                    let cancel = tokio::spawn(async move { canceller.cancel() });
                    let outcome = wait.await;
                    assert_eq!(cancel.await.unwrap(), outcome);
                    self.record(outcome);
                }
                _ => tokio::select! {
                    biased;
                    () = tokio::time::sleep(STRANDED) => panic!("stranded: {wait:?}"),
                    outcome = &mut wait => self.record(outcome),
                },
            }
            tokio::task::yield_now().await;
        }
    }

    /// Replies only when the WAL has grown, so that no repeated reply covers for a lost decision.
    fn standby(&self, index: usize, mut rng: Rng) {
        let mut _lingering = None;
        while !self.stop_replying.load(SeqCst) {
            let mut sender = Watched::connect(&self.oracle, NAMES[index]);
            let mut wal = self.rep.subscribe_wal_end();
            for reply in 0..rng.u32(2..200) {
                let Some(end) = wal.block() else { return };
                match rng.u8(..20) {
                    0 => sender.reply(0),
                    1 => sender.reply(end.lsn().get() / 2),
                    2 => sender.set_state(State::Catchup),
                    _ => {}
                }
                sender.reply(end.lsn().get());
                if reply == 0 || !sender.is_streaming() {
                    sender.set_state(State::Streaming);
                }
            }
            _lingering = rng.bool().then_some(sender);
            if NAMES[index] == "c" {
                thread::sleep(Duration::from_micros(rng.u64(..3000)));
            }
        }
    }

    fn operate(&self, rng: &mut Rng) {
        if rng.u8(..20) == 0 {
            self.oracle.set_policy("");
        }
        self.oracle.set_policy(rng.choice(POLICIES).unwrap());
        let status = self.rep.status();
        assert!(status.watermarks().get(Level::Flush) <= status.wal_end());
        thread::sleep(Duration::from_micros(rng.u64(..2000)));
    }
}

fn block(wait: &mut Wait) -> Result<Confirmed, Unconfirmed> {
    // Waking at the deadline would find the watermark, and hide the loss.
    let deadline = Instant::now() + STRANDED;
    let outcome = wait.block_until(deadline);
    assert!(Instant::now() < deadline, "stranded: {wait:?}");
    outcome
}

#[test]
fn nothing_is_falsely_confirmed_stranded_or_leaked() {
    support::run_alone!();
    let seconds = std::env::var("SYNCREP_STRESS_SECONDS").map_or(1, |n| n.parse().unwrap());
    let rep = SyncRep::new(policy(POLICIES[0]), Lsn::ZERO, 8).unwrap();
    let stress = &Arc::new(Stress {
        oracle: Oracle::new(&rep, POLICIES[0]),
        rep,
        wal_end: AtomicU64::new(0),
        stop_committing: AtomicBool::new(false),
        stop_replying: AtomicBool::new(false),
        confirmed: AtomicU64::new(0),
        unconfirmed: AtomicU64::new(0),
    });
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let mut rng = Rng::with_seed(seconds);
    let on_thread = |rng: &mut Rng, work: fn(&Stress, usize, Rng), index| {
        let (stress, rng) = (Arc::clone(stress), rng.fork());
        thread::spawn(move || work(&stress, index, rng))
    };
    let standbys = [0, 1, 2, 3].map(|index| on_thread(&mut rng, Stress::standby, index));

    // Each round ends with the policy left alone and the last commits in flight. A wake-up that
    // is lost then has no later event to deliver it.
    let start = Instant::now();
    let mut live_bytes = Vec::with_capacity(seconds as usize * 50 + 20);
    while start.elapsed().as_secs() < seconds || live_bytes.len() < 20 {
        stress.stop_committing.store(false, SeqCst);
        let commit = |stress: &Stress, index, rng| match index {
            0 => stress.pipeline(rng),
            1 => stress.abandon(rng),
            _ => stress.commit_on_thread(rng),
        };
        let threads = [0, 1, 2, 3, 4, 5].map(|index| on_thread(&mut rng, commit, index));
        let tasks = [(); 64].map(|()| runtime.spawn(Arc::clone(stress).commit_on_task(rng.fork())));
        (0..25).for_each(|_| stress.operate(&mut rng));
        stress.stop_committing.store(true, SeqCst);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        tasks.into_iter().for_each(|task| runtime.block_on(task).unwrap());
        if live_bytes.len() < live_bytes.capacity() {
            live_bytes.push(counting::live_bytes());
        }
    }
    let status = stress.rep.status();
    assert_eq!(Level::ALL.map(|level| status.waits(level).waiting()), [0; 3]);
    stress.stop_replying.store(true, SeqCst);
    stress.oracle.close();
    standbys.into_iter().for_each(|thread| thread.join().unwrap());
    let faults = stress.oracle.faults();
    assert!(faults.is_empty(), "{faults:#?}");

    // The lowest of several rounds, since garbage waits a moment for its epoch.
    let (early, late) = (&live_bytes[..10], &live_bytes[live_bytes.len() - 10..]);
    let grown = late.iter().min().unwrap() - early.iter().min().unwrap();
    let (confirmed, unconfirmed) = (stress.confirmed.load(SeqCst), stress.unconfirmed.load(SeqCst));
    println!(
        "{confirmed} confirmed and {unconfirmed} unconfirmed waits under {} policies; memory grew \
         by {grown} bytes",
        status.policy_version()
    );
    assert!(confirmed > 0 && unconfirmed > 0);
    // Each round's threads get new shards until there are 32 at each level, and each keeps up to
    // 32 kB of spare room under this load. A leak of one waiter in a thousand would soon pass that.
    assert!(grown < 3 << 20);
}
