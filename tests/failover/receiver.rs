use std::time::Duration;

use syncrep::failover::Publishes::AfterSync;
use syncrep::failover::{ClusterRecord, Failover, Term};
use syncrep::primary::Primary;
use syncrep::protocol::Message;
use syncrep::receiver::{Disconnect, LeadError, Step, Task};
use syncrep::sender::{Output, SenderMessage, StandbyMessage};
use syncrep::{Level, Lsn, Unconfirmed};

use crate::machine::{Machine, at_once, cluster, wal, wal_until};
use crate::memory::MemoryStore;
use crate::support::{peek, policy, positions};

fn reply(end: u64, applied: u64, reply_requested: bool) -> Message<'static> {
    let positions = positions(end, end, applied);
    Message::Standby(StandbyMessage::Reply { positions, time: Default::default(), reply_requested })
}

fn keepalive(position: u64, reply_requested: bool) -> Message<'static> {
    Message::Sender(SenderMessage::Keepalive {
        position: position.into(),
        time: Default::default(),
        reply_requested,
    })
}

fn welcome(primary: &Primary<MemoryStore>, machine: &mut Machine) -> Message<'static> {
    let hello = machine.hello();
    Message::Welcome(primary.office().welcome(&hello, Default::default(), machine.now).unwrap().1)
}

fn streaming() -> Machine {
    let (_, _, [_, b]) = cluster("b", AfterSync);
    b
}

#[test]
fn an_old_primary_promises_then_truncates_then_stores_the_history_and_only_then_replies() {
    let (store, old, [mut a, mut b, mut c]) = cluster("ANY 1 (a, b, c)", AfterSync);
    a.write(old.rep(), b"tail");
    let mut a = Machine::open(a.receiver.state().clone(), &a.log);
    let new = b.take_over(&mut [&mut c], &store, AfterSync);
    b.write(new.rep(), b"something longer");

    let welcome = welcome(&new, &mut a);
    a.receive(welcome).unwrap();
    let mut steps = Vec::new();
    while let Step::Durably(task) = a.receiver.poll(a.now, Output::Ready) {
        assert!(
            matches!(a.receiver.poll(a.now, Output::Ready), Step::Durably(again) if again == task)
        );
        assert_eq!(a.receiver.report(), None);
        steps.push(match task {
            Task::Store(state) => {
                format!("promise {}, history {}", state.promised(), state.history().term())
            }
            task => format!("{task:?}"),
        });
        a.receiver.done();
    }
    assert_eq!(steps, ["promise 3, history 2", "Truncate(0/4)", "promise 3, history 3"]);
}

#[test]
fn the_first_reply_comes_at_once_and_later_ones_only_after_the_sync() {
    let (_, primary, [_, mut b]) = cluster("b", AfterSync);
    let welcome = welcome(&primary, &mut b);
    b.receive(welcome).unwrap();
    b.work();
    assert_eq!(std::mem::take(&mut b.sent), [reply(4, 0, false)]);

    b.receive(wal(4, b"two ")).unwrap();
    b.receive(keepalive(8, true)).unwrap();
    // Nothing has been handed out, so there is nothing to have done.
    b.receiver.done();
    assert!(matches!(b.receiver.poll(b.now, Output::Ready), Step::Durably(Task::Sync)));
    // This comes while the sync is under way.
    b.receive(wal(8, b"three")).unwrap();
    b.receive(wal(13, b"!")).unwrap();
    b.receiver.done();
    b.work();
    assert_eq!((b.tasks, b.sent), (vec![Task::Sync], vec![reply(14, 0, false)]));
}

/// Otherwise a watermark could fall inside a record, where a new primary may write a shorter one.
#[test]
fn a_flush_is_reported_only_up_to_an_end_that_the_primary_published() {
    let mut b = streaming();
    for (wal_end, start, data) in [(12, 4, "a lo"), (20, 8, "ng\n!"), (20, 12, "one ")] {
        b.receive(wal_until(wal_end, start, data.as_bytes())).unwrap();
        b.work();
    }
    let reported = b.sent.iter().map(|message| match message {
        Message::Standby(StandbyMessage::Reply { positions, .. }) => *positions,
        other => panic!("{other:?}"),
    });
    assert!(reported.eq([positions(8, 4, 0), positions(12, 12, 0), positions(16, 12, 0)]));

    // However many ends it is told of ahead of its log, it gets to the last.
    (0..5000).for_each(|n| b.receive(wal_until(100_000 + n, 16 + n, b"x")).unwrap());
    b.receive(wal_until(104_999, 5016, &vec![0; 104_999 - 5016])).unwrap();
    b.work();
    assert_eq!(b.sent.pop(), Some(reply(104_999, 0, false)));
}

