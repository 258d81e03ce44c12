//! Nodes that run by themselves, through the driver and on tokio's paused clock.

use std::io;
use std::time::Duration;

use syncrep::Unconfirmed;
use syncrep::driver::{Config, Error, Node};
use syncrep::failover::{ClusterRecord, RecordError, Store};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

use crate::rig::*;

#[tokio::test(start_paused = true)]
async fn a_read_waits_through_a_failover_and_the_others_say_who_leads() {
    let (cluster, leader) = Cluster::automatic(&[ALL], &["a", "b", "c"]).await;
    commit_many(&leader, 3).await;
    assert_eq!(cluster.node("c").primary().as_deref(), Some("a"));
    cluster.silence("a", &["b", "c", "store"]);
    assert_eq!(
        timeout(2 * MOMENT, cluster.node("c").read_barrier()).await.unwrap().unwrap().get(),
        3
    );
    assert_eq!(cluster.node("c").primary().as_deref(), Some("b"));
    assert!(matches!(cluster.node("a").read_barrier().await, Err(Error::ReadTimedOut(_))));
}

#[tokio::test(start_paused = true)]
async fn a_read_does_not_wait_out_the_timeout_of_an_earlier_one() {
    let (cluster, _) = Cluster::of_three().await;
    cluster.silence("a", &["b", "c", "store"]);
    let (node, later) = (cluster.node("a"), cluster.node("a"));
    let second = async {
        tokio::task::yield_now().await;
        timeout(TIMEOUT + MOMENT / 100, later.read_barrier()).await
    };
    let outcomes = tokio::join!(node.read_barrier(), second);
    assert!(matches!(outcomes, (Err(Error::ReadTimedOut(_)), Ok(Err(Error::ReadTimedOut(_))))));
}

#[tokio::test(start_paused = true)]
async fn under_load_a_hand_over_leaves_each_record_acknowledged_or_in_no_log() {
    let (cluster, leader) = Cluster::automatic(&[ALL], &["a", "b", "c"]).await;
    ["a", "b", "c"]
        .iter()
        .for_each(|name| cluster.disk(name).faults.set(&[Op::Sync], Fault::Takes(MOMENT / 500)));
    let client = |_| {
        let leader = leader.clone();
        async move {
            let mut acknowledged = 0;
            loop {
                match leader.commit(b"x").await {
                    Ok(_) => acknowledged += 1,
                    Err(Unconfirmed::NotAppended) => return acknowledged,
                    Err(other) => panic!("{other}"),
                }
            }
        }
    };
    let clients = JoinSet::from_iter((0..20).map(client));
    sleep(MOMENT / 10).await;
    cluster.node("a").hand_over("c").await.unwrap();
    let acknowledged: usize = clients.join_all().await.into_iter().sum();
    assert!(acknowledged > 20 && cluster.node("c").leader().is_some());
    assert_eq!(cluster.log("c").len(), acknowledged);
}

#[tokio::test(start_paused = true)]
async fn running_does_not_keep_a_node_from_stopping_and_its_readers_hear_of_that() {
    let cluster = Cluster::new(ALL, Config::default());
    let node =
        Node::open("a", Disk::default(), cluster.record.clone(), Config::default()).await.unwrap();
    let running = tokio::spawn(node.run(move |peer| cluster.dial("a", &peer)));
    let (read, ()) = tokio::join!(node.read_barrier(), async {
        sleep(MOMENT).await;
        node.shut_down().await;
    });
    assert!(matches!((read, running.await.unwrap()), (Err(Error::Stopped), Error::Stopped)));
    assert!(matches!(node.status().await, Err(Error::Stopped)));
}

