//! Aimed faults, each of which could stop commits, or leave a caller waiting.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use syncrep::driver::{Config, Error, Leader};
use tokio::task::JoinSet;

use crate::rig::*;

const AT_ONCE: Duration = Duration::from_millis(100);

#[tokio::test(start_paused = true)]
async fn commits_resume_as_soon_as_a_silent_primary_is_replaced() {
    for is_dialling in [false, true] {
        let (cluster, _) = Cluster::of_three().await;
        cluster.silence("a", &["b", "c", "store"]);
        if is_dialling {
            sleep(TIMEOUT + MOMENT).await;
        }
        cluster.path("b", "store").set(&[Op::Swap], Fault::Takes(Duration::from_millis(80)));
        let leader = cluster.take_over("b").await.unwrap();
        assert!(commits_within(&leader, AT_ONCE).await);
    }
}

#[tokio::test(start_paused = true)]
async fn a_standby_that_missed_its_fence_leaves_a_primary_that_cannot_find_out() {
    let (cluster, _) =
        Cluster::start("ANY 2 (a, b, c, d)", &["a", "b", "c", "d"], Config::default()).await;
    cluster.silence("a", &["b", "c", "store"]);
    cluster.path("b", "d").set(&[Op::Dial], Fault::Fails);
    let leader = cluster.take_over("b").await.unwrap();
    assert!(commits_within(&leader, TIMEOUT).await);
}

fn commit_meanwhile(leader: &Leader, count: usize, bytes: usize) -> JoinSet<bool> {
    let commit = |leader: Leader| async move { leader.commit(&vec![7; bytes]).await.is_ok() };
    (0..count).map(|_| commit(leader.clone())).collect()
}

