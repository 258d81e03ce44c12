//! Whether there is a quorum: in the status, and as a feed.

use std::task::Poll;

use fastrand::Rng;
use support::reference::{NAMES, Rule, Voter};
use support::*;
use syncrep::Quorum::{Met, NotRequired, Unmet};
use syncrep::{Feed, Level, Lsn, Policy, Quorum, SenderHandle, Standby, State, SyncRep};

fn by_level(rep: &SyncRep) -> [Quorum; 3] {
    Level::ALL.map(|level| rep.status().quorum(level))
}

/// Polls a feed as an executor would: at first, after a value, and when it has been woken.
struct Task {
    feed: Feed<Quorum>,
    wakes: Wakes,
    asleep_at: Option<usize>,
    latest: Option<Quorum>,
}

impl Task {
    fn new(feed: Feed<Quorum>) -> Self {
        Self { feed, wakes: Wakes::default(), asleep_at: None, latest: None }
    }

    fn latest(&mut self) -> Option<Quorum> {
        while self.asleep_at != Some(self.wakes.count()) {
            let wakes = self.wakes.count();
            match self.feed.poll_with(&self.wakes.waker()) {
                Poll::Pending => self.asleep_at = Some(wakes),
                Poll::Ready(None) => return None,
                Poll::Ready(value) => assert_ne!(std::mem::replace(&mut self.latest, value), value),
            }
        }
        self.latest
    }
}

#[test]
fn the_status_gives_the_quorum_the_absent_and_the_unconfirmed() {
    let rep = SyncRep::new(policy("ANY 2 (D, a, archiver, c, d)"), Lsn::new(5000), 4).unwrap();
    let _a = connect_at(&rep, "A", 4000);
    let mut archiver = connect(&rep, "archiver");
    assert_eq!(by_level(&rep), [Unmet; 3]);
    assert_eq!(Vec::from_iter(rep.status().absent()), ["D", "c"]);

    archiver.reply(positions(3000, 2000, 0)).unwrap();
    assert_eq!(by_level(&rep), [Met, Met, Unmet]);
    assert_eq!(Level::ALL.map(|level| rep.status().unconfirmed_bytes(level)), [2000, 3000, 5000]);

    rep.set_policy(Policy::empty());
    assert_eq!(by_level(&rep), [NotRequired; 3]);
    rep.set_policy(policy("*"));
    assert_eq!((by_level(&rep), rep.status().absent().len()), ([Met; 3], 0));
    rep.close();
    assert_eq!(by_level(&rep), [Unmet; 3]);
}

#[test]
fn an_empty_log_has_its_quorum_once_enough_have_replied() {
    let rep = SyncRep::new(policy("ANY 2 (a, b)"), Lsn::ZERO, 4).unwrap();
    let mut task = Task::new(rep.subscribe_quorum());
    let (_a, mut b) = (connect_at(&rep, "a", 0), connect(&rep, "b"));
    assert_eq!(task.latest(), Some(Unmet));
    b.reply(at(0)).unwrap();
    rep.advance_wal_end(Lsn::new(10));
    assert_eq!((task.latest(), by_level(&rep)), (Some(Met), [Met; 3]));
    b.reply(positions(10, 0, 0)).unwrap();
    assert_eq!(task.latest(), Some(Unmet), "a client that never flushes confirms nothing");

    let rep = SyncRep::new(policy("a"), Lsn::new(1), 4).unwrap();
    let _a = connect_at(&rep, "a", 0);
    assert_eq!(by_level(&rep), [Unmet; 3]);
}

#[test]
fn replies_that_only_move_forward_do_not_wake_a_feed() {
    let rep = coordinator("ANY 1 (a, b)");
    let mut a = connect_at(&rep, "a", 1);
    let mut b = rep.register(Standby::new("b").state(State::Catchup)).unwrap();
    b.reply(at(1)).unwrap();
    let mut task = Task::new(rep.subscribe_quorum());
    assert_eq!(task.latest(), Some(Met));
    (2..100).try_for_each(|offset| a.reply(at(offset)).and(b.reply(at(offset)))).unwrap();
    assert_eq!(task.wakes.count(), 0);
}

#[tokio::test]
async fn a_feed_ends_when_its_coordinator_has_gone() {
    let rep = coordinator("a");
    let mut feed = rep.subscribe_quorum();
    assert_eq!(feed.next().await, Some(Unmet));
    let task = tokio::spawn(async move { [feed.next().await, feed.next().await] });
    tokio::task::yield_now().await;
    drop(rep);
    assert_eq!(task.await.unwrap(), [None, None]);
}

#[test]
fn feeds_follow_random_histories_whether_or_not_their_policy_is_in_force() {
    let (mut rng, mut turns) = (Rng::with_seed(15), 0);
    for _ in 0..200 {
        let (watched, mut in_force) = (Rule::random(&mut rng), None);
        let rep = coordinator("");
        let mut of_watched = Task::new(rep.subscribe_quorum_of(policy(&watched.to_string())));
        let mut of_current = Task::new(rep.subscribe_quorum());
        let mut handles: [Option<SenderHandle>; NAMES.len()] = Default::default();
        for _ in 0..100 {
            let index = rng.usize(..NAMES.len());
            match (rng.u8(..12), &mut handles[index]) {
                (0, _) => {
                    in_force = (rng.u8(..4) > 0).then(|| Rule::random(&mut rng));
                    rep.set_policy(policy(
                        &in_force.iter().map(Rule::to_string).collect::<String>(),
                    ));
                }
                (_, absent @ None) => *absent = Some(connect(&rep, NAMES[index])),
                (1, present) => *present = None,
                (2, Some(handle)) => handle.set_voting(rng.u8(..4) > 0),
                (3, Some(handle)) => handle.set_state(State::Catchup),
                (4..7, Some(handle)) => handle.set_state(State::Streaming),
                (_, Some(handle)) => handle.reply(at(rng.u64(..6))).unwrap(),
            }
            let voters: Vec<_> = handles.iter().flatten().filter_map(voter).collect();
            let expected = |rule: &Rule| rule.decide(&voters).map_or(Unmet, |_| Met);
            turns += usize::from(of_watched.latest != Some(expected(&watched)));
            assert_eq!(of_watched.latest(), Some(expected(&watched)));
            assert_eq!(of_current.latest(), Some(in_force.as_ref().map_or(NotRequired, expected)));
            assert_eq!(of_current.latest, Some(rep.status().quorum(Level::Flush)));
        }
    }
    assert!(turns > 600, "{turns}");
}

fn voter(handle: &SenderHandle) -> Option<Voter> {
    let (data, name) = (handle.snapshot(), handle.name().to_owned());
    let position = data.positions().get(Level::Flush).get();
    let votes = data.is_voting() && data.state() == State::Streaming && position > 0;
    votes.then(|| Voter { identity: name.clone(), name, slot: data.slot(), position })
}