#[test]
fn a_gap_a_repeat_and_a_message_out_of_place_end_the_connection() {
    for message in [wal(5, b"x"), wal(3, b"x"), keepalive(5, false)] {
        let mut b = streaming();
        assert!(
            matches!(b.receive(message), Err(Disconnect::Gap { expected, .. }) if expected.get() == 4)
        );
        assert_eq!((b.receive(wal(4, b"x")), &b.log[..]), (Ok(()), &b"one "[..]));
    }
    assert_eq!(streaming().receive(reply(4, 0, false)), Err(Disconnect::Unexpected));

    let (_, primary, [_, mut b]) = cluster("b", AfterSync);
    let welcome = welcome(&primary, &mut b);
    b.receive(welcome).unwrap();
    assert_eq!(b.receive(wal(4, b"before its reply")), Err(Disconnect::Unexpected));
}

#[test]
fn a_silent_primary_is_pinged_and_then_given_up() {
    let mut b = streaming();
    let start = b.now;
    assert_eq!(b.work(), Some(start + Duration::from_secs(30)));
    b.now += Duration::from_secs(30);
    assert_eq!(
        (b.work(), std::mem::take(&mut b.sent)),
        (Some(start + Duration::from_secs(60)), vec![reply(4, 0, true)])
    );
    b.now += Duration::from_secs(30);
    assert_eq!((b.work(), b.disconnect), (None, Some(Disconnect::TimedOut)));
}

#[test]
fn the_timeout_runs_before_the_welcome_and_while_blocked_but_not_during_a_sync() {
    let mut b = streaming();
    b.receive(wal(4, b"x")).unwrap();
    b.now += Duration::from_secs(100);
    b.work();
    assert_eq!((b.disconnect.take(), b.sent.len()), (None, 1));

    let late = b.now + Duration::from_secs(60);
    assert!(matches!(b.receiver.poll(b.now, Output::Blocked), Step::Sleep(at) if at == Some(late)));
    assert!(matches!(
        b.receiver.poll(late, Output::Blocked),
        Step::Disconnect(Disconnect::TimedOut)
    ));
    b.hello();
    assert!(matches!(b.receiver.poll(late, Output::Ready), Step::Disconnect(Disconnect::TimedOut)));
}

#[test]
fn it_learns_what_is_confirmed_as_far_as_its_own_durable_log_goes() {
    let mut b = streaming();
    b.receive(Message::Confirmed(Lsn::new(7))).unwrap();
    b.work();
    b.receive(wal(4, b"two three")).unwrap();
    assert!(matches!(b.receiver.poll(b.now, Output::Ready), Step::Durably(Task::Sync)));
    assert_eq!(b.receiver.confirmed(), Lsn::new(4));
    b.receiver.applied(Lsn::new(4));
    b.work();
    assert_eq!((b.receiver.confirmed(), b.sent), (Lsn::new(7), vec![reply(13, 4, false)]));
}

#[test]
fn a_promise_ends_the_stream_and_shuts_out_the_old_term() {
    let (store, old, [_, mut b]) = cluster("b", AfterSync);
    let stale = welcome(&old, &mut b);
    let [earlier, later] = [(); 2].map(|()| at_once(Failover::begin(&store)).unwrap());
    b.receiver.fence(&later.fence()).unwrap();
    assert_eq!(b.receiver.report(), None);
    let promised = Disconnect::Promised(Term::new(4));
    assert_eq!(b.receive(stale.clone()), Err(promised.clone()));
    assert_eq!(b.receiver.fence(&earlier.fence()), Err(promised.clone()));
    b.hello();
    assert_eq!((b.receive(stale), b.sent), (Err(promised), vec![]));
}