#[tokio::test(start_paused = true)]
async fn a_stranger_that_trickles_bytes_is_closed_after_the_timeout() {
    let (cluster, _) = Cluster::of_three().await;
    let (mut near, far) = tokio::io::duplex(PIPE_BYTES);
    let trickle = async {
        near.write_all(&[0, 1, 0, 0]).await.unwrap();
        while near.write_all(b"x").await.is_ok() {
            sleep(MOMENT).await;
        }
    };
    let both = async { tokio::join!(cluster.node("a").serve(far), trickle).0 };
    assert!(matches!(timeout(TIMEOUT + 2 * MOMENT, both).await, Ok(Err(Error::Connection(_)))));
}

#[tokio::test(start_paused = true)]
async fn strangers_cannot_fill_memory_or_keep_a_peer_out() {
    for (strangers, bytes, most_kept) in [(1000, 1, 256), (20, 7 << 20, 4)] {
        let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
        let (mut served, mut streams) = (JoinSet::new(), Vec::new());
        for _ in 0..strangers {
            let (mut near, far) = tokio::io::duplex(1 << 20);
            served.spawn(cluster.node("a").serve(far));
            let _ =
                near.write_all(&[&(8_u32 << 20).to_be_bytes()[..], &vec![0; bytes]].concat()).await;
            streams.push(near);
        }
        let disk = cluster.stop("b").await;
        cluster.open("b", disk).await.unwrap();
        assert!(commits_within(&leader, MOMENT).await);
        while served.try_join_next().is_some() {}
        assert!((1..=most_kept).contains(&served.len()), "{}", served.len());
    }
}

#[tokio::test]
async fn a_bad_option_is_refused_by_its_name() {
    let config = Config::default;
    for (config, name) in [
        (config().timeout(Duration::ZERO), "timeout"),
        (config().failover_timeout(Duration::ZERO), "failover_timeout"),
        (config().failover_timeout(2 * TIMEOUT), "failover_timeout"),
        (config().slots(1 << 20), "slots"),
        (config().send_bytes(0), "send_bytes"),
        (config().retained_bytes(1), "retained_bytes"),
    ] {
        let error = Node::open("a", Disk::default(), new_store(ALL), config).await.unwrap_err();
        assert!(error.to_string().starts_with(name), "{error}");
    }
}

#[tokio::test]
async fn a_store_that_ignores_conditions_is_refused() {
    struct Careless(MemoryStore);

    impl Store for Careless {
        async fn load(&self) -> io::Result<Option<Vec<u8>>> {
            self.0.load().await
        }

        async fn compare_and_swap(&self, _: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
            *self.0.value() = Some(new.into());
            Ok(true)
        }
    }
    let created =
        ClusterRecord::create(&Careless(MemoryStore::default()), "test", policy(ALL)).await;
    assert!(matches!(created, Err(RecordError::IgnoresConditions)));
}

#[tokio::test(start_paused = true)]
async fn disks_that_are_slower_than_the_failover_timeout_still_give_a_primary() {
    let (cluster, _) = Cluster::automatic(&[ALL], &["a", "b", "c"]).await;
    for disk in ["b", "c"].map(|name| cluster.disk(name)) {
        disk.faults.set(&[Op::Sync], Fault::Takes(MOMENT * 13 / 10));
        disk.state.faults.set(&[Op::Swap], Fault::Takes(MOMENT * 13 / 10));
    }
    cluster.kill("a").await;
    let leader = timeout(2 * TIMEOUT, cluster.node("b").elected()).await.unwrap().unwrap();
    assert!(commits_within(&leader, TIMEOUT).await && leader.term().get() == 3);
}

#[tokio::test(start_paused = true)]
async fn few_of_the_strangers_that_were_refused_are_kept_open() {
    let ((cluster, _), mut streams) = (Cluster::of_three().await, Vec::new());
    for _ in 0..1000 {
        let (mut near, far) = tokio::io::duplex(PIPE_BYTES);
        near.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        assert!(cluster.node("a").serve(far).await.is_err());
        streams.push(near);
    }
    sleep(MOMENT).await;
    let mut open = 0;
    for near in &mut streams {
        open += usize::from(near.write_all(b"x").await.is_ok());
    }
    assert_eq!(open, 256);
}
