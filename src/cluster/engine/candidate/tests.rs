use crate::cluster::engine::rig::*;
use crate::cluster::engine::{Answer, Event};
use crate::cluster::failover::{History, SWAP_ATTEMPTS};
use crate::cluster::protocol::Welcome;

/// a is gone, and only c has its last commit.
fn with_b_behind() -> Cluster {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.crash("b");
    assert!(cluster.commit(&leader, b"two ").is_ready());
    cluster.open("b");
    cluster.crash("a");
    cluster
}

#[test]
fn it_asks_raises_fences_and_takes_office_in_that_order() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.crash("a");
    cluster.take_over("b").unwrap();
    let steps = cluster.trace("b", &["record swap", "send poll", "send fence", "store promise 3"]);
    let [promise, history] =
        [2, 3].map(|term| format!("store promise 3, history {term}, synced 4"));
    assert_eq!(
        steps[..6],
        ["send poll", "record swap", "send fence", &promise, &history, "record swap"]
    );
}

#[test]
fn it_fetches_the_best_log_and_starts_after_the_last_whole_record() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.crash("b");
    assert!(cluster.commit(&leader, b"two ").is_ready());
    cluster.crash("c");
    cluster.open("b");
    let (state, peer) = (cluster.state("a"), cluster.play("a"));
    // The stream to b breaks off in the middle of a record.
    cluster.say(peer, &Message::Welcome(Welcome::of(&state, Lsn::new(4), Lsn::new(14))));
    cluster.say(peer, &wal(4, b"two thr", 14));
    assert_eq!(cluster.node("b").log, b"one two thr");

    cluster.open("c");
    let leader = cluster.take_over("c").unwrap();
    assert!(cluster.trace("c", &["append"]).contains(&"append 8..11".into()));
    assert_eq!((leader.rep().wal_end().get(), &cluster.node("c").log[..]), (8, &b"one two "[..]));
}

#[test]
fn one_that_cannot_succeed_leaves_the_term_as_it_is() {
    type Case = (fn(&mut Cluster), &'static str);
    let cases: [Case; 4] = [
        (|cluster| cluster.node("b").hangs = &["sync"], "this node's disk does not answer"),
        (|cluster| cluster.node("b").hangs = &["store"], "this node's disk does not answer"),
        (
            |cluster| cluster.node("c").is_cut_off = true,
            r#""c": the connection failed: no answer in 10s"#,
        ),
        (|cluster| cluster.node("c").fails = &["read"], "the log could not be read: on purpose\""),
    ];
    for (upset, why) in cases {
        let mut cluster = with_b_behind();
        upset(&mut cluster);
        let error = cluster.take_over("b").unwrap_err().to_string();
        assert!(error.ends_with(why) && cluster.record().term().get() == 2, "{error}");
    }
}

#[test]
fn one_with_a_full_history_leaves_the_term_as_it_is() {
    let mut cluster = Cluster::new("a", &["a"]);
    let terms = crate::limits::HISTORY_TERMS as u64;
    let history = (1..=terms).map(|term| (Term::new(term), Lsn::new(term - 1)));
    let history = History::from_terms(history.collect()).unwrap();
    cluster.change_record(|record| record.raise_term_beyond(Term::new(terms)));
    let state = NodeState { history, ..NodeState::new("a", &cluster.record()).unwrap() };
    (cluster.node("a").state, cluster.node("a").log) =
        (Some(state.encode()), vec![b' '; terms as usize]);
    cluster.open("a");
    assert!(matches!(cluster.take_over("a"), Err(Error::History(_))));
    assert_eq!(cluster.record().term().get(), terms + 1);
}

#[test]
fn a_fetch_that_fails_is_made_from_another_node() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.crash("b");
    assert!(cluster.commit(&leader, b"two ").is_ready());
    cluster.open("b");
    // Its first byte can be read, so the poll finds nothing wrong.
    cluster.node("c").fails = &["read 4..8"];
    cluster.take_over("b").unwrap();
    assert_eq!(cluster.node("b").log, b"one two ");
    assert!(cluster.trace("c", &["read"]).contains(&"read 4..8".into()));
}

#[test]
fn one_that_is_overtaken_does_not_take_office() {
    let mut cluster = with_b_behind();
    cluster.node("b").hangs = &["find end"];
    let request = cluster.engine("b").take_over();
    cluster.settle();
    cluster.fence("c");
    cluster.heal("b");
    assert!(matches!(
        cluster.outcome("b", request),
        Some(Err(Error::Record(RecordError::Deposed(_))))
    ));
    assert_eq!(cluster.record().primary(), Some("a"));
}

#[test]
fn a_new_disk_is_on_the_roster_before_it_says_that_it_is_rebuilt() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.wipe("b");
    cluster.node("b").hangs = &["store promise 3, history 3"];
    cluster.engine("b").take_over();
    cluster.settle();
    let state = cluster.state("b");
    assert!(state.is_rebuilding() && !cluster.node("b").held.is_empty());
    assert_eq!(cluster.record().roster.get("b").copied(), state.runs.latest());
}

#[test]
fn a_store_whose_swaps_all_fail_is_given_up() {
    let mut cluster = Cluster::new("a", &["a"]);
    cluster.node("a").hangs = &["record swap"];
    let (request, now) = (cluster.engine("a").take_over(), cluster.now);
    for _ in 0..SWAP_ATTEMPTS {
        assert!(cluster.outcome("a", request).is_none());
        let (call, _) = cluster.node("a").held.remove(0);
        cluster.engine("a").handle(Event::Answered(call, Ok(Answer::Swapped(false))), now);
    }
    let error = cluster.outcome("a", request).unwrap().unwrap_err();
    assert!(error.to_string().ends_with("100 swaps in a row have failed"), "{error}");
}

#[test]
fn a_poll_finds_out_that_the_record_has_gone_back() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    let backup = cluster.record.clone();
    assert!(cluster.set_policy(&leader, "ANY 1 (b, c)").is_ready());
    cluster.record = backup;
    assert!(matches!(cluster.take_over("b"), Err(Error::Record(RecordError::Mismatch { .. }))));
    cluster.pass(TIMEOUT);
    assert!(!leader.rep().is_closed());
    cluster.take_over("b").unwrap();
}

#[test]
fn it_goes_beyond_a_false_term_that_a_standby_has_promised() {
    let (mut cluster, _) = Cluster::led("b");
    let (record, mut fence) = (cluster.record.clone(), cluster.fence("a"));
    cluster.record = record;
    (fence.term, fence.seen) = (Term::new(900), cluster.record().stamp());
    cluster.node("b").fails = &["record"];
    cluster.call("b", &Message::Fence(fence));
    cluster.heal("b");
    assert_eq!(cluster.state("b").promised.get(), 900);
    let leader = cluster.take_over("a").unwrap();
    cluster.pass(MOMENT);
    assert!(cluster.commit(&leader, b"two ").is_ready());
}

#[test]
fn a_search_for_the_end_that_takes_too_long_is_not_made_again() {
    let mut cluster = with_b_behind();
    cluster.node("b").hangs = &["find end"];
    assert!(matches!(cluster.take_over("b"), Err(Error::DiskStalled)));
    cluster.heal("b");
    for name in ["b", "c"] {
        cluster.node(name).hangs = &["find end"];
        cluster.take_over(name).unwrap();
    }
}