#[test]
fn another_clusters_nodes_change_nothing() {
    let (_, primary, [_, mut b]) = cluster("b", AfterSync);
    let other = MemoryStore::default();
    at_once(ClusterRecord::create(&other, "other", policy("b"))).unwrap();
    let mut stranger = Machine::new("b", &other);
    let ours = welcome(&primary, &mut b);
    let refusal =
        primary.office().welcome(&stranger.hello(), Default::default(), b.now).unwrap_err();
    assert_eq!(refusal.to_string(), "the standby belongs to another cluster, \"other\"");
    assert_eq!(stranger.receive(ours), Err(Disconnect::OtherCluster("test".into())));

    let fences: Vec<_> =
        (0..5).map(|_| at_once(Failover::begin(&other)).unwrap().fence()).collect();
    assert_eq!(b.receiver.fence(&fences[4]), Err(Disconnect::OtherCluster("other".into())));
    b.work();
    stranger.work();
    assert!(b.tasks.is_empty() && stranger.tasks.is_empty());
}

#[test]
fn what_has_been_applied_is_never_truncated() {
    let (store, old, [mut a, mut b, mut c]) = cluster("ANY 1 (b, c)", AfterSync);
    a.write(old.rep(), b"two");
    drop(c.catch_up(&old, &a.log));
    c.receiver.applied(Lsn::MAX);
    at_once(ClusterRecord::accept_loss(&store, policy("b"))).unwrap();
    let new = b.take_over(&mut [], &store, AfterSync);
    let welcome = welcome(&new, &mut c);
    let refusal = c.receive(welcome).unwrap_err().to_string();
    assert!(
        refusal.contains("parts from ours at 0/4, but ours was applied up to 0/7"),
        "{refusal}"
    );
    c.work();
    assert_eq!(c.log, b"one two");
}

#[test]
fn a_fence_closes_the_primary_before_it_reports() {
    let (store, primary, [mut a, _]) = cluster("b", AfterSync);
    assert_eq!(a.receiver.connect(a.now), Err(Disconnect::Leading));
    a.write(primary.rep(), b"two");
    a.log.extend(b" and what was never published");
    let mut commit = primary.rep().wait(Lsn::new(7), Level::Flush);

    a.receiver.fence(&at_once(Failover::begin(&store)).unwrap().fence()).unwrap();
    assert_eq!(peek(&mut commit), Some(Err(Unconfirmed::Closed)));
    a.work();
    assert!(matches!(a.tasks[..], [Task::StepDown, Task::Truncate(_), Task::Store(_)]));
    assert_eq!(
        (a.receiver.report().unwrap().flushed(), &a.log[..]),
        (Lsn::new(7), &b"one two"[..])
    );
}

#[test]
fn dropping_the_primary_makes_the_node_a_standby_again() {
    let (_, primary, [mut a, _]) = cluster("b", AfterSync);
    drop(primary);
    a.hello();
    assert_eq!(a.tasks, [Task::StepDown, Task::Truncate(Lsn::new(4))]);
}

#[test]
fn a_leader_fetches_the_chosen_log_and_starts_its_term_after_the_last_whole_record() {
    let (store, old, [mut a, mut b, mut c]) = cluster("ANY 1 (b, c)", AfterSync);
    a.write(old.rep(), b"two thr");
    drop(c.catch_up(&old, &a.log));
    let choice = b.choose(&mut [&mut c], &store);
    let lead = |machine: &mut Machine, end: u64| {
        machine.receiver.lead(&choice, end.into(), policy("c"), 8)
    };
    assert_eq!(
        (lead(&mut b, 4), lead(&mut c, 8)),
        (Err(LeadError::NotTheChosenLog), Err(LeadError::NotChosen))
    );

    // The source loses its disk after its report, and offers an empty log.
    b.receiver.fetch(&choice, b.now).unwrap();
    let empty = Machine::new("c", &store).receiver.hand_on(&b.greeting()).unwrap();
    assert_eq!(b.receive(Message::Welcome(empty)), Err(Disconnect::LogChanged));

    b.receiver.fetch(&choice, b.now).unwrap();
    let welcome = c.receiver.hand_on(&b.greeting()).unwrap();
    assert_eq!(welcome.start()..welcome.wal_end(), Lsn::new(4)..Lsn::new(11));
    b.receive(Message::Welcome(welcome)).unwrap();
    b.work();
    b.receive(wal(4, &c.log[4..])).unwrap();
    b.work();
    assert_eq!(b.disconnect, Some(Disconnect::Fetched));

    assert_eq!(lead(&mut b, 12), Err(LeadError::NotARecordEnd(Lsn::new(12))));
    lead(&mut b, 8).unwrap();
    b.work();
    assert_eq!((&b.log[..], b.receiver.state().history().start()), (&b"one two "[..], Lsn::new(8)));
}