#[tokio::test(start_paused = true)]
async fn commits_on_a_disk_that_hangs_fail_as_soon_as_the_term_ends() {
    for (op, is_deposed) in
        [(Op::Append, false), (Op::Append, true), (Op::Sync, false), (Op::Sync, true)]
    {
        let (cluster, leader) = Cluster::of_three().await;
        cluster.disk("a").faults.set(&[op], Fault::Hangs);
        let commits = commit_meanwhile(&leader, 200, 64 * 1024);
        sleep(MOMENT).await;
        let a = cluster.node("a");
        if is_deposed {
            assert!(commits_within(&cluster.take_over("b").await.unwrap(), AT_ONCE).await);
        } else {
            let has_stopped = timeout(2 * MOMENT, a.shut_down()).await.is_ok();
            assert_eq!(
                has_stopped,
                op == Op::Sync,
                "an append that lands late would harm the next node"
            );
            assert!(timeout(AT_ONCE, a.confirmed_beyond(0.into())).await.unwrap().is_err());
        }
        assert_eq!(timeout(AT_ONCE, commits.join_all()).await.unwrap(), [false; 200]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_primary_whose_sync_hangs_still_answers_its_fence() {
    let (cluster, leader) = Cluster::of_three().await;
    let commits = commit_many(&leader, 3).await;
    cluster.disk("a").faults.set(&[Op::Sync], Fault::Hangs);
    leader.submit(b"unsynced").await.unwrap();
    cluster.stop("c").await;
    timeout(MOMENT, cluster.take_over("b")).await.unwrap().unwrap();
    assert!(cluster.log("b").starts_with(&commits));
}

#[tokio::test(start_paused = true)]
async fn a_failover_does_without_a_log_that_cannot_be_read() {
    for fault in [Fault::Fails, Fault::Hangs] {
        let (cluster, leader) = Cluster::of_three().await;
        let commits = commit_many(&leader, 3).await;
        cluster.disk("a").faults.set(&[Op::Read], fault);
        let away = [("b", cluster.stop("b").await), ("c", cluster.stop("c").await)];
        leader.submit(b"only on a").await.unwrap();
        sleep(MOMENT).await;
        for (name, disk) in away {
            cluster.open(name, disk).await.unwrap();
        }
        cluster.path("b", "c").set(&[Op::Carry], Fault::Takes(Duration::from_millis(2)));
        sleep(MOMENT).await;
        timeout(MOMENT, cluster.take_over("b")).await.unwrap().unwrap();
        assert_eq!(cluster.log("b"), commits);
    }
}

#[tokio::test(start_paused = true)]
async fn a_take_over_that_cannot_succeed_deposes_nobody() {
    for obstacle in ["is isolated", "is behind WAL that is gone", "has a disk that hangs"] {
        let (cluster, leader) = Cluster::of_three().await;
        let c = cluster.stop("c").await;
        commit_many(&leader, 3).await;
        cluster.open_idle("c", c).await.unwrap();
        let why = match obstacle {
            "is isolated" => (cluster.silence("c", &["a", "b"]), "no answer in 10s").1,
            "has a disk that hangs" => {
                (cluster.disk("c").faults.set(&[Op::Sync], Fault::Hangs), "does not answer").1
            }
            _ => {
                (
                    ["a", "b"].map(|it| cluster.disk(it).faults.set(&[Op::Read], Fault::Fails)),
                    "it is broken",
                )
                    .1
            }
        };
        let error = timeout(3 * TIMEOUT, cluster.take_over("c")).await.unwrap().unwrap_err();
        assert!(error.to_string().contains(why), "c {obstacle}: {error}");
        ["a", "b"].iter().for_each(|name| cluster.disk(name).faults.clear());
        sleep(TIMEOUT).await;
        assert!(commits_within(&leader, MOMENT).await, "c {obstacle}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_may_take_longer_than_the_timeout_to_arrive() {
    let (cluster, leader) =
        Cluster::start(ALL, &["a", "b", "c"], Config::default().send_bytes(4 << 20)).await;
    let c = cluster.stop("c").await;
    // That is about 300 kB a second.
    let slow = Fault::Takes(Duration::from_millis(3));
    [("a", "b"), ("b", "c")]
        .iter()
        .for_each(|(from, to)| cluster.path(from, to).set(&[Op::Carry], slow));
    timeout(2 * TIMEOUT, leader.commit(&vec![7; 4 << 20])).await.unwrap().unwrap();

    cluster.stop("a").await;
    cluster.open("c", c).await.unwrap();
    cluster.take_over("c").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_commit_is_polled_no_more_often_among_many_committers() {
    let polls_per_commit = async |committers: usize| {
        let (_cluster, leader) =
            Cluster::start("b", &["a", "b"], Config::default().queue_bytes(64 * 1024)).await;
        let polls = Arc::new(AtomicUsize::new(0));
        let commit = |(leader, polls): (Leader, Arc<AtomicUsize>)| async move {
            let mut commit = pin!(leader.commit(&[7; 1024]));
            std::future::poll_fn(|cx| (polls.fetch_add(1, Relaxed), commit.as_mut().poll(cx)).1)
                .await
                .unwrap();
        };
        (0..committers)
            .map(|_| commit((leader.clone(), polls.clone())))
            .collect::<JoinSet<_>>()
            .join_all()
            .await;
        polls.load(Relaxed) as f64 / committers as f64
    };
    let polls = [polls_per_commit(500).await, polls_per_commit(5000).await];
    assert!(polls.iter().all(|&polls| polls <= 3.0), "{polls:?}");
}

#[tokio::test(start_paused = true)]
async fn committers_whose_futures_are_not_being_polled_hold_up_no_others() {
    let (cluster, leader) =
        Cluster::start("b", &["a", "b"], Config::default().queue_bytes(1)).await;
    cluster.disk("a").faults.set(&[Op::Sync], Fault::Hangs);
    let mut forgotten = Vec::from_iter((0..10).map(|_| Box::pin(leader.submit(b"x"))));
    for append in &mut forgotten {
        let _ = timeout(AT_ONCE, append).await;
    }
    cluster.disk("a").faults.clear();
    assert!(commits_within(&leader, MOMENT).await);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_call_that_races_a_shutdown_returns() {
    for _ in 0..1000 {
        let cluster = Cluster::new("a", Config::default());
        let node = cluster.open_idle("a", Disk::default()).await.unwrap();
        let leader = cluster.take_over("a").await.unwrap();
        let setting =
            tokio::spawn(async move { while leader.set_policy(policy("a")).await.is_ok() {} });
        let taking_over =
            tokio::spawn(async move { while cluster.take_over("a").await.is_ok() {} });
        tokio::task::yield_now().await;
        node.shut_down().await;
        let (set, took_over) =
            timeout(60 * MOMENT, async { tokio::join!(setting, taking_over) }).await.unwrap();
        assert!(set.is_ok() && took_over.is_ok());
    }
}

/// It would spin for minutes if each failure had all the names looked at again.
#[tokio::test(start_paused = true)]
async fn a_record_may_name_thousands_of_nodes_that_are_out_of_reach() {
    let (cluster, leader) = Cluster::of_three().await;
    for group in 0..5 {
        let names = Vec::from_iter((0..3800).map(|node| format!("n{group}_{node}")));
        leader.set_policy(policy(&format!("ANY 1 ({})", names.join(", ")))).await.unwrap();
    }
    cluster.stop("a").await;
    let dials = AtomicUsize::new(0);
    let dial = |peer: String| {
        let (dialled, delay) = (cluster.dial("b", &peer), dials.fetch_add(1, Relaxed) as u64 / 4);
        async move { (sleep(Duration::from_millis(delay)).await, dialled.await).1 }
    };
    let Err(Error::Refused { failures, .. }) = cluster.node("b").take_over(dial).await else {
        panic!()
    };
    assert_eq!(failures.len(), 19_001);
}
