//! What a host sees of a node from day to day.

use std::time::Duration;

use support::memory::MemoryLog;
use support::with_right_checksum;
use syncrep::driver::{Config, Error, Node};
use syncrep::failover::RecordError;
use syncrep::{Level, Lsn, Policy, Unconfirmed};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_lagging_node_takes_over_with_all_that_was_confirmed() {
    let (cluster, old) =
        Cluster::start("ANY 1 (a, b, c)", &["a", "B", "c"], Config::default()).await;
    let c = cluster.stop("c").await;
    let large = vec![7; 9 << 20];
    old.commit(&large).await.unwrap();
    let a = cluster.stop("a").await;
    assert_eq!(old.commit(b"late").await, Err(Unconfirmed::NotAppended));
    assert!(matches!(old.set_policy(policy("b")).await, Err(Error::NotPrimary)));

    cluster.open("c", c).await.unwrap();
    let new = cluster.take_over("c").await.unwrap();
    let end = new.commit(b"next").await.unwrap().lsn();
    cluster.open("a", a).await.unwrap();
    for name in ["a", "b", "c"] {
        assert_eq!(
            cluster.node(name).confirmed_beyond(Lsn::new(end.get() - 1)).await.unwrap(),
            end
        );
        assert!(cluster.log(name) == [&large[..], b"next"].concat());
    }
    assert_eq!(record_in(&cluster.record).policies().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_says_who_is_needed_and_why_each_did_not_answer() {
    let (cluster, _) = Cluster::start("ANY 1 (b, c)", &["a", "b", "c"], Config::default()).await;
    let (a, _) = (cluster.stop("a").await, cluster.stop("c").await);
    assert_eq!(
        cluster.take_over("b").await.unwrap_err().to_string(),
        "more of [\"a\", \"c\"] must be fenced: they alone may hold commits made under ANY 1 (b, c); \
         \"a\": the connection failed: connection refused; \"c\": the connection failed: connection refused"
    );
    // The old primary has everything, so it can go on while c stays down.
    cluster.open("a", a).await.unwrap();
    cluster.take_over("a").await.unwrap().commit(b"x").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_stalled_standby_holds_up_nobody_and_is_sent_only_a_few_megabytes() {
    let config = Config::default().send_bytes(64 * 1024);
    let (cluster, leader) = Cluster::start("ANY 1 (b, c)", &["a", "b", "c"], config).await;
    let c = cluster.node("c");
    let stalled = &c.log().faults;
    stalled.set(&[Op::Sync], Fault::Hangs);
    leader.commit(b"x").await.unwrap();
    sleep(MOMENT).await;
    let end = leader.commit(&vec![7; 16 << 20]).await.unwrap().lsn();
    let sent_to_c =
        leader.rep().status().standbys().iter().map(|it| it.sent().get()).min().unwrap();
    assert!(sent_to_c < 4 << 20, "{sent_to_c}");
    stalled.clear();
    assert_eq!(c.confirmed_beyond(Lsn::new(16 << 20)).await.unwrap(), end);
}

/// With an append for each, a slow log would put its sync off for as long as messages kept coming.
#[tokio::test(start_paused = true)]
async fn a_standby_appends_all_the_messages_that_are_waiting_at_once() {
    let (cluster, leader) =
        Cluster::start("ANY 1 (b, c)", &["a", "b", "c"], Config::default()).await;
    let c = cluster.node("c");
    let stalled = &c.log().faults;
    stalled.set(&[Op::Sync], Fault::Hangs);
    for _ in 0..10 {
        leader.commit(b"x").await.unwrap();
        sleep(MOMENT / 1000).await;
    }
    stalled.clear();
    c.confirmed_beyond(Lsn::new(9)).await.unwrap();
    assert_eq!(c.log().content().appends, 2);
}

#[tokio::test(start_paused = true)]
async fn without_a_policy_a_commit_still_waits_for_its_own_sync() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    leader.set_policy(Policy::empty()).await.unwrap();
    assert_eq!(leader.commit(b"x").await, Err(Unconfirmed::NotRequired));

    let a = cluster.node("a");
    let stalled = &a.log().faults;
    stalled.set(&[Op::Sync], Fault::Hangs);
    leader.submit(b"y").await.unwrap();
    sleep(MOMENT).await;
    let mut commit = leader.rep().wait(leader.submit(b"z").await.unwrap().lsn(), Level::Flush);
    assert!(timeout(MOMENT, &mut commit).await.is_err());
    // This is established without the last record, which must therefore be confirmed under it.
    leader.set_policy(policy("b")).await.unwrap();
    leader.rep().wait_established().await.unwrap();
    stalled.clear();
    assert_eq!(commit.await.map(|confirmed| confirmed.lsn()), Ok(Lsn::new(3)));
}

#[tokio::test(start_paused = true)]
async fn a_commit_can_wait_for_a_standby_to_apply_it() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let (end, b) = (leader.submit(b"x").await.unwrap().lsn(), cluster.node("b"));
    assert_eq!(b.confirmed_beyond(Lsn::ZERO).await.unwrap(), end);
    assert!(timeout(MOMENT, leader.rep().wait(end, Level::Apply)).await.is_err());
    b.applied(end).await.unwrap();
    leader.rep().wait(end, Level::Apply).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_idle_cluster_keeps_its_connections_and_its_primary() {
    let (_cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let connections =
        || leader.rep().snapshots().iter().map(|(_, s)| s.connection()).collect::<Vec<_>>();
    let before = connections();
    sleep(Duration::from_secs(3600)).await;
    assert_eq!((before.len(), connections()), (1, before));
    leader.commit(b"x").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn commits_and_reconnections_do_not_depend_on_the_store() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    cluster.silence("store", &["a", "b"]);
    assert!(matches!(
        leader.set_policy(policy("c")).await,
        Err(Error::Record(RecordError::Store(_)))
    ));

    // b is dropped for its silence, and finds its way back.
    let b = cluster.node("b");
    let (stalled, mut commit) = (&b.log().faults, Box::pin(leader.commit(b"x")));
    stalled.set(&[Op::Sync], Fault::Hangs);
    assert!(timeout(60 * MOMENT, &mut commit).await.is_err());
    assert_eq!(leader.rep().snapshots().iter().len(), 0);
    stalled.clear();
    commit.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failed_sync_stops_the_node_and_confirms_nothing() {
    for name in ["a", "b"] {
        let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
        cluster.disk(name).faults.set(&[Op::Sync], Fault::Fails);
        assert!(!matches!(timeout(60 * MOMENT, leader.commit(b"x")).await, Ok(Ok(_))));
        let why = cluster.node(name).stopped().await.to_string();
        assert_eq!(why, "the node has stopped, since its disk failed: it is broken");
        let term = record_in(&cluster.record).term();
        assert!(matches!(cluster.take_over(name).await, Err(Error::Disk(_))));
        assert_eq!(record_in(&cluster.record).term(), term);
    }
}

#[tokio::test(start_paused = true)]
async fn a_standby_hears_why_its_wal_cannot_be_read() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    leader.commit(b"x").await.unwrap();
    cluster.disk("a").faults.set(&[Op::Read], Fault::Fails);
    let c = Node::open("c", MemoryLog::default(), cluster.record.clone(), Config::default())
        .await
        .unwrap();
    let why = c.follow(|peer| cluster.dial("c", &peer)).await.to_string();
    assert_eq!(why, r#""a": the peer refused: "the log could not be read: it is broken""#);
    assert!(cluster.node("a").leader().is_some());
}

#[tokio::test(start_paused = true)]
async fn a_node_does_not_open_on_the_wrong_state_or_options() {
    let (cluster, _) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let log = cluster.stop("b").await;
    assert!(
        matches!(cluster.open("c", log.clone()).await, Err(Error::OtherNode(name)) if name == "b")
    );
    for config in [
        Config::default().send_bytes(0),
        Config::default().send_bytes(5 << 20),
        Config::default().slots(1 << 20),
        Config::default().timeout(Duration::ZERO),
    ] {
        assert!(matches!(
            Node::open("b", log.clone(), cluster.record.clone(), config).await,
            Err(Error::Config(_))
        ));
    }
    log.state.value.value().as_mut().unwrap()[20] ^= 1;
    assert_eq!(
        cluster.open("b", log).await.unwrap_err().to_string(),
        "the node state is damaged, or these bytes are something else"
    );
}

#[tokio::test(start_paused = true)]
async fn the_longest_timeout_is_no_timeout() {
    let config = Config::default()
        .timeout(Duration::MAX)
        .confirmation_delay(Duration::MAX)
        .queue_bytes(usize::MAX);
    let (cluster, leader) = Cluster::start("b", &["a", "b"], config).await;
    leader.commit(b"x").await.unwrap();
    cluster.stop("b").await;
    cluster.take_over("a").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn records_can_be_applied_under_an_empty_policy() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    leader.set_policy(policy("c")).await.unwrap();
    leader.submit(b"x").await.unwrap();
    for name in ["a", "b"] {
        assert!(timeout(MOMENT, cluster.node(name).confirmed_beyond(Lsn::ZERO)).await.is_err());
    }
    leader.set_policy(Policy::empty()).await.unwrap();
    let all_get_to = async |end: u64| {
        for node in ["a", "b"].map(|name| cluster.node(name)) {
            let confirmed = timeout(MOMENT, node.confirmed_beyond(Lsn::new(end - 1))).await;
            assert_eq!(confirmed.unwrap().unwrap(), Lsn::new(end));
        }
    };
    all_get_to(1).await;
    leader.submit(b"y").await.unwrap();
    all_get_to(2).await;
    cluster.open("b", cluster.stop("b").await).await.unwrap();
    all_get_to(2).await;
}

#[tokio::test(start_paused = true)]
async fn a_primary_that_its_policy_lists_is_not_reported_as_missing() {
    let (_cluster, leader) = Cluster::start("ANY 1 (A, b)", &["a", "b"], Config::default()).await;
    leader.commit(b"x").await.unwrap();
    assert_eq!(leader.rep().status().absent().len(), 0);

    leader.set_policy(policy("ALL (ANY 1 (a, c), b)")).await.unwrap();
    let mut commit = Box::pin(leader.commit(b"y"));
    assert!(timeout(MOMENT, &mut commit).await.is_err());
    let establishment = leader.rep().wait_established().explain_establishment().unwrap();
    for why in [leader.rep().explain(Lsn::new(2), Level::Flush), establishment] {
        assert!(why.to_string().contains("a is the primary, c is not connected"), "{why}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_can_tell_a_record_that_was_never_appended_from_one_that_may_be_committed() {
    let (cluster, leader) =
        Cluster::start("b", &["a", "b"], Config::default().queue_bytes(2)).await;
    cluster.disk("a").faults.set(&[Op::Sync], Fault::Hangs);
    let commit =
        async |record: &[u8], after| (sleep(after * MOMENT).await, leader.commit(record).await).1;
    let end_term = async { (sleep(3 * MOMENT).await, leader.step_down()) };
    let (synced, queued, in_line, _) =
        tokio::join!(commit(b"1", 0), commit(b"2", 1), commit(b"3", 2), end_term);
    let [closed, not_appended] = [Unconfirmed::Closed, Unconfirmed::NotAppended].map(Err);
    assert_eq!([synced, queued, in_line], [closed, closed, not_appended]);
    assert_eq!(leader.submit(b"4").await.err(), Some(Unconfirmed::NotAppended));
}

#[tokio::test(start_paused = true)]
async fn a_submitted_record_that_was_lost_is_not_confirmed_by_a_later_term() {
    let (cluster, old) = Cluster::of_three().await;
    cluster.silence("a", &["b", "c"]);
    let lost = old.submit(b"lost").await.unwrap();
    cluster.take_over("b").await.unwrap().commit(b"kept").await.unwrap();
    cluster.heal();
    let new = cluster.take_over("a").await.unwrap();
    new.rep().wait(lost.lsn(), Level::Flush).await.unwrap();
    assert_eq!(
        (lost.term(), lost.confirm(Level::Flush).await),
        (old.term(), Err(Unconfirmed::Closed))
    );
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_is_known_cannot_act_under_another_name() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let (a, b) =
        (cluster.node("a"), cluster.open_idle("b", cluster.stop("b").await).await.unwrap());
    let as_c = |_| {
        let (near, far) = duplex(PIPE_BYTES);
        tokio::spawn(a.serve_peer("c", far));
        async { Ok(near) }
    };
    let error = timeout(TIMEOUT, b.follow(as_c)).await.unwrap().to_string();
    assert!(error.contains("but calls itself"), "{error}");
    b.take_over(as_c).await.unwrap();
    sleep(MOMENT).await;
    assert_eq!(a.state().promised(), leader.term());
}

#[tokio::test(start_paused = true)]
async fn a_stray_client_is_turned_away() {
    let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
    let out_of_place = with_right_checksum([&[0, 0, 0, 10, 1, b'C'][..], &[0; 12]].concat());
    for (request, why) in [
        (&b"GET / HTTP/1.1\r\n"[..], "are something else"),
        (b"", "no answer in 10s"),
        (&out_of_place, "unexpected message"),
    ] {
        let (mut client, far) = duplex(PIPE_BYTES);
        client.write_all(request).await.unwrap();
        let error = cluster.node("a").serve(far).await.unwrap_err().to_string();
        assert!(error.ends_with(why), "{error}");
        client.read_to_end(&mut Vec::new()).await.unwrap();
    }
    leader.commit(b"x").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_stops_the_node_even_while_it_serves() {
    let node =
        Node::open("a", MemoryLog::default(), new_store("a"), Config::default()).await.unwrap();
    let leader = node.take_over(|_| async { Ok(duplex(1).0) }).await.unwrap();
    let (_client, far) = duplex(PIPE_BYTES);
    let served = tokio::spawn(node.serve(far));
    drop(node);
    timeout(MOMENT, leader.ended()).await.unwrap();
    assert_eq!(leader.submit(b"x").await.unwrap_err(), Unconfirmed::NotAppended);
    assert!(matches!(served.await.unwrap(), Err(Error::Stopped)));
}
