//! Where a term meets the coordinator's threads.

use std::io;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use syncrep_modelled::failover::{
    ClusterRecord, Failover, History, NodeState, Publishes, Store, Term,
};
use syncrep_modelled::primary::Primary;
use syncrep_modelled::receiver::{self, Receiver};
use syncrep_modelled::sender::{self, Output, Sender, StandbyMessage};
use syncrep_modelled::{Level, Lsn, Positions, Standby, SyncRep, Unconfirmed};

use crate::explore::{Bound, explore};
use crate::world::{BOTH, Latch, World};

#[derive(Default)]
struct MemoryStore(Mutex<Option<Vec<u8>>>);

/// Only one thread uses it, so the old value is always the current one.
impl Store for MemoryStore {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().clone())
    }

    async fn compare_and_swap(&self, _: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        *self.0.lock().unwrap() = Some(new.to_vec());
        Ok(true)
    }
}

fn at_once<T, E: std::fmt::Debug>(future: impl Future<Output = Result<T, E>>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome.unwrap(),
        Poll::Pending => unreachable!(),
    }
}

fn do_tasks(receiver: &mut Receiver) -> receiver::Step {
    loop {
        match receiver.poll(Instant::now(), Output::Ready) {
            receiver::Step::Durably(_) => receiver.done(),
            step => return step,
        }
    }
}

fn in_office(policy: &str) -> (Receiver, Primary<MemoryStore>) {
    let store = MemoryStore::default();
    let record = at_once(ClusterRecord::create(&store, "model", "a".parse().unwrap()));
    let mut receiver =
        Receiver::new(NodeState::new("a", &record).unwrap(), Lsn::ZERO, Default::default());
    let mut failover = at_once(Failover::begin(&store));
    receiver.fence(&failover.fence()).unwrap();
    let _ = do_tasks(&mut receiver);
    failover.add(receiver.report().unwrap());
    receiver
        .lead(&failover.decide(|_| true).unwrap(), Lsn::ZERO, policy.parse().unwrap(), 2)
        .unwrap();
    let receiver::Step::Lead(mandate) = do_tasks(&mut receiver) else { unreachable!() };
    (receiver, at_once(Primary::take_office(mandate, store, Publishes::AfterSync)))
}

/// A failover may go by the old primary's report alone.
#[test]
fn a_fenced_primary_reports_all_that_it_acknowledges() {
    for policy in ["b", ""] {
        explore(policy, Bound::Preemptions(3), move || {
            let (mut receiver, primary) = in_office(policy);
            let (rep, commit) = (primary.rep().clone(), Lsn::new(100));
            let mut b = rep.register(Standby::new("b")).unwrap();
            let committer = loom::thread::spawn(move || {
                rep.advance_wal_end(commit);
                b.reply(Positions::all(commit)).unwrap();
                (rep.wait(commit, Level::Flush).cancel(), b)
            });
            receiver.promise(Term::new(9));
            let _ = do_tasks(&mut receiver);
            let reported = receiver.report().unwrap().flushed();
            if let (Ok(_) | Err(Unconfirmed::NotRequired), _) = committer.join().unwrap() {
                assert_eq!(reported, commit);
            }
        });
    }
}

#[test]
fn no_race_of_replies_confirms_below_the_floor() {
    for policy in BOTH {
        explore(policy, Bound::Preemptions(2), move || {
            let history = History::default().begin(Term::new(2), Lsn::new(100)).unwrap();
            let world = World::around(
                SyncRep::in_term("", history, policy.parse().unwrap(), Lsn::new(200), 4).unwrap(),
            );
            let (a, b) = (world.connect_at("a", 100), world.connect_at("b", 90));
            let a = a.replying_meanwhile(90);
            let _peers = (b.replying(100), a.join().unwrap());
            assert!([0, 100].contains(&world.flushed()), "{} is confirmed", world.flushed());
        });
    }
}

#[test]
fn a_confirmation_is_never_credited_to_a_policy_that_does_not_vouch_for_it() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("a");
        let _a = world.connect_at("a", 100);
        let confirmed = world.wait(100).block().unwrap();
        let change = world.spawn(|world| world.set_policy("b"));
        let versions = world.rep.confirmed_under(confirmed);
        change.join().unwrap();
        assert_eq!(versions.start().get(), 1, "b has confirmed nothing");
    });
}

#[test]
fn a_quiet_sender_is_woken_to_announce_a_confirmation() {
    explore("", Bound::Preemptions(2), || {
        let (world, now, latch) = (World::with_wal("b", 100), Instant::now(), Latch::new());
        let config = sender::Config::default().confirmation_delay(Duration::ZERO);
        let mut a = Sender::new(&world.rep, Standby::new("a"), config).unwrap();
        let end =
            a.start_from_history(&History::default(), Lsn::new(100), Term::FIRST, now).unwrap();
        let (positions, time) = (Positions::all(end), Default::default());
        a.receive(StandbyMessage::Reply { positions, time, reply_requested: false }, now).unwrap();

        let b = world.connect("b").replying_meanwhile(100);
        let _ = a.poll(now, Output::Ready, &latch.waker());
        let _b = b.join().unwrap();
        assert!(a.confirmed() == end || latch.wakes() > 0, "the standby is never told");
    });
}
